"""Extracts a commit and its submodules into a temporary directory. The checkout and index are only read."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.runner import git, tinygrad_versions
from bench.runner.source import PROJECT_ROOT, Variant, get_target_file, get_working_source, relocate_variant
from bench.schema.case import Case
from bench.workloads import user_target
from minigpt.errors import UsageError

_WORKER_PATHS = ("bench/worker", "bench/worker.py")  # a single module up to 0.2.0
_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Commit:
    repository: Path
    id: str

    @classmethod
    def from_ref(cls, ref: str, cases: Sequence[Case]) -> "Commit":
        """Look in the repository that holds the targets, or with no target, the current one."""
        if not cases:
            raise UsageError("no selected case can run; `minigpt-bench run --plan` lists the reasons")
        directories = {get_target_file(case).parent if case.target else Path.cwd() for case in cases}
        repositories = {git.find_repository(directory): directory for directory in directories}
        if None in repositories:
            raise UsageError(f"{repositories[None]} is not in a git repository")
        repository, *others = filter(None, repositories)
        if others:
            raise UsageError(f"the cases are in different repositories, {repository} and {others[0]}")
        commit_id = git.query_git(
            repository, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"
        )
        if not commit_id:
            raise UsageError(f"{ref} is not a commit in {repository}{_describe_shallowness(repository)}")
        # A copy that is installed in the repository's virtual environment is not the repository's own.
        is_this_project = PROJECT_ROOT.is_relative_to(repository) and bool(
            git.query_git(PROJECT_ROOT, "ls-files", *_WORKER_PATHS)
        )
        if not is_this_project and not all(case.target for case in cases):
            raise UsageError(
                f"this minigpt-bench is not the code in {repository}; name your own model with --target"
            )
        if is_this_project and not git.run_git(PROJECT_ROOT, "ls-tree", commit_id, *_WORKER_PATHS):
            raise UsageError(f"{ref} has no bench.worker module, so it cannot be measured")
        return cls(repository, commit_id)

    @contextlib.contextmanager
    def check_out(self) -> Iterator["Checkout"]:
        with tempfile.TemporaryDirectory(prefix="minigpt-bench-") as temporary:
            # Under the repository's own name, and outside it, where no import or tool of the user's finds it.
            root = Path(temporary, "tree", self.repository.name).resolve()
            _extract_commit(self.repository, self.id, root, Path(temporary, "index"))
            yield Checkout(self, root)


@dataclass(frozen=True)
class Checkout:
    commit: Commit
    root: Path

    def relocate_case(self, case: Case) -> Variant:
        variant = relocate_variant(case, get_working_source(case), self.commit.repository, self.root)
        return self._pin_tinygrad(variant, self.root)

    def get_variant(self, case: Case) -> Variant | None:
        """Return the commit's side of `case`, or None if it lacks the target."""
        variant = self.relocate_case(case)
        return None if case.target and not user_target.is_defined(variant.case.target) else variant

    def get_working_variant(self, case: Case) -> Variant:
        return self._pin_tinygrad(Variant(case, get_working_source(case)), self.commit.repository)

    def _pin_tinygrad(self, variant: Variant, root: Path) -> Variant:
        """Give the side its own pin if the two sides' differ, unless it has a copy of tinygrad."""
        pins = {path: tinygrad_versions.find_pin(path) for path in (self.root, self.commit.repository)}
        pin = pins[root]
        if not pin or len(set(pins.values())) == 1 or variant.source.find_tinygrad().is_relative_to(root):
            return variant
        import_paths = (*tinygrad_versions.locate_release(pin), *variant.source.import_paths)
        return variant._replace(source=replace(variant.source, import_paths=import_paths))


def _describe_shallowness(repository: Path) -> str:
    if git.query_git(repository, "rev-parse", "--is-shallow-repository") != "true":
        return ""
    return ", a shallow clone; run `git fetch --unshallow` there, or in GitHub Actions set fetch-depth: 0"


def _extract_commit(repository: Path, commit_id: str, root: Path, index: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    # An index of its own, and not `git archive`, which obeys export-ignore.
    index.unlink(missing_ok=True)
    git.run_git(repository, "read-tree", commit_id, GIT_INDEX_FILE=str(index))
    options = "--all", "--ignore-skip-worktree-bits", f"--prefix={root}/"
    git.run_git(repository, "checkout-index", *options, GIT_INDEX_FILE=str(index))
    for entry in git.split_paths(git.run_git(repository, "ls-tree", "-r", "-z", commit_id)):
        details, _, path = entry.partition("\t")
        mode, _, submodule_id = details.split()
        if mode == _SUBMODULE_MODE and (repository / path / ".git").exists():
            if git.query_git(repository / path, "cat-file", "-e", submodule_id) is None:
                remedy = _describe_shallowness(repository / path) or "; run `git fetch` there"
                raise UsageError(f"commit {submodule_id[:10]} is not in the submodule {path}{remedy}")
            _extract_commit(repository / path, submodule_id, root / path, index)
    _link_untracked_files(repository, root)


def _link_untracked_files(repository: Path, root: Path) -> None:
    """Let the commit's code find weights and local settings where the working tree's does."""
    for path in git.split_paths(git.run_git(repository, "ls-files", "-z", "--others", "--directory")):
        link = root / path
        if link.name != "__pycache__" and not link.exists() and not link.is_symlink():
            with contextlib.suppress(NotADirectoryError, FileExistsError):  # the commit has a file there
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(repository / path)
