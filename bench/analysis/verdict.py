"""Whether two timings of a case differ. All arithmetic is on logarithms, where 0.01 is about 1%.

The unit of evidence is the process, not the sample: each process has a memory layout of its own, and no
number of samples averages that away.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from bench.analysis.estimates import CONFIDENCE, Estimate, classify_direction
from bench.schema.results import Result

SAME, INCONCLUSIVE = "same", "inconclusive"
FAMILYWISE_ALPHA = 0.01  # for a whole comparison, however many cases it has

# Priors for the standard deviation between processes. Intervals use the first; a verdict of `slower`
# or `faster` must also be significant under a conservative one: half the threshold, within this range.
PRIOR_PROCESS_STDDEV, CONSERVATIVE_STDDEV_RANGE = 0.01, (0.0125, 0.025)
PRIOR_DEGREES = 3  # that assumption weighs as much as this many pairs of processes
INTERIM_PAIR_COUNTS = (3, 4, 6, 8, 11, 15, 21, 30)  # after which a change may be declared
MIN_PAIRS_FOR_CHANGE, MAX_PAIRS = INTERIM_PAIR_COUNTS[0], INTERIM_PAIR_COUNTS[-1]
TRIM_FRACTION = 0.2  # of the pairs, at each end: now and then a process is far out

# For timings taken at different times.
TAIL_DEGREES = 20  # Student's t, since timings have heavier tails than a normal distribution
INDEPENDENT_ROUNDS = 4  # machine speed drifts over seconds, so consecutive rounds are correlated
MEDIAN_VARIANCE = math.pi / 2  # relative to a mean's
MAD_TO_STDDEV = 1.4826


@dataclass(frozen=True)
class ChangeEstimate:
    verdict: str
    ratio: Estimate  # new time over old, with a 95% interval


class _LogRatioEstimate(NamedTuple):
    log_ratio: float
    standard_error: float
    degrees_of_freedom: float

    def compute_bounds(self, tail: float) -> tuple[float, float]:
        from scipy.special import stdtrit  # slow to import, and identical programs have no use for it

        margin = -stdtrit(self.degrees_of_freedom, tail) * self.standard_error
        return self.log_ratio - margin, self.log_ratio + margin


def are_paired(base: Result, new: Result) -> bool:
    return base.is_interleaved_with(new) and len(base.samples_by_process) == len(new.samples_by_process)


def classify_change(base: Result, new: Result, threshold: float, case_count: int) -> ChangeEstimate:
    """Classify `new` against `base`. `threshold` is a fraction; `case_count` cases share the alpha."""
    paired = are_paired(base, new)
    estimate_log_ratio = _estimate_paired if paired else _estimate_unpaired
    estimate = estimate_log_ratio(base, new, PRIOR_PROCESS_STDDEV)
    change, limit = estimate.log_ratio, math.log1p(threshold)
    low, high = estimate.compute_bounds((1 - CONFIDENCE) / 2)
    ratio = Estimate(math.exp(change), math.exp(low), math.exp(high))
    # A sequential test: alpha is divided among the interim analyses as well as the cases (Bonferroni).
    alpha = FAMILYWISE_ALPHA / case_count / (len(INTERIM_PAIR_COUNTS) if paired else 1)
    conservative_stddev = median([threshold / 2, *CONSERVATIVE_STDDEV_RANGE])
    bounds = estimate_log_ratio(base, new, conservative_stddev).compute_bounds(alpha)
    direction = classify_direction(bounds, change, threshold)
    if direction and (not paired or len(new.samples_by_process) >= MIN_PAIRS_FOR_CHANGE):
        return ChangeEstimate(direction, ratio)
    return ChangeEstimate(SAME if -limit <= low and high <= limit else INCONCLUSIVE, ratio)


def _estimate_robust_stddev(values: Sequence[float]) -> float:
    """Estimate the standard deviation from the median absolute deviation."""
    middle = median(values)
    return MAD_TO_STDDEV * median(abs(value - middle) for value in values)


def estimate_sampling_variance(base_samples: Sequence[float], new_samples: Sequence[float]) -> float:
    """Return the variance of one pair's median log ratio that is due to noise between its rounds."""
    log_ratios = _compute_log_ratios(base_samples, new_samples)
    return MEDIAN_VARIANCE * _estimate_robust_stddev(log_ratios) ** 2 / len(log_ratios)


def _compute_log_ratios(base_samples: Sequence[float], new_samples: Sequence[float]) -> list[float]:
    return [math.log(after / before) for before, after in zip(base_samples, new_samples, strict=False)]


def _estimate_paired(base: Result, new: Result, process_stddev: float) -> _LogRatioEstimate:
    """Estimate from interleaved process pairs: a trimmed mean, with Yuen's variance shrunk to the prior."""
    pairs = list(zip(base.samples_by_process, new.samples_by_process, strict=True))
    changes = sorted(median(_compute_log_ratios(*pair)) for pair in pairs)
    within = median(estimate_sampling_variance(*pair) for pair in pairs)
    cut = int(TRIM_FRACTION * len(changes))
    kept = changes[cut : len(changes) - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    middle = fmean(winsorized)
    assumed = PRIOR_DEGREES * (2 * process_stddev**2 + within) / len(changes)
    measured = sum((change - middle) ** 2 for change in winsorized) / len(kept)
    degrees = PRIOR_DEGREES + len(kept) - 1
    # For an alarm, the prior may widen the measured spread but not narrow it, nor lend it degrees of freedom.
    is_for_alarm = process_stddev > PRIOR_PROCESS_STDDEV
    if is_for_alarm and len(kept) > 1 and measured / (len(kept) - 1) > assumed / PRIOR_DEGREES:
        assumed, degrees = 0, len(kept) - 1
    return _LogRatioEstimate(fmean(kept), math.sqrt((assumed + measured) / degrees), degrees)


def _estimate_unpaired(base: Result, new: Result, process_stddev: float) -> _LogRatioEstimate:
    sides = [
        [list(map(math.log, samples)) for samples in result.samples_by_process] for result in (base, new)
    ]
    levels = [[math.log(median(samples)) for samples in result.samples_by_process] for result in (base, new)]
    # A spread that is measured on one side holds for the other, which may have a single process.
    weights = [PRIOR_DEGREES, *(len(side) - 1 for side in levels)]
    between = max(
        process_stddev**2,
        fmean([process_stddev**2, *(_estimate_robust_stddev(side) ** 2 for side in levels)], weights),
    )
    variance = 0.0
    for side in sides:
        within_process_stddev = median(map(_estimate_robust_stddev, side))
        process_variance = between + within_process_stddev**2 / INDEPENDENT_ROUNDS
        variance += process_variance * min(1, MEDIAN_VARIANCE / len(side))
    return _LogRatioEstimate(median(levels[1]) - median(levels[0]), math.sqrt(variance), TAIL_DEGREES)
