"""A whole run: measure some cases, with progress, and keep the results on disk as they come."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.planning import axes
from bench.planning.availability import get_skip_reason
from bench.runner import contention, machine_info
from bench.runner.profiling import add_rooflines
from bench.runner.progress import show_progress
from bench.runner.resume import read_finished_results
from bench.runner.scheduling import Runner
from bench.schema.case import Case
from bench.schema.results import Run
from bench.schema.settings import TimeLimits
from bench.schema.variables import THREAD_LIMITS
from bench.storage import output_files, results_file


def record_run(
    cases: Sequence[Case],
    output_directory: Path,
    limits: TimeLimits,
    label: str = "",
    resume: bool = False,
    with_rooflines: bool = False,
    on_save_error: Callable[[Run], None] = lambda run: None,
) -> tuple[Run, bool]:
    """Measure `cases` and store the run. Return it, and whether Ctrl-C interrupted it."""
    warn_of_ignored_settings()
    runner = Runner(output_directory / "logs", limits)
    run = machine_info.start_run(runner.results, limits, cases, label)
    store = results_file.IncrementalWriter(run, output_directory)
    with contention.acquire_measurement_lock():
        if resume:
            runner.results += read_finished_results(store.file, run, cases)
        # Under the lock, so that the files of a run in progress are never moved.
        output_files.reserve_names(output_directory, output_files.RUN_NAMES, keep_earlier=resume)
        store.write_results()
        try:
            with show_progress(
                sum(not get_skip_reason(case) for case in runner.get_unmeasured_cases(cases))
            ) as runner.on_progress:
                runner.measure_cases(cases, on_group_finished=store.write_results)
            if with_rooflines:
                add_rooflines(run, runner.logs, limits)
        except KeyboardInterrupt:
            return run, True
        finally:
            _save_final_results(store, on_save_error)
    return run, False


def _save_final_results(store: results_file.IncrementalWriter, on_save_error: Callable[[Run], None]) -> None:
    try:
        store.write_results()
    except OSError as error:
        on_save_error(store.run)
        error.add_note(
            f"it holds {store.saved_count} of the {len(store.run.results)} cases shown; "
            f"`minigpt-bench run`, with the same flags and --resume --out {store.file.parent}, goes on"
        )
        raise


def warn_of_ignored_settings() -> None:
    if limits := [name for name in THREAD_LIMITS if name in os.environ]:
        print(f"Ignoring {', '.join(limits)} in the environment; use --threads.", file=sys.stderr)
    if ignored := axes.get_ignored_settings():
        print(
            f"Ignoring {', '.join(ignored)} in the environment; --env sets and records them.", file=sys.stderr
        )


def get_exit_status(*runs: Run) -> int:
    if any(result.broken for run in runs for result in run.results):
        return 1
    return 0 if any(run.timed for run in runs) else 2
