"""Curves: throughput against batch, context or threads, and one machine's runs over time."""

import math
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import NullLocator
from msgspec import structs

from bench.analysis.axis_comparisons import Pair
from bench.analysis.estimates import Estimate
from bench.analysis.formatting import (
    classify_speedup,
    format_integer,
    format_interval,
    format_number,
    format_range,
    format_speedup,
)
from bench.analysis.merging import Row, group_by
from bench.report.document import Section, build_table
from bench.report.plots import style
from bench.report.plots.plot import Plot
from bench.report.plots.series import get_series_style
from bench.report.summaries import summarize_speedups

MAX_PANELS, MAX_CURVES = 6, 8
DASHES = ("-", "--", ":", "-.")
SWEPT = {"batch": "batch size", "seq": "context length", "threads": "thread count"}

Curve = list[Row]


def build_scaling_section(rows: list[Row]) -> Section:
    plots = [plot for axis in SWEPT if (plot := _plot_scaling([row for row in rows if row.ok], axis))]
    return Section("scaling", "Scaling", plots=plots)


def build_history_section(every_row: list[Row]) -> Section:
    section = Section("history", "History")
    timed = sorted((row for row in every_row if row.ok), key=_get_run_time)
    if curves := _group_curves(timed, lambda row: row.key):
        changes = [Pair(curve[-1], curve[0]) for curve in curves]
        ways = group_by(changes, lambda pair: classify_speedup(pair.speedup))
        tally = "; ".join(f"{way} in {len(group):,} of {len(changes):,}" for way, group in ways.items())
        section.summary_lines = [f"The latest run of each case against its first: {tally}."]
        section.notes = [
            "The runs were timed apart, so a change here may be the machine's and not the code's."
        ]
        section.tables = [
            build_table(
                [_format_change(pair, len(curve)) for pair, curve in zip(changes, curves, strict=True)]
            )
        ]
        panels = group_by(curves, lambda curve: f"{curve[0].problem} on {curve[0].machine}")
        section.plots = [
            _plot_curves(
                section.key,
                f"Since the first run: {summarize_speedups(changes)}",
                panels,
                _get_run_time,
                _format_date_axis,
            )
        ]
    return section


def _get_run_time(row: Row) -> datetime:
    return datetime.fromisoformat(row.run.datetime)


def _group_curves(rows: list[Row], key: Callable[[Row], Any]) -> list[Curve]:
    return [curve for curve in group_by(rows, key).values() if len(curve) > 1]


def _format_change(pair: Pair, runs: int) -> dict[str, str]:
    return {
        "case": pair.subject.name,
        "runs": format_integer(runs),
        "first ms": format_number(pair.baseline.ms.value),
        "latest ms": format_number(pair.subject.ms.value),
        "speed-up": format_number(pair.speedup.value),
        "95% interval": format_interval(pair.speedup),
        "verdict": format_speedup(pair.speedup),
    }


def _plot_scaling(rows: list[Row], axis: str) -> Plot | None:
    def get_size(row: Row) -> int:
        return (row.result.cpu_threads or 0) if axis == "threads" else getattr(row.case, axis)

    def clear_axis(row: Row) -> Row:
        cleared: dict[str, Any] = {axis: 0}
        return replace(row, result=structs.replace(row.result, case=replace(row.case, **cleared)))

    def size_axis(axes: Axes, sizes: list[int]) -> None:
        axes.set_xscale("log")
        ticks = sizes[:: math.ceil(len(sizes) / 8)]
        axes.set_xticks(ticks, map(str, ticks))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlabel(f"{SWEPT[axis]}, log scale")

    swept = sorted(filter(get_size, rows), key=get_size)
    groups = _group_curves(swept, lambda row: clear_axis(row).key)
    if not (curves := [curve for curve in groups if get_size(curve[0]) < get_size(curve[-1])]):
        return None
    panels = group_by(curves, lambda curve: clear_axis(curve[0]).problem + curve[0].machine_suffix)
    gains = format_range(
        [_get_throughput(curve[-1]).value / _get_throughput(curve[0]).value for curve in curves]
    )
    title = f"From the lowest {SWEPT[axis]} to the highest, throughput changes by {gains}×"
    return _plot_curves(
        f"scaling-{axis}", title, panels, get_size, size_axis, lambda row: clear_axis(row).variant
    )


def _get_throughput(row: Row) -> Estimate:
    """Return tokens a second, or for a target, the rows of its batch a second."""
    count = (row.case.batch or 1) if row.case.target else row.case.tokens_per_step
    return Estimate(*(1e3 * count / ms for ms in (row.ms.value, row.ms.high, row.ms.low)))


def _format_date_axis(axes: Axes, _dates: list[datetime]) -> None:
    locator = AutoDateLocator(minticks=3, maxticks=7)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    axes.set_xlabel("time of run (UTC)")


@style.apply_style()
def _plot_curves(
    name: str,
    title: str,
    panels: dict[str, list[Curve]],
    across: Callable[[Row], Any],
    mark_axis: Callable[[Axes, list[Any]], None],
    get_label: Callable[[Row], str] = lambda row: row.variant,
) -> Plot:
    drawn_panels = {heading: curves[:MAX_CURVES] for heading, curves in list(panels.items())[:MAX_PANELS]}
    figure = style.create_figure(title, 0.4 + 2.5 * len(drawn_panels))
    column = figure.subplots(len(drawn_panels), squeeze=False)[:, 0]
    for axes, (heading, curves) in zip(column, drawn_panels.items(), strict=True):
        _draw_curves(axes, curves, across, get_label)
        axes.set_title(style.wrap_label(heading), loc="left")
        mark_axis(axes, sorted({across(row) for curve in curves for row in curve}))
    drawn, total = (sum(map(len, each.values())) for each in (drawn_panels, panels))
    caption = "Median throughput with 95% intervals."
    caption += f" {drawn} of {total:,} curves are drawn; results.csv has all." * (drawn < total)
    return style.render_figure(figure, name, caption)


def _draw_curves(
    axes: Axes, curves: list[Curve], across: Callable[[Row], Any], get_label: Callable[[Row], str]
) -> None:
    for same_style in group_by(curves, lambda curve: tuple(get_series_style(curve[0]).values())).values():
        for curve, dash in zip(same_style, cycle(DASHES)):
            x_values, series_style = list(map(across, curve)), get_series_style(curve[0])
            medians, lows, highs = zip(*map(_get_throughput, curve), strict=True)
            axes.plot(
                x_values,
                medians,
                dash,
                markersize=4,
                label=style.wrap_label(get_label(curve[0]), 44),
                **series_style,
            )
            axes.vlines(x_values, lows, highs, color=series_style["color"])
    axes.set_yscale("log")
    style.set_log_ticks(axes.yaxis)
    axes.set_ylabel(f"{'samples' if curves[0][0].case.target else 'tokens'} a second, log scale")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=3.5)
