"""Causal attention and its gradient. As in FlashAttention, no seq × seq matrix is stored.

Scores are computed transposed, with a row for each key and a lane for each query. The softmax then needs
no sum across lanes. Rows past a sequence's end repeat its last one, and are masked.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from minigpt.kernels.builder import Int, Memory, Value, maximum, minimum
from minigpt.kernels.cpu import simd
from minigpt.kernels.cpu.simd import cast_index_to_float, iterate_vectors
from minigpt.kernels.cpu.target import CpuKernel
from minigpt.tinygrad_adapter.codegen import ceildiv, round_up

BLOCK = 64  # queries, and keys, at a time


@dataclass
class HeadRows:
    """One head's rows of Q, K, V or an output."""

    first: Memory
    stride: int
    count: Int

    def __getitem__(self, row: Int) -> Memory:
        return self.first + minimum(row, self.count - 1) * self.stride


def get_head_rows(x: Memory, task: Int, heads: int, head_dim: int) -> list[HeadRows]:
    """A (batch, head) pair's rows in x, which is (batch, seq, parts · dim): Q, K and V, or just one."""
    _, seq, stride = x.shape
    first = x + (task // heads * (seq * stride) + task % heads * head_dim)
    return [HeadRows(first + part, stride, seq) for part in range(0, stride, heads * head_dim)]


class _Blocks:
    """FP32 copies of blocks on the stack, and their products. A row is padded with zeros to whole panels."""

    def __init__(self, k: CpuKernel, head_dim: int) -> None:
        self.k, self.head_dim, self.lanes = k, head_dim, k.cpu.lanes
        self.panel = k.cpu.lanes * k.cpu.vectors
        self.height = 8 if k.cpu.rows > 8 else 4  # of a tile; it divides the panel
        self.width = round_up(head_dim, self.panel)
        self.columns = range(0, self.panel, self.lanes)

    def create_zeros(self, size: int) -> Memory:
        return simd.fill_zeros(self.k, self.k.allocate_scratch(size), size)

    def copy_block(self, source: HeadRows, first: Int, scale: float = 1) -> Memory:
        block = self.k.allocate_scratch(BLOCK * self.width)
        for row in self.k.emit_loop(BLOCK):
            if self.width > self.head_dim:
                for column in self.columns:
                    block.store((row + 1) * self.width - self.panel + column, 0.0, self.lanes)
            row_vector = source[first + row]
            for offset, lanes in iterate_vectors(self.k, self.head_dim):
                block.store(row * self.width + offset, row_vector.load(offset, lanes) * scale)
        return block

    def write_back(self, target: HeadRows, first: Int, block: Memory, scale: float = 1) -> None:
        for row in self.k.emit_loop(minimum(target.count - first, BLOCK)):
            row_vector = target[first + row]
            for offset, lanes in iterate_vectors(self.k, self.head_dim):
                row_vector.store(offset, block.load(row * self.width + offset, lanes) * scale)

    def transpose_block(self, block: Memory, rows: int, columns: int) -> Memory:
        transposed, lanes = self.k.allocate_scratch(rows * columns), self.lanes
        for i in self.k.emit_loop(rows // lanes):
            for j in self.k.emit_loop(columns // lanes):
                square = [block.load((i * lanes + row) * columns + j * lanes, lanes) for row in range(lanes)]
                for row, row_vector in enumerate(simd.transpose_square(square)):
                    transposed.store((j * lanes + row) * rows + i * lanes, row_vector)
        return transposed

    def multiply_tile(
        self,
        left: Memory,
        strides: tuple[int, int],
        right: Memory,
        stride: int,
        depth: Int,
        sums: list | None = None,
    ) -> Iterator[tuple[int, int, Value]]:
        """A tile's cells, as (row, column, vector). `strides` are those of the left side's rows and steps."""
        tile = simd.add_outer_products(
            self.k,
            sums or [[0.0] * len(self.columns)] * self.height,
            self.lanes,
            depth,
            lambda row, step: left.load(row * strides[0] + step * strides[1]),
            lambda step: right + step * stride,
        )
        return ((i, j * self.lanes, y) for i, row_vector in enumerate(tile) for j, y in enumerate(row_vector))

    def add_product(
        self, out: Memory, left: Memory, strides: tuple[int, int], right: Memory, depth: Int
    ) -> None:
        """Add to a tile's worth of whole rows of `out`."""
        for panel in self.k.emit_loop(self.width // self.panel):
            offset = out + panel * self.panel
            sums = [
                [offset.load(i * self.width + j, self.lanes) for j in self.columns]
                for i in range(self.height)
            ]
            for i, j, y in self.multiply_tile(
                left, strides, right + panel * self.panel, self.width, depth, sums
            ):
                offset.store(i * self.width + j, y)

    def multiply_by_queries(
        self, rows: Memory, key: Int, transposed: Memory
    ) -> Iterator[tuple[int, int, Value]]:
        return self.multiply_tile(rows + key * self.width, (self.width, 1), transposed, BLOCK, self.head_dim)

    def get_indices(self, first: Int) -> Value:
        return simd.get_lane_indices(self.k, self.lanes) + cast_index_to_float(self.k, first)


def attention(k: CpuKernel, out: Memory, softmax: Memory | None, qkv: Memory, heads: int) -> None:
    """`softmax` gets each query's largest score and the reciprocal of its sum, for the backward pass."""
    batch, seq, dim = out.shape
    k.flops = 2 * batch * seq * (seq + 1) * dim
    pair, first = _get_pair_and_block(k, batch * heads, seq)
    (output,), (queries, keys, values) = (get_head_rows(x, pair, heads, dim // heads) for x in (out, qkv))
    statistics = softmax and softmax + (pair * softmax.shape[1] + first) * 2
    attend_block(k, output, statistics, queries, keys, values, dim // heads, first, 0)


def _get_pair_and_block(k: CpuKernel, pairs: int, seq: int) -> tuple[Int, Int]:
    """A task's (batch, head) pair and first query. Late queries see most keys, so they go first."""
    blocks = ceildiv(seq, BLOCK)
    task = k.declare_tasks(pairs * blocks)
    return task % pairs, (blocks - 1 - task // pairs) * BLOCK


def attend_block(
    k: CpuKernel,
    out: HeadRows,
    softmax: Memory | None,
    queries: HeadRows,
    keys: HeadRows,
    values: HeadRows,
    head_dim: int,
    first: Int,
    start: Int,
) -> None:
    """One block of queries, from `first`. Query 0 is at position `start` among the keys."""
    b = _Blocks(k, head_dim)
    lanes, panel = b.lanes, b.panel
    transposed = b.transpose_block(b.copy_block(queries, first, head_dim**-0.5), BLOCK, b.width)
    output, totals, running_maxima, weights = (
        b.create_zeros(b.width * BLOCK),
        b.create_zeros(BLOCK),
        k.allocate_scratch(BLOCK),
        k.allocate_scratch(BLOCK * panel),
    )
    for offset, _ in iterate_vectors(k, BLOCK):
        running_maxima.store(offset, -math.inf, lanes)
    count = minimum(queries.count - first, BLOCK)
    for block in k.emit_loop((start + first + count + (BLOCK - 1)) // BLOCK):
        key_block, value_block = b.copy_block(keys, block * BLOCK), b.copy_block(values, block * BLOCK)
        for query in (index * panel for index in k.emit_loop((count + (panel - 1)) // panel)):
            last_visible = start + first + query - block * BLOCK  # to the panel's first query
            visible_count = minimum(maximum(last_visible + panel, 0), BLOCK)
            limits = [b.get_indices(last_visible + j) for j in b.columns]
            old_maxima = [running_maxima.load(query + j, lanes) for j in b.columns]
            new_maxima = [k.create_variable(running_max) for running_max in old_maxima]
            for key in (
                index * b.height for index in k.emit_loop((visible_count + (b.height - 1)) // b.height)
            ):
                for i, j, score in b.multiply_by_queries(key_block, key, transposed + query):
                    score = (limits[j // lanes] < cast_index_to_float(k, key + i)).where(-math.inf, score)
                    new_maxima[j // lanes].set(maximum(new_maxima[j // lanes].get(), score))
                    weights.store((key + i) * panel + j, score)
            rescale_factors = [
                simd.exp(old - new.get()) for old, new in zip(old_maxima, new_maxima, strict=True)
            ]
            sums = [
                k.create_variable(totals.load(query + j, lanes) * rescale_factors[j // lanes])
                for j in b.columns
            ]
            for key in k.emit_loop(visible_count):
                for j, running_max, total in zip(b.columns, new_maxima, sums, strict=True):
                    weights.store(
                        key * panel + j,
                        exp_scores := simd.exp(weights.load(key * panel + j, lanes) - running_max.get()),
                    )
                    total.add(exp_scores)
            for j, running_max, total in zip(b.columns, new_maxima, sums, strict=True):
                running_maxima.store(query + j, running_max.get())
                totals.store(query + j, total.get())
            for row in (index * b.height for index in k.emit_loop(ceildiv(head_dim, b.height))):
                offset = output + (row * BLOCK + query)
                rescaled = [
                    [offset.load(i * BLOCK + j, lanes) * rescale_factors[j // lanes] for j in b.columns]
                    for i in range(b.height)
                ]
                for i, j, y in b.multiply_tile(
                    value_block + row, (1, b.width), weights, panel, visible_count, rescaled
                ):
                    offset.store(i * BLOCK + j, y)
    for query in (index * lanes for index in k.emit_loop((count + (lanes - 1)) // lanes)):
        reciprocal = 1 / totals.load(query, lanes)
        if softmax:
            softmax.store(query, running_maxima.load(query, lanes))
            softmax.store(BLOCK + query, reciprocal)
        for row in k.emit_loop(head_dim):
            output.store(row * BLOCK + query, output.load(row * BLOCK + query, lanes) * reciprocal)
    b.write_back(out, first, b.transpose_block(output, b.width, BLOCK))


def attention_gradient(
    k: CpuKernel,
    out: Memory,
    sums: Memory,
    d: Memory,
    output: Memory,
    softmax: Memory,
    qkv: Memory,
    heads: int,
) -> None:
    """A task is a (batch, head) pair. `sums` is its FP32 workspace for the queries' gradient."""
    batch, seq, dim = d.shape
    head_dim, blocks = dim // heads, ceildiv(seq, BLOCK)
    k.flops = 5 * batch * seq * (seq + 1) * dim
    b, pair, scale = _Blocks(k, head_dim), k.declare_tasks(batch * heads), head_dim**-0.5
    (d_queries, d_keys, d_values), (queries, keys, values), (d_out,), (forward_out,) = (
        get_head_rows(x, pair, heads, head_dim) for x in (out, qkv, d, output)
    )
    query_sums = simd.fill_zeros(k, sums + pair * (blocks * BLOCK * b.width), blocks * BLOCK * b.width)
    for block in k.emit_loop(blocks):
        first_key = block * BLOCK
        key_block, value_block = b.copy_block(keys, first_key), b.copy_block(values, first_key)
        key_sums, value_sums = b.create_zeros(BLOCK * b.width), b.create_zeros(BLOCK * b.width)
        for query_block_index in k.emit_loop(blocks - block):
            first, query_offset = first_key + query_block_index * BLOCK, query_block_index * BLOCK
            query_block, d_block = b.copy_block(queries, first, scale), b.copy_block(d_out, first)
            count = (minimum(seq - first, BLOCK) + (b.panel - 1)) // b.panel * b.panel
            statistics = softmax + (pair * softmax.shape[1] + first) * 2
            output_grad_dots = _compute_row_dots(b, d_block, forward_out, first)
            weights, d_scores = _compute_score_gradients(
                b,
                query_block,
                key_block,
                value_block,
                d_block,
                output_grad_dots,
                statistics,
                query_offset,
                minimum(seq - first, BLOCK),
            )
            for key in (
                index * b.height for index in k.emit_loop(minimum(query_offset + count, BLOCK) // b.height)
            ):
                query = maximum(key - query_offset, 0)  # the first that sees this tile
                for total, left, right in ((value_sums, weights, d_block), (key_sums, d_scores, query_block)):
                    corner = left + (key * BLOCK + query)
                    b.add_product(
                        total + key * b.width, corner, (BLOCK, 1), right + query * b.width, count - query
                    )
            for query in (index * b.height for index in k.emit_loop(count // b.height)):
                visible_count = minimum(query_offset + query + b.height, BLOCK)
                b.add_product(
                    query_sums + (first + query) * b.width,
                    d_scores + query,
                    (1, BLOCK),
                    key_block,
                    visible_count,
                )
        b.write_back(d_keys, first_key, key_sums)
        b.write_back(d_values, first_key, value_sums)
        b.write_back(d_queries, first_key, query_sums + first_key * b.width, scale)


def _compute_row_dots(b: _Blocks, block: Memory, rows: HeadRows, first: Int) -> Memory:
    dots = b.k.allocate_scratch(BLOCK)
    for row in b.k.emit_loop(BLOCK):
        dots.store(
            row, simd.compute_dot_products(b.k, [block + row * b.width], [rows[first + row]], b.head_dim)[0]
        )
    return dots


def _compute_score_gradients(
    b: _Blocks,
    queries: Memory,
    keys: Memory,
    values: Memory,
    d: Memory,
    output_grad_dots: Memory,
    softmax: Memory,
    query_offset: Int,
    count: Int,
) -> tuple[Memory, Memory]:
    """Recompute the softmax, and the scores' gradient, for `count` queries at `query_offset`."""
    k, lanes = b.k, b.lanes
    weights, d_scores = k.allocate_scratch(BLOCK * BLOCK), k.allocate_scratch(BLOCK * BLOCK)
    transposed_queries, transposed_d = (
        b.transpose_block(queries, BLOCK, b.width),
        b.transpose_block(d, BLOCK, b.width),
    )
    for query in (index * b.panel for index in k.emit_loop((count + (b.panel - 1)) // b.panel)):
        indices = [b.get_indices(query + j) for j in b.columns]
        limits = [
            (index < cast_index_to_float(k, count)).where(index + cast_index_to_float(k, query_offset), -1.0)
            for index in indices
        ]
        for key in (
            index * b.height
            for index in k.emit_loop(minimum(query_offset + query + b.panel, BLOCK) // b.height)
        ):
            for i, j, score in b.multiply_by_queries(keys, key, transposed_queries + query):
                weight = simd.exp(score - softmax.load(query + j, lanes)) * softmax.load(
                    BLOCK + query + j, lanes
                )
                weights.store(
                    (key + i) * BLOCK + query + j,
                    (limits[j // lanes] < cast_index_to_float(k, key + i)).where(0.0, weight),
                )
            for i, j, d_weight in b.multiply_by_queries(values, key, transposed_d + query):
                offset = (key + i) * BLOCK + query + j
                d_scores.store(
                    offset, weights.load(offset, lanes) * (d_weight - output_grad_dots.load(query + j, lanes))
                )
    return weights, d_scores
