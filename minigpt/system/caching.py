"""The cache directory, and the digests that key its entries."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sqlite3
import traceback
from pathlib import Path

import platformdirs

from minigpt.errors import UsageError
from minigpt.files import create_writable_directory
from minigpt.system import hardware

CACHE_VARIABLE = "MINIGPT_CACHE"
_CACHE_FUNCTIONS = {"diskcache_get", "diskcache_put"}


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def find_package_directory(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise hardware.UnavailableError(f"{name} is not installed; reinstall minigpt-bench")
    return Path(spec.origin).parent


def hash_package_source(name: str) -> str:
    """Return a digest of the Python source of the package that this process imports as `name`."""
    return hash_source_directory(find_package_directory(name))


@functools.cache
def hash_source_directory(root: Path) -> str:
    # An editor's lock file can be a dangling link with the same suffix.
    files = sorted(file for file in root.rglob("*.py") if file.is_file())
    return compute_digest(
        *((str(file.relative_to(root)), hashlib.sha256(file.read_bytes()).digest()) for file in files)
    )


def get_cache_directory() -> Path:
    directory = Path(
        os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("minigpt-bench")
    ).absolute()
    try:
        create_writable_directory(directory)
    except OSError as error:
        raise UsageError(
            f"cannot write to the cache {directory}: {error.strerror}; point {CACHE_VARIABLE} elsewhere"
        ) from error
    return directory


def describe_cache_error(error: Exception) -> str:
    """Return a message if the kernel cache raised `error`, else "". A corrupt entry can raise any type."""
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    # An error from one of tinygrad's compile workers has no traceback.
    if not callers & _CACHE_FUNCTIONS and not isinstance(error, sqlite3.Error):
        return ""
    return (
        f"the kernel cache {os.environ.get('CACHEDB')} is unusable ({error}); delete it, or free some space"
    )


def rekey_kernel_cache(path: str) -> str:
    """Return the kernel cache `path` for this process's tinygrad, which may differ from its parent's."""
    return re.sub(r"(?<=-tinygrad-)[0-9a-f]+(?=\.db$)", hash_package_source("tinygrad"), path)
