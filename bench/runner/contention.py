"""Serializes measuring commands, and detects CPU contention from other processes."""

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.schema.settings import ALLOW_BUSY_VARIABLE
from minigpt.system import caching

# Not tempfile.gettempdir(), which differs between users and between shells.
MACHINE_LOCK = Path("/tmp/minigpt-bench.lock")
_MAX_WAIT_FRACTION = 0.15  # of the time that a worker's threads ran
_MAX_OTHER_LOAD = 0.25  # of a core


@contextlib.contextmanager
def acquire_measurement_lock() -> Iterator[None]:
    """One measuring command at a time on this machine. The locks end with the process, however that ends.

    With MINIGPT_ALLOW_BUSY or a read-only /tmp, it excludes only commands with the same cache directory.
    """
    with contextlib.ExitStack() as stack:
        if not _is_contention_allowed():
            with contextlib.suppress(OSError):
                stack.enter_context(_hold_lock(MACHINE_LOCK))
        stack.enter_context(_hold_lock(caching.get_cache_directory() / "measuring.lock"))
        yield


@contextlib.contextmanager
def _hold_lock(path: Path) -> Iterator[None]:
    # Created separately: in /tmp, Linux refuses O_CREAT on another user's file.
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)
    with path.open("r+b") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another minigpt-bench, since each would slow the other.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def can_detect_contention() -> bool:
    """Return whether the kernel reports run-queue waits, which macOS and some sandboxes do not."""
    return CpuTimes.from_pid(os.getpid()).cpu_time_s > 0


def _is_contention_allowed() -> bool:
    return os.environ.get(ALLOW_BUSY_VARIABLE, "0") not in ("", "0")


class CpuTimes(NamedTuple):
    """Cumulative times. Only Linux reports run-queue waits, so contention is not detected elsewhere."""

    wall_time_s: float
    machine_cpu_time_s: float
    cpu_time_s: float
    run_queue_wait_s: float

    @classmethod
    def from_pid(cls, pid: int) -> "CpuTimes":
        cpu_time_s = wait_s = 0.0
        with contextlib.suppress(OSError):  # it may have just died
            for thread in Path(f"/proc/{pid}/task").glob("*/schedstat"):
                running, waiting, _ = map(int, thread.read_text().split())
                cpu_time_s, wait_s = cpu_time_s + running / 1e9, wait_s + waiting / 1e9
        machine = psutil.cpu_times()
        return cls(time.monotonic(), machine.user + machine.nice + machine.system, cpu_time_s, wait_s)

    def was_contended_since(self, before: "CpuTimes") -> bool:
        """Require load from other processes too: an engine may have more threads than cores."""
        wall_time_s, machine_cpu_time_s, cpu_time_s, wait_s = (
            now - then for now, then in zip(self, before, strict=True)
        )
        return (
            wait_s > _MAX_WAIT_FRACTION * cpu_time_s
            and machine_cpu_time_s - cpu_time_s > _MAX_OTHER_LOAD * wall_time_s
        )
