"""Attention with a KV cache, (2, batch, heads, context, head_dim), at a position held on the device.

A block takes one query. A few neighbouring threads share each key, and keep a softmax of their own keys.
"""

import math
import operator

from minigpt.kernels.builder import Int, Memory, Value, maximum, minimum
from minigpt.kernels.common import count_cached_attention
from minigpt.kernels.gpu import teams
from minigpt.kernels.gpu.kernel import WARP, GpuKernel, scalars
from minigpt.kernels.gpu.rows import Rows
from minigpt.kernels.gpu.target import Gpu
from minigpt.tinygrad_adapter.codegen import ceildiv

KEYS_IN_FLIGHT = 4


def splits_for(gpu: Gpu, queries: int, context: int) -> int:
    """How many blocks share a query's keys. Merging costs a launch, which a short context can't repay."""
    if context <= 2 * gpu.threads:
        return 1
    return min(ceildiv(context, gpu.threads // 2), ceildiv(gpu.busy_blocks, queries), 16)


class _Softmax:
    """One query's mix of the values seen so far, with scores in units of log 2."""

    def __init__(self, k: GpuKernel, query: Memory, spans: list[teams.Span], team: int, scale: float) -> None:
        self.k, self.spans, self.team = k, spans, team
        self.query = self.load(query) * (scale * teams.LOG2_E)
        self.top, self.odds = k.create_variable(teams.LOWEST), k.create_variable(0.0)
        self.mixed = k.create_variable(0.0, self.query.lanes)

    def load(self, row: Memory) -> Value:
        return self.k.concatenate_lanes([span.load(row) for span in self.spans])

    def accumulate_entries(
        self, keys: Memory, values: Memory, stride: int, rows: list[Value], count: Int
    ) -> None:
        """Those of the rows that are below `count`, which is not 0."""
        k, starts = self.k, [minimum(row, count - 1) * stride for row in rows]
        products = k.stack([teams.fold([self.load(keys + start) * self.query]) for start in starts])
        loaded = [self.load(values + start) for start in starts]
        scores = teams.across_lanes(k, products, teams.bits_between(1, self.team))
        scores, before = (k.stack(rows) < count).where(scores, -math.inf), self.top.get()
        self.top.set(top := maximum(before, teams.fold([scores], maximum)))
        kept, shares = teams.exp2(before - top), teams.exp2(scores - top)
        self.odds.set(self.odds.get() * kept + teams.fold([shares]))
        self.mixed.set(sum(map(operator.mul, loaded, scalars(shares)), self.mixed.get() * kept))

    def of_block(self) -> tuple[Value, Value]:
        """The block's mix, and the logarithm of the sum that it was divided by."""
        k = self.k
        top = teams.across_block(k, self.top.get(), maximum, self.team)
        own = k.concatenate_lanes([self.odds.get(), self.mixed.get()]) * teams.exp2(self.top.get() - top)
        odds, *mixed = scalars(teams.across_block(k, own, apart=self.team))
        odds = maximum(odds, 1.0)  # less only where the block had no keys
        return k.stack(mixed) * (1 / odds), top + teams.log2(odds)


def cached_attention(
    k: GpuKernel, out: Memory, logs: Memory | None, cache: Memory, qkv: Memory, position: Memory
) -> None:
    """Write the new keys and values to the cache, and attend. Rows past the cache's end are dropped.

    With `logs`, (queries, splits), the keys are split and `out` gets each split's mix, for `merge_splits`.
    """
    _, batch, heads, context, head_dim = cache.shape
    seq, dim, splits = qkv.shape[1], heads * head_dim, logs.shape[1] if logs else 1
    count_cached_attention(k, cache, qkv)
    lanes = teams.lanes_for(head_dim, cache.dtype)
    team = min(WARP, teams.power_of_two(head_dim // lanes))
    # The warps' results for a very wide head would not fit in shared memory.
    block = k.declare_grid(batch * seq * heads * splits, k.gpu.threads if head_dim <= 512 else WARP)
    split, head, token = block % splits, block // splits % heads, block // (splits * heads)
    member, group, groups = k.thread % team, k.thread // team, k.threads // team
    spans, start = teams.spans(member, team, head_dim, lanes), position.load()

    new = qkv + (token // seq * (seq * 3 * dim) + head * head_dim)
    own = new + token % seq * (3 * dim)
    keys = cache + (token // seq * heads + head) * (context * head_dim)
    values = keys + batch * heads * context * head_dim
    softmax = _Softmax(k, own, spans, team, head_dim**-0.5)

    # The new rows are read from `qkv`, so no thread reads what another writes.
    with k.when(split < 1):
        for turn in k.emit_loop(1 if seq == 1 else token % seq // groups + 1):
            softmax.accumulate_entries(
                new + dim, new + 2 * dim, 3 * dim, [turn * groups + group], token % seq + 1
            )
    known, run = minimum(start, context), groups * KEYS_IN_FLIGHT
    for turn in k.emit_loop((known + (splits - split) * run - 1) // (splits * run)):
        rows = [(turn * splits + split) * run + i * groups + group for i in range(KEYS_IN_FLIGHT)]
        softmax.accumulate_entries(keys, values, head_dim, rows, known)
    mixed, log = softmax.of_block()

    with k.when(group < 1):
        for i, span in enumerate(spans):
            span.store(out + block * head_dim, k.stack(scalars(mixed)[i * lanes : (i + 1) * lanes]))
        with k.when((split < 1) & ((place := start + token % seq) < context)):
            for span in spans:
                span.store(keys + place * head_dim, span.load(own + dim))
                span.store(values + place * head_dim, span.load(own + 2 * dim))
    if logs:
        teams.Span(block, 1, k.thread < 1).store(logs, log)


def merge_splits(k: GpuKernel, out: Memory, mixes: Memory, logs: Memory) -> None:
    queries, splits = logs.shape
    rows = Rows(k, mixes, queries)
    k.flops, sums = 2 * rows.count * rows.width, logs.load(rows.block * splits, splits)
    shares = teams.exp2(sums - teams.fold([sums], maximum))
    shares = shares * (1 / teams.fold([shares]))
    for span in rows.spans():
        parts = (span.load(mixes + (rows.block * splits + i) * rows.width) * shares[i] for i in range(splits))
        span.store(out + rows.first, sum(parts))
