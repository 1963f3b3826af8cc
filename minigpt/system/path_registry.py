"""Checkpoints and results are published, so their absolute paths stay in the user's cache directory."""

import os
import threading
from pathlib import Path

from minigpt.files import write_atomically
from minigpt.system import caching

_REGISTRY_LOCK = threading.Lock()  # concurrent benchmark set-ups record their targets' dependencies


def record_location(key: str, path: str | Path) -> None:
    """Store the absolute `path` under `key`, a relative file name in the user's cache directory."""
    record_file = caching.get_cache_directory() / key
    record_file.parent.mkdir(exist_ok=True)
    with _REGISTRY_LOCK:
        write_atomically(record_file, os.fsencode(path), mode=0o600)


def read_location(key: str) -> Path | None:
    """Return the path that `record_location` stored under `key` on this machine, if any."""
    record_file = caching.get_cache_directory() / key
    return Path(os.fsdecode(record_file.read_bytes())) if record_file.is_file() else None
