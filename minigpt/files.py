"""File-system helpers. A crash during an atomic write leaves either the old contents or the new."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

RUNS_DIRECTORY = Path("runs")  # the default parent of output directories


def write_atomically(path: Path, data: bytes, mode: int = 0o666, keep_as: Path | None = None) -> None:
    """Replace `path` with `data`. The old file is renamed to `keep_as` once the new one is complete."""
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")  # unique system-wide
    with attach_path_to_errors(path):
        try:
            partial.touch(mode)
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if keep_as:
                path.rename(keep_as)
            partial.replace(path)
            with open_directory(path.parent) as descriptor:
                os.fsync(descriptor)  # so that no later change reaches the disk before this one
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Add `path` to an OSError: those from write() and fsync(), such as ENOSPC, have no file name."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def read_prefix(path: Path) -> bytes:
    """Return enough of a file's first bytes to recognize its format."""
    with path.open("rb") as file:
        return file.read(4096)


def create_writable_directory(directory: Path) -> None:
    """Create `directory` if it is missing. Raise OSError unless a file can be created in it."""
    with attach_path_to_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()


@contextlib.contextmanager
def open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
