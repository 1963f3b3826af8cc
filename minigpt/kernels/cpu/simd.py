"""Helpers for CPU kernels: loops over vectors, sums across lanes, and tiles of products."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tinygrad import dtypes

from minigpt.kernels.builder import Int, Memory, Value, Variable, maximum, minimum
from minigpt.kernels.cpu.target import CpuKernel
from minigpt.tinygrad_adapter.codegen import ceildiv

ELEMENTS_PER_TASK = 8192  # a few microseconds of work; dispatching a task costs a tenth of one


def get_vector_length(k: CpuKernel, *sizes: int) -> int:
    """The widest vector that fits within each of the sizes."""
    return min(k.cpu.lanes, *(1 << size.bit_length() - 1 for size in sizes))


def iterate_vectors(k: CpuKernel, size: Int) -> Iterator[tuple[Int, int]]:
    """Visit each of `size` elements once, as (index, lanes): whole vectors, then the rest one by one."""
    lanes = k.cpu.lanes
    for vector in k.emit_loop(size // lanes):
        yield vector * lanes, lanes
    for element in k.emit_loop(size % lanes):
        yield size // lanes * lanes + element, 1


def fill_zeros(k: CpuKernel, memory: Memory, size: int) -> Memory:
    for index, lanes in iterate_vectors(k, size):
        memory.store(index, 0.0, lanes)
    return memory


def cast_index_to_float(k: CpuKernel, index: Int) -> Value:
    return k.coerce_operands([index])[0].cast(dtypes.float)


def iterate_tiles(k: CpuKernel, size: Int, step: int) -> Iterator[Int]:
    """The starts of pieces that cover `size`. The last overlaps the one before instead of overhanging."""
    for tile_index in k.emit_loop((size + (step - 1)) // step):
        yield get_tile_start(tile_index, size, step)


def get_tile_start(tile_index: Int, size: Int, step: int) -> Int:
    return (
        tile_index * step
        if type(size) is int and size % step == 0
        else minimum(tile_index * step, size - step)
    )


def partition_range(part: Int, parts: int, size: int) -> tuple[Int, Int]:
    """The start and length of one of nearly equal parts."""
    length, remainder = divmod(size, parts)
    if not remainder:
        return part * length, length
    return part * length + minimum(part, remainder), (part < remainder).where(length + 1, length)


def count_tasks(rows: int, width: int) -> int:
    """It ignores the thread count, so that sums are added in the same order on every machine."""
    return min(rows, ceildiv(rows * width, ELEMENTS_PER_TASK), 256)


def iterate_task_rows(k: CpuKernel, rows: int, width: int) -> Iterator[Int]:
    """Split rows among tasks, and loop over this task's."""
    tasks = count_tasks(rows, width)
    first, count = partition_range(k.declare_tasks(tasks), tasks, rows)
    for row in k.emit_loop(count):
        yield first + row


def shuffle_lanes(a: Value, b: Value, lane_indices: Sequence[int]) -> Value:
    text = f"__builtin_shufflevector({{0}}, {{1}}, {', '.join(map(str, lane_indices))})"
    return a.k.emit_intrinsic(text, a, b, dtype=a.dtype, lanes=len(lane_indices))


