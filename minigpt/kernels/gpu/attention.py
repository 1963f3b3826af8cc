"""Causal attention that never stores its scores, and its gradient.

A block keeps some rows of one head, 16 for each warp, and walks over the rows that they meet. Forward and for
the queries' gradient it keeps queries; for the other gradients it keeps keys and values. So every result has
one writer, and no sum needs atomics. Scores are in units of log 2.
"""

import math
from collections.abc import Iterator

from minigpt.kernels.builder import Int, Memory, Value, maximum, minimum
from minigpt.kernels.gpu import intrinsics, teams, tiles
from minigpt.kernels.gpu.kernel import WARP, GpuKernel, both, inside, scalars
from minigpt.kernels.gpu.target import Gpu
from minigpt.kernels.gpu.tiles import Matrix, Panel, Sums, Tile
from minigpt.tinygrad_adapter.codegen import DType, ceildiv

WARP_ROWS = 16
SLOTS = 2
WIDEST_HEAD = 128  # the sums for a wider one would not fit in registers


def _padded(head_dim: int) -> int:
    return max(16, teams.power_of_two(head_dim))


def tile_for(gpu: Gpu, head_dim: int, dtype: DType) -> tuple[int, int] | None:
    """How many rows a block keeps and how many it walks over at a step, if any fit."""
    room = gpu.shared_bytes // (2 * _padded(head_dim) * dtype.itemsize) if head_dim <= WIDEST_HEAD else 0
    return next(((kept, run) for kept, run in gpu.attention_tiles if kept + SLOTS * run <= room), None)


