"""Plots with a line for each case: times, and the ratios of a comparison."""

from collections.abc import Sequence
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.analysis.axis_comparisons import BEAM, FP16, AxisComparison, Pair
from bench.analysis.estimates import Estimate
from bench.analysis.formatting import format_number, format_speedup
from bench.analysis.merging import Row, group_by
from bench.report.plots import style
from bench.report.plots.plot import Plot
from bench.report.plots.series import add_legend, get_series_style
from bench.report.summaries import summarize_speedups

MAX_LINES = 40
MAX_NAME_LENGTH = 64  # on one line
MIN_AXIS_RATIO = 2  # of a time axis, or a gap of 2% would fill it
TIME_AXIS = "ms per step (per token for decode)"
# Panels beside a comparison's speed-ups: a field of the results, and its axis.
PANELS = {
    BEAM.key: {"search_s": "search (s)"},
    FP16.key: {"peak_mb": "peak memory (MB)", "rel_error": "relative error"},
}


def split_label(row: Row, more: str = "") -> list[str]:
    """A long name is broken after its work, so that the end, which tells it from its neighbours, is kept."""
    name = row.name + more
    return [name] if len(name) <= MAX_NAME_LENGTH else [row.problem, name.removeprefix(f"{row.problem}, ")]


@style.apply_style()
def plot_times(name: str, title: str, lines: list[tuple[list[str], Row]]) -> Plot:
    """Each line is the parts of its label, and its case."""
    labels, rows = zip(*lines[:MAX_LINES], strict=True)
    caption = "Median times with 95% intervals."
    if len(lines) > MAX_LINES:
        caption += f" The first {MAX_LINES} of {len(lines):,} are drawn; the table has all."
    figure, (axes,) = _create_line_axes(title, labels, panels=0)
    middle = geometric_mean(row.ms.value for row in rows)
    axes.update_datalim([(middle * MIN_AXIS_RATIO**side, 0) for side in (-0.5, 0.5)])
    _draw_estimates(
        axes, rows, [row.ms for row in rows], [f"{format_number(row.ms.value)} ms" for row in rows]
    )
    axes.set_xlabel(f"{TIME_AXIS}, log scale; left is faster")
    style.set_log_ticks(axes.xaxis)
    add_legend(figure, rows)
    return style.render_figure(figure, name, caption)


@style.apply_style()
def plot_speedups(comparison: AxisComparison, pairs: list[Pair]) -> Plot:
    title = f"{comparison.title}: {summarize_speedups(pairs)}"
    caption = "Speed-ups with 95% intervals. Left of the line at 1× is a loss."
    if len(pairs) > MAX_LINES:
        caption += f" {MAX_LINES} of {len(pairs):,} are drawn: the best and worst of each color."
        pairs = select_extremes(pairs)
    baselines = {comparison.side(pair.baseline) for pair in pairs}
    against = next(iter(baselines)) if len(baselines) == 1 else ""
    labels = [split_label(p.subject, f" vs {comparison.side(p.baseline)}" * (not against)) for p in pairs]
    panels = PANELS.get(comparison.key, {})
    figure, (axes, *others) = _create_line_axes(title, labels, len(panels))

    subjects, ratios = [pair.subject for pair in pairs], [pair.speedup for pair in pairs]
    axes.axvline(1, color=style.GRAY, linewidth=1)
    axes.update_datalim([(0.9, 0), (1.1, 0)])
    _draw_estimates(axes, subjects, ratios, [format_speedup(ratio) for ratio in ratios])
    axes.set_xlabel(style.wrap_label("speed-up" + f" over {against}" * bool(against) + " (×, log scale)"))
    style.set_log_ticks(axes.xaxis, "×")
    for panel, (field, axis) in zip(others, panels.items(), strict=True):
        _draw_metric_panel(panel, pairs, field, axis)
    hollow = Line2D(
        [], [], linestyle="", marker="o", color=style.GRAY, fillstyle="none", label="hollow: FP32"
    )
    add_legend(figure, subjects, *[hollow] * (comparison is FP16))
    return style.render_figure(figure, comparison.key, caption)


def select_extremes(pairs: list[Pair]) -> list[Pair]:
    """The best and worst of each implementation: those of all together would hide a fast one's losses."""
    ranked = sorted(pairs, key=lambda pair: -pair.speedup.value)
    from_an_end = {
        pair: min(index, len(group) - 1 - index)
        for group in group_by(ranked, lambda pair: pair.subject.implementation).values()
        for index, pair in enumerate(group)
    }
    kept = set(sorted(ranked, key=from_an_end.__getitem__)[:MAX_LINES])
    return [pair for pair in ranked if pair in kept]


def _create_line_axes(title: str, names: Sequence[list[str]], panels: int) -> tuple[Figure, list[Axes]]:
    labels = ["\n".join(style.wrap_label(part, MAX_NAME_LENGTH) for part in parts) for parts in names]
    line_inches = 0.24 + 0.15 * max(name.count("\n") for name in labels)
    figure = style.create_figure(title, 1.5 + line_inches * len(labels), more_width=1.25 * panels)
    row = figure.subplots(1, 1 + panels, squeeze=False, width_ratios=[1.5] + [1] * panels)[0]
    for axes in row:
        axes.set_xscale("log")
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.set_yticks([])
    row[0].set_yticks(range(len(labels)), labels)
    row[0].tick_params(axis="y", length=0)
    return figure, list(row)


def _draw_estimates(axes: Axes, rows: Sequence[Row], estimates: list[Estimate], words: list[str]) -> None:
    for index, (row, estimate, word) in enumerate(zip(rows, estimates, words, strict=True)):
        value, low, high = estimate
        axes.plot(
            [low, high],
            [index, index],
            marker="|",
            color=get_series_style(row)["color"],
            markersize=10,
            mew=0.7,
        )
        axes.plot(value, index, markersize=6, **get_series_style(row))
        axes.text(1.02, index, word, transform=axes.get_yaxis_transform(), va="center")


def _draw_metric_panel(axes: Axes, pairs: list[Pair], field: str, title: str) -> None:
    for index, pair in enumerate(pairs):
        axes.axhline(index, color="#e8e8e8", linewidth=0.8, zorder=0)
        for row, fill in ((pair.baseline, "none"), (pair.subject, "full")):
            if value := getattr(row.result, field):
                axes.plot(value, index, fillstyle=fill, markersize=5, **get_series_style(row))
    axes.margins(x=0.15)
    axes.set_xlabel(title)
    style.set_log_ticks(axes.xaxis, max_tick_count=3)
