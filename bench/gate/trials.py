"""`python -m bench.gate.trials`: counts the gate's false alarms and detections.

Each trial is the command that a user types, in a new process. Every trial is counted.
"""

import contextlib
import random
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer
from pytest_benchmark.utils import parse_compare_fail

from bench.analysis.estimates import SLOWER
from bench.analysis.formatting import format_commit
from bench.analysis.merging import group_by
from bench.analysis.regression import compare_runs
from bench.analysis.verdict import SAME
from bench.gate.baselines import BASELINE_DIRECTORY, Baselines
from bench.gate.trial_repository import BATCHES, LAYER_COUNT, TrialRepository, apply_load
from bench.report.tables import Table, render_markdown_table
from bench.runner import machine_info
from bench.runner.paired import SIDES
from bench.runner.source_info import describe_source
from bench.schema.settings import Thresholds
from bench.storage import results_file
from bench.storage.output_directory import create_output_directory
from bench.storage.output_files import write_files
from minigpt.cli.exit_status import run_app
from minigpt.errors import UsageError

PYTEST_BENCHMARK_GATE = "median:5%"
CREEP_PERCENT, CREEP_COMMIT_COUNT, BISECT_COMMIT_COUNT = 3, 5, 30


class Scenario(NamedTuple):
    matmuls_per_layer: int  # so that the slowdown is a whole number of matmuls
    slowdown_percent: int = 0
    threshold_percent: int = 5


SCENARIOS = {
    "identical": Scenario(2),
    "harmless": Scenario(2),
    "slower10": Scenario(2, 10),
    "slower4": Scenario(5, 4, threshold_percent=2),
    "slower2": Scenario(5, 2, threshold_percent=1),
    "creep": Scenario(10, CREEP_PERCENT),
    "bisect": Scenario(2, 10),
}


class Trial(msgspec.Struct):
    scenario: str
    is_loaded: bool
    commit: str
    batch: int  # of the case that is slowed, if any is
    layer: int
    seconds: float = 0
    exit_status: int = 0
    is_right: bool = False
    verdicts: dict[int, str] = {}  # by batch
    ratios: dict[int, tuple[float, ...]] = {}
    pair_counts: dict[int, int] = {}
    failed_pytest_benchmark_gate: bool | None = None
    first_failing_commit: int | None = None  # in "creep", from 1


class Record(msgspec.Struct):
    machine: dict[str, Any]
    device: str
    trials: list[Trial]


class TrialRunner:
    def __init__(self, repository: TrialRepository, scenario: Scenario) -> None:
        self.repository = repository
        self.scenario = scenario
        self._storage = repository.directory / BASELINE_DIRECTORY

    def write_model(
        self, trial: Trial | None = None, slowdown_count: int = 1, rotation_index: int = 0
    ) -> None:
        count = self.scenario.matmuls_per_layer
        extra_count = slowdown_count * self.scenario.slowdown_percent * count * LAYER_COUNT // 100
        extra = {(trial.batch, trial.layer): extra_count} if trial and extra_count else {}
        self.repository.write_model(
            MATMULS_PER_LAYER=count, EXTRA_MATMULS=extra, ROTATION_INDEX=rotation_index
        )

    def save_baseline(self) -> None:
        self.write_model()
        shutil.rmtree(self._storage, ignore_errors=True)
        flags = " ".join(self.repository.get_axis_flags())
        if (
            done := self.repository.run_module("pytest", "--benchmark-autosave", f"--bench={flags}")
        ).returncode:
            raise UsageError(f"no baseline was saved: {done.stdout}")

    def run_comparison(self, trial: Trial) -> None:
        self.write_model(trial, rotation_index=int(trial.scenario == "harmless"))
        threshold = self.scenario.threshold_percent
        flags = [] if threshold == Scenario(0).threshold_percent else [f"--bench=--threshold {threshold}"]
        shutil.rmtree(self.repository.directory / "runs", ignore_errors=True)
        trial.exit_status = self.repository.run_module("pytest", "--benchmark-compare", *flags).returncode
        first_layer = self._record_verdicts(trial)
        if self.scenario.slowdown_percent:
            is_caught = trial.exit_status == 1 and trial.verdicts.get(trial.batch) == SLOWER
            trial.is_right = is_caught and first_layer == f"layer{trial.layer}"
        else:
            trial.is_right = trial.exit_status != 1

    def _record_verdicts(self, trial: Trial) -> str | None:
        """Return the first layer that is blamed. pytest-benchmark's check gets the saved times."""
        (directory,) = (self.repository.directory / "runs").iterdir()
        base, new = (results_file.read_run(directory / side) for side in SIDES)
        (saved,) = Baselines.load(self._storage).runs.values()
        thresholds = Thresholds(self.scenario.threshold_percent / 100)
        saved_results = {result.case.batch: result for result in saved.results}
        first_layer = None
        for comparison in compare_runs([saved, base], new, thresholds, "").cases:
            assert comparison.new
            batch = comparison.new.case.batch
            trial.verdicts[batch] = comparison.verdict
            if comparison.change:
                trial.ratios[batch] = tuple(round(value, 4) for value in comparison.change.ratio)
                trial.pair_counts[batch] = len(comparison.new.samples_by_process)
                stats = (
                    results_file.encode_benchmark(x)["stats"] for x in (comparison.new, saved_results[batch])
                )
                has_failed = bool(parse_compare_fail(PYTEST_BENCHMARK_GATE).fails(*stats))
                trial.failed_pytest_benchmark_gate = trial.failed_pytest_benchmark_gate or has_failed
            if batch == trial.batch and comparison.attribution and comparison.attribution.layers:
                first_layer = comparison.attribution.layers[0].layer
        return first_layer

    def run_creep(self, trial: Trial) -> None:
        """Each commit is gated and, if the gate lets it, saved."""
        for number in range(1, CREEP_COMMIT_COUNT + 1):
            self.write_model(trial, slowdown_count=number)
            self.repository.commit_changes(f"Slowdown {number}")
            done = self.repository.run_module("pytest", "--benchmark-compare", "--benchmark-autosave")
            if (status := done.returncode) == 1:
                trial.first_failing_commit, trial.exit_status, trial.is_right = number, status, number <= 3
                return

    def run_bisect(self, trial: Trial, rng: random.Random) -> None:
        """Every commit edits the model, so that none is skipped as identical to its parent."""
        planted_index, commit_ids = rng.randrange(1, BISECT_COMMIT_COUNT), []
        for index in range(BISECT_COMMIT_COUNT):
            self.write_model(trial if index >= planted_index else None)
            with (self.repository.directory / "model.py").open("a") as file:
                file.write(f"REVISION = {index}\n")
            commit_ids.append(self.repository.commit_changes(f"Revision {index}"))
        done = self.repository.run_module("bench", "bisect", commit_ids[0], *self.repository.get_axis_flags())
        trial.exit_status = done.returncode
        names_commit = f"The first slower commit:\n  {commit_ids[planted_index][:10]}" in done.stdout
        trial.is_right = names_commit and bool(re.search(rf"is slower:\n  layer{trial.layer}:", done.stdout))


