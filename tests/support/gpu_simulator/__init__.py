"""Runs the GPU kernels with no GPU. Tensors and stock kernels stay on the CPU."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import to_mv
from tinygrad.runtime import ops_python

from minigpt.kernels.gpu import GpuOps
from minigpt.kernels.gpu.kernel import GpuKernel

from support.gpu_simulator.memory import SimulationError
from support.gpu_simulator.simulator import numpy_dtype, simulate
from support.kernel_emulation import EmulatedProgram, KernelEmulator


class EmulatedKernel(EmulatedProgram, GpuKernel):
    def __call__(self, *buffers: Any, **_: Any) -> None:
        arrays = [
            np.frombuffer(to_mv(buffer.va_addr, uop.nbytes()), numpy_dtype(uop.dtype))
            for buffer, uop in zip(buffers, self.parameters, strict=True)
        ]
        try:
            (_on_tinygrads_emulator if self.gpu.portable else simulate)(self, arrays)
        except SimulationError as fault:
            raise SimulationError(f"{self.name}: {fault}") from fault


class EmulatedOps(KernelEmulator, GpuOps):
    """Their kernels run on tinygrad's emulator if the GPU is portable, and else on the simulator."""

    def create_kernel(self) -> EmulatedKernel:
        return EmulatedKernel(gpu=self.gpu)


def _on_tinygrads_emulator(k: GpuKernel, arrays: Sequence[np.ndarray]) -> None:
    with (
        mock.patch.object(ops_python.pickle, "loads", lambda lines: lines),
        mock.patch.multiple(
            ops_python, storage_fmt_for_dtype=_get_struct_format, _load=_load_element, _store=_store_element
        ),
    ):
        program = ops_python.PythonProgram(None, mock.Mock(lib=[*k.declarations, *k.uops]))  # type: ignore[arg-type]
        program(*(x.data.cast("B") for x in arrays), global_size=k.global_size, local_size=k.local_size)  # type: ignore[arg-type]


# Before Python 3.12 a memoryview can't hold FP16, so the emulator is given its bits.
def _get_struct_format(dtype: DType) -> str | None:
    return "H" if dtype == dtypes.half else dtype.fmt


def _load_element(memory: memoryview, index: int, dtype: DType) -> Any:
    if not 0 <= index < len(memory):  # the emulator also loads for threads that a branch has switched off
        return float("nan") if dtypes.is_float(dtype) else 0
    return float(np.uint16(memory[index]).view(np.float16)) if dtype == dtypes.half else memory[index]


def _store_element(memory: memoryview, index: int, value: Any, dtype: DType) -> None:
    memory[index] = int(np.float16(value).view(np.uint16)) if dtype == dtypes.half else value
