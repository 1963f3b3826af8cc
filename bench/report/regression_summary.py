"""A comparison in words: on a terminal, and as Markdown for a pull request."""

import html
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from bench.analysis.attribution import SlowdownAttribution, format_time_change
from bench.analysis.estimates import FASTER, SLOWER
from bench.analysis.formatting import escape_markdown, format_count, format_number, sanitize_line
from bench.analysis.kernel_matching import match_kernels_by_work
from bench.analysis.labels import format_case
from bench.analysis.merging import group_by
from bench.analysis.regression import BROKEN, CHANGED, MISSING, NEW, UNJUDGED, CaseComparison, RunComparison
from bench.analysis.verdict import INCONCLUSIVE, SAME, are_paired
from bench.report.tables import Table, render_markdown_table, render_text_table
from bench.storage import output_files
from bench.storage.paths import redact_paths, to_public_path

FILE_NAME = "comparison.md"
ORDER = (BROKEN, CHANGED, SLOWER, UNJUDGED, INCONCLUSIVE, FASTER, SAME, NEW, MISSING)
UNPAIRED_RULE = (
    "These runs were timed apart. A case is slower or faster if its median changed by more than the "
    "threshold and more than fresh processes differ, with no allowance for a change in the machine's load; "
    "--against and --baseline time both sides together."
)
_MAX_CODE_WIDTH = 110
_MAX_NAMED_CASES = 3
_MAX_KERNEL_ROWS = 8
_HEADERS = ("verdict", "case", "old ms", "new ms", "new/old", "95% interval", "threshold")
_TEXT_COLUMNS = (0, 1)


def format_headline(comparison: RunComparison) -> str:
    counts = Counter(case_comparison.verdict for case_comparison in comparison.cases)
    outcome = "No regression found"
    if comparison.exit_status == 1:
        outcome = "Regression"
    elif undecided_count := counts[UNJUDGED] + counts[INCONCLUSIVE]:
        outcome = f"{format_count(undecided_count, 'case')} could not be judged"
    elif comparison.exit_status:
        outcome = "Nothing was compared"
    identical_count = sum(case.is_identical for case in comparison.cases)
    remarks = {SAME: f" ({identical_count} identical)"} if identical_count else {}
    tally = ", ".join(f"{counts[x]} {x}{remarks.get(x, '')}" for x in ORDER if counts[x]) or "no case ran"
    return f"{outcome} against {comparison.against}: {tally} (threshold {100 * comparison.threshold:g}%)."


def describe_case(case_comparison: CaseComparison) -> str:
    if case_comparison.change is None or case_comparison.verdict == CHANGED:
        return sanitize_line(f"{case_comparison.verdict}: {case_comparison.note}")
    ratio, interval = _format_ratio(case_comparison)
    where = (
        f", most of all in {case_comparison.attribution.layers[0].layer}"
        if case_comparison.attribution and case_comparison.attribution.layers
        else ""
    )
    return sanitize_line(
        f"{case_comparison.verdict}: {ratio} times the old time (95% interval {interval}){where}"
    )


def render_text(comparison: RunComparison) -> str:
    blocks = [render_text_table(_build_table(comparison)) if comparison.cases else ""]
    for title, table in _build_kernel_tables(comparison).items():
        blocks.append(f"{sanitize_line(title)}:\n{render_text_table(table)}")
    for title, attribution in _collect_attributions(comparison).items():
        lines = [sanitize_line(f"{title}:")]
        lines += [
            "  " * (depth + 1) + sanitize_line(line) for depth, line in _outline_attribution(attribution)
        ]
        for name, diff in attribution.diffs.items():
            lines += ["", f"  {sanitize_line(name)}:", *(f"    {_format_code_line(line)}" for line in diff)]
        blocks.append("\n".join(lines))
    for title, lines in _collect_remarks(comparison).items():
        blocks.append(
            "\n".join([sanitize_line(f"{title}:"), *(f"  {sanitize_line(line)}" for line in lines)])
        )
    return "\n\n".join(
        filter(
            None, [*blocks, *map(sanitize_line, (_format_commits(comparison), format_headline(comparison)))]
        )
    )


