"""The sections about cases: one for each comparison, every time, and what has no time."""

import pandas as pd

from bench.analysis.axis_comparisons import (
    DEVICE,
    PEERS,
    AxisComparison,
    Pair,
    get_device_index,
    select_fastest_baselines,
)
from bench.analysis.formatting import (
    format_error,
    format_integer,
    format_interval,
    format_number,
    format_speedup,
)
from bench.analysis.labels import DEVICE_LABELS, format_variant
from bench.analysis.merging import Row, group_by
from bench.report import summaries
from bench.report.document import Section, build_table
from bench.report.plots.comparison import plot_speedups, plot_times, split_label
from bench.schema.case import DEVICES
from bench.storage.paths import redact_paths

NON_INTERLEAVED_NOTE = (
    "† Timed apart, or in several processes: the interval does not cover drift between the two."
)


def build_comparison_section(comparison: AxisComparison, rows: list[Row], pairs: list[Pair]) -> Section:
    section = Section(comparison.key, comparison.title)
    if pairs:
        section.notes = [comparison.about, *summaries.summarize_costs(comparison, pairs)]
        if not all(pair.is_interleaved for pair in pairs):
            section.notes.append(NON_INTERLEAVED_NOTE)
        section.tables = [build_table([_format_pair(comparison, pair) for pair in pairs])]
    if comparison is DEVICE:
        _add_devices(section, rows, pairs)
    elif pairs:
        section.plots = [
            plot_speedups(comparison, select_fastest_baselines(pairs) if comparison is PEERS else pairs)
        ]
    return section


def build_times_section(rows: list[Row]) -> Section:
    section = Section("times", "Every time")
    if timed := [
        row for work in group_by(rows, lambda row: row.case.problem_id).values() for row in work if row.ok
    ]:
        section.notes = [summaries.BUSY_NOTE] if any(row.result.contended for row in timed) else []
        problem = [row for row in timed if row.problem == timed[0].problem]
        fastest = min(problem, key=lambda row: row.ms.value)
        title = f"{fastest.problem} is fastest with {fastest.variant}: {format_number(fastest.ms.value)} ms"
        section.plots = [plot_times(section.key, title, [(split_label(row), row) for row in timed])]
        section.tables = [build_table([_format_time(row) for row in timed])]
    return section


def build_untimed_section(rows: list[Row]) -> Section:
    section = Section("untimed", "Cases without a time")
    if untimed := sorted((row for row in rows if not row.ok), key=lambda row: row.result.status == "skipped"):
        records = [
            {"case": r.name, "status": r.result.status, "reason": redact_paths(r.result.reason)}
            for r in untimed
        ]
        section.tables = [build_table(records)]
    return section


def _format_pair(comparison: AxisComparison, pair: Pair) -> dict[str, str]:
    return {
        "case": pair.subject.name,
        "base": comparison.side(pair.baseline),
        "ms": format_number(pair.subject.ms.value),
        "base ms": format_number(pair.baseline.ms.value),
        "speed-up": format_number(pair.speedup.value),
        "95% interval": format_interval(pair.speedup),
        "verdict": format_speedup(pair.speedup) + "†" * (not pair.is_interleaved),
    } | comparison.details(pair)


def _format_time(row: Row) -> dict[str, str]:
    result = row.result
    return {
        "case": row.name,
        "median ms": format_number(row.ms.value),
        "95% interval": format_interval(row.ms),
        "tokens/s": format_number(row.tokens_per_s),
        "threads": format_integer(result.cpu_threads),
        "launches": format_integer(result.launches),
        "peak MB": format_number(result.peak_mb),
        "error": format_error(result.rel_error),
        "set-up s": format_number(result.setup_s),
        "rounds": format_integer(len(result.samples)),
        "stopped": result.stopped,
        "machine": "busy" if result.contended else "",
    }


def _add_devices(section: Section, rows: list[Row], pairs: list[Pair]) -> None:
    by_device = group_by(rows, lambda row: row.case.device)
    absent = [device for device in DEVICES if not any(row.ok for row in by_device.get(device, []))]
    for device in absent:
        # Another engine's reason may be its own, and not the device's.
        tried = sorted(by_device.get(device, []), key=lambda row: row.case.engine != "tinygrad")
        cause = tried[0].result.reason if tried else f"no case asked for it (--device {device})"
        section.notes.append(f"{DEVICE_LABELS[device]} was not measured: {redact_paths(cause)}")
    groups = [group for group in DEVICE.group_rows(rows) if len(group) > 1 and any(row.ok for row in group)]
    if not pairs:
        return
    section.tables.insert(0, _build_hardware_table(groups, absent))
    # Cases with the most times go first, since the plot has room for few.
    timed = sorted(([row for row in group if row.ok] for group in groups), key=len, reverse=True)
    lines = [
        ([_name_across_devices(row), row.hardware], row)
        for some in timed
        for row in sorted(some, key=get_device_index)
    ]
    title = f"Against {pairs[0].baseline.hardware}: {summaries.summarize_speedups(pairs)}"
    section.plots = [plot_times(section.key, title, lines)]


def _build_hardware_table(groups: list[list[Row]], absent: list[str]) -> pd.DataFrame:
    timed = sorted((row for group in groups for row in group if row.ok), key=get_device_index)
    blank = dict.fromkeys(
        [*map(_get_column_name, timed), *map(DEVICE_LABELS.__getitem__, absent)], "not measured"
    )
    records = []
    for group in groups:
        cells = {
            _get_column_name(row): f"{format_number(row.ms.value)} ({format_interval(row.ms)})"
            for row in group
            if row.ok
        }
        records.append({"case": _name_across_devices(group[0])} | blank | cells)
    return build_table(records)


def _name_across_devices(row: Row) -> str:
    return f"{row.problem}, {format_variant(row.case, shows_device=False)}"


def _get_column_name(row: Row) -> str:
    return f"{row.hardware}, ms"
