"""Disables glibc's heap trimming, which penalizes engines that allocate during a step."""

import ctypes
import platform
import resource
import time
from collections.abc import Callable

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MAX_STABLE_FAULTS, _STABLE_STEP_COUNT, _MAX_WARMUP_STEPS, _WARMUP_TIMEOUT_S = 100, 2, 12, 20


def keep_freed_memory(step: Callable[[], object]) -> None:
    """Keep freed memory in the heap: page faults on large arrays can otherwise double a step's time.

    The heap then takes a few steps to grow, which must not be among the timed ones.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    faults: list[int] = []
    deadline = time.monotonic() + _WARMUP_TIMEOUT_S
    while (
        len(faults) < _MAX_WARMUP_STEPS
        and time.monotonic() < deadline
        and not _has_stable_page_faults(faults)
    ):
        before = _count_page_faults()
        step()
        faults.append(_count_page_faults() - before)


def _has_stable_page_faults(faults: list[int]) -> bool:
    return len(faults) >= _STABLE_STEP_COUNT and max(faults[-_STABLE_STEP_COUNT:]) < _MAX_STABLE_FAULTS


def _count_page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
