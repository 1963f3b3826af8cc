"""Direct access to the device buffer of a realized tensor."""

from typing import cast

import ml_dtypes
import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.device import Buffer
from tinygrad.dtype import DType, _from_np_dtype, _to_np_dtype
from tinygrad.uop.ops import Ops


def allocate_like(array: np.ndarray) -> Tensor:
    return Tensor.empty(*array.shape, dtype=_from_np_dtype(array.dtype))


def get_numpy_dtype(dtype: DType) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if dtype == dtypes.bfloat16 else _to_np_dtype(dtype))


def has_own_buffer(tensor: Tensor) -> bool:
    return tensor.uop.has_buffer_identity()


def split_slice(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]] | None:
    """Return the tensor that this one is a slice of, and the index, or None if it is no such view."""
    view = tensor.uop
    if view.has_buffer_identity() or view.op is not Ops.SHRINK:
        return None
    return Tensor(view.src[0]), tuple(slice(start, start + size) for start, size in view.marg)


class DeviceBuffer:
    def __init__(self, tensor: Tensor) -> None:
        self._buffer = cast(Buffer, tensor.uop.buffer).ensure_allocated()

    def map_to_host(self) -> memoryview | None:
        """Return the buffer's own memory if it is on the CPU."""
        return self._buffer.as_memoryview(force_zero_copy=True) if self._buffer.device == "CPU" else None

    def copy_from_host(self, source: memoryview) -> None:
        self._buffer.allocator._copyin(self._buffer._buf, source)

    def copy_to_host(self, target: memoryview) -> None:
        self._buffer.allocator._copyout(target, self._buffer._buf)
