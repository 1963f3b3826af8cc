"""Identifies the measured code: the commit of its own repository, and a hash of its content."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytest_benchmark.utils import get_commit_info

from bench.runner.git import query_git
from bench.runner.source import PROJECT_ROOT
from bench.schema.case import Case
from bench.storage import paths
from bench.storage.case_files import hash_file
from bench.workloads import user_target
from minigpt.system import caching


def get_target_files(cases: Iterable[Case]) -> list[Path]:
    """Return the distinct local files of the cases' targets."""
    targets = dict.fromkeys(case.target for case in cases if case.target)
    return [Path(user_target.split_target(paths.resolve_path(name))[0]) for name in targets]


def describe_source(cases: Iterable[Case]) -> dict[str, Any]:
    """Return pytest-benchmark's commit record for the target's repository, or with no target, this project's.

    `dirty` also covers untracked Python files. `content_hash` covers this project and the target files.
    """
    target_files = get_target_files(cases)
    entry_file = target_files[0].resolve() if target_files else PROJECT_ROOT / "bench" / "__init__.py"
    hashes = [*map(caching.hash_package_source, ("bench", "minigpt")), *map(hash_file, target_files)]
    commit: dict[str, Any] = {"id": "unversioned", "dirty": False}
    # A copy that is installed in a repository's virtual environment is not that repository's code.
    listing_options = ["--cached", "--others", "--exclude-standard"] if target_files else ["--cached"]
    if query_git(entry_file.parent, "ls-files", *listing_options, "--", f":(literal){entry_file.name}"):
        with contextlib.chdir(entry_file.parent):
            commit = get_commit_info()
        commit.pop("error", None)  # a repository with no commit; the message can hold a path
        untracked = query_git(entry_file.parent, "ls-files", "--others", "--exclude-standard", "--", ":/*.py")
        commit["dirty"] = bool(commit["dirty"] or untracked)
    return commit | {"content_hash": caching.compute_digest(*hashes)}
