"""Tiles of matrices: how they reach shared memory, and how a warp multiplies them there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from minigpt.kernels.builder import Int, Memory, Value
from minigpt.kernels.gpu import intrinsics
from minigpt.kernels.gpu.kernel import VECTOR_BYTES, GpuKernel, both, inside, scalars, select_value
from minigpt.tinygrad_adapter.codegen import DType, ceildiv

# A warp's tile in registers: for each 8 rows, a vector of this thread's 2 elements of every 8 columns.
Tile = list[Value]
_BANK_ROW = 8  # vectors in one pass over shared memory's banks


@dataclass(frozen=True)
class Matrix:
    """In a buffer. It must start at a multiple of whatever divides both `columns` and `stride`."""

    memory: Memory
    rows: int
    columns: int
    stride: int


@dataclass(frozen=True)
class Panel:
    """A tile in shared memory, `height` by `width` as stored. Both are powers of two, 16 or more.

    Each row has its vectors in an order of its own, so that a column of eight falls in different banks.
    """

    k: GpuKernel
    memory: Memory
    height: int
    width: int
    transposed: bool = False
    first_column: Int = 0

    @classmethod
    def make(cls, k: GpuKernel, height: int, width: int, dtype: DType, slots: int = 1) -> "Panel":
        return cls(k, k.allocate_shared(slots * height * width, dtype), height, width)

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.memory.dtype.itemsize

    @property
    def T(self) -> "Panel":
        return replace(self, transposed=not self.transposed)

    def slot(self, number: Int) -> "Panel":
        return replace(self, memory=self.memory + number * (self.height * self.width))

    def slice_from(self, row: Int, column: Int = 0) -> "Panel":
        """From there on. Both are multiples of 8, after which the rows' orders repeat."""
        if self.transposed:
            row, column = column, row
        return replace(self, memory=self.memory + row * self.width, first_column=self.first_column + column)

    def _order(self, row: Int) -> Int:
        vectors = min(self.width // self.vector, _BANK_ROW)
        return row // (_BANK_ROW // vectors) % vectors * self.vector

    def get_element_address(self, row: Int, column: Int) -> Memory:
        """An element, by its row and column as stored."""
        return self.memory + (row * self.width + ((self.first_column + column) ^ self._order(row)))

    def get_nearby_address(self, row: int, column: Value) -> Memory:
        """The same for a column below 8. All such addresses are a constant away from one of two."""
        order = self._order(row)
        return self.memory + (row * self.width + (self.first_column ^ (order & ~7))) + (column ^ (order & 7))

    def copy_tile(self, matrix: Matrix, first_row: Int, first_column: Int) -> None:
        """Start to copy one of the tiles that cover a matrix, with zeros past its edges."""
        assert matrix.memory.dtype == self.memory.dtype
        k, aligned = self.k, matrix.columns % self.vector == matrix.stride % self.vector == 0
        lanes = self.vector if aligned else 1
        across = self.width // lanes
        turns = ceildiv(self.height * across, k.threads)
        for turn in range(turns) if aligned else k.emit_loop(turns):
            piece = k.thread + turn * k.threads
            with k.when(inside(piece, self.height * across, k.threads)):
                down, along = piece // across, piece % across * lanes
                row, column = first_row + down, first_column + along
                valid = both(
                    inside(row, matrix.rows, self.height), inside(column, matrix.columns, self.width)
                )
                source = matrix.memory + (
                    select_value(valid, row, 0) * matrix.stride + select_value(valid, column, 0)
                )
                if aligned:
                    intrinsics.copy(k, self.get_element_address(down, along), source, valid)
                else:
                    self.get_element_address(down, along).store(0, select_value(valid, source.load(), 0.0))


def pipeline(
    k: GpuKernel, steps: Int, slots: int, fetch: Callable[[Int, Int], None]
) -> Iterator[tuple[Int, Int]]:
    """Gives each step and the slot that `fetch(step, slot)` filled, while later copies are under way.

    There are at least `slots` − 1 steps. Copies started earlier are complete by the first.
    """
    for step in range(slots - 1):
        fetch(step, step)
        intrinsics.commit_copies(k)
    for step in k.emit_loop(steps):
        # Its barrier also shows that every warp is done with the last step's slot, which is filled next.
        intrinsics.await_copies(k, slots - 2)
        ahead = k.coerce_operands([step + (slots - 1)])[0]
        with k.when(ahead < steps):
            fetch(ahead, ahead % slots)
        intrinsics.commit_copies(k)
        yield step, step % slots


def zeros(k: GpuKernel, rows: int, columns: int) -> Tile:
    return [k.const(0.0).broadcast_lanes(columns // 4)] * (rows // 8)


class Sums:
    """A tile that a loop adds products to."""

    def __init__(self, k: GpuKernel, first: Tile) -> None:
        self.k, self.rows = k, [k.create_variable(row) for row in first]

    def get(self) -> Tile:
        return [row.get() for row in self.rows]

    def set(self, tile: Tile) -> None:
        for row, value in zip(self.rows, tile, strict=True):
            row.set(value)

    def add_product(self, a: Panel | Tile, b: Panel) -> None:
        self.set(multiply_tiles(self.k, a, b, self.get()))


def multiply_tiles(k: GpuKernel, a: Panel | Tile, b: Panel, sums: Tile) -> Tile:
    """sums + a·bᵀ, over all of b's columns, and as many of a's and b's rows as fit `sums`."""
    depth = b.height if b.transposed else b.width
    form = _on_tensor_cores if intrinsics.multiplies_fragments(k, b.memory) else _by_scalars
    return form(k, a, b, sums, depth)


def _pairs(k: GpuKernel, row: Value) -> list[Value]:
    return [k.stack([row[i], row[i + 1]]) for i in range(0, row.lanes, 2)]


def _on_tensor_cores(k: GpuKernel, a: Panel | Tile, b: Panel, sums: Tile, depth: int) -> Tile:
    c = [_pairs(k, row) for row in sums]
    held = [] if isinstance(a, Panel) else [_pairs(k, row.cast(b.memory.dtype)) for row in a]
    for step in range(0, depth // 8, 2):
        lefts = [
            intrinsics.load_fragments(k, a.slice_from(8 * i, 8 * step).get_element_address, a.transposed)
            if isinstance(a, Panel)
            else [row[step : step + 2] for row in held[i : i + 2]]
            for i in range(0, len(c), 2)
        ]
        for j in range(0, len(c[0]), 2):
            right = intrinsics.load_right_fragments(
                k, b.slice_from(8 * j, 8 * step).get_element_address, b.transposed
            )
            for left, upper, lower in zip(lefts, c[::2], c[1::2], strict=True):
                place = slice(j, j + 2)
                upper[place], lower[place] = intrinsics.multiply_fragments(
                    k, left, right, [upper[place], lower[place]]
                )
    return [k.concatenate_lanes(row) for row in c]


def _by_scalars(k: GpuKernel, a: Panel | Tile, b: Panel, sums: Tile, depth: int) -> Tile:
    """Each thread adds outer products to the elements that it would hold on CUDA's tensor cores."""
    totals, held = Sums(k, sums), Sums(k, [] if isinstance(a, Panel) else a)
    for step in k.emit_loop(depth // 8):  # unrolled, attention's gradient would not fit in registers
        pairs = [_pairs(k, row) for row in held.get()]
        left = a.slice_from(0, 8 * step) if isinstance(a, Panel) else [row[0] for row in pairs]
        held.set(
            [k.concatenate_lanes(row[1:] + row[:1]) for row in pairs]
        )  # registers can't be indexed, so they move up
        totals.set(_eight_deep(k, left, b.slice_from(0, 8 * step), totals.get()))
    return totals.get()


def _eight_deep(k: GpuKernel, a: Panel | Tile, b: Panel, sums: Tile) -> Tile:
    row, column = intrinsics.fragment_place(k)
    for step in (0, 4):
        if isinstance(a, Panel):
            lefts = [_four_deep(a.slice_from(8 * i), row, 1, step) for i in range(len(sums))]
        else:
            depths = range(step, step + 4)
            lefts = [
                [intrinsics.shuffle_warp(k, pair[at % 2], row * 4 + at // 2) for at in depths] for pair in a
            ]
        rights = [_four_deep(b.slice_from(8 * j), column, 2, step) for j in range(sums[0].lanes // 2)]
        for i in range(4):
            right = k.concatenate_lanes([pairs[i] for pairs in rights])
            sums = [total + right * left[i] for total, left in zip(sums, lefts, strict=True)]
    return sums


def _four_deep(panel: Panel, row: Value, rows: int, column: int) -> list[Value]:
    """Four columns, each a vector of `rows` elements."""
    if panel.transposed:
        return [panel.get_nearby_address(column + i, row).load(0, rows) for i in range(4)]
    loaded = [panel.get_element_address(row + i, column).load(0, 4) for i in range(rows)]
    return [panel.k.stack([vector[i] for vector in loaded]) for i in range(4)]


def places(k: GpuKernel, tile: Tile, first_row: Int, first_column: Int) -> tuple[list[Value], Value]:
    """Where this thread's elements of a tile lie: a row for each vector, and a column for each lane."""
    row, column = intrinsics.fragment_place(k)
    columns = [column + first_column + (lane // 2 * 8 + lane % 2) for lane in range(tile[0].lanes)]
    return [row + first_row + 8 * i for i in range(len(tile))], k.stack(columns)


def elements(
    k: GpuKernel, tile: Tile, first: tuple[Int, Int], shape: tuple[int, int], block: tuple[int, int]
) -> Iterator[tuple[Value, Value, Value]]:
    """The row, column and value of each piece of a tile that lies in a matrix, which `block`s cover."""
    rows, columns = places(k, tile, *first)
    lanes = 2 - shape[1] % 2
    for row, vector in zip(rows, tile, strict=True):
        with k.when(inside(row, shape[0], block[0])):
            for at in range(0, vector.lanes, lanes):
                with k.when(inside(columns[at], shape[1], block[1])):
                    yield row, columns[at], k.stack(scalars(vector)[at : at + lanes])
