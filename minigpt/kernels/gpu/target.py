"""What a GPU kernel is written for: the language, the limits, and the sizes of its tiles."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from tinygrad import Device

from minigpt.kernels.gpu.intrinsics import CUDA_FUNCTIONS
from minigpt.kernels.gpu.kernel import GpuKernel
from minigpt.tinygrad_adapter.codegen import CStyleLanguage, CUDARenderer, MetalRenderer, Ops, Target


class Tiling(NamedTuple):
    """A block's part of a matmul's result, the depth that it adds at each step, and its grid of warps."""

    rows: int
    columns: int
    depth: int
    warps_down: int = 2
    warps_across: int = 2


@dataclass(frozen=True)
class Gpu:
    """Tiles go from largest to smallest. Their sizes, and `threads`, are powers of two."""

    target: Target
    shared_bytes: int
    busy_blocks: int  # about how many blocks give every multiprocessor one
    slots: int  # for a matmul's tiles in shared memory; more than two help only with asynchronous copies
    fp16_tilings: tuple[Tiling, ...]
    fp32_tilings: tuple[Tiling, ...]
    # The rows that an attention block keeps, and those that it walks over at each step.
    attention_tiles: tuple[tuple[int, int], ...] = ((64, 64), (64, 32), (32, 32), (32, 16), (16, 16))
    threads: int = 256  # in a block that shares one row
    portable: bool = False  # with no intrinsic but the matrix product, so that tinygrad's emulator runs it

    @staticmethod
    def detect() -> "Gpu | None":
        """The default device, unless it is older than sm_80 or Apple7, or its compiler takes no C."""
        renderer = Device.default.renderer
        if isinstance(renderer, CUDARenderer) and int(renderer.target.arch.removeprefix("sm_")) >= 80:
            return replace(CUDA, target=renderer.target)
        if isinstance(renderer, MetalRenderer) and renderer.tensor_cores:
            return replace(METAL, target=renderer.target)
        return None

    @property
    def metal(self) -> bool:
        return self.target.device == "METAL"

    @functools.cached_property
    def renderer(self) -> CStyleLanguage:
        return (_MetalSource if self.metal else _CudaSource)(self.target)

    def __call__(self) -> GpuKernel:
        return GpuKernel(gpu=self)


CUDA = Gpu(
    Target("CUDA", arch="sm_80"),
    shared_bytes=48 << 10,
    busy_blocks=100,
    slots=3,
    fp16_tilings=(Tiling(128, 128, 32), Tiling(64, 64, 64), Tiling(32, 32, 128)),
    fp32_tilings=(Tiling(128, 128, 16, 2, 4), Tiling(64, 64, 32), Tiling(32, 32, 64)),
)
METAL = Gpu(
    Target("METAL", arch="Apple7"),
    shared_bytes=32 << 10,
    busy_blocks=32,
    slots=2,
    fp16_tilings=(Tiling(64, 64, 32), Tiling(32, 32, 32)),
    fp32_tilings=(Tiling(64, 64, 16), Tiling(32, 32, 32)),
)


class _CudaSource(CUDARenderer):
    """tinygrad's CUDA, less the compiler, which the device brings."""

    kernel_typedef = CUDA_FUNCTIONS.replace("{", "{{").replace("}", "}}") + CUDARenderer.kernel_typedef
    buffer_suffix = " __restrict__"  # or no load could start before an earlier store
    # Within two units in the last place. An exact quotient would be most of a GELU's instructions.
    code_for_op = CUDARenderer.code_for_op | {Ops.RECIPROCAL: lambda x, _: f"__fdividef(1.0f, {x})"}

    def __init__(self, target: Target) -> None:
        self.target = target


class _MetalSource(MetalRenderer):
    def __init__(self, target: Target) -> None:
        self.target = target
