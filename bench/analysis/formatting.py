"""Formats numbers and ratios, and escapes users' text for each output format."""

import html
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bench.analysis.estimates import Estimate, classify_direction
from bench.schema.settings import THRESHOLD_PERCENT

if TYPE_CHECKING:
    import pandas as pd

UNCLEAR = "no clear difference"
# C0 and C1 controls except tab and newline, bidirectional overrides, and lone surrogates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def format_number(value: float | None) -> str:
    """Three significant digits, or every digit before the point."""
    if value is None:
        return ""
    if abs(value) >= 99.95 or value == 0:
        return f"{value:,.0f}"
    if 1.0005 <= value < 1.01:
        return f"{value:.3f}"  # a small gain should not read "1.00× faster"
    if abs(value) < 1e-4:
        return f"{value:.2e}"
    return f"{value:#.3g}"


def format_integer(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}"


def format_error(value: float | None) -> str:
    return "unverified" if value is None else f"{value:.1e}"


def format_count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def format_commit(info: dict[str, Any]) -> str:
    """From pytest-benchmark's record of one. Code that no commit identifies also gets its content hash."""
    name = str(info.get("id") or "unknown")
    is_versioned = name not in ("unversioned", "unknown")
    label = name[:10] if is_versioned else name
    if info.get("dirty"):
        label += " (modified)"
    if info.get("content_hash") and (info.get("dirty") or not is_versioned):
        label += f", source {str(info['content_hash'])[:8]}"
    return label


def format_interval(estimate: Estimate) -> str:
    return f"{format_number(estimate.low)}–{format_number(estimate.high)}"


def format_range(values: list[float], format_value: Callable[[float], str] = format_number) -> str:
    return " to ".join(dict.fromkeys([format_value(min(values)), format_value(max(values))]))


def classify_speedup(speedup: Estimate) -> str:
    """Return FASTER, SLOWER or UNCLEAR, by the gate's rule at its default threshold."""
    value, high, low = (-math.log(ratio) for ratio in speedup)
    return classify_direction((low, high), value, THRESHOLD_PERCENT / 100) or UNCLEAR


def get_change_factor(speedup: Estimate) -> float:
    """Return the ratio as a factor of at least 1: 4× slower, not 0.25× as fast."""
    return max(speedup.value, 1 / speedup.value)


def format_speedup(speedup: Estimate) -> str:
    way = classify_speedup(speedup)
    return way if way == UNCLEAR else f"{format_number(get_change_factor(speedup))}× {way}"


def sanitize_line(text: str) -> str:
    """Without line breaks or the control codes that a terminal would obey."""
    return "".join(char if char.isprintable() else "\ufffd" for char in " ".join(text.split()))


def replace_control_characters(text: str) -> str:
    """Return multi-line `text` with U+FFFD for each character that a terminal or browser would obey."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def escape_markdown(text: str) -> str:
    # The last two alternatives keep addresses from becoming links.
    marked = re.sub(r"[\\`*_\[\]|~#$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", sanitize_line(text))
    return html.escape(marked, quote=False)


def escape_csv_formula(text: str) -> str:
    """An apostrophe in front stops a spreadsheet from reading the cell as a formula."""
    line = sanitize_line(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


def format_csv(table: "pd.DataFrame") -> str:
    """Return `table` as CSV in which no cell is a formula or holds a control character."""
    escaped = table.map(lambda cell: escape_csv_formula(cell) if isinstance(cell, str) else cell)
    # A column of counts with a gap in it is float; its cells should still read as counts.
    return escaped.to_csv(index=False, float_format=lambda value: str(value).removesuffix(".0"))