def format_counts(record: Record) -> str:
    headers = [
        "scenario",
        "machine",
        "right",
        "cases same",
        f"alarms of {PYTEST_BENCHMARK_GATE}",
        "measured",
        "median s",
    ]
    rows = []
    for (name, is_loaded), group in group_by(record.trials, lambda x: (x.scenario, x.is_loaded)).items():
        verdicts = [verdict for trial in group for verdict in trial.verdicts.values()]
        ratios = [trial.ratios[trial.batch][0] for trial in group if trial.batch in trial.ratios]
        alarms = [x.failed_pytest_benchmark_gate for x in group if x.failed_pytest_benchmark_gate is not None]
        rows.append(
            [
                name,
                "loaded" if is_loaded else "quiet",
                f"{sum(trial.is_right for trial in group)} of {len(group)}",
                "" if SCENARIOS[name].slowdown_percent else f"{verdicts.count(SAME)} of {len(verdicts)}",
                f"{sum(alarms)} of {len(alarms)}" if alarms else "",
                f"{statistics.median(ratios) - 1:+.1%}" if ratios else "",
                f"{statistics.median(trial.seconds for trial in group):.1f}",
            ]
        )
    commits = ", ".join(dict.fromkeys(trial.commit for trial in record.trials))
    table = render_markdown_table(Table(headers, rows, (0, 1)))
    return f"Device {record.device}. Commit {commits}.\n\n{table}\n"


def run_trials(
    counts: Annotated[list[str], typer.Argument(metavar="SCENARIO=COUNT", help=", ".join(SCENARIOS))],
    load: Annotated[bool, typer.Option("--load", help="Load every core intermittently.")] = False,
    device: str = "cpu",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Its earlier trials count.")] = None,
) -> None:
    """Count the gate's right verdicts, beside the alarms of pytest-benchmark's own gate."""
    totals = [text.partition("=")[::2] for text in counts]
    if not all(name in SCENARIOS and total.isdecimal() for name, total in totals):
        raise UsageError(f"expected SCENARIO=COUNT, with SCENARIO one of {', '.join(SCENARIOS)}")
    directory = create_output_directory(out, "trials")
    record = Record(machine_info.describe_machine(), device, [])
    if (directory / "trials.json").exists():
        record = msgspec.json.decode((directory / "trials.json").read_bytes(), type=Record)
    commit = format_commit(describe_source([]))
    for name, total in totals:
        done_count = sum((trial.scenario, trial.is_loaded) == (name, load) for trial in record.trials)
        with tempfile.TemporaryDirectory(prefix="minigpt-trials-") as temporary:
            runner = TrialRunner(TrialRepository(Path(temporary).resolve(), device), SCENARIOS[name])
            for index in range(done_count, int(total)):
                if name == "creep" or (index == done_count and name != "bisect"):
                    runner.save_baseline()
                rng = random.Random(f"{name} {index}")
                trial = Trial(name, load, commit, BATCHES[index % len(BATCHES)], rng.randrange(LAYER_COUNT))
                with apply_load() if load else contextlib.nullcontext():
                    _time_trial(runner, trial, rng)
                record.trials.append(trial)
                print(trial, flush=True)
                files = {
                    "trials.json": msgspec.json.encode(record),
                    "trials.md": format_counts(record).encode(),
                }
                write_files(directory, files)
    print(format_counts(record))


def _time_trial(runner: TrialRunner, trial: Trial, rng: random.Random) -> None:
    started = time.monotonic()
    if trial.scenario == "bisect":
        runner.run_bisect(trial, rng)
    elif trial.scenario == "creep":
        runner.run_creep(trial)
    else:
        runner.run_comparison(trial)
    trial.seconds = round(time.monotonic() - started, 2)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(run_trials)
    run_app(app, "python -m bench.gate.trials")
