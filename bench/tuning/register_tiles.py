"""The first schedules to try on a CPU: register tiles, ranked by a cost model of the inner loop."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minigpt.schedules import LoopNest, Operation, Schedule, Transform
from minigpt.system import hardware

_SYMBOLIC_SIZE = 100  # assumed for an axis whose size is a variable
_MAX_WINDOW = 5  # a reduction axis this short, such as a convolution's, is unrolled
_FMA_LATENCY = 4  # cycles, at two loads and two multiply-adds a cycle
_HORIZONTAL_SUM_CYCLES = 5
_TILES_PER_FAMILY = 6
_RANK_PENALTY = 1.15
_MAX_CYCLE_RATIO = 3  # to the best estimate
_LOWERING_PENALTY = 0.01  # for each copy of the loop body, since larger tiles take longer to compile


class Simd(NamedTuple):
    lanes: int
    register_count: int


class _Vector(NamedTuple):
    """The axis that fills the SIMD lanes, and how many elements of it an iteration takes."""

    axis: int
    width: int


def detect_simd() -> Simd:
    features = hardware.get_cpu_features()
    if "avx512f" in features:
        return Simd(16, 32)
    return Simd(8, 16) if "avx2" in features else Simd(4, 16 if "sse2" in features else 32)


def list_divisors(size: int, limit: int) -> list[int]:
    return [divisor for divisor in range(2, min(size, limit) + 1) if size % divisor == 0]


def rank_register_tiles(nest: LoopNest, simd: Simd) -> list[Schedule]:
    """Return schedules, the most promising first. Each good vector axis gets an early turn."""
    ranked: list[tuple[float, Schedule]] = []
    for axis in _list_inner_axes(nest):
        tiles = sorted(_enumerate_tiles(nest, simd, axis))[:_TILES_PER_FAMILY]
        ranked += [(cycles * _RANK_PENALTY**rank, schedule) for rank, (cycles, schedule) in enumerate(tiles)]
    ranked.sort()
    return [schedule for cycles, schedule in ranked if cycles <= _MAX_CYCLE_RATIO * ranked[0][0]]


def _list_inner_axes(nest: LoopNest) -> list[int]:
    """Return the output axes, and the reduction axes of the busiest loop."""
    return [
        axis
        for axis in range(len(nest.sizes))
        if axis < nest.output_axis_count or any(strides[axis] for strides in nest.strides)
    ]


def _enumerate_tiles(nest: LoopNest, simd: Simd, vector_axis: int) -> Iterator[tuple[float, Schedule]]:
    splits = [
        (axis, amount)
        for axis in range(nest.output_axis_count)
        for amount in list_divisors(nest.sizes[axis], simd.register_count)
        if axis != vector_axis and len(nest.sizes) > nest.output_axis_count
    ]
    pairs = [
        (first, second)
        for first, second in itertools.combinations(splits, 2)
        if first[0] != second[0] and first[1] * second[1] <= simd.register_count
    ]
    last_axis = _list_inner_axes(nest)[-1]
    has_window = last_axis >= nest.output_axis_count and 0 < nest.sizes[last_axis] <= _MAX_WINDOW
    unrolls = [Transform(Operation.UNROLL, last_axis, nest.sizes[last_axis])] if has_window else []
    for width in (simd.lanes // 2, simd.lanes, 2 * simd.lanes, 4 * simd.lanes):
        for rows in [(), *((split,) for split in splits), *pairs]:
            schedule = (
                *(Transform(Operation.UPCAST, *split) for split in rows),
                *(unroll for unroll in unrolls if unroll.axis != vector_axis),
                Transform(Operation.VECTORIZE, vector_axis, width),
            )
            yield _estimate_cycles(nest, simd, _Vector(vector_axis, width), dict(rows)), schedule


def _estimate_cycles(nest: LoopNest, simd: Simd, vector: _Vector, rows: dict[int, int]) -> float:
    """Return the cycles for each term of the reduction."""
    vector_count = math.ceil(vector.width / simd.lanes)
    row_count = math.prod(rows.values())
    accumulator_count = vector_count * row_count
    load_count = sum(
        math.prod(amount for axis, amount in rows.items() if strides[axis])
        * {0: 1, 1: vector_count}.get(strides[vector.axis], 2 * vector.width)
        for strides in nest.strides
    )
    spill_count = max(0, accumulator_count + vector_count + 2 - simd.register_count)
    cycles = max(accumulator_count / 2, load_count / 2, _FMA_LATENCY) + load_count / 8 + spill_count
    size = nest.sizes[vector.axis] or _SYMBOLIC_SIZE
    if vector.axis >= nest.output_axis_count:
        iteration_count = size // vector.width + size % vector.width  # the remainder is scalar
        total_cycles = cycles * iteration_count + accumulator_count * _HORIZONTAL_SUM_CYCLES
    else:
        total_cycles = cycles * math.ceil(size / vector.width)  # the remainder is masked
    return total_cycles / (size * row_count) * (1 + _LOWERING_PENALTY * row_count)
