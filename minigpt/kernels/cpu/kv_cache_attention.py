"""Attention with a KV cache, (2, batch, kv_heads, context, head_dim), at a position held on the device."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minigpt.kernels.builder import Int, Memory, Value, maximum, minimum
from minigpt.kernels.common import count_cached_attention
from minigpt.kernels.cpu import attention, simd
from minigpt.kernels.cpu.attention import HeadRows, get_head_rows
from minigpt.kernels.cpu.simd import Reduction, get_vector_length, iterate_tiles, iterate_vectors
from minigpt.kernels.cpu.target import CpuKernel
from minigpt.tinygrad_adapter.codegen import ceildiv


def _get_cached_rows(cache: Memory, pair: Int, count: Int) -> list[HeadRows]:
    _, batch, heads, context, head_dim = cache.shape
    return [
        HeadRows(cache + (part * batch * heads + pair) * (context * head_dim), head_dim, count)
        for part in (0, 1)
    ]


def _update_cache(k: CpuKernel, cached_rows: list[HeadRows], new_rows: list[HeadRows], start: Int) -> None:
    """Rows past the cache's end are dropped. The tasks of a group of heads all write the same values."""
    context, head_dim = cached_rows[0].count, cached_rows[0].stride
    for row in k.emit_loop(minimum(context - start, new_rows[0].count)):
        for cached, new in zip(cached_rows, new_rows, strict=True):
            target, source = cached[start + row], new[row]
            for index, lanes in iterate_vectors(k, head_dim):
                target.store(index, source.load(index, lanes))


def _get_new_rows(qkv: Memory, cache: Memory, kv_pair: Int) -> list[HeadRows]:
    """Return the keys and values in `qkv` of one (batch row, cached head) pair."""
    kv_heads, head_dim = cache.shape[2], cache.shape[4]
    _, seq, width = qkv.shape
    keys = qkv + (
        kv_pair // kv_heads * (seq * width) + width + (kv_pair % kv_heads - 2 * kv_heads) * head_dim
    )
    return [HeadRows(keys + part * kv_heads * head_dim, width, seq) for part in (0, 1)]


def cached_attention(k: CpuKernel, out: Memory, cache: Memory, qkv: Memory, position: Memory) -> None:
    _, batch, kv_heads, context, head_dim = cache.shape
    seq, heads = qkv.shape[1], out.shape[2] // head_dim
    count_cached_attention(k, cache, qkv)
    pair, start = k.declare_tasks(batch * heads), position.load()
    kv_pair = pair // (heads // kv_heads)
    _update_cache(k, _get_cached_rows(cache, kv_pair, context), _get_new_rows(qkv, cache, kv_pair), start)
    output, queries = (get_head_rows(x, pair, heads, head_dim)[0] for x in (out, qkv))
    keys, values = _get_cached_rows(cache, kv_pair, minimum(start + seq, context))
    if seq == 1:
        (softmax,) = _compute_softmaxes(k, [queries.first], keys, context)
        reciprocal = 1 / softmax.exp_sum
        for _, column, total in _iterate_weighted_sums(k, [softmax], values):
            output.first.store(column, total * reciprocal)
        return
    for block in k.emit_loop(ceildiv(seq, attention.BLOCK)):
        attention.attend_block(
            k, output, None, queries, keys, values, head_dim, block * attention.BLOCK, start
        )


