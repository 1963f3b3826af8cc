"""A kernel for a GPU: blocks of threads, in warps of 32.

A GPU has vector loads and stores but no vector arithmetic. So a vector here is a list of scalars, of any
length, and only those that memory or the tensor cores take whole reach the source.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tinygrad import UOp, dtypes

from minigpt.kernels.builder import Int, Memory, Value
from minigpt.kernels.launch import Launchable
from minigpt.tinygrad_adapter.codegen import AddrSpace, DType, GroupOp, Ops, Renderer

if TYPE_CHECKING:
    from minigpt.kernels.gpu.target import Gpu

WARP = 32
VECTOR_BYTES = 16
Condition = Any  # a Value, or True where it is known to hold while the kernel is written
_ARITHMETIC = {*GroupOp.ALU, Ops.CAST}


def select_value(condition: Condition, yes: Any, no: Any) -> Any:
    return yes if condition is True else condition.where(yes, no)


def both(a: Condition, b: Condition) -> Condition:
    return b if a is True else a if b is True else a & b


def inside(index: Int, size: int, step: int) -> Condition:
    """Whether an index lies below `size`, given that it lies in one of the whole steps that cover it."""
    return size % step == 0 or index < size


def scalars(vector: Value) -> list[Value]:
    return [vector[lane] for lane in range(vector.lanes)]


@dataclass(frozen=True, eq=False)
class GpuMemory(Memory):
    """A vector must lie at a multiple of its length. It moves in the widest pieces that the device has."""

    k: "GpuKernel"

    def _piece(self, lanes: int) -> int:
        if self.uop.addrspace is AddrSpace.REG:
            return 1
        return math.gcd(lanes, 4 if self.k.gpu.metal else VECTOR_BYTES // self.dtype.itemsize)

    def load_raw(self, index: Int = 0, lanes: int = 1) -> Value:
        if (piece := self._piece(lanes)) == lanes:
            return super().load_raw(index, lanes)
        return self.k.concatenate_lanes([self.load_raw(index + at, piece) for at in range(0, lanes, piece)])

    def store(self, index: Int, value: Any, lanes: int = 1) -> None:
        (value,) = self.k.coerce_operands([value], lanes)
        if (piece := self._piece(value.lanes)) == value.lanes:
            super().store(index, value)
            return
        for at in range(0, value.lanes, piece):
            super().store(index + at, self.k.stack([value[at + lane] for lane in range(piece)]))


@dataclass(kw_only=True)
class GpuKernel(Launchable):
    gpu: "Gpu"
    _constants: dict[tuple[str, DType | None], Value] = field(default_factory=dict)
    _known: list[dict[Any, Value]] = field(default_factory=lambda: [{}])  # arithmetic, by open scope

    @property
    def renderer(self) -> Renderer:
        return self.gpu.renderer

    @property
    def threads(self) -> int:
        return self.local_size[0]

    def declare_grid(self, blocks: int, threads: int) -> Value:
        """Gives this block's number. One axis serves, since only the first may pass 65,535 blocks."""
        self.global_size, self.local_size = (blocks, 1, 1), (threads, 1, 1)
        self.thread = self.emit_uop(Ops.SPECIAL, dtypes.int, [self.const(threads)], "lidx0")
        self.warp, self.lane = self.thread // WARP, self.thread % WARP
        return self.emit_uop(Ops.SPECIAL, dtypes.int, [self.const(blocks)], "gidx0")

    def emit_barrier(self) -> None:
        """Every thread of the block must reach it."""
        self.emit_uop(Ops.BARRIER, dtypes.void)

    def when(self, condition: Condition) -> Any:
        return contextlib.nullcontext() if condition is True else super().when(condition)

    def declare_buffer(self, shape: tuple[int, ...], dtype: DType) -> Memory:
        if dtype == dtypes.int8:  # declared as words, since tinygrad's CUDA has no vectors of int8
            return GpuMemory(self, super().declare_buffer((math.prod(shape) // 4,), dtypes.int).uop, shape)
        return GpuMemory(self, super().declare_buffer(shape, dtype).uop, shape)

    def allocate_scratch(
        self, size: int, dtype: DType = dtypes.float, space: AddrSpace = AddrSpace.REG
    ) -> Memory:
        return GpuMemory(self, super().allocate_scratch(size, dtype, space).uop, (size,))

    def allocate_shared(self, size: int, dtype: DType = dtypes.float) -> Memory:
        return self.allocate_scratch(size, dtype, AddrSpace.LOCAL)

    @property
    def shared_bytes(self) -> int:
        return sum(
            u.nbytes() for u in self.declarations if u.op is Ops.BUFFER and u.addrspace is AddrSpace.LOCAL
        )

    def concatenate_lanes(self, vectors: Sequence[Value]) -> Value:
        return self.stack([scalar for vector in vectors for scalar in scalars(vector)])

    def const(self, number: float, dtype: DType | None = None) -> Value:
        if (key := (repr(number), dtype)) not in self._constants:
            self._constants[key] = super().const(number, dtype)
        return self._constants[key]

    def alu(self, op: Ops, *operands: Any, dtype: DType | None = None) -> Value:
        if op is Ops.FDIV:
            return self.alu(Ops.RECIPROCAL, *self.coerce_operands(operands[1:])) * operands[0]
        if op in (Ops.CDIV, Ops.CMOD) and type(by := operands[1]) is int and by.bit_count() == 1:
            # The compiler can't always see that an index is not negative.
            return operands[0] >> (by.bit_length() - 1) if op is Ops.CDIV else operands[0] & (by - 1)
        return super().alu(op, *operands, dtype=dtype)

    def emit_uop(
        self,
        op: Ops,
        dtype: DType,
        sources: Sequence[Any] = (),
        arg: Any = None,
        lanes: int = 1,
        space: AddrSpace | None = AddrSpace.ALU,
    ) -> Value:
        if op is Ops.INDEX and space is AddrSpace.ALU and sources[0].uop.op is Ops.STACK:
            return Value(self, sources[0].uop.src[sources[1].uop.src[0].val])
        if op in _ARITHMETIC and lanes > 1:
            return self.stack([self.emit_uop(op, dtype, [x[i] for x in sources], arg) for i in range(lanes)])
        if op in _ARITHMETIC or (op is Ops.INDEX and space is AddrSpace.ALU):
            key = (op, dtype, *(source.uop for source in sources))
            scope = next((scope for scope in self._known if key in scope), self._known[-1])
            if key not in scope:
                scope[key] = super().emit_uop(op, dtype, sources, arg)
            return scope[key]
        if op in (Ops.RANGE, Ops.IF):
            self._known.append({})
        elif op in (Ops.END, Ops.ENDIF):
            self._known.pop()
        return super().emit_uop(op, dtype, sources, arg, lanes, space)

    def build_program(self, name: str) -> UOp:
        assert self.shared_bytes <= self.gpu.shared_bytes, f"{name} needs too much shared memory"
        used: set[UOp] = set()
        for line in reversed(self.uops):
            if line in used or (line.dtype == dtypes.void and line.op is not Ops.NOOP):
                used.update((line, *line.src))
        self.uops = [u for u in self.uops if (u.src[0] if u.op is Ops.NOOP else u) in used]
        return super().build_program(name)
