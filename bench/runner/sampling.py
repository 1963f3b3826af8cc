"""The sampling loop, which `run`, the baseline gate and `compare --against` share."""

import itertools
import os
import time
from collections.abc import Callable, Sequence

import psutil

from bench.analysis.estimates import estimate_time
from bench.runner.measurement import CaseMeasurement
from bench.schema.results import MIN_SAMPLE_COUNT, Result

MAX_RELATIVE_CI_WIDTH = 0.04  # the width of the interval over the median: ±2%
MIN_ROUNDS_FOR_CONVERGENCE = 12  # fewer samples may agree by chance


def sample_interleaved(
    measurements: Sequence[CaseMeasurement],
    *,
    sample_duration_s: float,
    budget_per_case_s: float,
    is_precise: Callable[[list[Result]], bool] = lambda results: all(map(has_converged, results)),
) -> None:
    """Collect one sample per case in each round, until `is_precise` holds or the budget is spent."""
    start_time = time.monotonic()
    for round_index in itertools.count():
        running = [measurement for measurement in measurements if measurement.is_running]
        is_over_budget = time.monotonic() - start_time >= budget_per_case_s * len(running)
        if is_over_budget and round_index >= MIN_SAMPLE_COUNT:
            return
        if not running or is_precise([measurement.result for measurement in running]):
            return
        # Single-threaded cases share this process's core, since vCPUs differ in speed.
        core = psutil.Process().cpu_num() if hasattr(os, "sched_setaffinity") else None
        # The order alternates, so that no case always runs after the same one.
        for measurement in running if round_index % 2 else reversed(running):
            measurement.collect_sample(sample_duration_s, core)


def has_converged(result: Result) -> bool:
    return (
        len(result.samples) >= MIN_ROUNDS_FOR_CONVERGENCE
        and estimate_time(result).relative_width <= MAX_RELATIVE_CI_WIDTH
    )
