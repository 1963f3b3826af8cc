"""Measures two sides of a comparison in alternating rounds, in pairs of fresh processes."""

import contextlib
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from bench.analysis.labels import format_case
from bench.analysis.outputs import describe_output_change, is_identical
from bench.analysis.verdict import (
    INCONCLUSIVE,
    INTERIM_PAIR_COUNTS,
    MAX_PAIRS,
    SAME,
    classify_change,
    estimate_sampling_variance,
)
from bench.planning.availability import get_skip_reason
from bench.runner.measurement import CaseMeasurement, ProgressCallback, set_up_all
from bench.runner.progress import show_progress
from bench.runner.sampling import sample_interleaved
from bench.runner.source import Variant
from bench.schema.case import Case
from bench.schema.results import Result
from bench.schema.settings import Thresholds, TimeLimits

SIDES = ("base", "new")
MIN_PAIRS = 2  # one says nothing of how processes differ
MIN_ROUNDS_PER_PAIR = 10
# A round costs far less than a new pair, so a pair goes on until its standard error is this fraction of
# the threshold, or for this long at the default threshold.
TARGET_ERROR_FRACTION, PAIR_DURATION_S = 0.14, 0.8
MIN_SAMPLE_DURATION_S = 0.005  # short, so that little drift falls between the two sides
PROFILE_DURATION_S, ATTRIBUTION_PROFILE_DURATION_S = 0.05, 0.2


class PairedCase(NamedTuple):
    case: Case
    base: Variant | None  # None for a new case, which is only verified and timed
    new: Variant


class PairedResults(NamedTuple):
    base: Result | None
    new: Result


def should_stop_sampling(base: Result, new: Result, threshold: float, case_count: int) -> bool:
    """Return whether the verdict is final, or MAX_PAIRS is reached."""
    pair_count = len(base.samples_by_process)
    if pair_count < MIN_PAIRS:
        return False
    verdict = classify_change(base, new, threshold, case_count).verdict
    is_change = verdict != INCONCLUSIVE and pair_count in INTERIM_PAIR_COUNTS
    return verdict == SAME or is_change or pair_count >= MAX_PAIRS


@dataclass
class PairedRunner:
    output_directory: Path
    limits: TimeLimits
    thresholds: Thresholds
    profile_duration_s: float = PROFILE_DURATION_S  # at least
    keeps_timeline: bool = False

    def measure_cases(
        self, cases: Sequence[PairedCase], on_case_finished: Callable[[PairedResults], None]
    ) -> None:
        """Call it under the measurement lock."""
        with show_progress(len(cases)) as on_progress:
            for paired_case in cases:
                on_case_finished(self.measure_case(paired_case, len(cases), on_progress))
                on_progress(f"timed {paired_case.case.id}", 1)

    def measure_case(
        self, paired: PairedCase, case_count: int, on_progress: ProgressCallback = lambda text, count: None
    ) -> PairedResults:
        """Measure one of the `case_count` cases of a comparison."""
        base, new = self._measure_pairs(paired, case_count, on_progress)
        return PairedResults(base and replace(base, case=paired.case), replace(new, case=paired.case))

    def _measure_pairs(
        self, paired: PairedCase, case_count: int, on_progress: ProgressCallback
    ) -> PairedResults:
        case = paired.case
        if reason := get_skip_reason(case):
            return PairedResults(None, Result(case, "skipped", reason))
        threshold = self.thresholds.get_threshold(case.id)
        deadline = time.monotonic() + self.limits.timeout_s
        results: list[Result] = []
        for pair_count in range(1, MAX_PAIRS + 1):
            on_progress(f"{format_case(case)}: pair {pair_count}", 0)
            results = self._add_pair(paired, results, threshold)
            if len(results) < len(SIDES) or any(result.status != "ok" for result in results):
                break
            is_late = pair_count in INTERIM_PAIR_COUNTS and time.monotonic() > deadline
            if is_late or should_stop_sampling(results[0], results[1], threshold, case_count):
                break
        return PairedResults(results[0] if paired.base else None, results[-1])

    def _add_pair(self, paired: PairedCase, earlier: list[Result], threshold: float) -> list[Result]:
        """Return each side's result with one more process. The first pair is verified and profiled."""
        pair_index = len(earlier[0].samples_by_process) if earlier else 0
        timing_group_id = earlier[0].timing_group_id if earlier else uuid.uuid4().hex[:12]
        # Outputs that differ are computed twice, to tell a change from unseeded inputs.
        repeats_outputs = pair_index == 1 and describe_output_change(*earlier) is not None
        # Workers of earlier releases, which have no fingerprint, always verify.
        only_times = bool(earlier) and not repeats_outputs and all(result.fingerprint for result in earlier)
        with contextlib.ExitStack() as stack:
            measurements = []
            for name, side in zip(SIDES, (paired.base, paired.new), strict=True):
                if side:
                    logs = self.output_directory / name / "logs"
                    measurements.append(
                        CaseMeasurement.from_case(side.case, timing_group_id, logs, side.source)
                    )
                    measurements[-1].only_times = only_times
                    stack.callback(measurements[-1].close)
            # Each side starts first in turn.
            self._sample_pair(measurements if pair_index % 2 else measurements[::-1], threshold)
            if not earlier:
                self._profile_pair(measurements, threshold)
        results = list(filter(None, (measurement.get_final_result() for measurement in measurements)))
        if repeats_outputs and describe_output_change(earlier[0], results[0]):
            earlier[0].outputs = None
        return list(map(Result.with_rerun, earlier, results)) if earlier else results

    def _sample_pair(self, measurements: list[CaseMeasurement], threshold: float) -> None:
        set_up_all(measurements, self.limits.timeout_s, lambda description, cases_done: None)
        results = [measurement.result for measurement in measurements]
        if len(results) == len(SIDES) and is_identical(*results):
            for result in results:
                result.status = "verified"
        deadline = time.monotonic() + PAIR_DURATION_S * Thresholds.default / threshold

        def is_precise(running: list[Result]) -> bool:
            if len(running[0].samples) < MIN_ROUNDS_PER_PAIR:
                return False
            variance = estimate_sampling_variance(running[0].samples, running[-1].samples)
            return variance <= (TARGET_ERROR_FRACTION * threshold) ** 2 or time.monotonic() > deadline

        sample_interleaved(
            measurements,
            sample_duration_s=MIN_SAMPLE_DURATION_S,
            budget_per_case_s=self.limits.budget_s / len(measurements),
            is_precise=is_precise,
        )

    def _profile_pair(self, measurements: list[CaseMeasurement], threshold: float) -> None:
        """A case that seems slower gets a longer profile, for its attribution."""
        times = [measurement.result.median_time_s for measurement in measurements if measurement.is_running]
        seems_slower = len(times) == len(SIDES) and times[1] > times[0] * (1 + threshold / 2)
        duration_s = max(self.profile_duration_s, ATTRIBUTION_PROFILE_DURATION_S if seems_slower else 0)
        for measurement in measurements:
            measurement.collect_profile(duration_s, detailed=self.keeps_timeline)
