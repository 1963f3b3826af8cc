"""Git repositories made for a test."""

import subprocess

from support.timeouts import SUBPROCESS_TIMEOUT_S

_SETTINGS = (
    "user.name=test",
    "user.email=test@example.invalid",
    "commit.gpgsign=false",
    "protocol.file.allow=always",
)


def run_git(directory, *arguments):
    options = [word for setting in _SETTINGS for word in ("-c", setting)]
    command = ["git", *options, *map(str, arguments)]
    return subprocess.run(
        command, cwd=directory, check=True, capture_output=True, text=True, timeout=SUBPROCESS_TIMEOUT_S
    ).stdout.strip()


def commit_all(directory, message="Add files"):
    for arguments in (["init"], ["add", "."], ["commit", "-m", message]):
        run_git(directory, *arguments)
    return run_git(directory, "rev-parse", "HEAD")


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file: file.read_bytes() for file in files}
