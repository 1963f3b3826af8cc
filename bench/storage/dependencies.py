"""The user's files that a target imports or reads, so that `--resume` can detect a change in any of them."""

import builtins
import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from bench.storage import paths
from bench.storage.case_files import hash_file
from bench.workloads import user_target
from minigpt.errors import UsageError
from minigpt.system import caching

# tinygrad opens weights with O_RDWR | O_CREAT, so those flags do not mark a file as an output.
_OUTPUT_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_EXCL
_CHANGED = "changed during set-up"


@contextlib.contextmanager
def track_dependencies() -> Iterator[list[str]]:
    """Yield a list that, on exit, holds the absolute paths of the user's files that the block read."""
    import safetensors.numpy

    inputs: set[Path] = set()
    outputs: set[Path] = set()

    def wrap_opener(opener: Callable[..., Any]) -> Callable[..., Any]:
        def open_and_record(*arguments: Any, **options: Any) -> Any:
            if arguments and isinstance(arguments[0], str | bytes | os.PathLike):
                mode = arguments[1] if len(arguments) > 1 else options.get("mode", "r")
                files = outputs if _is_output_mode(mode) else inputs
                files.add(Path(os.fsdecode(arguments[0])).absolute())
            return opener(*arguments, **options)

        return open_and_record

    dependencies: list[str] = []
    earlier_modules = set(sys.modules)
    openers = {
        builtins: "open",
        io: "open",
        os: "open",
        safetensors: "safe_open",
        safetensors.numpy: "safe_open",
    }
    # Not an audit hook, which cannot be removed and would slow the timed steps.
    with contextlib.ExitStack() as stack:
        for module, name in openers.items():
            stack.enter_context(mock.patch.object(module, name, wrap_opener(getattr(module, name))))
        yield dependencies
    for name in sys.modules.keys() - earlier_modules:
        if isinstance(file := getattr(sys.modules[name], "__dict__", {}).get("__file__"), str):
            inputs.add(Path(file).absolute())
    excluded = [Path("/proc"), Path("/sys"), caching.get_cache_directory()]
    dependencies += sorted(str(file) for file in inputs - outputs if _is_dependency(file, excluded))


def hash_dependencies(files: Iterable[str], setup_started: float) -> dict[str, str]:
    """Return a content hash by public path. That of a file changed after `setup_started` never matches."""
    hashes = {}
    for file in map(Path, files):
        content_hash = _CHANGED
        with contextlib.suppress(OSError, UsageError):
            status = file.stat()
            if status.st_ctime <= setup_started:
                content_hash = _hash_version(file, status.st_ctime_ns)
        hashes[paths.register_path(str(file))] = content_hash
    return hashes


def find_changed_dependency(hashes: Mapping[str, str]) -> str | None:
    """Return the local path of a file whose content no longer has its hash in `hashes`."""
    for public_path, content_hash in hashes.items():
        file = Path(paths.resolve_path(public_path))
        if not file.is_file() or _hash_version(file, file.stat().st_ctime_ns) != content_hash:
            return str(file)
    return None


@functools.cache
def _hash_version(file: Path, change_time_ns: int) -> str:
    """Hash `file` once per `change_time_ns`, however many cases read it."""
    return hash_file(file)


def _is_dependency(file: Path, excluded_directories: list[Path]) -> bool:
    is_shared_library = file.name.startswith("lib") and (".so" in file.suffixes or file.suffix == ".dylib")
    if (
        is_shared_library
        or "__pycache__" in file.parts
        or any(map(file.is_relative_to, excluded_directories))
    ):
        return False
    return user_target.is_user_file(str(file)) and os.path.isfile(file)  # noqa: PTH113 (Path.is_file raises on EACCES)


def _is_output_mode(mode: object) -> bool:
    """Return whether `mode`, the second argument of `open` or `os.open`, creates or overwrites the file."""
    return bool(mode & _OUTPUT_FLAGS) if isinstance(mode, int) else str(mode).startswith(("w", "x", "a"))
