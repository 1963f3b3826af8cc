"""What each comparison found, in sentences."""

import math
from collections import Counter

from bench.analysis import formatting
from bench.analysis.axis_comparisons import BEAM, BF16, FP16, LORA, QUANTIZATION, AxisComparison, Pair
from bench.analysis.estimates import FASTER, SLOWER
from bench.analysis.formatting import (
    classify_speedup,
    format_count,
    format_error,
    format_integer,
    format_range,
    format_speedup,
    get_change_factor,
)
from bench.analysis.merging import Row, group_by

BUSY_NOTE = (
    "busy: other programs kept it waiting for a core, so its time is too high; "
    "both sides of a ratio share that load."
)


def summarize_costs(comparison: AxisComparison, pairs: list[Pair]) -> list[str]:
    """What a comparison changes besides the time."""
    if comparison is BEAM:
        return _summarize_break_even(pairs)
    return (
        _summarize_memory_and_error(comparison, pairs)
        if comparison in (FP16, BF16, QUANTIZATION, LORA)
        else []
    )


def summarize_speedups(pairs: list[Pair]) -> str:
    """Return a tally for a plot's title, such as "1.20 to 2.30× faster in 2 of 3 cases"."""
    if len(pairs) == 1:
        return format_speedup(pairs[0].speedup)
    directions = group_by(pairs, lambda pair: classify_speedup(pair.speedup))
    parts = [
        f"{format_range([get_change_factor(pair.speedup) for pair in directions[direction]])}× {direction} "
        f"in {len(directions[direction]):,}"
        for direction in (FASTER, SLOWER)
        if direction in directions
    ]
    if not parts:
        return f"{formatting.UNCLEAR} in {len(pairs):,} cases"
    return f"{', and '.join(parts)} of {len(pairs):,} cases"


def summarize_statuses(rows: list[Row]) -> str:
    """How many cases came to each end."""
    ends = Counter(row.result.status for row in rows)
    if not ends:
        return "No case was run."
    sentence = (
        f"{format_count(len(rows), 'case')}: " + ", ".join(f"{n:,} {end}" for end, n in ends.items()) + "."
    )
    if unverified := sum(row.ok and row.result.rel_error is None for row in rows):
        sentence += f" {unverified:,} timed but unverified."
    if busy_count := sum(row.result.contended for row in rows):
        sentence += f" {busy_count:,} timed on a busy machine."
    return sentence


def _summarize_break_even(pairs: list[Pair]) -> list[str]:
    searches = [pair.subject.result.search_s for pair in pairs if pair.subject.result.search_s is not None]
    if not searches:
        return []
    steps = [pair.break_even_steps for pair in pairs]
    finite = [count for count in steps if count is not None and count < math.inf]
    parts = [f"The search took {format_range(searches)} s"]
    if finite:
        parts.append(f"it is repaid after {format_range(finite, format_integer)} steps")
    if math.inf in steps:
        parts.append(f"in {steps.count(math.inf):,} of {len(steps):,} it is never repaid")
    return ["; ".join(parts) + "."]


def _summarize_memory_and_error(comparison: AxisComparison, pairs: list[Pair]) -> list[str]:
    sentences = []
    for (subject, baseline), group in group_by(
        pairs, lambda x: (comparison.side(x.subject), comparison.side(x.baseline))
    ).items():
        if ratios := [ratio for pair in group if (ratio := pair.memory_ratio)]:
            sentences.append(f"Peak memory in {subject} is {format_range(ratios)} of that in {baseline}.")
        results = [pair.subject.result for pair in group]
        if costs := [result.kl_divergence for result in results if result.kl_divergence is not None]:
            cost = f"at most {format_error(max(costs))} nats a token"
            sentences.append(f"The predictions in {subject} differ from the original model's by {cost} (KL).")
        elif comparison is not LORA and (errors := [x.rel_error for x in results if x.rel_error is not None]):
            largest = format_error(max(errors))
            sentences.append(f"The largest relative error among the {subject} cases compared is {largest}.")
    return sentences
