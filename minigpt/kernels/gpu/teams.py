"""How threads share a row: which elements each one takes, and how their results are combined."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from minigpt.kernels.builder import Int, Memory, Value
from minigpt.kernels.gpu import intrinsics
from minigpt.kernels.gpu.kernel import VECTOR_BYTES, WARP, Condition, GpuKernel, scalars, select_value
from minigpt.tinygrad_adapter.codegen import DType, Ops, ceildiv, round_up

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # starts a running maximum; −∞ would give NaN when subtracted from itself
Combine = Callable[[Value, Value], Value]


def exp2(x: Value) -> Value:
    return x.k.alu(Ops.EXP2, x)


def exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def log2(x: Value) -> Value:
    return x.k.alu(Ops.LOG2, x)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def lanes_for(width: int, dtype: DType) -> int:
    """The longest vector at which every row of that width is aligned."""
    return math.gcd(width, VECTOR_BYTES // dtype.itemsize)


def threads_for(k: GpuKernel, vectors: int) -> int:
    """A block in which each thread takes about four of the vectors."""
    return min(k.gpu.threads, round_up(ceildiv(vectors, 4), WARP))


@dataclass(frozen=True)
class Span:
    """One thread's vector of a row. If it is not `valid`, it lies past the row's end."""

    at: Int
    lanes: int
    valid: Condition

    def load(self, row: Memory, fill: float = 0.0) -> Value:
        # With no branch, so that the loads of several spans are in flight together.
        return select_value(self.valid, row.load(select_value(self.valid, self.at, 0), self.lanes), fill)

    def store(self, row: Memory, value: Value | float) -> None:
        with row.k.when(self.valid):
            row.store(self.at, value, self.lanes)


def spans(member: Value, team: int, width: int, lanes: int, first: Int = 0) -> list[Span]:
    """A member's part of `width` elements from `first`. Neighbours in the team take neighbouring vectors."""
    return [
        Span(
            member * lanes + start + first,
            lanes,
            start + team * lanes <= width or member * lanes < width - start,
        )
        for start in range(0, width, team * lanes)
    ]


def sweep(member: Value, team: int, width: int, lanes: int, unroll: int = 8) -> Iterator[list[Span]]:
    """The same for a row of any length, at most `unroll` spans at a time."""
    stride = team * lanes * unroll
    for turn in member.k.emit_loop(width // stride):
        yield spans(member, team, stride, lanes, turn * stride)
    if rest := width % stride:
        yield spans(member, team, rest, lanes, width - rest)


def fold(vectors: Iterable[Value], combine: Combine = operator.add) -> Value:
    """Combine every lane of vectors of one length."""
    return functools.reduce(combine, scalars(functools.reduce(combine, vectors)))


def across_lanes(k: GpuKernel, value: Value, bits: Sequence[int], combine: Combine = operator.add) -> Value:
    """Combine the values of the lanes that differ only in those bits. Each of them gets the result."""
    for bit in bits:
        value = combine(value, intrinsics.shuffle_warp(k, value, k.lane ^ bit))
    return value


def bits_between(low: int, high: int) -> list[int]:
    return [bit for bit in (1, 2, 4, 8, 16) if low <= bit < high]


def across_warp(k: GpuKernel, value: Value, combine: Combine = operator.add) -> Value:
    return across_lanes(k, value, bits_between(1, WARP), combine)


def across_block(k: GpuKernel, value: Value, combine: Combine = operator.add, apart: int = 1) -> Value:
    """Combine the values of the threads that are a multiple of `apart` apart. Each gets the result."""
    value = across_lanes(k, value, bits_between(apart, WARP), combine)
    if (warps := k.threads // WARP) == 1:
        return value
    each = apart * value.lanes
    board = k.allocate_shared(warps * each, value.dtype) + k.lane % apart * value.lanes
    with k.when(k.lane < apart):
        board.store(k.warp * each, value)
    k.emit_barrier()
    posted = [board.load(warp * each, value.lanes) for warp in range(warps)]
    k.emit_barrier()  # a loop may come round and post again
    return functools.reduce(combine, posted)
