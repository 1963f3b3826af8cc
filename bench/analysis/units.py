"""Quantities as a profile writes them."""

from bench.analysis.formatting import format_number


def _format_with_prefix(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{format_number(value)} {prefix}{unit}"
        value /= 1000
    return f"{format_number(value)} T{unit}"


def format_flops(value: float) -> str:
    return _format_with_prefix(value, "FLOP")


def format_bytes(value: float) -> str:
    return f"{value:.0f} B" if value < 999.5 else _format_with_prefix(value, "B")


def format_duration(seconds: float) -> str:
    return f"{format_number(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{format_number(seconds * 1e6)} µs"


def format_percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"
