"""Selects the source tree that a worker imports."""

import functools
import importlib.metadata
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlparse
from urllib.request import url2pathname

from bench.runner import git
from bench.schema.case import Case
from bench.storage import case_files, paths
from bench.workloads import user_target
from minigpt.system import caching

PROJECT_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Source:
    """The code that a worker runs."""

    import_paths: tuple[Path, ...] = (PROJECT_ROOT,)
    working_directory: Path | None = None

    def find_tinygrad(self) -> Path:
        directories = (path / "tinygrad" for path in self.import_paths)
        return next(filter(_is_tinygrad, directories), None) or caching.find_package_directory("tinygrad")


class Variant(NamedTuple):
    """One side of a comparison, for one case."""

    case: Case
    source: Source


def _is_tinygrad(directory: Path) -> bool:
    return (directory / "tensor.py").is_file()


def get_target_file(case: Case) -> Path:
    return Path(user_target.split_target(paths.resolve_path(case.target))[0]).resolve()


def find_target_root(case: Case) -> Path:
    """Return the target's repository, or without one, the working directory or the target's own."""
    directory = get_target_file(case).parent
    return git.find_repository(directory) or (
        Path.cwd() if directory.is_relative_to(Path.cwd()) else directory
    )


def get_working_source(case: Case) -> Source:
    """Return the working tree's code. A target imports its repository's packages from there."""
    return Source((*_find_import_paths(find_target_root(case)), PROJECT_ROOT)) if case.target else Source()


def relocate_variant(case: Case, source: Source, root: Path, copy: Path) -> Variant:
    """Return `case` and `source` with each path under `root` moved to `copy`. The data stays the same."""

    def relocate_path(path: Path) -> Path:
        is_moved = path.is_relative_to(root) and not paths.is_library_path(path)
        return copy / path.relative_to(root) if is_moved else path

    local = case_files.resolve_case(case)
    if local.target:
        function = user_target.split_target(local.target)[1]
        local = replace(local, target=f"{relocate_path(get_target_file(case))}:{function}")
    if local.schedules and relocate_path(Path(local.schedules)).is_file():
        local = replace(local, schedules=str(relocate_path(Path(local.schedules))))
    working_directory = relocate_path(Path.cwd())
    working_directory.mkdir(parents=True, exist_ok=True)
    return Variant(local, Source(tuple(map(relocate_path, source.import_paths)), working_directory))


@functools.cache
def _list_local_projects() -> list[Path]:
    """Return the directories that pure Python packages were installed from, as editable or not."""
    directories = []
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        is_pure = "Root-Is-Purelib: true" in ((origin and distribution.read_text("WHEEL")) or "")
        if "dir_info" in origin and (is_pure or origin["dir_info"].get("editable")):
            directory = Path(url2pathname(urlparse(origin["url"]).path))
            directories += [directory / "src", directory]
    return directories


def _find_import_paths(root: Path) -> list[Path]:
    vendored = [path for path in git.list_submodules(root) if _is_tinygrad(path / "tinygrad")]
    candidates = (path.resolve() for path in (*map(Path, sys.path), *_list_local_projects(), *vendored))
    return [
        path
        for path in dict.fromkeys(candidates)
        if path.is_relative_to(root) and path.is_dir() and not paths.is_library_path(path)
    ]
