"""Reads the CPU quotas of Linux control groups, such as a container's `--cpus`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_MOUNT_POINT = Path("/sys/fs/cgroup")
# Together, each version's files hold a quota and a period.
_V1_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_V2_FILES = ("cpu.max",)


def read_cpu_quotas() -> Iterator[int]:
    """Yield each quota on this process's cgroup or an ancestor, in cores, rounded down."""
    try:
        memberships = _MEMBERSHIP_FILE.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        root, file_names = (_MOUNT_POINT / "cpu", _V1_FILES) if controllers else (_MOUNT_POINT, _V2_FILES)
        group = PurePosixPath(path.lstrip("/"))
        # In a container the path may be the host's, and then only the root, the container's own, exists.
        for ancestor in (group, *group.parents):
            with contextlib.suppress(OSError):
                quota, period = " ".join((root / ancestor / name).read_text() for name in file_names).split()
                if quota.isdecimal():  # no limit is "max" or -1
                    yield int(quota) // int(period)
