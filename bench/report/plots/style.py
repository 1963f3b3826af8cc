"""Shared plot style: color identifies the implementation, and marker shape the device."""

import cmath
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bench.analysis.formatting import sanitize_line
from bench.report.plots.plot import Plot
from bench.schema.engines import ENGINES

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLORS = {
    "unfused": "#E69F00",
    "fused": "#0072B2",
    "tuned": "#009E73",
    **{name: spec.color for name, spec in ENGINES.items() if spec.color},
}
MARKERS = {"cpu": "o", "cuda": "s", "metal": "^"}
GRAY = "#666666"
WIDTH_INCHES = 10
NUMBER_SPACING = 14  # points between the centres of two numbers
SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a user's name is a dollar
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


@contextmanager
def apply_style() -> Iterator[None]:
    with mpl.rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the tables show such names whole
        yield


def create_figure(title: str, height_inches: float, more_width: float = 0) -> Figure:
    figure = Figure(figsize=(WIDTH_INCHES + more_width, height_inches), layout="constrained")
    figure.suptitle(wrap_label(title, 90), fontsize=12, fontweight="bold")
    return figure


def render_figure(figure: Figure, name: str, caption: str) -> Plot:
    png = BytesIO()
    figure.savefig(png, format="png", dpi=120)
    return Plot(name, caption, png.getvalue())


def wrap_label(name: str, width: int = 64) -> str:
    # Ids are broken at hyphens only as a last resort: textwrap misses those after a digit, and wastes a line.
    return textwrap.fill(sanitize_line(name), width, max_lines=2, placeholder="…", break_on_hyphens=False)


def number_points(axes: Axes, points: Sequence[tuple[float, float]]) -> None:
    """Label `points` from 1, each at the nearest free position. Call it after all other drawing."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]  # the layout decides what is near
    to_type_points = 72 / axes.figure.dpi
    frame = axes.bbox.padded(-NUMBER_SPACING / 2 / to_type_points)
    spots = [complex(*axes.transData.transform(point)) * to_type_points for point in points]
    offsets = [
        cmath.rect(NUMBER_SPACING * ring, -math.pi * angle_index / 6)
        for ring in (1.5, 2.5, 3.5)
        for angle_index in range(12)
    ]
    taken = list(spots)

    def measure_clearance(position: complex) -> float:
        inside = frame.contains(position.real / to_type_points, position.imag / to_type_points)
        return inside * min(NUMBER_SPACING, *(abs(position - other) for other in taken))

    for number, (point, spot) in enumerate(zip(points, spots, strict=True), 1):
        taken.append(max((spot + offset for offset in offsets), key=measure_clearance))
        offset = taken[-1] - spot
        axes.annotate(
            str(number),
            point,
            (offset.real, offset.imag),
            textcoords="offset points",
            ha="center",
            va="center",
            fontweight="bold",
            bbox={"boxstyle": "circle,pad=0.1", "color": "white"},
            arrowprops={"arrowstyle": "-", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0},
        )


def set_log_ticks(axis: Axis, unit: str = "", max_tick_count: int = 7) -> None:
    """Plain numbers on a logarithmic axis, however much or little it spans."""
    low, high = sorted(axis.get_view_interval())
    if high / low < 5:
        axis.set_major_locator(MaxNLocator(min(6, max_tick_count), steps=[1, 2, 5, 10]))
    elif 3 * math.log10(high / low) <= max_tick_count or high / low < 20:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=9))
    else:
        axis.set_major_locator(LogLocator(numticks=max_tick_count))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}{unit}"))
