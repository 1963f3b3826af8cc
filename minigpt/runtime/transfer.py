"""Copies arrays to and from device buffers, bypassing the scheduler."""

from typing import cast

import numpy as np
from tinygrad import Device, Tensor

from minigpt.tinygrad_adapter import buffers
from minigpt.tinygrad_adapter.buffers import DeviceBuffer


class HostBuffer:
    """A host copy of a realized tensor. It caches the buffer lookup, for per-token transfers."""

    def __init__(self, tensor: Tensor) -> None:
        base, index = buffers.split_slice(tensor) or (tensor, ...)
        self._buffer = DeviceBuffer(base)
        array = read(base)
        memory = self._buffer.map_to_host()
        self._is_shared = memory is not None  # `values` then aliases the tensor's memory
        if memory is not None:
            array = np.frombuffer(memory, array.dtype).reshape(array.shape)
        self._bytes = _view_bytes(array)
        self.values = array[index]

    def copy_to_device(self) -> None:
        if not self._is_shared:
            self._buffer.copy_from_host(self._bytes)

    def copy_from_device(self) -> None:
        if not self._is_shared:
            self._buffer.copy_to_host(self._bytes)


def _view_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def upload(array: np.ndarray) -> Tensor:
    tensor = buffers.allocate_like(array)
    write(tensor, array)
    return tensor


def write(tensor: Tensor, array: np.ndarray) -> None:
    """Overwrite a realized tensor in place, so that captured steps see the new values."""
    if array.shape != tensor.shape:
        raise ValueError(f"cannot write shape {array.shape} into {tensor.shape}")
    values = np.require(array, buffers.get_numpy_dtype(tensor.dtype), ["C", "W"])
    DeviceBuffer(tensor).copy_from_host(_view_bytes(values))


def read(tensor: Tensor) -> np.ndarray:
    """Return a copy of a tensor's values, once the device has finished. BF16 is widened to FP32."""
    if view := buffers.split_slice(tensor):  # `numpy()` would schedule a copy, and rebind the view to it
        return read(view[0])[view[1]]
    if not buffers.has_own_buffer(tensor):
        return tensor.clone().numpy()
    values = np.empty(cast(tuple[int, ...], tensor.shape), buffers.get_numpy_dtype(tensor.dtype))
    DeviceBuffer(tensor).copy_to_host(_view_bytes(values))
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values


def synchronize() -> None:
    Device.default.synchronize()
