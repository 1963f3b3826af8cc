"""Kernels in which a block takes a row at a time: layernorm, cross-entropy and the greedy pick."""

import functools
import math
from collections.abc import Callable, Iterator

from minigpt.config import NORM_EPS
from minigpt.kernels.builder import Memory, Value, maximum, minimum
from minigpt.kernels.common import get_rows_and_width, load_token_id
from minigpt.kernels.formulas import sqrt
from minigpt.kernels.gpu import teams
from minigpt.kernels.gpu.kernel import GpuKernel, scalars, select_value
from minigpt.kernels.gpu.teams import Span, across_block, fold

Total = Callable[[Value], Value]  # adds a value up over the threads that share a row


class Rows:
    """A grid of blocks that each share rows like those of x: one block for each row, unless told."""

    def __init__(self, k: GpuKernel, x: Memory, blocks: int | None = None) -> None:
        self.k = k
        self.count, self.width = get_rows_and_width(x)
        self.lanes = teams.lanes_for(self.width, x.dtype)
        self.block = k.declare_grid(blocks or self.count, teams.threads_for(k, self.width // self.lanes))
        self.first = self.block * self.width

    def spans(self) -> list[Span]:
        return teams.spans(self.k.thread, self.k.threads, self.width, self.lanes)

    def sweep(self, unroll: int = 8) -> Iterator[list[Span]]:
        return teams.sweep(self.k.thread, self.k.threads, self.width, self.lanes, unroll)


def _units(spans: list[Span], row: Memory, total: Total) -> tuple[list[Value], Value]:
    """The row at mean 0 and variance 1, and the scale that took it there."""
    values, share = [span.load(row) for span in spans], 1 / row.shape[-1]
    mean = total(fold(values)) * share
    centred = [select_value(span.valid, x - mean, 0.0) for span, x in zip(spans, values, strict=True)]
    scale = 1 / sqrt(total(fold(x * x for x in centred)) * share + NORM_EPS)
    return [x * scale for x in centred], scale


def normalised(
    spans: list[Span], row: Memory, gain: Memory, bias: Memory | None, total: Total
) -> list[Value]:
    """A thread's part of a row's layernorm."""
    gains, biases = [span.load(gain) for span in spans], [span.load(bias) if bias else 0 for span in spans]
    units, _ = _units(spans, row, total)
    return [unit * g + b for unit, g, b in zip(units, gains, biases, strict=True)]


def layernorm(k: GpuKernel, out: Memory, x: Memory, gain: Memory, bias: Memory | None) -> None:
    rows = Rows(k, x)
    k.flops, spans = 7 * rows.count * rows.width, rows.spans()
    values = normalised(spans, x + rows.first, gain, bias, functools.partial(across_block, k))
    for span, y in zip(spans, values, strict=True):
        span.store(out + rows.first, y)


def layernorm_gradient(
    k: GpuKernel, out: Memory, gain_parts: Memory, d: Memory, x: Memory, gain: Memory
) -> None:
    """Each block leaves its rows' part of the gain's gradient in a row of `gain_parts`."""
    rows = Rows(k, x, blocks := gain_parts.shape[0])
    k.flops, spans = 17 * rows.count * rows.width, rows.spans()
    gains, parts = [span.load(gain) for span in spans], [k.create_variable(0.0, rows.lanes) for _ in spans]
    for turn in k.emit_loop((rows.count + blocks - 1 - rows.block) // blocks):
        first = (turn * blocks + rows.block) * rows.width
        d_outs = [span.load(d + first) for span in spans]
        units, scale = _units(spans, x + first, functools.partial(across_block, k))
        d_units = [d_out * g for d_out, g in zip(d_outs, gains, strict=True)]
        along = fold(d_unit * unit for d_unit, unit in zip(d_units, units, strict=True))
        shift, tilt = scalars(across_block(k, k.stack([fold(d_units), along])) * (1 / rows.width))
        for span, part, d_out, d_unit, unit in zip(spans, parts, d_outs, d_units, units, strict=True):
            part.add(d_out * unit)
            span.store(out + first, (d_unit - shift - unit * tilt) * scale)
    for span, part in zip(spans, parts, strict=True):
        span.store(gain_parts + rows.first, part.get())


def cross_entropy(k: GpuKernel, out: Memory, softmax: Memory, logits: Memory, targets: Memory) -> None:
    """`softmax` gets each row's largest logit and the reciprocal of its sum, for the backward pass."""
    rows = Rows(k, logits)
    k.flops, scores = 4 * rows.count * rows.width, logits + rows.first
    top, odds = k.create_variable(teams.LOWEST), k.create_variable(0.0)
    for spans in rows.sweep():  # once: the rows in progress are together too large for the cache
        values, before = [span.load(scores, -math.inf) for span in spans], top.get()
        top.set(now := maximum(before, fold(values, maximum)))
        odds.set(odds.get() * teams.exp(before - now) + fold(teams.exp(x - now) for x in values))
    largest = across_block(k, top.get(), maximum)
    total = across_block(k, odds.get() * teams.exp(top.get() - largest))
    with k.when(k.thread < 1):
        softmax.store(rows.block * 2, k.stack([largest, 1 / total]))
        right = scores.load(load_token_id(targets, rows.block, rows.width))
        out.store(rows.block, teams.log2(total) * math.log(2) + (largest - right))


def _indices(k: GpuKernel, span: Span) -> Value:
    return k.stack([span.at + lane for lane in range(span.lanes)])


def cross_entropy_gradient(
    k: GpuKernel, out: Memory, d: Memory, softmax: Memory, logits: Memory, targets: Memory
) -> None:
    rows = Rows(k, logits)
    k.flops = 3 * rows.count * rows.width
    top, reciprocal = scalars(softmax.load(rows.block * 2, 2))
    d_loss, target = d.load(rows.block), load_token_id(targets, rows.block, rows.width)
    for spans in rows.sweep():
        for span, x in [(span, span.load(logits + rows.first)) for span in spans]:
            share = teams.exp(x - top) * reciprocal
            span.store(out + rows.first, _indices(k, span).equals(target).where(share - 1, share) * d_loss)


def pick(k: GpuKernel, picked: Memory, last: Memory, logits: Memory, position: Memory) -> None:
    """Put each row's first largest logit in `last`, and in `picked` at the position."""
    rows = Rows(k, logits)
    k.flops = 2 * rows.count * rows.width
    picked.declare_access_count(written=rows.count)
    top, place = k.create_variable(-math.inf), k.create_variable(0)
    for spans in rows.sweep(unroll=32 // rows.lanes):
        best, index = top.get(), place.get()
        for span in spans:
            values = scalars(span.load(logits + rows.first, -math.inf))
            for x, at in zip(values, scalars(_indices(k, span)), strict=True):
                best, index = maximum(best, x), (x > best).where(at, index)
        top.set(best)
        place.set(index)
    behind = top.get() < across_block(k, top.get(), maximum)
    token = across_block(k, behind.where(rows.width, place.get()), minimum)
    column = position.load()
    with k.when((k.thread < 1) & (column < picked.shape[1])):
        last.store(rows.block, token)
        picked.store(rows.block * picked.shape[1] + column, token)
