"""A run's results on standard output."""

import textwrap

from rich.console import Console
from rich.text import Text

from bench.analysis import formatting
from bench.analysis.axis_comparisons import (
    COMPARISONS,
    NUMPY,
    PEERS,
    AxisComparison,
    Pair,
    select_fastest_baselines,
)
from bench.analysis.estimates import FASTER, SLOWER
from bench.analysis.formatting import (
    classify_speedup,
    format_count,
    format_integer,
    format_interval,
    format_number,
    format_speedup,
    sanitize_line,
)
from bench.analysis.merging import Row, build_rows, group_by
from bench.report.answers import build_answers
from bench.report.summaries import BUSY_NOTE, summarize_costs, summarize_statuses
from bench.report.tables import Table, create_console, print_table
from bench.schema.results import Run
from bench.schema.settings import NOT_CHECKED

COLORS = {FASTER: "blue", SLOWER: "yellow", formatting.UNCLEAR: "dim"}
STOP_LABELS = {
    "tight": ("", "tight"),
    "budget": ("*", "on budget (*)"),
    "interrupted": ("!", "interrupted (!)"),
}
INLINE_COLUMNS = {NUMPY.key: "vs NumPy", PEERS.key: "vs best peer"}

Line = list[Text]
_UNITS = {"decode": " (per token)", "prefill": " (time to first token)"}


def print_run_summary(*runs: Run) -> None:
    rows = build_rows(list(runs))
    timed = [row for row in rows if row.ok]
    console = create_console()
    _print_answers(console, rows)
    pairs = {comparison.key: comparison.find_pairs(timed) for comparison in COMPARISONS}
    pairs[PEERS.key] = select_fastest_baselines(pairs[PEERS.key])
    # These ratios go beside the times while there is room, and otherwise in tables of their own.
    inline_pairs = {key: pairs[key] for key in INLINE_COLUMNS if pairs[key]}
    while inline_pairs and _build_time_table(timed, inline_pairs).measure_width(gap=1) > console.width:
        inline_pairs.popitem()
    if timed:
        print_table(console, _build_time_table(timed, inline_pairs), folds_text=True)
        console.print(_wrap_line(_format_footnote(timed), console), end="\n\n")
    for comparison in COMPARISONS:
        if comparison.key not in inline_pairs and (comparison_pairs := pairs[comparison.key]):
            print_table(console, _build_ratio_table(comparison, comparison_pairs), folds_text=True)
            console.print(
                *(f"{_wrap_line(line, console)}\n" for line in summarize_costs(comparison, comparison_pairs)),
                sep="",
            )
    for line in [*_describe_untimed(rows), summarize_statuses(rows)]:
        console.print(_wrap_line(line, console))


def _print_answers(console: Console, rows: list[Row]) -> None:
    """A run that compares nothing has no answers, and needs no list of what it left out."""
    answers = build_answers(rows)
    if any(answer.is_measured for answer in answers):
        for answer in answers:
            console.print(answer.comparison.title, style="bold")
            for sentence in answer.sentences:
                console.print(_wrap_line(sentence, console, first_indent="  "))
        console.print()


def _wrap_line(text: str, console: Console, first_indent: str = "") -> str:
    return textwrap.fill(
        sanitize_line(text),
        console.width,
        initial_indent=first_indent,
        subsequent_indent=f"{first_indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _build_time_table(rows: list[Row], inline_pairs: dict[str, list[Pair]]) -> Table:
    ratios = [{pair.subject: _format_verdict(pair) for pair in pairs} for pairs in inline_pairs.values()]
    lines = [
        _build_line(
            "case", "thr", "median ms", "95% interval", *map(INLINE_COLUMNS.__getitem__, inline_pairs)
        )
    ]
    for work, group in group_by(rows, lambda row: row.problem).items():
        lines.append(_build_heading(work + _UNITS.get(group[0].case.workload, "")))
        for row in group:
            name = _indent_name(row.variant + " (unverified)" * (row.result.rel_error is None))
            mark, _ = STOP_LABELS.get(row.result.stopped, ("", ""))
            times = _build_line(
                format_integer(row.result.cpu_threads),
                format_number(row.ms.value) + (" busy" if row.result.contended else ""),
                format_interval(row.ms) + mark,
            )
            lines.append([name, *times, *(column.get(row, Text()) for column in ratios)])
    return Table(lines[0], lines[1:])


def _build_ratio_table(comparison: AxisComparison, pairs: list[Pair]) -> Table:
    lines = [_build_line(comparison.title, "verdict", "speed-up, 95%")]
    for against, group in group_by(pairs, lambda pair: comparison.side(pair.baseline)).items():
        lines.append(_build_heading(f"against {against}"))
        lines += [
            [_indent_name(p.subject.name), _format_verdict(p), Text(format_interval(p.speedup))]
            for p in group
        ]
    return Table(lines[0], lines[1:])


def _build_line(*cells: str) -> Line:
    return [Text(cell) for cell in cells]


def _build_heading(words: str) -> Line:
    return [Text(sanitize_line(words), "bold")]


def _indent_name(name: str) -> Text:
    return Text(" " + sanitize_line(name))


def _format_verdict(pair: Pair) -> Text:
    return Text(format_speedup(pair.speedup), COLORS[classify_speedup(pair.speedup)])


def _describe_untimed(rows: list[Row]) -> list[str]:
    broken = [row for row in rows if row.result.broken]
    lines = [f"{row.result.status}: {row.name}: {row.result.reason}" for row in broken]
    skipped = (row for row in rows if row.result.status == "skipped")
    for reason, group in group_by(skipped, lambda row: row.result.reason).items():
        lines.append(f"skipped: {group[0].name if len(group) == 1 else f'{len(group):,} cases'}: {reason}")
    return lines


def _format_footnote(timed: list[Row]) -> str:
    stops = group_by(timed, lambda row: row.result.stopped)
    parts = [f"{len(stops[stop]):,} {words}" for stop, (_, words) in STOP_LABELS.items() if stop in stops]
    core_count, *other_counts = {row.run.machine.get("cores") for row in timed}
    lines = [
        f"thr: CPU threads, on {format_count(core_count, 'usable core')}."
        if core_count and not other_counts
        else "thr: CPU threads."
    ]
    if parts:
        lines.append(f"Sampling stopped: {', '.join(parts)}.")
    if any(row.result.contended for row in timed):
        lines.append(BUSY_NOTE)
    if any(row.run.settings.get("contention") == NOT_CHECKED for row in timed):
        lines.append("CPU contention was not checked.")
    return " ".join(lines)