def grouped_attention(k: CpuKernel, partials: Memory, cache: Memory, qkv: Memory, position: Memory) -> None:
    """One position's grouped queries. A task reads one split of a cached head, once for its whole group.

    `partials` is (batch · heads, splits, head_dim + 2): the weighted sum, `max_score` and `exp_sum`.
    """
    _, batch, kv_heads, context, head_dim = cache.shape
    query_count, split_count, partial_size = partials.shape
    heads = query_count // batch
    group_size = heads // kv_heads
    count_cached_attention(k, cache, qkv)
    task, start = k.declare_tasks(batch * kv_heads * split_count), position.load()
    kv_pair, split = task // split_count, task % split_count
    cached_rows = _get_cached_rows(cache, kv_pair, context)
    with k.when(k.coerce_operands([split])[0].equals(split_count - 1)):  # the split with the new position
        _update_cache(k, cached_rows, _get_new_rows(qkv, cache, kv_pair), start)
    first, end = (minimum(start + 1, context) * index // split_count for index in (split, split + 1))
    keys, values = (HeadRows(rows.first + first * head_dim, head_dim, end - first) for rows in cached_rows)
    pairs = [kv_pair * group_size + member for member in range(group_size)]
    queries = [get_head_rows(qkv, pair, heads, head_dim)[0].first for pair in pairs]
    outputs = [partials + (pair * split_count + split) * partial_size for pair in pairs]
    softmaxes = _compute_softmaxes(k, queries, keys, ceildiv(context, split_count))
    for output, softmax in zip(outputs, softmaxes, strict=True):
        output.store(head_dim, softmax.max_score)
        output.store(head_dim + 1, softmax.exp_sum)
    for member, column, total in _iterate_weighted_sums(k, softmaxes, values):
        outputs[member].store(column, total)


def merge_splits(k: CpuKernel, out: Memory, partials: Memory) -> None:
    """Combine the partials of `grouped_attention`. An empty split has a `max_score` of −∞, so no weight."""
    query_count, split_count, partial_size = partials.shape
    head_dim = partial_size - 2
    k.flops = 2 * query_count * split_count * head_dim
    for row in simd.iterate_task_rows(k, query_count, split_count * head_dim):
        splits = [partials + (row * split_count + split) * partial_size for split in range(split_count)]
        max_score = functools.reduce(maximum, (split.load(head_dim) for split in splits))
        weighted = [(simd.exp(split.load(head_dim) - max_score), split) for split in splits]
        reciprocal = 1 / sum(weight * split.load(head_dim + 1) for weight, split in weighted)
        for column, lanes in iterate_vectors(k, head_dim):
            total = sum(weight * split.load(column, lanes) for weight, split in weighted)
            out.store(row * head_dim + column, total * reciprocal)


class _Softmax(NamedTuple):
    weights: Memory  # exp(score − max_score) for each key
    max_score: Value
    exp_sum: Value


def _compute_softmaxes(
    k: CpuKernel, queries: list[Memory], keys: HeadRows, max_key_count: int
) -> list[_Softmax]:
    head_dim, count = keys.stride, keys.count
    width = min(get_vector_length(k, head_dim), 8)
    states = [
        (k.allocate_scratch(max_key_count + width), k.create_variable(-math.inf, width)) for _ in queries
    ]
    for key in (group * width for group in k.emit_loop((count + (width - 1)) // width)):
        rows = [keys[key + j] for j in range(width)]
        for query, (weights, running_max) in zip(queries, states, strict=True):
            scores = simd.compute_dot_products(k, [query], rows, head_dim)[0] * head_dim**-0.5
            weights.store(key, scores)
            running_max.set(maximum(running_max.get(), scores))
    softmaxes = []
    for weights, running_max in states:
        max_score, exp_sum = simd.reduce_lanes(running_max.get(), maximum), Reduction(k)
        for index, size in iterate_vectors(k, count):
            weights.store(index, weight := simd.exp(weights.load(index, size) - max_score))
            exp_sum.add_value(weight)
        softmaxes.append(_Softmax(weights, max_score, exp_sum.get_result()))
    return softmaxes


def _iterate_weighted_sums(
    k: CpuKernel, softmaxes: list[_Softmax], values: HeadRows
) -> Iterator[tuple[int, Int, Value]]:
    """Yield (query index, column, vector) for the sums of `values` under each query's weights."""
    head_dim = values.stride
    lanes = get_vector_length(k, head_dim)
    vector_count = max(1, min(8, head_dim // lanes, k.cpu.rows * k.cpu.vectors // len(softmaxes)))
    for column in iterate_tiles(k, head_dim, vector_count * lanes):
        sums = simd.add_outer_products(
            k,
            [[0.0] * vector_count] * len(softmaxes),
            lanes,
            values.count,
            lambda member, key: softmaxes[member].weights.load(key),
            lambda key: values.first + (key * head_dim + column),  # noqa: B023
        )
        for member, row in enumerate(sums):
            for j, total in enumerate(row):
                yield member, column + j * lanes, total