class _Block:
    def __init__(self, k: GpuKernel, qkv: Memory, heads: int, products: int, keeps_queries: bool) -> None:
        batch, self.seq, width = qkv.shape
        self.k, self.heads, self.dtype, self.keeps_queries = k, heads, qkv.dtype, keeps_queries
        self.head_dim = width // (3 * heads)
        self.width, self.scale = _padded(self.head_dim), self.head_dim**-0.5
        tile = tile_for(k.gpu, self.head_dim, qkv.dtype)
        assert tile
        self.kept, self.run = tile
        k.flops = products * batch * heads * self.seq * (self.seq + 1) * self.head_dim
        count = ceildiv(self.seq, self.kept)
        block = k.declare_grid(batch * heads * count, self.kept // WARP_ROWS * WARP)
        self.pair, order = block % (batch * heads), block // (batch * heads)
        self.first = (count - 1 - order if keeps_queries else order) * self.kept  # the longest walks first
        self.warp_first = self.first + k.warp * WARP_ROWS
        self.rows, _ = tiles.places(k, tiles.zeros(k, WARP_ROWS, 8), self.warp_first, 0)

    def head_of(self, x: Memory) -> list[Matrix]:
        """This block's head of each of the parts that lie side by side in x."""
        stride, dim = x.shape[-1], self.heads * self.head_dim
        head = x + (self.pair // self.heads * (self.seq * stride) + self.pair % self.heads * self.head_dim)
        return [Matrix(head + part, self.seq, self.head_dim, stride) for part in range(0, stride, dim)]

    def notes(self, x: Memory) -> Memory:
        """A number for each of the head's queries, and for those that pad them to whole blocks."""
        return x + self.pair * x.shape[-1]

    def note(self, x: Memory, values: list[Value]) -> None:
        with self.k.when(intrinsics.fragment_place(self.k)[1] < 1):
            for row, value in zip(self.rows, values, strict=True):
                self.notes(x).store(row, value)

    def keep(self, matrix: Matrix) -> Panel:
        """This warp's rows, from the first step of the walk on."""
        panel = Panel.make(self.k, self.kept, self.width, self.dtype)
        panel.copy_tile(matrix, self.first, 0)
        return panel.slice_from(self.k.warp * WARP_ROWS)

    def walk(self, *matrices: Matrix) -> Iterator[tuple[Int, list[Panel]]]:
        """Each run of rows that some kept row meets: its first row, and a panel for each matrix."""
        start: Int = 0 if self.keeps_queries else self.first
        end = minimum(self.first + self.kept, self.seq) if self.keeps_queries else self.seq
        panels = [Panel.make(self.k, self.run, self.width, self.dtype, SLOTS) for _ in matrices]

        def fetch(step: Int, slot: Int) -> None:
            for panel, matrix in zip(panels, matrices, strict=True):
                panel.slot(slot).copy_tile(matrix, start + step * self.run, 0)

        for step, slot in tiles.pipeline(self.k, (end - start + (self.run - 1)) // self.run, SLOTS, fetch):
            yield start + step * self.run, [panel.slot(slot) for panel in panels]

    def product(self, kept: Panel, walked: Panel) -> Tile:
        return tiles.multiply_tiles(self.k, kept, walked, tiles.zeros(self.k, WARP_ROWS, self.run))

    def scores(self, kept: Panel, walked: Panel, first: Int) -> Tile:
        """−∞ where the key follows the query."""
        products = self.product(kept, walked)
        _, columns = tiles.places(self.k, products, 0, first)
        hidden = [columns > row if self.keeps_queries else columns < row for row in self.rows]
        return [
            mask.where(-math.inf, x * (self.scale * teams.LOG2_E))
            for mask, x in zip(hidden, products, strict=True)
        ]

    def along_row(self, vector: Value, combine: teams.Combine = Value.__add__) -> Value:
        return teams.across_lanes(self.k, teams.fold([vector], combine), intrinsics.row_bits(self.k), combine)

    def sums(self) -> Sums:
        return Sums(self.k, tiles.zeros(self.k, WARP_ROWS, self.width))

    def load(self, matrix: Matrix) -> Tile:
        """The kept rows, straight from memory, in whichever order: a quarter of each row for a thread."""
        lanes = math.gcd(teams.lanes_for(self.head_dim, self.dtype), self.width // 4)
        spans = teams.spans(intrinsics.fragment_place(self.k)[1] // 2, 4, self.head_dim, lanes)
        return [
            self.k.concatenate_lanes(
                [
                    teams.Span(
                        row * matrix.stride + span.at,
                        lanes,
                        both(span.valid, inside(row, self.seq, self.kept)),
                    ).load(matrix.memory)
                    for span in spans
                ]
            )
            for row in self.rows
        ]

    def store(self, matrix: Matrix, tile: Tile) -> None:
        shape, block = (self.seq, self.head_dim), (self.kept, self.width)
        for row, column, value in tiles.elements(self.k, tile, (self.warp_first, 0), shape, block):
            matrix.memory.store(row * matrix.stride + column, value)


def attention(k: GpuKernel, out: Memory, logs: Memory | None, qkv: Memory, heads: int) -> None:
    """`logs` gets the logarithm of each softmax's sum, for the backward pass."""
    block = _Block(k, qkv, heads, products=2, keeps_queries=True)
    q, *keys_and_values = block.head_of(qkv)
    queries, mixed = block.keep(q), block.sums()
    tops, odds = ([k.create_variable(first) for _ in block.rows] for first in (teams.LOWEST, 0.0))
    for first, (keys, values) in block.walk(*keys_and_values):
        shares = []
        for scores, top, total, row in zip(
            block.scores(queries, keys, first), tops, odds, mixed.rows, strict=True
        ):
            before = top.get()
            top.set(now := maximum(before, block.along_row(scores, maximum)))
            shares.append(teams.exp2(scores - now))
            kept = teams.exp2(before - now)
            total.set(total.get() * kept + teams.fold(shares[-1:]))
            row.set(row.get() * kept)
        mixed.add_product(shares, values.T)
    totals = [block.along_row(total.get()) for total in odds]
    block.store(
        block.head_of(out)[0], [row * (1 / total) for row, total in zip(mixed.get(), totals, strict=True)]
    )
    if logs:
        block.note(logs, [top.get() + teams.log2(total) for top, total in zip(tops, totals, strict=True)])


def attention_query_gradient(
    k: GpuKernel, out: Memory, means: Memory, d: Memory, mixed: Memory, logs: Memory, qkv: Memory, heads: int
) -> None:
    """Fills the queries' third of `out`. `means` gets each softmax's mean gradient, for the next kernel."""
    block = _Block(k, qkv, heads, products=3, keeps_queries=True)
    out.declare_access_count(written=math.prod(d.shape))
    (q, *keys_and_values), (d_mixed,) = block.head_of(qkv), block.head_of(d)
    queries, d_rows, sums = block.keep(q), block.keep(d_mixed), block.sums()
    pairs = zip(block.load(d_mixed), block.load(*block.head_of(mixed)), strict=True)
    row_means = [block.along_row(a * b) for a, b in pairs]
    row_logs = [block.notes(logs).load(row) for row in block.rows]
    block.note(means, row_means)
    for first, (keys, values) in block.walk(*keys_and_values):
        rows = zip(
            block.scores(queries, keys, first),
            block.product(d_rows, values),
            row_logs,
            row_means,
            strict=True,
        )
        sums.add_product(
            [teams.exp2(score - log) * (d_share - mean) for score, d_share, log, mean in rows], keys.T
        )
    block.store(block.head_of(out)[0], [row * block.scale for row in sums.get()])


def attention_key_gradient(
    k: GpuKernel, out: Memory, means: Memory, d: Memory, logs: Memory, qkv: Memory, heads: int
) -> None:
    """Fills the keys' and the values' thirds of `out`. Padding adds nothing, since its rows of `d` are 0."""
    block = _Block(k, qkv, heads, products=4, keeps_queries=False)
    out.declare_access_count(written=2 * math.prod(d.shape))
    q, *keys_and_values = block.head_of(qkv)
    keys, values = map(block.keep, keys_and_values)
    d_keys, d_values = block.sums(), block.sums()
    for first, (queries, d_rows) in block.walk(q, *block.head_of(d)):
        scores = block.scores(keys, queries, first)
        columns = scalars(tiles.places(k, scores, 0, first)[1])[::2]
        log, mean = (
            k.concatenate_lanes([block.notes(x).load(column, 2) for column in columns]) for x in (logs, means)
        )
        shares = [teams.exp2(row - log) for row in scores]
        d_values.add_product(shares, d_rows.T)
        rows = zip(shares, block.product(values, d_rows), strict=True)
        d_keys.add_product([share * (d_share - mean) for share, d_share in rows], queries.T)
    _, keys_out, values_out = block.head_of(out)
    block.store(keys_out, [row * block.scale for row in d_keys.get()])
    block.store(values_out, d_values.get())