def render_markdown(comparison: RunComparison) -> str:
    blocks = ["## Benchmarks", f"**{escape_markdown(format_headline(comparison))}**"]
    blocks += [escape_markdown(_format_commits(comparison))]
    blocks += [render_markdown_table(_build_table(comparison)) if comparison.cases else ""]
    for title, table in _build_kernel_tables(comparison).items():
        blocks += [f"### {escape_markdown(title)}", render_markdown_table(table)]
    for title, attribution in _collect_attributions(comparison).items():
        items = (
            "  " * depth + f"- {escape_markdown(line)}" for depth, line in _outline_attribution(attribution)
        )
        blocks += [f"### {escape_markdown(title)}", "\n".join(items)]
        for name, diff in attribution.diffs.items():
            code = "\n".join(map(_format_code_line, diff))
            fence = "`" * max([2, *map(len, re.findall("`+", code))]) + "`"
            heading = f"<details><summary>{html.escape(sanitize_line(name))}</summary>"
            blocks += [heading, f"{fence}diff\n{code}\n{fence}", "</details>"]
    for title, lines in _collect_remarks(comparison).items():
        items = (f"- {escape_markdown(redact_paths(line))}" for line in lines)
        blocks += [f"### {escape_markdown(title)}", "\n".join(items)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def write_summary(comparison: RunComparison, output_directory: Path) -> Path:
    output_files.write_files(output_directory, {FILE_NAME: render_markdown(comparison).encode()})
    return output_directory / FILE_NAME


def _format_commits(comparison: RunComparison) -> str:
    return f"Commits: {', '.join(comparison.base_commits) or 'none'} → {comparison.new_commit}."


def _sort_by_verdict(comparison: RunComparison) -> list[CaseComparison]:
    return sorted(comparison.cases, key=lambda case_comparison: ORDER.index(case_comparison.verdict))


def _build_table(comparison: RunComparison) -> Table:
    rows = [list(map(sanitize_line, _format_row(case))) for case in _sort_by_verdict(comparison)]
    has_own_threshold = any(case.threshold != comparison.threshold for case in comparison.cases)
    columns = slice(None if has_own_threshold else -1)
    return Table(_HEADERS[columns], [row[columns] for row in rows], _TEXT_COLUMNS)


def _format_row(case_comparison: CaseComparison) -> list[str]:
    sides = case_comparison.base, case_comparison.new
    times = [
        format_number(1e3 * side.median_time_s) if side and case_comparison.change else "" for side in sides
    ]
    return [
        case_comparison.verdict,
        _format_name(case_comparison),
        *times,
        *_format_ratio(case_comparison),
        f"{100 * case_comparison.threshold:g}%",
    ]


def _format_name(case_comparison: CaseComparison) -> str:
    result = case_comparison.new or case_comparison.base
    assert result
    return format_case(replace(result.case, target=to_public_path(result.case.target)))


def _format_ratio(case_comparison: CaseComparison) -> tuple[str, str]:
    if case_comparison.change is None:
        return "identical" if case_comparison.is_identical else "", ""
    ratio = case_comparison.change.ratio
    return f"{ratio.value:.3f}", f"{ratio.low:.3f}–{ratio.high:.3f}"


def _build_kernel_tables(comparison: RunComparison) -> dict[str, Table]:
    tables = {}
    for case in comparison.cases if comparison.lists_kernels else ():
        if case.base and case.base.profile and case.new and case.new.profile:
            rows = [
                [
                    sanitize_line(match.layer),
                    sanitize_line(match.name),
                    f"{match.base_calls:,} → {match.new_calls:,}",
                    *(format_number(1e3 * seconds) for seconds in (match.base_s, match.new_s)),
                ]
                for match in match_kernels_by_work(case.base.profile, case.new.profile)[:_MAX_KERNEL_ROWS]
            ]
            headers = "layer", "kernel", "calls", "old ms", "new ms"
            tables[f"Largest changes in {_format_name(case)}"] = Table(headers, rows, _TEXT_COLUMNS)
    return tables


def _collect_attributions(comparison: RunComparison) -> dict[str, SlowdownAttribution]:
    return {
        f"Why {_format_name(case_comparison)} is slower": case_comparison.attribution
        for case_comparison in comparison.cases
        if case_comparison.attribution and not comparison.lists_kernels
    }


def _outline_attribution(attribution: SlowdownAttribution) -> list[tuple[int, str]]:
    lines = []
    for slowdown in attribution.layers:
        lines.append((0, f"{slowdown.layer}: {format_time_change(slowdown.base_s, slowdown.new_s)}"))
        lines += [(1, detail) for detail in slowdown.details]
    if attribution.unlisted_count:
        lines.append((0, f"and {format_count(attribution.unlisted_count, 'more layer')}"))
    return lines or [(0, "no layer stands out")]


def _format_code_line(line: str) -> str:
    """A line of source, which keeps its indent, and is cut where tinygrad's expressions run on."""
    words = sanitize_line(line[1:])
    indent = " " * (len(line[1:]) - len(line[1:].lstrip()))
    return line[:1] + indent + words[:_MAX_CODE_WIDTH] + "…" * (len(words) > _MAX_CODE_WIDTH)


def _collect_notes(case_comparisons: list[CaseComparison]) -> list[str]:
    """Return each note once, with the cases that it is about."""
    groups = group_by((case for case in case_comparisons if case.note), lambda case: case.note)
    notes = []
    for note, group in groups.items():
        names = "; ".join(map(_format_name, group))
        notes.append(
            f"{names if len(group) <= _MAX_NAMED_CASES else format_count(len(group), 'case')}: {note}"
        )
    is_unpaired = any(
        x.change and x.base and x.new and not are_paired(x.base, x.new) for x in case_comparisons
    )
    return [*notes, UNPAIRED_RULE] if is_unpaired else notes


def _collect_remarks(comparison: RunComparison) -> dict[str, list[str]]:
    case_comparisons = _sort_by_verdict(comparison)
    remarks = {
        "Notes": _collect_notes(case_comparisons),
        "Exact changes": [
            f"{_format_name(case_comparison)}: {change}"
            for case_comparison in case_comparisons
            for change in case_comparison.changes
        ],
        "Versions and settings that differ": list(
            {x: None for case_comparison in case_comparisons for x in case_comparison.settings}
        ),
    }
    return {title: lines for title, lines in remarks.items() if lines}