def _interleave_lanes(a: Value, b: Value, run_length: int) -> tuple[Value, Value]:
    """Swap a's odd runs of lanes with b's even runs."""
    lanes = a.lanes
    evens = [lane + (lanes - run_length) * (lane // run_length % 2) for lane in range(lanes)]
    return shuffle_lanes(a, b, evens), shuffle_lanes(a, b, [lane_index + run_length for lane_index in evens])


def transpose_square(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square matrix that has one vector per row."""
    rows, run_length = list(rows), 1
    while run_length < len(rows):
        for row in range(len(rows)):
            if not row & run_length:
                rows[row], rows[row + run_length] = _interleave_lanes(
                    rows[row], rows[row + run_length], run_length
                )
        run_length *= 2
    return rows


def reduce_lanes(
    vector: Value, combine: Callable[[Value, Value], Value] = operator.add, down_to: int = 1
) -> Value:
    """Combine a vector's halves, until it has `down_to` lanes."""
    while vector.lanes > down_to:
        half = vector.lanes // 2
        low, high = (
            shuffle_lanes(vector, vector, range(offset, offset + half)) if half > 1 else vector[offset]
            for offset in (0, half)
        )
        vector = combine(low, high)
    return vector


def sum_each_vector(vectors: Sequence[Value]) -> Value:
    """A vector of each vector's sum. Their number is a power of two, up to their width."""
    count, run_length = len(vectors), 1
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, run_length = (
            [operator.add(*_interleave_lanes(a, b, run_length)) for a, b in pairs],
            run_length * 2,
        )
    return reduce_lanes(vectors[0], down_to=count)


class Reduction:
    """A sum, or a maximum, of the vectors and scalars that `iterate_vectors` visits."""

    def __init__(self, k: CpuKernel, is_maximum: bool = False) -> None:
        self.combine: Callable[[Value, Value], Value] = maximum if is_maximum else operator.add
        self.parts = {
            lanes: k.create_variable(-math.inf if is_maximum else 0.0, lanes) for lanes in (k.cpu.lanes, 1)
        }

    def add_value(self, value: Value) -> None:
        self.parts[value.lanes].set(self.combine(self.parts[value.lanes].get(), value))

    def get_result(self) -> Value:
        wide, narrow = (part.get() for part in self.parts.values())
        return self.combine(reduce_lanes(wide, self.combine), narrow)


def add_outer_products(
    k: CpuKernel,
    sums: Sequence[Sequence[Any]],
    lanes: int,
    depth: Int,
    scalar: Callable[[int, Int], Value],
    panel: Callable[[Int], Memory],
    add_product: Callable[[Value, Value, Value], Value] = lambda total, a, b: total + a * b,
) -> list[list[Value]]:
    """A matmul's inner loop: add scalar(row, step) times the vectors at panel(step) to a tile of sums."""
    tile = [[k.create_variable(first, lanes) for first in row] for row in sums]
    for step in k.emit_loop(depth):
        offset = panel(step)
        vectors = [offset.load(column * lanes, lanes) for column in range(len(tile[0]))]
        for row, cells in enumerate(tile):
            factor = scalar(row, step).broadcast_lanes(lanes)
            for cell, vector in zip(cells, vectors, strict=True):
                cell.set(add_product(cell.get(), factor, vector))
    return [[cell.get() for cell in row] for row in tile]


def compute_dot_products(
    k: CpuKernel, left: Sequence[Memory], right: Sequence[Memory], depth: int
) -> list[Value]:
    """For each left row, a vector of its dot products with the right rows."""
    lanes = get_vector_length(k, depth)
    tile: list[list[Variable]] = [[k.create_variable(0.0, lanes) for _ in right] for _ in left]

    def add_products(index: Int, is_unseen: Value | None = None) -> None:
        xs = [row.load(index, lanes) for row in left]
        for column, row in enumerate(right):
            weight = row.load(index, lanes)
            for x, cells in zip(xs, tile, strict=True):
                product = x * weight
                cells[column].add(product if is_unseen is None else is_unseen.where(product, 0.0))

    for vector in k.emit_loop(depth // lanes):
        add_products(vector * lanes)
    if depth % lanes:
        add_products(depth - lanes, get_lane_indices(k, lanes) > lanes - depth % lanes - 0.5)
    return [sum_each_vector([cell.get() for cell in cells]) for cells in tile]


def get_lane_indices(k: CpuKernel, lanes: int) -> Value:
    return k.stack([k.const(float(lane)) for lane in range(lanes)])


def exp(x: Value) -> Value:
    """The relative error is 2e-7. It is exactly 0 below −88, saturates above 88, and propagates NaN."""
    rounding_offset = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, biased, in the low bits
    power = minimum(maximum(x * math.log2(math.e), -127.0), 127.0)
    rounded = power + rounding_offset
    rest = power - (rounded - rounding_offset)
    series: Any = math.log(2) ** 6 / math.factorial(6)
    for degree in reversed(range(6)):
        series = rest * series + math.log(2) ** degree / math.factorial(degree)
    return series * (rounded.bitcast(dtypes.uint) << 23).bitcast(dtypes.float)


def log(x: Value) -> Value:
    """For x of 1 or more, by the series of artanh around the nearest power of two."""
    power = ((x * math.sqrt(2)).bitcast(dtypes.int) >> 23) - 127
    near_one = x * ((127 - power) << 23).bitcast(dtypes.float)
    ratio = (near_one - 1) / (near_one + 1)
    series: Any = 2 / 9
    for degree in (7, 5, 3, 1):
        series = ratio * ratio * series + 2 / degree
    return ratio * series + power.cast(dtypes.float) * math.log(2)
