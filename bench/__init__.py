"""Benchmarks and kernel profiles for the Mini-GPT."""

import atexit
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from minigpt.scopes import scope

if TYPE_CHECKING:
    import pandas as pd

    from bench.worker.loaded_schedules import LoadedSchedules

__all__ = ["load", "load_schedules", "scope"]


def load(*runs: str | Path) -> "pd.DataFrame":
    """Return the unescaped rows of `results.csv` for `runs`, each a directory or a results file."""
    # Imported here, so that workers and `--help` don't wait for pandas.
    from bench.report.dataframe import build_dataframe
    from bench.storage import results_file

    files = (file for run in runs for file in results_file.list_results_files(Path(run)))
    return build_dataframe(list(map(results_file.read_run, files)))


def load_schedules(path: str | Path) -> "LoadedSchedules":
    """Apply a file from `minigpt-bench tune` to the kernels that this process compiles from now on.

    Entries that match no kernel are reported by a warning as the process exits.
    """
    from bench.worker.loaded_schedules import LoadedSchedules

    schedules = LoadedSchedules(Path(path))

    @atexit.register
    def warn_of_unused_entries() -> None:
        if message := schedules.describe_unused_entries():
            warnings.warn(message, stacklevel=1)

    return schedules
