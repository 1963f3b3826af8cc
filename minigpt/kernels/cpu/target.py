"""The target of a CPU kernel: the vector width, the threads, and C with explicit vectors."""

import functools
import platform
from dataclasses import dataclass, field

from tinygrad import Device, UOp, dtypes

from minigpt.errors import UsageError
from minigpt.kernels.builder import Int
from minigpt.kernels.launch import Launchable
from minigpt.system import hardware
from minigpt.tinygrad_adapter.codegen import (
    NUM_CPU_THREADS,
    AddrSpace,
    ClangRenderer,
    DType,
    Ops,
    PatternMatcher,
    UPat,
)

MAX_STACK_BYTES = 4 << 20  # half of a thread's usual stack


@dataclass(frozen=True)
class Cpu:
    """A matmul's tile is `rows` by `vectors` registers, with a few left for its operands."""

    lanes: int
    rows: int
    vectors: int
    threads: int = 1
    features: frozenset[str] = field(default_factory=lambda: frozenset(hardware.get_cpu_features()))
    is_heterogeneous: bool = False

    @classmethod
    def detect(cls) -> "Cpu":
        features = hardware.get_cpu_features()
        tile = AVX512 if "avx512f" in features else AVX2 if "avx2" in features else SSE
        return cls(
            *(NEON if platform.machine() in ("arm64", "aarch64") else tile),
            NUM_CPU_THREADS.value,
            is_heterogeneous=hardware.has_heterogeneous_cores(),
        )

    def __call__(self) -> "CpuKernel":
        return CpuKernel(cpu=self)


AVX512, AVX2, NEON, SSE = (16, 12, 2), (8, 6, 2), (4, 6, 4), (4, 6, 2)


class VectorRenderer(ClangRenderer):
    """tinygrad's C, with vectors that convert as a whole and may lie at any address."""

    string_rewrite = (
        PatternMatcher(
            [
                (
                    UPat(Ops.CAST, name="x"),
                    lambda ctx, x: (
                        f"__builtin_convertvector({ctx[x.src[0]]}, {ctx.render_type(x)})"
                        if x.max_numel() > 1
                        else None
                    ),
                )
            ]
        )
        + ClangRenderer.string_rewrite
    )

    def render_vector_prefix(self, dt: DType, count: int) -> str:
        # Comparing two vectors gives a vector of ints.
        element = "int" if dt == dtypes.bool else self.render_dtype(dt)
        name = self._render_dtype(dt, count, AddrSpace.REG)
        return f"typedef {element} {name} __attribute__((aligned(1),ext_vector_type({count})));"

    def render(self, uops: list[UOp]) -> str:
        return '#pragma clang diagnostic ignored "-Wparentheses-equality"\n' + super().render(uops)

    def render_buffer(self, x: UOp) -> str:
        return "__attribute__((aligned(64))) " + super().render_buffer(x)


@functools.cache
def _get_renderer() -> VectorRenderer:
    return VectorRenderer(Device["CPU"].renderer.target)


@dataclass
class CpuKernel(Launchable):
    cpu: Cpu = field(default_factory=Cpu.detect)

    @property
    def renderer(self) -> VectorRenderer:
        return _get_renderer()

    def declare_tasks(self, count: int) -> Int:
        """Run the kernel `count` times, on any threads and in any order. Return the task's index."""
        if count == 1:
            return 0
        number = UOp.param(
            len(self.parameters),
            dtypes.int,
            (),
            None,
            (0, count - 1),
            name="core_id",
            addrspace=AddrSpace.ALU,
        )
        self.variables, self.global_size = [self.declare_uop(number)], (count, 1, 1)
        return self.emit_uop(Ops.CAST, dtypes.int, [number], dtypes.int)

    def build_program(self, name: str) -> UOp:
        if sum(uop.nbytes() for uop in self.declarations if uop.op is Ops.BUFFER) > MAX_STACK_BYTES:
            raise UsageError(f"the tuned kernel {name} would overflow a thread's stack; use fused kernels")
        return super().build_program(name)
