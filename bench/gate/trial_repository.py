"""A user's repository with the trial model in it, and the load that some trials run under."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.runner.git import run_git
from bench.runner.source import PROJECT_ROOT
from minigpt.system import hardware

BATCHES, LAYER_COUNT = (1, 64, 16384), 10
_AUTHOR = ("-c", "user.name=trials", "-c", "user.email=trials@example.invalid", "-c", "commit.gpgsign=false")
# Busy and idle in turn, for 50 ms to 1 s each. It copies memory, so it also evicts the caches.
_LOAD_PROGRAM = """
import random, time
data = bytearray(2**24)
while True:
    end = time.monotonic() + random.uniform(0.05, 1)
    while time.monotonic() < end:
        bytes(data)
    time.sleep(random.uniform(0.05, 1))
"""


class TrialRepository:
    def __init__(self, directory: Path, device: str) -> None:
        self.directory = directory
        self.device = device
        (directory / "conftest.py").write_text('pytest_plugins = ["bench.pytest_plugin"]\n')
        (directory / ".gitignore").write_text("runs\n.benchmarks\n.pytest_cache\n__pycache__\n")
        run_git(directory, "init")

    def write_model(self, **settings: object) -> None:
        """Write the model with other values for some of its constants."""
        text = Path(__file__).with_name("trial_model.py").read_text()
        for name, value in settings.items():
            text = re.sub(rf"^{name}\b.*", f"{name} = {value!r}", text, count=1, flags=re.MULTILINE)
        (self.directory / "model.py").write_text(text)

    def commit_changes(self, message: str) -> str:
        run_git(self.directory, "add", ".")
        run_git(self.directory, *_AUTHOR, "commit", "--no-verify", "--allow-empty", "-m", message)
        return run_git(self.directory, "rev-parse", "HEAD")

    def get_axis_flags(self, *batches: int) -> list[str]:
        return [
            "--target",
            "model.py:chain",
            "--batch",
            ",".join(map(str, batches or BATCHES)),
            "--device",
            self.device,
        ]

    def run_module(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        import_paths = os.pathsep.join(filter(None, [str(PROJECT_ROOT), os.environ.get("PYTHONPATH")]))
        return subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=self.directory,
            env=os.environ | {"PYTHONPATH": import_paths},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


@contextlib.contextmanager
def apply_load() -> Iterator[None]:
    """Run an intermittent load for each core."""
    processes = [
        subprocess.Popen([sys.executable, "-c", _LOAD_PROGRAM]) for _ in range(hardware.count_usable_cores())
    ]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
