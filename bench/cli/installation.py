"""Finds faults in the installed tinygrad and in the kernel caches, for `minigpt-bench doctor`."""

import contextlib
import importlib.metadata
import sqlite3
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minigpt.system import caching


def describe_tinygrad_problem() -> str | None:
    """Return the problem and its fix if the tinygrad that workers import is not the pinned version."""
    project = _read_project("bench", "minigpt-bench")
    requirements = project.get("dependencies") or importlib.metadata.requires("minigpt-bench") or []
    pin = next(requirement for requirement in requirements if requirement.startswith("tinygrad=="))
    # A checkout on PYTHONPATH shadows the installed distribution, and has no metadata of its own.
    version = _read_project("tinygrad", "tinygrad").get("version") or importlib.metadata.version("tinygrad")
    if pin == f"tinygrad=={version}":
        return None
    return (
        f"tinygrad {version} is in {caching.find_package_directory('tinygrad')}, but {pin} is required. "
        f'Fix: remove any other tinygrad from PYTHONPATH, and run: pip install "{pin}"'
    )


def describe_cache_problems() -> Iterator[str]:
    """Yield the problem and its fix for each kernel cache that fails SQLite's integrity check."""
    for file in sorted(caching.get_cache_directory().glob("*.db")):
        try:
            with contextlib.closing(sqlite3.connect(file)) as database:
                (outcome,) = database.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.Error as error:
            outcome = str(error)
        if outcome != "ok":
            yield f"the kernel cache {file} is unusable ({' '.join(outcome.split())}). Fix: delete it"


def _read_project(package: str, distribution: str) -> dict[str, Any]:
    """Return the [project] table beside `package`, which is empty unless it is `distribution`'s checkout."""
    file = Path(caching.find_package_directory(package).parent, "pyproject.toml")
    project = tomllib.loads(file.read_text("utf-8")).get("project", {}) if file.is_file() else {}
    return project if project.get("name") == distribution else {}
