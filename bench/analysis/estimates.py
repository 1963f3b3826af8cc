"""Medians and ratios of samples, with 95% intervals that assume no distribution."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from bench.schema.results import Result

CONFIDENCE = 0.95
FASTER, SLOWER = "faster", "slower"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def relative_width(self) -> float:
        return (self.high - self.low) / self.value


def estimate_median(samples: Sequence[float]) -> Estimate:
    ordered = sorted(samples)
    low, high = (ordered[rank] for rank in _get_interval_ranks(len(ordered)))
    return Estimate(statistics.median(ordered), low, high)


@functools.cache
def _get_interval_ranks(count: int) -> tuple[int, int]:
    """The number of samples below the median is binomial. scipy.stats would take a second to import."""
    tail_counts = itertools.accumulate(math.comb(count, below) for below in range(count))
    low = next(rank for rank, total in enumerate(tail_counts) if total / 2**count >= (1 - CONFIDENCE) / 2) - 1
    return low, count - 1 - low


def estimate_paired_ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """The ratio of samples taken in the same rounds, so that drift cancels."""
    return estimate_median([a / b for a, b in zip(above, below, strict=False)])


def divide_estimates(numerator: Estimate, denominator: Estimate) -> Estimate:
    """Return the ratio of independent estimates, with the widest interval that theirs allow."""
    value = numerator.value / denominator.value
    return Estimate(value, numerator.low / denominator.high, numerator.high / denominator.low)


def estimate_time(result: Result) -> Estimate:
    """Return `result.median_time_s`, with the interval of the median process (or the middle two)."""
    processes = sorted(result.samples_by_process, key=statistics.median)
    middle = processes[(len(processes) - 1) // 2 : len(processes) // 2 + 1]
    _, low, high = map(statistics.fmean, zip(*map(estimate_median, middle), strict=True))
    return Estimate(result.median_time_s, low, high)


def are_paired_by_round(result: Result, other: Result) -> bool:
    """Return whether all samples of both results come from the same rounds."""
    return result.is_interleaved_with(other) and not (result.reruns or other.reruns)


def estimate_speedup(result: Result, baseline: Result) -> Estimate:
    """Return the time of `baseline` divided by that of `result`."""
    if are_paired_by_round(result, baseline):
        return estimate_paired_ratio(baseline.samples, result.samples)
    return divide_estimates(estimate_time(baseline), estimate_time(result))


def classify_direction(bounds: tuple[float, float], change: float, threshold: float) -> str | None:
    """Return SLOWER or FASTER for a change that is both significant and over `threshold`, or else None.

    `change` and its confidence `bounds` are logarithms of new time over old. `threshold` is a fraction.
    """
    if bounds[0] > 0 and change > math.log1p(threshold):
        return SLOWER
    if bounds[1] < 0 and change < -math.log1p(threshold):
        return FASTER
    return None
