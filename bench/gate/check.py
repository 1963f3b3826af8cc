"""The baseline workflow that `compare --baseline` and pytest share: compare, decide the status, save."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from bench.analysis.estimates import FASTER
from bench.analysis.formatting import format_count
from bench.analysis.outputs import is_identical
from bench.analysis.regression import BROKEN, NEW, CaseComparison, RunComparison, compare_runs
from bench.gate.baseline_source import SourceRestorer
from bench.gate.baselines import SAVE_HINT, Baselines
from bench.gate.comparison import compare_sides, start_runs
from bench.runner import machine_info
from bench.runner.contention import acquire_measurement_lock
from bench.runner.paired import PairedCase, PairedRunner
from bench.runner.progress import show_progress
from bench.runner.scheduling import Runner
from bench.runner.source import Variant, get_working_source
from bench.schema.case import Case
from bench.schema.results import SKIPPED_TEST, Result, Run
from bench.schema.settings import Thresholds, TimeLimits
from bench.storage import output_files
from bench.storage.case_files import find_changed_file
from bench.storage.dependencies import find_changed_dependency
from minigpt.cli.exit_status import BAD_USAGE, FAILED
from minigpt.errors import UsageError

_ACCEPT_HINT = "save a new one with --accept"


def require_baselines(baselines: Baselines) -> None:
    if baselines.unavailable_reason:
        raise UsageError(f"{baselines.unavailable_reason}; {SAVE_HINT}")


def _needs_timing(baseline: Result, result: Result) -> bool:
    is_same_problem = not find_changed_file(baseline.case, result.case)
    return result.is_correct and is_same_problem and not is_identical(baseline, result)


@dataclass(kw_only=True)
class BaselineCheck:
    baselines: Baselines
    limits: TimeLimits
    thresholds: Thresholds
    requires_comparison: bool  # it is an error if no case can be compared
    saves: bool
    accepts: bool  # with `saves`, every case that runs correctly passes and is saved
    run: Run | None = None  # of the working tree alone
    comparison: RunComparison | None = None

    @classmethod
    def load(
        cls, limits: TimeLimits, thresholds: Thresholds, *, saves: bool, accepts: bool
    ) -> "BaselineCheck":
        """A case's first baseline has nothing to be compared with, and that is no error."""
        baselines = Baselines.load()
        if not saves:
            require_baselines(baselines)
        return cls(
            baselines=baselines,
            limits=limits,
            thresholds=thresholds,
            requires_comparison=not saves,
            saves=saves,
            accepts=accepts,
        )

    def identify_cases(self, cases: Sequence[Case], output_directory: Path) -> Run:
        """Verify `cases` without timing them, for a comparison that saves and reports no times."""
        runner = Runner(output_directory / "logs", self.limits, times_cases=False)
        run = machine_info.start_run(runner.results, self.limits, cases)
        # A target whose files changed goes straight to its pairs, which verify it too.
        for case_id, (baseline, _) in self.baselines.find_timed(cases).items():
            case = next((case for case in cases if case.id == case_id), None)
            if case and baseline.sources and find_changed_dependency(baseline.dependencies):
                runner.results.append(Result(case, "verified"))
        with (
            acquire_measurement_lock(),
            show_progress(len(cases) - len(runner.results)) as runner.on_progress,
        ):
            output_files.reserve_names(output_directory, output_files.RUN_NAMES)
            runner.measure_cases(cases)
        return run

    def compare_run(self, run: Run, output_directory: Path) -> RunComparison:
        """Time each case of `run` that differs from its baseline against that baseline's source."""
        run.results = [result for result in run.results if not result.reason.startswith(SKIPPED_TEST)]
        self.run = run
        stored = self.baselines.find_timed(result.case for result in run.results)
        runner = PairedRunner(output_directory, self.limits, self.thresholds)
        base_results, new_results, paired_cases = [], [], []
        with SourceRestorer(self.baselines.source_directory) as restorer:
            for result in run.results:
                case = result.case
                baseline, baseline_run = stored.get(case.id, (None, None))
                if not (baseline and baseline_run and _needs_timing(baseline, result)):
                    new_results.append(result)
                else:
                    try:
                        base = restorer.restore_variant(case, baseline, baseline_run)
                    except UsageError as error:
                        reason = f"the baseline cannot be run: {error}; {_ACCEPT_HINT}"
                        base_results.append(Result(case, "skipped", reason))
                        new_results.append(result)
                    else:
                        paired_cases.append(PairedCase(case, base, Variant(case, get_working_source(case))))
            base_run, new_run = start_runs(paired_cases, runner)
            base_run.results += base_results
            new_run.results += new_results
            if compare_sides(paired_cases, runner, base_run, new_run, "").is_interrupted:
                raise KeyboardInterrupt
        self.comparison = self._compare_with_stored_runs(
            base_run, replace(run, results=new_run.results), stored
        )
        return self.comparison

    def _compare_with_stored_runs(
        self, base: Run, new: Run, stored: dict[str, tuple[Result, Run]]
    ) -> RunComparison:
        """Judge by the paired results, and name each baseline's own commit and settings."""
        paired = {result.case.id: result for result in base.results}
        selected_ids = {result.case.id for result in new.results}
        runs, numbers = [], []
        for file, run in self.baselines.runs.items():
            current = {case_id: result for case_id, (result, source) in stored.items() if source is run}
            runs.append(replace(run, results=[paired.get(case_id, x) for case_id, x in current.items()]))
            if selected_ids & current.keys():
                numbers.append(file.stem.partition("_")[0])
        against = (
            f"baseline{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"
            if numbers
            else "the saved baselines"
        )
        return compare_runs(runs, new, self.thresholds, against)

    @property
    def failures(self) -> dict[str, CaseComparison]:
        """The cases that regressed or could not be judged, by id."""
        cases = self.comparison.cases if self.comparison else []
        accepted_ids = (
            {result.case.id for result in self.run.timed}
            if self.accepts and self.saves and self.run
            else set()
        )
        return {
            case.case_id: case
            for case in cases
            if case.exit_status and (case.verdict == BROKEN or case.case_id not in accepted_ids)
        }

    @property
    def usage_error(self) -> str | None:
        """Why the requested comparison or save did not happen."""
        if (
            self.requires_comparison
            and not (self.comparison and self.comparison.has_compared_case)
            and not self.failures
        ):
            reason = self.baselines.unavailable_reason or "no selected benchmark both ran and has a baseline"
            return None if self.accepts and self.saves else f"nothing was compared: {reason}"
        if self.saves and not (self.run and self.run.timed):
            return "nothing was timed, so no baseline was saved"
        return None

    @property
    def exit_status(self) -> int:
        statuses = {case.exit_status for case in self.failures.values()}
        return FAILED if FAILED in statuses else BAD_USAGE if statuses or self.usage_error else 0

    def save_baseline(self, name: str = "", number: int = 0, excluded_ids: Collection[str] = ()) -> str:
        """Save the cases that are new, faster or accepted, and return a message that says what was done."""
        assert self.run and self.comparison
        if self.exit_status == FAILED and not self.accepts:
            return "No baseline was saved, since the run failed the gate; --accept saves it all the same."
        verdicts = {case.case_id: case.verdict for case in self.comparison.cases}
        moved = [
            result
            for result in self.run.timed
            if result.case.id not in excluded_ids
            and (
                verdicts.get(result.case.id) in (NEW, FASTER)
                or (self.accepts and result.case.id not in self.failures)
            )
        ]
        if not moved:
            return "No baseline moved: one moves only for a case that is new or faster, or with --accept."
        file = self.baselines.save_results(self.run, moved, name, number)
        return f"Saved {format_count(len(moved), 'case')} as the baseline {file}."
