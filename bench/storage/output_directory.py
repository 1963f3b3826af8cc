"""Where a command writes its files."""

import itertools
import time
from pathlib import Path

from minigpt.errors import UsageError
from minigpt.files import RUNS_DIRECTORY, create_writable_directory


def create_output_directory(requested: Path | None, kind: str = "") -> Path:
    """Return `requested`, or a new directory under `runs/`. Raise UsageError if it is not writable."""
    try:
        if requested is None:
            return create_unique_directory(
                RUNS_DIRECTORY / "-".join(filter(None, [time.strftime("%Y%m%d-%H%M%S"), kind]))
            )
        create_writable_directory(requested)
    except OSError as error:
        raise UsageError(f"cannot write to {requested or RUNS_DIRECTORY}: {error.strerror}") from error
    return requested


def create_unique_directory(stem: Path) -> Path:
    """Create and return `stem`, or if that exists, `stem-2`, `stem-3` and so on."""
    for attempt in itertools.count(1):
        directory = stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}")
        try:
            directory.mkdir(parents=True)
        except FileExistsError:
            if not directory.parent.is_dir():
                raise
            continue
        return directory
    raise AssertionError("unreachable")
