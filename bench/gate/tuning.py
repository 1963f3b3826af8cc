"""`tune`: searches for schedules, and keeps them only if the paired comparison finds the step faster."""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.analysis.estimates import FASTER
from bench.analysis.regression import CaseComparison
from bench.analysis.tuning import Tuning
from bench.gate.comparison import compare_sides, start_runs
from bench.runner import profiling
from bench.runner.contention import acquire_measurement_lock
from bench.runner.measurement import CaseMeasurement
from bench.runner.paired import PairedCase, PairedRunner
from bench.runner.schedule_search import SearchOutcome, search_schedules
from bench.runner.source import Variant, get_working_source
from bench.schema.case import Case
from bench.schema.settings import Thresholds, TimeLimits
from bench.schema.tuning import ScheduleEntry
from bench.storage import schedules_file
from minigpt.system import hardware

UNCONFIRMED_NAME = "unconfirmed-schedules.json"
_PROFILE_DURATION_S = 0.3


@dataclass
class StepTuner:
    case: Case  # with tinygrad's own schedules
    output_directory: Path
    limits: TimeLimits
    thresholds: Thresholds

    def tune_schedules(self, earlier: Sequence[ScheduleEntry], budget_s: float) -> Tuning:
        """`earlier` entries are tried first if they are for this step's kernels, and kept if they are not."""
        unconfirmed = self.output_directory / UNCONFIRMED_NAME
        started = time.monotonic()
        with acquire_measurement_lock():
            outcome = self._search_schedules(earlier, budget_s, unconfirmed)
        tuning = Tuning(self.case, "tune", outcome.curve[-1].search_s, outcome.curve)
        if outcome.entries:
            schedules_file.write_schedules(unconfirmed, outcome.entries)
            self._compare_with_default(replace(self.case, schedules=str(unconfirmed)), tuning)
        if tuning.comparison and tuning.comparison.verdict == FASTER:
            replaced = {(outcome.entries[0].tinygrad, self.case.device, key) for key in outcome.kernel_keys}
            kept = [entry for entry in earlier if entry.key not in replaced]
            tuning.schedules_file = self.output_directory / schedules_file.FILE_NAME
            schedules_file.write_schedules(tuning.schedules_file, [*kept, *outcome.entries])
        unconfirmed.unlink(missing_ok=True)
        tuning.total_s = time.monotonic() - started
        return tuning

    def audit_beam(self, width: int) -> Tuning:
        started = time.monotonic()
        tuning = Tuning(self.case, f"BEAM={width}", 0, [])
        comparison = self._compare_with_default(replace(self.case, beam=width), tuning)
        tuning.search_s = (comparison.new and comparison.new.search_s) or 0
        tuning.total_s = time.monotonic() - started
        return tuning

    def _search_schedules(
        self, seeds: Sequence[ScheduleEntry], budget_s: float, unconfirmed: Path
    ) -> SearchOutcome:
        logs = self.output_directory / "tune-logs"
        with contextlib.ExitStack() as stack:
            # With a schedules file, even an empty one, the worker keeps each kernel's graph.
            empty = Path(stack.enter_context(tempfile.TemporaryDirectory()), schedules_file.FILE_NAME)
            schedules_file.write_schedules(empty, [])
            case = replace(self.case, schedules=str(empty))
            measurement = CaseMeasurement.from_case(case, "", logs, get_working_source(case))
            stack.callback(measurement.close)
            measurement.set_up(self.limits.timeout_s, hardware.count_usable_cores())
            profile = profiling.request_profile(measurement, _PROFILE_DURATION_S, detailed=False)
            assert measurement.worker
            roofline = profiling.get_roofline(self.case.device, 1, logs, self.limits, remeasure=False)
            return search_schedules(
                measurement.worker,
                self.case.device,
                profile,
                roofline,
                seeds,
                budget_s,
                on_improvement=lambda entries: schedules_file.write_schedules(unconfirmed, entries),
            )

    def _compare_with_default(self, changed: Case, tuning: Tuning) -> CaseComparison:
        source = get_working_source(self.case)
        paired = [PairedCase(self.case, Variant(self.case, source), Variant(changed, source))]
        runner = PairedRunner(
            self.output_directory, self.limits, self.thresholds, _PROFILE_DURATION_S, keeps_timeline=True
        )
        outcome = compare_sides(paired, runner, *start_runs(paired, runner), "tinygrad's own schedules")
        if outcome.is_interrupted:
            raise KeyboardInterrupt
        (comparison,) = outcome.comparison.cases
        tuning.set_comparison(comparison)
        return comparison
