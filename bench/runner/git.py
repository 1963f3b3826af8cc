"""Runs git. No command here changes a repository."""

import os
import subprocess
from pathlib import Path

from minigpt.errors import UsageError


def run_git(directory: Path, *arguments: str, **variables: str) -> str:
    """Return the output, or raise UsageError."""
    try:
        done = subprocess.run(
            ["git", "-C", str(directory), *arguments], capture_output=True, env=os.environ | variables
        )
    except FileNotFoundError as error:
        raise UsageError("git is not installed") from error
    if done.returncode:
        raise UsageError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr)}")
    return os.fsdecode(done.stdout).rstrip("\n")


def query_git(directory: Path, *arguments: str) -> str | None:
    """Return the output, or None if git fails or is absent."""
    try:
        return run_git(directory, *arguments)
    except UsageError:
        return None


def split_paths(listing: str | None) -> list[str]:
    return [path for path in (listing or "").split("\0") if path]


def find_repository(directory: Path) -> Path | None:
    """Return the repository that holds `directory`. A submodule yields to the one that the user is in."""
    if not (top_level := query_git(directory, "rev-parse", "--show-toplevel")):
        return None
    repository = Path(top_level).resolve()
    if Path.cwd().is_relative_to(repository):
        return repository
    parent = query_git(repository, "rev-parse", "--show-superproject-working-tree")
    return find_repository(Path(parent)) if parent else repository


def list_submodules(repository: Path) -> list[Path]:
    if not (repository / ".gitmodules").is_file():
        return []
    listing = query_git(
        repository, "config", "-z", "--file=.gitmodules", "--get-regexp", r"^submodule\..*\.path$"
    )
    return [repository / entry.partition("\n")[2] for entry in split_paths(listing)]


def is_ignored(file: Path) -> bool:
    return query_git(file.parent, "check-ignore", "--", f"./{file.name}") is not None
