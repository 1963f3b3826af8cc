"""The sentences that open a report: for each question, a ratio, its interval and the profile's reason."""

from functools import partial
from typing import NamedTuple

from bench.analysis import axis_comparisons
from bench.analysis.axis_comparisons import (
    BEAM,
    DEVICE,
    FP16,
    FUSION,
    NUMPY,
    PEERS,
    TUNED,
    AxisComparison,
    Pair,
)
from bench.analysis.estimates import Estimate
from bench.analysis.formatting import (
    UNCLEAR,
    classify_speedup,
    format_count,
    format_interval,
    format_number,
    format_speedup,
    get_change_factor,
)
from bench.analysis.labels import DEVICE_LABELS, format_implementation, format_problem
from bench.analysis.merging import Row, group_by
from bench.analysis.reasons import explain_difference
from bench.planning.availability import get_unsupported_reason
from bench.storage.paths import redact_paths
from bench.workloads.single_ops import OP_WORKLOADS

_MAX_CAUSE_COUNT = 2
CORE_QUESTIONS = (FUSION, FP16, DEVICE, NUMPY, BEAM)  # answered even if they were not measured


class Answer(NamedTuple):
    comparison: AxisComparison
    sentences: list[str]
    is_measured: bool


def build_answers(rows: list[Row]) -> list[Answer]:
    answers = []
    for comparison in (*CORE_QUESTIONS, TUNED, PEERS, *axis_comparisons.OPTIONAL):
        if pairs := comparison.find_pairs(rows):
            groups = group_by(_select_plain_pairs(comparison, pairs), partial(_get_scope, comparison))
            answers.append(
                Answer(comparison, [_describe_pairs(comparison, x, rows) for x in groups.values()], True)
            )
        elif comparison in CORE_QUESTIONS:
            answers.append(Answer(comparison, [_describe_absence(comparison, rows)], False))
    return answers


def _select_plain_pairs(comparison: AxisComparison, pairs: list[Pair]) -> list[Pair]:
    """Return the pairs that best stand for the question: whole models, with the fewest other settings."""

    def rank_pair(pair: Pair) -> tuple[bool, ...]:
        case = pair.subject.case
        return (
            case.engine != "tinygrad",
            case.workload in OP_WORKLOADS,
            case.kernels == "unfused",
            bool(case.beam or case.schedules),
            bool(case.env),
            case.accumulate > 1,
            comparison is NUMPY and (case.dtype != "fp32" or bool(case.quantize)),
            bool(case.threads),
        )

    groups = group_by(pairs, partial(_get_scope, comparison)).values()
    selected = [pair for group in groups for pair in group if rank_pair(pair) == min(map(rank_pair, group))]
    main_pairs = [pair for pair in selected if pair.subject.case.kernels in ("fused", "tuned")] or selected
    return axis_comparisons.select_fastest_baselines(main_pairs) if comparison is PEERS else main_pairs


def _get_scope(comparison: AxisComparison, pair: Pair) -> tuple[str, ...]:
    """Pairs of one scope share a sentence. One range over CPUs and GPUs would say little about either."""
    baseline = "" if comparison is PEERS else comparison.side(pair.baseline)
    return pair.subject.case.device, pair.subject.implementation, comparison.side(pair.subject), baseline


def _describe_pairs(comparison: AxisComparison, pairs: list[Pair], rows: list[Row]) -> str:
    """Describe the clearest, largest effect, and give the range of the others."""
    pair = max(pairs, key=lambda x: (classify_speedup(x.speedup) != UNCLEAR, get_change_factor(x.speedup)))
    case = pair.subject.case
    context = [format_problem(case) + pair.subject.content_suffix]
    if "kernels" not in comparison.free:
        context.append(format_implementation(case))
    if "dtype" not in comparison.free and case.dtype not in ("", "fp32"):
        context.append(case.dtype.upper())
    if "quantize" not in comparison.free and case.quantize:
        context.append(case.quantize)
    if pair.subject.shows_device and "device" not in comparison.free and "engine" not in comparison.free:
        context.append(DEVICE_LABELS[case.device])
    subject, baseline = comparison.side(pair.subject), comparison.side(pair.baseline)
    sentence = f"On {', '.join(context)}: {subject} {_format_verdict(pair.speedup, baseline)}"
    sentence += _describe_threads(pair, rows)
    if reason := explain_difference(comparison, pair):
        sentence += f"; {reason}"
    if len(pairs) > 1:
        # An unclear ratio counts as 1: as an end of the range, it would hide the clear ratios next to it.
        ordered = sorted(
            pairs, key=lambda x: 1 if classify_speedup(x.speedup) == UNCLEAR else x.speedup.value
        )
        worst, best = (format_speedup(each.speedup) for each in (ordered[0], ordered[-1]))
        extent = f"all show {best}" if worst == best == UNCLEAR else f"range from {worst} to {best}"
        sentence += f"; the {len(pairs):,} cases {extent}"
    return f"{sentence}."


def _format_verdict(speedup: Estimate, baseline: str) -> str:
    if classify_speedup(speedup) == UNCLEAR:
        ratio = f"{format_number(speedup.value)}×, 95% interval {format_interval(speedup)}"
        return f"shows {UNCLEAR} from {baseline} ({ratio})"
    factors = speedup if speedup.value > 1 else Estimate(1 / speedup.value, 1 / speedup.high, 1 / speedup.low)
    return f"is {format_speedup(speedup)} than {baseline} (95% interval {format_interval(factors)})"


def _describe_threads(pair: Pair, rows: list[Row]) -> str:
    counts = pair.subject.result.cpu_threads, pair.baseline.result.cpu_threads
    if not counts[0] or not counts[1] or counts[0] == counts[1]:
        return ""
    text = f" with {format_count(counts[0], 'thread')} against {counts[1]}"
    if (equal := axis_comparisons.find_equal_thread_pair(pair, rows)) is None:
        return f"{text} (equal threads were not measured: add --threads 1)"
    return f"{text}, and {format_speedup(equal.speedup)} with {equal.subject.result.cpu_threads} each"


def _describe_absence(comparison: AxisComparison, rows: list[Row]) -> str:
    """Name the cause if the cases were selected, and otherwise the flags that select them."""
    selected_pairs = [pair for group in comparison.group_rows(rows) for pair in comparison.choose(group)]
    untimed = [row for pair in selected_pairs for row in pair if not row.ok]
    if not untimed:
        return f"Not measured: add {comparison.flags}."
    # A combination that no machine runs is a cause only if there is no other.
    untimed = [row for row in untimed if not get_unsupported_reason(row.case)] or untimed
    causes = list(dict.fromkeys(redact_paths(row.result.reason).partition("; ")[0] for row in untimed))
    return f"Not measured: {'; '.join(causes[:_MAX_CAUSE_COUNT])}."
