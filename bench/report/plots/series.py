"""The color and marker of each series."""

from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.analysis.labels import DEVICE_LABELS, format_implementation
from bench.analysis.merging import Row
from bench.report.plots.style import COLORS, MARKERS


def get_series_style(row: Row) -> dict[str, Any]:
    return {"color": COLORS[row.implementation], "marker": MARKERS[row.case.device]}


def add_legend(figure: Figure, rows: Iterable[Row], *more: Line2D) -> None:
    series_styles = {
        f"{format_implementation(row.case)}, {DEVICE_LABELS[row.case.device]}": get_series_style(row)
        for row in rows
    }
    handles = [
        Line2D([], [], linestyle="", label=name, **series_style)
        for name, series_style in series_styles.items()
    ]
    figure.legend(handles=[*handles, *more], loc="outside lower center", ncols=6)
