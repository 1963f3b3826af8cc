"""Detects this machine's cores and devices, without opening any device through tinygrad."""

import contextlib
import ctypes
import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

from minigpt.errors import UsageError
from minigpt.system import cgroups

DEVICES = ("cpu", "cuda", "metal")
_LINUX_DEVICES = Path("/sys/devices")
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def count_usable_cores() -> int:
    """Return the number of threads that can run at once, given the CPU affinity and the cgroup quotas."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([core_count, *cgroups.read_cpu_quotas()]))


def _read_sysctl(name: str) -> str:
    """Return "" for an unknown name. The path is absolute since a minimal PATH omits /usr/sbin."""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def has_heterogeneous_cores() -> bool:
    """Return True if the CPU has performance and efficiency cores, as Apple's and some of Intel's do."""
    if sys.platform == "darwin":
        return int(_read_sysctl("hw.nperflevels") or 1) > 1
    capacities = {file.read_text() for file in _LINUX_DEVICES.glob("system/cpu/cpu*/cpu_capacity")}
    return len(capacities) > 1 or (_LINUX_DEVICES / "cpu_atom").exists()


@functools.cache
def _read_cpu_info() -> dict[str, str]:
    if sys.platform == "darwin":
        return {"model name": _read_sysctl("machdep.cpu.brand_string")}
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def get_cpu_name() -> str:
    return _read_cpu_info().get("model name", platform.machine())


def get_cpu_features() -> set[str]:
    return set(_read_cpu_info().get("flags", _read_cpu_info().get("Features", "")).split())


def get_cpu_identity() -> str:
    """Identify the CPU model. Virtual machines report the same name for several generations."""
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    return " ".join([get_cpu_name(), platform.machine(), *(_read_cpu_info().get(key, "") for key in keys)])


class UnavailableError(UsageError):
    """A device or engine that this machine lacks. The message gives the cause and the fix."""


@functools.cache
def get_device_name(device: str) -> str:
    """Return the name of the CPU or GPU for `device`. Raise UnavailableError if there is none."""
    if device == "cuda":
        return _get_cuda_device_name()
    if device == "metal" and sys.platform != "darwin":
        raise UnavailableError("Metal exists only on macOS; run this on a Mac")
    return get_cpu_name()


def _get_cuda_device_name() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnavailableError(
            "no NVIDIA driver (libcuda); install one, or use a machine with an NVIDIA GPU"
        ) from error
    name = ctypes.create_string_buffer(256)
    if code := driver.cuInit(0) or driver.cuDeviceGetName(name, len(name), 0):
        raise UnavailableError(
            f"the NVIDIA driver offers no GPU (error {code}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return name.value.decode()


def get_cuda_driver_major_version() -> int | None:
    """Return the major version of CUDA that the driver supports, or None if there is no GPU."""
    version = _query_cuda_driver("cuDriverGetVersion")
    return None if version is None else version // 1000


def get_cuda_capability() -> tuple[int, int] | None:
    """Return the first GPU's compute capability as (major, minor), or None if there is no GPU."""
    major, minor = (_query_cuda_driver("cuDeviceGetAttribute", key, 0) for key in _CAPABILITY_ATTRIBUTES)
    return None if major is None or minor is None else (major, minor)


def _query_cuda_driver(function_name: str, *arguments: int) -> int | None:
    try:
        _get_cuda_device_name()
    except UnavailableError:
        return None
    value = ctypes.c_int()
    status = ctypes.CDLL("libcuda.so.1")[function_name](ctypes.byref(value), *arguments)
    return None if status else value.value


def detect_default_device() -> str:
    """Return the device that DEV names, or else the first available of CUDA, Metal and the CPU."""
    if named := os.environ.get("DEV"):
        if named.lower() not in DEVICES:
            raise UsageError(f"DEV={named} is not supported; use CPU, CUDA or METAL")
        return named.lower()
    for device in ("cuda", "metal"):
        with contextlib.suppress(UnavailableError):
            get_device_name(device)
            return device
    return "cpu"
