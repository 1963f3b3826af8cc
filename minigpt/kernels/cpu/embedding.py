"""The embedding and its gradient."""

import math

from minigpt.kernels.builder import Memory
from minigpt.kernels.common import (
    count_embed_gradient,
    get_position_row,
    get_rows_and_width,
    get_token_row,
    load_token_id,
)
from minigpt.kernels.cpu.simd import (
    count_tasks,
    iterate_task_rows,
    iterate_vectors,
    partition_range,
)
from minigpt.kernels.cpu.target import CpuKernel


def embed(
    k: CpuKernel, out: Memory, ids: Memory, tokens: Memory, positions: Memory | None, start: Memory | None
) -> None:
    rows, dim = get_rows_and_width(out)
    k.flops = rows * dim
    for row in iterate_task_rows(k, rows, dim):
        token = get_token_row(row, ids, tokens)
        position = positions and get_position_row(row, ids.shape[1], positions, start)
        for index, lanes in iterate_vectors(k, dim):
            value = token.load(index, lanes)
            out.store(row * dim + index, value + position.load(index, lanes) if position else value)


def embed_gradient(k: CpuKernel, out: Memory, d: Memory, ids: Memory | None, onto: bool) -> None:
    """Add each row of `d` to its token's row, or with no ids, its position's.

    Tasks split `out`. With `onto`, the sums start from what it holds.
    """
    (entries, dim), rows = out.shape, math.prod(d.shape[:-1])
    count_embed_gradient(k, out, d, ids, onto)
    tasks = min(count_tasks(entries, dim), 16)  # each reads every id
    first, count = partition_range(k.declare_tasks(tasks), tasks, entries)
    for index, lanes in iterate_vectors(k, 0 if onto else count * dim):
        out.store(first * dim + index, 0.0, lanes)
    for row in k.emit_loop(rows):
        (entry,) = k.coerce_operands([load_token_id(ids, row, entries) if ids else row % d.shape[1]])
        with k.when((entry > first - 1) & (entry < first + count)):
            for index, lanes in iterate_vectors(k, dim):
                out.store(
                    entry * dim + index,
                    out.load(entry * dim + index, lanes) + d.load(row * dim + index, lanes),
                )
