"""Kernels that only move and add: the embedding, sums of columns, and the optimizer's."""

import math

from tinygrad import dtypes

from minigpt.config import AdamWConfig
from minigpt.kernels import formulas
from minigpt.kernels.builder import Memory, minimum
from minigpt.kernels.common import count_embed_gradient, get_embedding_rows, get_rows_and_width, load_token_id
from minigpt.kernels.gpu import intrinsics, teams
from minigpt.kernels.gpu.kernel import WARP, GpuKernel, inside
from minigpt.kernels.gpu.rows import Rows
from minigpt.kernels.gpu.teams import Span
from minigpt.tinygrad_adapter.codegen import ceildiv


def embed(
    k: GpuKernel, out: Memory, ids: Memory, tokens: Memory, positions: Memory, start: Memory | None
) -> None:
    rows = Rows(k, out)
    k.flops = rows.count * rows.width
    token, place = get_embedding_rows(rows.block, ids, tokens, positions, start)
    for spans in rows.sweep():
        for span in spans:
            span.store(out + rows.first, span.load(token) + span.load(place))


def embed_gradient(k: GpuKernel, out: Memory, d: Memory, ids: Memory | None, onto: bool) -> None:
    """Add each row of `d` to its token's row, or with no ids, its position's.

    A warp owns a patch of `out` and searches all the ids for it, so the sums need no atomics and never vary.
    With `onto`, the sums start from what `out` holds.
    """
    (entries, dim), (rows, _) = out.shape, get_rows_and_width(d)
    count_embed_gradient(k, out, d, ids, onto)
    lanes = teams.lanes_for(dim, out.dtype)
    across = ceildiv(dim, WARP * lanes)
    owned = ceildiv(entries * across, 32 * k.gpu.busy_blocks)
    block = k.declare_grid(ceildiv(entries, owned) * across, WARP)
    first, column = block // across * owned, (block % across * WARP + k.lane) * lanes
    has_column = inside(column, dim, WARP * lanes)
    for entry in k.emit_loop(0 if onto else minimum(entries - first, owned)):
        Span(column, lanes, has_column).store(out + (first + entry) * dim, 0.0)
    for turn in k.emit_loop(ceildiv(rows, WARP)):
        row = turn * WARP + k.lane
        entry = load_token_id(ids, minimum(row, rows - 1), entries) if ids else row % d.shape[1]
        ours = (row < rows) & (entry > first - 1) & (entry < first + owned)
        waiting = k.create_variable(ours.where(k.lane, WARP))
        for _ in k.emit_loop(teams.across_warp(k, ours.cast(dtypes.int))):
            lane = teams.across_warp(k, waiting.get(), minimum)
            waiting.set(lane.equals(k.lane).where(WARP, waiting.get()))
            total = out + intrinsics.shuffle_warp(k, entry, lane) * dim
            with k.when(has_column):
                total.store(
                    column, total.load(column, lanes) + d.load((turn * WARP + lane) * dim + column, lanes)
                )


def column_sums(k: GpuKernel, out: Memory, x: Memory) -> None:
    """A block takes a strip of columns as wide as one of memory's sectors."""
    rows, width = get_rows_and_width(x)
    k.flops, lanes = rows * width, teams.lanes_for(width, x.dtype)
    across = 32 // (lanes * x.dtype.itemsize)
    block = k.declare_grid(ceildiv(width, across * lanes), teams.threads_for(k, rows * across))
    column = (block * across + k.thread % across) * lanes
    strip, total = x + minimum(column, width - lanes), k.create_variable(0.0, lanes)
    for spans in teams.sweep(k.thread // across, k.threads // across, rows, 1):
        total.add(sum(Span(row.at * width, lanes, row.valid).load(strip) for row in spans))
    sums = teams.across_block(k, total.get(), apart=across)
    Span(column, lanes, (k.thread < across) & (column < width)).store(out, sums)


def gradient_operand(k: GpuKernel, out: Memory, d: Memory, gelu_derivative: Memory | None) -> None:
    """`d` times the GELU's derivative, in the dtype of `out`, with zeros to pad its rows."""
    rows = Rows(k, d)
    k.flops, padding = rows.count * rows.width, out.shape[-1] - rows.width
    row = out + rows.block * out.shape[-1]
    for spans in rows.sweep():
        values = [
            span.load(d + rows.first) * (span.load(gelu_derivative + rows.first) if gelu_derivative else 1)
            for span in spans
        ]
        for span, value in zip(spans, values, strict=True):
            span.store(row, value)
    for span in teams.spans(k.thread, k.threads, padding, 1, rows.width):
        span.store(row, 0.0)


def adamw(
    k: GpuKernel,
    weight: Memory,
    gradient: Memory,
    mean: Memory,
    square: Memory,
    factors: Memory,
    adam: AdamWConfig,
) -> None:
    size = math.prod(weight.shape)
    k.flops, lanes, threads = 16 * size, teams.lanes_for(size, weight.dtype), k.gpu.threads
    at = (k.declare_grid(ceildiv(size, threads * lanes), threads) * threads + k.thread) * lanes
    with k.when(inside(at, size, threads * lanes)):
        formulas.adamw(adam, weight, gradient, mean, square, factors, at, lanes)


def squared_norm(k: GpuKernel, parts: Memory, x: Memory, first: int, count: int) -> None:
    """Fill `count` of `parts`, from `first`, with numbers that add up to the sum of x's squares."""
    size, threads = math.prod(x.shape), k.gpu.threads
    k.flops, block, squares = 2 * size, k.declare_grid(count, threads), k.create_variable(0.0)
    parts.declare_access_count(written=count)
    for spans in teams.sweep(
        block * threads + k.thread, count * threads, size, teams.lanes_for(size, x.dtype)
    ):
        squares.add(teams.fold(value * value for value in [span.load(x) for span in spans]))
    Span(first + block, 1, k.thread < 1).store(parts, teams.across_block(k, squares.get()))
