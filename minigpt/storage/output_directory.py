"""Decides whether `train` may write to a directory. It never replaces a file that it did not write."""

import os
from pathlib import Path

from minigpt.errors import UsageError
from minigpt.storage import checkpoint, loss_history, model_files


def validate_output_directory(directory: Path, *, resume: bool, overwrite: bool) -> None:
    """Raise UsageError unless a training run can use `directory`."""
    if resume and overwrite:
        raise UsageError("--resume and --overwrite exclude each other")
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"--out takes a directory, and {directory} is a file")
    if resume and not checkpoint.has_checkpoint(directory):
        raise UsageError(f"{directory} holds no checkpoint to resume")
    if foreign_path := _find_foreign_path(directory):
        raise UsageError(f"{foreign_path} was not written by minigpt train; move it, or use another --out")
    if resume or overwrite:
        return
    if checkpoint.has_checkpoint(directory):
        raise UsageError(f"{directory} holds a checkpoint; use --resume, --overwrite or another --out")
    for name in (
        loss_history.TABLE,
        loss_history.PLOT,
        model_files.WEIGHTS,
        f"{checkpoint.BEST}/{checkpoint.INDEX}",
    ):
        if (directory / name).exists():
            raise UsageError(f"{directory} holds {name}; use --overwrite or another --out")


def _find_foreign_path(directory: Path) -> Path | None:
    """Return a path that a run would replace or shadow, and that no earlier run wrote."""
    best_directory = directory / checkpoint.BEST
    if os.path.lexists(best_directory) and not best_directory.is_dir():
        return best_directory
    if (best_directory / model_files.WEIGHTS).exists():
        return best_directory / model_files.WEIGHTS
    recognizers = {
        directory / checkpoint.INDEX: checkpoint.is_index_file,
        best_directory / checkpoint.INDEX: checkpoint.is_index_file,
        directory / loss_history.TABLE: loss_history.is_table_file,
        directory / loss_history.PLOT: loss_history.is_plot_file,
    }
    for path, is_recognized in recognizers.items():
        if os.path.lexists(path) and not (path.is_file() and is_recognized(path)):
            return path
    return None
