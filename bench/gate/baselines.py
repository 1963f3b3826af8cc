"""Saved runs, in pytest-benchmark's own storage."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from pytest_benchmark.storage.file import FileStorage
from pytest_benchmark.utils import get_current_time, get_machine_id

from bench.analysis.regression import describe_machine_mismatch, select_latest_results
from bench.gate.baseline_source import SourceWriter
from bench.runner import machine_info, source_info
from bench.schema.case import Case
from bench.schema.results import Result, Run
from bench.storage import case_files, paths, results_file, snapshots
from bench.storage.output_directory import create_output_directory
from minigpt.errors import UsageError

BASELINE_DIRECTORY = Path(".benchmarks")
NUMBERED_PATTERN = "[0-9][0-9][0-9][0-9]_"
SAVE_HINT = (
    "save one with `nox -s bench`, `pytest --benchmark-autosave` or `minigpt-bench compare --baseline --save`"
)


@dataclass
class Baselines:
    """The runs that were saved on this machine, oldest first."""

    storage: FileStorage
    runs: dict[Path, Run]
    unavailable_reason: str  # why there are none

    @classmethod
    def load(cls, directory: Path = BASELINE_DIRECTORY, pattern: str = NUMBERED_PATTERN) -> "Baselines":
        """Load the runs that match `pattern`: a number, glob or file, as for `--benchmark-compare`."""
        storage = FileStorage(directory, logger=None, default_machine_id=get_machine_id())
        try:
            files = [
                file for file in storage.query(pattern) if not results_file.is_plain_benchmark_file(file)
            ]
        except ValueError as error:
            raise UsageError(str(error)) from error
        runs = {file: results_file.read_run(file) for file in files}
        machine = machine_info.describe_machine()
        matching_runs = {
            file: run for file, run in runs.items() if not describe_machine_mismatch(run.machine, machine)
        }
        if matching_runs:
            return cls(storage, matching_runs, "")
        if runs:
            mismatch = describe_machine_mismatch(runs[files[-1]].machine, machine)
            why = f"{files[-1]} is from a different machine ({mismatch})"
            return cls(storage, {}, f"there is no baseline for this machine: {why}")
        matching = "" if pattern == NUMBERED_PATTERN else f" that matches {pattern}"
        return cls(storage, {}, f"there is no baseline{matching} in {directory}")

    @property
    def source_directory(self) -> Path:
        return self.storage.path / snapshots.DIRECTORY_NAME

    def find_timed(self, cases: Iterable[Case] = ()) -> dict[str, tuple[Result, Run]]:
        """Return each case id's latest timing, preferring one with the same model and text as in `cases`."""
        entries = select_latest_results([*self.runs.values()], cases)
        return {case_id: entry for case_id, entry in entries.items() if entry[0].status == "ok"}

    def get_available_cases(self) -> list[Case]:
        """Those that have a baseline, less any whose files have gone: they are missing, not broken."""
        cases_by_files: dict[tuple[str, str, str, str], list[Case]] = {}
        for result, _ in self.find_timed().values():
            case = result.case
            cases_by_files.setdefault((case.model, case.text, case.target, case.schedules), []).append(case)
        available = []
        for cases in cases_by_files.values():
            with contextlib.suppress(UsageError):  # the model or text cannot be read
                schedules = [Path(paths.resolve_path(case.schedules)) for case in cases if case.schedules]
                if all(file.exists() for file in (*source_info.get_target_files(cases), *schedules)):
                    available += case_files.publish_cases(cases)
        return available

    def get_next_number(self) -> int:
        return max((int(file.name[:4]) for file in self.storage.query(NUMBERED_PATTERN)), default=0) + 1

    def save_results(self, run: Run, results: Sequence[Result], name: str = "", number: int = 0) -> Path:
        """Make `results`, which are from `run`, the baselines of their cases. Return the file."""
        writer = SourceWriter(self.source_directory, run)
        with_sources = [replace(result, sources=writer.write_sources(result)) for result in results]
        file = self.storage.get(f"{number or self.get_next_number():04}_{name or _format_tag(run)}.json")
        if file.exists():  # pytest-benchmark has saved the session's other tests under this name
            file = file.with_suffix(".tinygrad.json")
        create_output_directory(file.parent)
        results_file.write_run(replace(run, results=with_sources), file)
        return file


def _format_tag(run: Run) -> str:
    """Return pytest-benchmark's automatic tag, for the run's commit instead of the working directory's."""
    suffix = "_uncommited-changes" if run.commit.get("dirty") else ""
    return f"{run.commit.get('id')}_{get_current_time()}{suffix}"
