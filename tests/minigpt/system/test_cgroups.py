"""The count of usable cores under cgroup CPU quotas."""

import io
import os
from pathlib import Path

import pytest
from tinygrad import Context

from minigpt.api.runtime_config import Runtime
from minigpt.system import hardware

V1_MEMBERSHIP = "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


def make_v1_files(group, quota):
    return {f"cpu/{group}cpu.cfs_quota_us": f"{quota}\n", f"cpu/{group}cpu.cfs_period_us": "100000\n"}


def install_fake_cgroups(monkeypatch, membership, files):
    """Simulate a machine with 8 cores. `files` are relative to /sys/fs/cgroup."""
    contents = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    if membership:
        contents["/proc/self/cgroup"] = membership
    open_real_file = Path.open

    def open_file(path, *arguments, **keywords):
        if str(path) in contents:
            return io.StringIO(contents[str(path)])
        if "/cgroup" in str(path):
            raise FileNotFoundError(path)
        return open_real_file(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", open_file)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param("0::/\n", {"cpu.max": "250000 100000\n"}, 2, id="v2 fraction"),
        pytest.param("0::/\n", {"cpu.max": "50000 100000\n"}, 1, id="v2 below one core"),
        pytest.param("0::/\n", {"cpu.max": "1600000 100000\n"}, 8, id="v2 above affinity"),
        pytest.param("0::/\n", {"cpu.max": "max 100000\n"}, 8, id="v2 unlimited"),
        pytest.param("0::/a/b\n", {"a/cpu.max": "3000 1000", "a/b/cpu.max": "4000 1000"}, 3, id="v2 parent"),
        pytest.param(V1_MEMBERSHIP, make_v1_files("docker/abc/", 400000), 4, id="v1 host"),
        pytest.param(V1_MEMBERSHIP, make_v1_files("", 200000), 2, id="v1 container"),
        pytest.param(V1_MEMBERSHIP, make_v1_files("", -1), 8, id="v1 unlimited"),
        pytest.param(None, {}, 8, id="no cgroups"),
    ],
)
def test_usable_cores_honors_cpu_quota(membership, files, expected, monkeypatch):
    install_fake_cgroups(monkeypatch, membership, files)
    assert hardware.count_usable_cores() == expected


def test_tuned_kernels_default_thread_count_honors_cpu_quota(monkeypatch):
    install_fake_cgroups(monkeypatch, "0::/\n", {"cpu.max": "100000 100000\n"})
    monkeypatch.delenv("NUM_CPU_THREADS", raising=False)
    with Context(NUM_CPU_THREADS=8):
        assert Runtime.from_options({"kernels": "tuned"}).create_ops().threads == 1
