"""Stores the code of a baseline's cases, and rebuilds it as the base side of a comparison."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from bench.runner import git, tinygrad_versions
from bench.runner.checkout import Checkout, Commit
from bench.runner.source import (
    PROJECT_ROOT,
    Variant,
    find_target_root,
    get_target_file,
    get_working_source,
    relocate_variant,
)
from bench.schema.case import Case
from bench.schema.results import Result, Run
from bench.storage import dependencies, paths, snapshots
from minigpt.errors import UsageError
from minigpt.system import caching

PROJECT, TARGET, TINYGRAD = "project", "target", "tinygrad"  # the keys of `Result.sources`


def _list_python_files(*directories: Path) -> tuple[Path, ...]:
    return tuple(file for directory in directories for file in directory.rglob("*.py") if file.is_file())


class SourceWriter:
    def __init__(self, directory: Path, run: Run) -> None:
        self._directory = directory
        self._started = datetime.fromisoformat(run.datetime).timestamp()
        self._write_cached = functools.cache(self._write_snapshot)
        self._is_ignored = functools.cache(git.is_ignored)

    def write_sources(self, result: Result) -> dict[str, str]:
        """Store the Python files that the case needs, and return the snapshots' digests."""
        case, sources = result.case, {}
        root = find_target_root(case) if case.target else PROJECT_ROOT
        if not case.target or (PROJECT_ROOT.is_relative_to(root) and not paths.is_library_path(PROJECT_ROOT)):
            files = _list_python_files(PROJECT_ROOT / "bench", PROJECT_ROOT / "minigpt")
            sources[PROJECT] = self._write_cached(PROJECT_ROOT, files)
        if case.target:
            local = (Path(paths.resolve_path(path)).resolve() for path in result.dependencies)
            modules = {file for file in local if file.suffix == ".py" and file.is_relative_to(root)}
            public = sorted(file for file in {*modules, get_target_file(case)} if not self._is_ignored(file))
            sources[TARGET] = self._write_cached(root, tuple(public))
        tinygrad = get_working_source(case).find_tinygrad()
        if case.engine == "tinygrad" and not paths.is_library_path(tinygrad):
            sources[TINYGRAD] = self._write_cached(tinygrad.parent, _list_python_files(tinygrad))
        return sources

    def _write_snapshot(self, root: Path, files: tuple[Path, ...]) -> str:
        if edited := next((file for file in files if file.stat().st_mtime > self._started), None):
            raise UsageError(f"{edited} changed during the run, so no baseline was saved; run it again")
        return snapshots.write_snapshot(self._directory, root, files)


class SourceRestorer(contextlib.ExitStack):
    """Its copies of the source last until it exits."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._copies: dict[tuple[str, Path | None], tuple[Path, list[str]]] = {}
        self._checkouts: dict[Commit, Checkout] = {}

    def restore_variant(self, case: Case, stored: Result, run: Run) -> Variant:
        """Return the baseline's side of `case`, or raise UsageError with the reason that it is lost."""
        variant = self._restore_snapshots(case, stored) if stored.sources else self._restore_commit(case, run)
        tinygrad_paths = self._restore_tinygrad(variant, stored, run) if case.engine == "tinygrad" else ()
        import_paths = (*tinygrad_paths, *variant.source.import_paths)
        return variant._replace(source=replace(variant.source, import_paths=import_paths))

    def _extract_snapshot(self, digest: str, original: Path | None = None) -> tuple[Path, list[str]]:
        """Return a copy's root and files. Whatever else `original` holds is linked into it."""
        if (digest, original) not in self._copies:
            temporary = self.enter_context(tempfile.TemporaryDirectory(prefix="minigpt-bench-"))
            root = Path(temporary, original.name if original else "").resolve()
            root.mkdir(exist_ok=True)
            self._copies[digest, original] = root, snapshots.extract_snapshot(self._directory, digest, root)
            if original:
                _link_missing_entries(original, root)
        return self._copies[digest, original]

    def _restore_snapshots(self, case: Case, stored: Result) -> Variant:
        variant = Variant(case, get_working_source(case))
        restored_files = []
        if TARGET in stored.sources:
            root = find_target_root(case)
            copy, names = self._extract_snapshot(stored.sources[TARGET], root)
            restored_files = [root / name for name in names]
            variant = relocate_variant(case, variant.source, root, copy)
        _require_unchanged_files(stored, restored_files)
        if PROJECT in stored.sources:
            import_paths = (self._extract_snapshot(stored.sources[PROJECT])[0], *variant.source.import_paths)
            variant = variant._replace(source=replace(variant.source, import_paths=import_paths))
        return variant

    def _restore_commit(self, case: Case, run: Run) -> Variant:
        """Earlier releases stored only the commit."""
        if run.commit.get("dirty"):
            raise UsageError("it has no stored source, and was made with uncommitted changes")
        commit = Commit.from_ref(str(run.commit.get("id")), [case])
        if commit not in self._checkouts:
            self._checkouts[commit] = self.enter_context(commit.check_out())
        if (variant := self._checkouts[commit].get_variant(case)) is None:
            raise UsageError(f"it has no stored source, and its commit lacks {case.target}")
        return variant

    def _restore_tinygrad(self, variant: Variant, stored: Result, run: Run) -> tuple[Path, ...]:
        if TINYGRAD in stored.sources:
            return (self._extract_snapshot(stored.sources[TINYGRAD])[0],)
        stored_hash = run.settings.get("tinygrad_hash")
        if stored_hash == caching.hash_source_directory(variant.source.find_tinygrad()):
            return ()
        version = run.settings.get("versions", {}).get("tinygrad")
        import_paths = tinygrad_versions.locate_tinygrad(version) if version else ()
        restored = replace(variant.source, import_paths=import_paths).find_tinygrad()
        if stored_hash and stored_hash != caching.hash_source_directory(restored):
            raise UsageError(f"the installed files of tinygrad {version} were edited, on one side")
        return import_paths


def _require_unchanged_files(stored: Result, snapshot_files: Iterable[Path]) -> None:
    """Both sides read one copy of data and ignored files, so a change in those would go unmeasured."""
    restored = set(snapshot_files)
    shared = {
        path: content_hash
        for path, content_hash in stored.dependencies.items()
        if Path(paths.resolve_path(path)).resolve() not in restored
    }
    if changed := dependencies.find_changed_dependency(shared):
        raise UsageError(f"{changed} has changed, and a baseline stores no data or ignored file")


def _link_missing_entries(original: Path, copy: Path) -> None:
    for entry in original.iterdir() if original.is_dir() else ():
        if (copy / entry.name).is_dir():
            _link_missing_entries(entry, copy / entry.name)
        elif not (copy / entry.name).exists() and entry.name not in ("__pycache__", ".git"):
            (copy / entry.name).symlink_to(entry)
