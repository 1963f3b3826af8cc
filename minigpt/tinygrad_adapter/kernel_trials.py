"""Runs one kernel of a step under other schedules, at its full size, on a copy of its real inputs."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
from tinygrad import Context, Device, UOp, dtypes
from tinygrad.codegen import to_program_key
from tinygrad.codegen.opt import KernelOptError
from tinygrad.device import Buffer, CompileError
from tinygrad.dtype import DType, _to_np_dtype
from tinygrad.engine import jit, realize, worker
from tinygrad.renderer import Renderer

from minigpt.schedules import Schedule
from minigpt.tinygrad_adapter.jit import flatten_graph_launch
from minigpt.tinygrad_adapter.kernel_cache import strip_body
from minigpt.tinygrad_adapter.launches import get_kernel_source, is_kernel_launch
from minigpt.tinygrad_adapter.scheduled_lowering import compile_scheduled

# For the largest difference over the largest value. A schedule may change only the order of a sum.
_TOLERANCES = {dtypes.double: 1e-10, dtypes.float: 5e-5, dtypes.half: 2e-3, dtypes.bfloat16: 1e-2}
_MAX_RUN_COUNT = 10
_MEASUREMENT_S = 0.02
_CONTENDER_RATIO = 1.5  # a first run that is slower than the best time by more is not repeated


class KernelTrial:
    """A kernel's inputs, and the outputs that tinygrad's own schedule computes from them."""

    def __init__(self, sink: UOp, program: UOp, buffers: Sequence[Buffer], variables: dict[str, int]) -> None:
        self.sink = sink
        self.source = program.src[2].arg
        self._program = program
        self._variables = variables
        self._buffers = [Buffer(buffer.device, buffer.size, buffer.dtype).allocate() for buffer in buffers]
        self._initial_outputs: dict[int, np.ndarray] = {}
        self._expected: list[np.ndarray] = []
        for slot, buffer in enumerate(buffers):
            values = _read_buffer(buffer)
            if slot in program.arg.outs and slot not in program.arg.ins:
                values.view(np.uint8).fill(0xFF)  # NaN, so that an output that is not written shows
            elif values.dtype.kind == "f" and values.size > 1 and values.min() == values.max():
                values[:] = np.random.default_rng(slot).uniform(0.1, 1, values.size)  # or any index passes
            if slot in program.arg.outs:
                self._initial_outputs[slot] = values
            _write_buffer(self._buffers[slot], values)

    def measure_default(self) -> float:
        """Return the time of tinygrad's own schedule, in seconds. Call it before `measure_program`."""
        times = self._start_runs(self._program)
        first_s = next(times)
        self._expected = self._read_outputs()
        return _get_min_time(first_s, times)

    def measure_program(self, program: UOp, best_s: float) -> float | None:
        """Return the time of `program` in seconds, or None if it cannot launch or its outputs differ."""
        times = self._start_runs(program)
        try:
            first_s = next(times)
        except RuntimeError:  # a GPU refuses a block that needs too many registers or threads
            return None
        if first_s > _CONTENDER_RATIO * best_s + 1e-4:
            return first_s
        output_dtypes = [self._buffers[slot].dtype for slot in self._initial_outputs]
        if not all(map(_is_close, self._read_outputs(), self._expected, output_dtypes)):
            return None
        return _get_min_time(first_s, times)

    def _start_runs(self, program: UOp) -> Any:
        for slot, values in self._initial_outputs.items():
            _write_buffer(self._buffers[slot], values)
        return realize.time_call(program.call(*map(UOp.from_buffer, self._buffers)), self._variables)

    def _read_outputs(self) -> list[np.ndarray]:
        return [_read_buffer(self._buffers[slot]) for slot in self._initial_outputs]


def _get_min_time(first_s: float, later_times: Any) -> float:
    times = [first_s]
    while len(times) < 2 or (len(times) < _MAX_RUN_COUNT and sum(times) < _MEASUREMENT_S):
        times.append(next(later_times))
    return min(times)


def _read_buffer(buffer: Buffer) -> np.ndarray:
    """Return a copy of the values, or of their bits if NumPy lacks the dtype."""
    is_native = buffer.dtype.fmt is not None
    values = np.empty(buffer.size, _to_np_dtype(buffer.dtype) if is_native else f"u{buffer.dtype.itemsize}")
    buffer.ensure_allocated().allocator._copyout(values.view(np.uint8).data, buffer._buf)
    return values


def _write_buffer(buffer: Buffer, values: np.ndarray) -> None:
    buffer.allocator._copyin(buffer._buf, values.view(np.uint8).data)


def _is_close(actual: np.ndarray, expected: np.ndarray, dtype: DType) -> bool:
    if dtype not in _TOLERANCES:
        return np.array_equal(actual, expected)
    if dtype == dtypes.bfloat16:
        actual, expected = ((x.astype(np.uint32) << 16).view(np.float32) for x in (actual, expected))
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return False
    if not finite.all():
        actual, expected = actual[finite], expected[finite]
    return bool(
        np.abs(actual - expected).max(initial=0) <= _TOLERANCES[dtype] * np.abs(expected).max(initial=0)
    )


def capture_trials(step: Callable[[], object], sinks: Iterable[UOp]) -> list[KernelTrial]:
    """Replay `step`, and copy the buffers of the first launch of each of `sinks`."""
    renderer = Device.default.renderer
    programs = {sink: realize.to_program_cache.get(to_program_key(sink, renderer)) for sink in sinks}
    pending = {program.src[2].arg: sink for sink, program in programs.items() if program is not None}
    trials = []

    def run_linear(linear: UOp, variables: dict[str, int], input_uops: Any = (), **options: Any) -> None:
        for call in (call for launch in linear.src for call in flatten_graph_launch(launch)):
            if is_kernel_launch(call) and (sink := pending.pop(get_kernel_source(call), None)) is not None:
                buffers: Any = [uop.buffer for uop in realize.resolve_params(call, tuple(input_uops))]
                trials.append(KernelTrial(sink, call.src[0], buffers, variables))
            realize.run_linear(linear.replace(src=(call,)), variables, input_uops, **options)

    with mock.patch.object(jit, "run_linear", run_linear):
        step()
    return trials


def create_compile_pool(process_count: int) -> ProcessPoolExecutor:
    """Not tinygrad's pool, which replaces each process after 16 kernels."""
    return ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"), worker._init_worker)


def compile_candidate(sink: UOp, renderer: Renderer, schedule: Schedule) -> tuple[UOp | None, float]:
    """Return the program, or None if `schedule` does not fit, and the seconds that compiling took."""
    started = time.perf_counter()
    try:
        with Context(SPEC=0):  # running the program checks more than the graph's types would
            program = strip_body(compile_scheduled(sink, renderer, schedule))
    except (KernelOptError, CompileError, RuntimeError, AssertionError):
        program = None
    return program, time.perf_counter() - started
