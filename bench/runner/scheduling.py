"""Groups cases by problem and available memory, and measures each group in interleaved rounds."""

import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from bench.planning.availability import get_skip_reason
from bench.runner import gpu_memory
from bench.runner.measurement import CaseMeasurement, ProgressCallback, set_up_all
from bench.runner.sampling import has_converged, sample_interleaved
from bench.runner.source import Source
from bench.schema.case import Case
from bench.schema.results import Result
from bench.schema.settings import TimeLimits
from bench.workloads import costs
from minigpt.system import hardware

MIN_SAMPLE_DURATION_S = 0.025
PROFILE_DURATION_S = 0.02
FREE_MEMORY_FRACTION = 0.7


@dataclass
class Runner:
    logs: Path
    limits: TimeLimits = field(default_factory=TimeLimits)
    on_progress: ProgressCallback = lambda description, cases_done: None
    results: list[Result] = field(default_factory=list)
    times_cases: bool = True  # or else they are only verified
    source: Source | None = None  # None for the working tree

    def get_unmeasured_cases(self, cases: Sequence[Case]) -> list[Case]:
        done = {result.case for result in self.results}
        return [case for case in cases if case not in done]

    def measure_cases(
        self, cases: Sequence[Case], on_group_finished: Callable[[], None] = lambda: None
    ) -> None:
        """Add a result for each case that lacks one. After Ctrl-C, `results` holds the finished ones."""
        runnable = []
        for case in self.get_unmeasured_cases(cases):
            if reason := get_skip_reason(case):
                self.results.append(Result(case, "skipped", reason))
            elif (needed := costs.estimate_worker_bytes(case)) > (installed := psutil.virtual_memory().total):
                reason = f"out of memory: it needs about {needed / 1e9:,.0f} GB, of {installed / 1e9:,.0f}"
                self.results.append(Result(case, "failed", reason))
            else:
                runnable.append(case)
        memory = psutil.virtual_memory().available * FREE_MEMORY_FRACTION
        uses_cuda = any(case.device == "cuda" for case in runnable)
        gpu_bytes = gpu_memory.query_free_bytes() * FREE_MEMORY_FRACTION if uses_cuda else 0
        timing_groups = partition_timing_groups(runnable, memory, gpu_bytes)
        try:
            for setup_batch in partition_setup_batches(
                timing_groups, memory, 2 * hardware.count_usable_cores(), gpu_bytes
            ):
                self._measure_setup_batch(setup_batch, on_group_finished)
        finally:
            order = {case: index for index, case in enumerate(cases)}
            self.results.sort(key=lambda result: order.get(result.case, -1))

    def _measure_setup_batch(
        self, setup_batch: list[list[Case]], on_group_finished: Callable[[], None]
    ) -> None:
        group_ids = [uuid.uuid4().hex[:12] for _ in setup_batch]
        pending = [
            [CaseMeasurement.from_case(case, name, self.logs, self.source) for case in timing_group]
            for name, timing_group in zip(group_ids, setup_batch, strict=True)
        ]
        try:
            all_measurements = [measurement for timing_group in pending for measurement in timing_group]
            set_up_all(all_measurements, self.limits.timeout_s, self.on_progress)
            while pending:
                self._measure_timing_group(pending[0])
                self._collect_results(pending.pop(0))
                on_group_finished()
        finally:
            for timing_group in pending:
                self._collect_results(timing_group)

    def _collect_results(self, measurements: list[CaseMeasurement]) -> None:
        for measurement in measurements:
            measurement.close()
        self.results += filter(None, (measurement.get_final_result() for measurement in measurements))

    def _measure_timing_group(self, measurements: list[CaseMeasurement]) -> None:
        if not self.times_cases:
            for measurement in filter(lambda measurement: measurement.is_running, measurements):
                measurement.result.status = "verified"
            return
        problem_id = measurements[0].result.case.problem_id
        self.on_progress(f"timing {problem_id}", 0)
        stopped = "interrupted"
        try:
            sample_interleaved(
                measurements,
                sample_duration_s=MIN_SAMPLE_DURATION_S,
                budget_per_case_s=self.limits.budget_s,
            )
            stopped = "budget"
        finally:
            for measurement in measurements:
                if measurement.is_running and measurement.get_final_result():
                    measurement.result.stopped = "tight" if has_converged(measurement.result) else stopped
                    measurement.result.contended = 2 * measurement.contended_round_count > len(
                        measurement.result.samples
                    )
        for measurement in measurements:
            measurement.collect_profile(PROFILE_DURATION_S)
        self.on_progress(f"timed {problem_id}", 0.25 * len(measurements))


def _fits_in_memory(cases: Sequence[Case], memory_bytes: float, gpu_bytes: float) -> bool:
    """Return whether the workers fit in host and GPU memory together, with room for one set-up at a time."""
    resident_bytes = sum(map(costs.estimate_resident_bytes, cases))
    host_bytes = resident_bytes + max(map(costs.estimate_transient_bytes, cases))
    return host_bytes <= memory_bytes and sum(map(costs.estimate_gpu_bytes, cases)) <= gpu_bytes


def partition_timing_groups(
    cases: Iterable[Case], memory_bytes: float, gpu_bytes: float = math.inf
) -> list[list[Case]]:
    """Group the cases of each problem, splitting a group whose workers would not fit in memory together."""
    by_problem: dict[str, list[list[Case]]] = {}
    for case in cases:
        groups = by_problem.setdefault(case.problem_id, [[]])
        if groups[-1] and not _fits_in_memory([*groups[-1], case], memory_bytes, gpu_bytes):
            groups.append([])
        groups[-1].append(case)
    return [group for groups in by_problem.values() for group in groups]


def partition_setup_batches(
    timing_groups: list[list[Case]], memory_bytes: float, max_worker_count: int, gpu_bytes: float = math.inf
) -> list[list[list[Case]]]:
    """Batch small timing groups, so that their set-up uses every core. Groups are still timed separately."""
    batches: list[list[list[Case]]] = []
    for timing_group in timing_groups:
        together = [case for member in [*(batches[-1] if batches else []), timing_group] for case in member]
        if (
            batches
            and len(together) <= max_worker_count
            and _fits_in_memory(together, memory_bytes, gpu_bytes)
        ):
            batches[-1].append(timing_group)
        else:
            batches.append([timing_group])
    return batches
