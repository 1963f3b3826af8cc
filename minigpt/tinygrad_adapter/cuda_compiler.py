"""Configures tinygrad's CUDA device to compile with NVRTC, to CUBIN."""

from typing import Any

from tinygrad import Context, Device
from tinygrad.device import TinyELF
from tinygrad.helpers import DEBUG, Target
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.runtime.ops_cuda import CUDADevice, CUDAProgram
from tinygrad.runtime.support.compiler_cuda import NVRTCCompiler

from minigpt.system.hardware import UnavailableError


class CubinRenderer(CUDARenderer):
    """A driver rejects the PTX of a newer NVRTC, but loads any CUBIN of its own major version."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.compiler = NVRTCCompiler(target.arch, ptx=False, cache_key="cubin")


class _CubinProgram(CUDAProgram):
    def __init__(self, device: CUDADevice, binary: TinyELF) -> None:
        with Context(DEBUG=min(DEBUG.value, 4)):  # at DEBUG=5, tinygrad decodes the binary as PTX text
            super().__init__(device, binary)


def require_compiler() -> None:
    """Raise UnavailableError if the device is CUDA and NVRTC is missing. Call it before any compilation.

    tinygrad would silently use its PTX renderer instead, whose kernels and times differ.
    """
    if Device.DEFAULT != "CUDA":
        return
    device: Any = Device.default
    device.renderers = [CubinRenderer]
    device.runtime_t = _CubinProgram
    try:
        _ = device.renderer
    except AttributeError as error:  # how tinygrad reports a library that it could not load
        raise UnavailableError(
            f'NVRTC was not found ({error}); in the checkout, run: pip install ".[cuda]"'
        ) from error
