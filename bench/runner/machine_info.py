"""What a run records about where and how it was made."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import psutil

from bench.runner import contention, source_info
from bench.schema import variables
from bench.schema.case import Case
from bench.schema.engines import PEER_PACKAGES
from bench.schema.results import Result, Run
from bench.schema.settings import CHECKED, NOT_CHECKED, TimeLimits
from minigpt.runtime import environment
from minigpt.system import caching, clang, hardware

_PACKAGES = ("minigpt-bench", "tinygrad", "numpy", *PEER_PACKAGES.values(), "llama-cpp-python")


def describe_machine(label: str = "") -> dict[str, Any]:
    """Return the machine's stable, public properties: no clock rate and no host name."""
    devices = []
    for device in ("cuda", "metal"):
        with contextlib.suppress(hardware.UnavailableError):
            devices.append(hardware.get_device_name(device))
    stable = [hardware.get_cpu_identity(), hardware.count_usable_cores(), platform.system(), *devices]
    return {
        "label": label or hardware.get_cpu_name(),
        "cpu": {"brand_raw": hardware.get_cpu_name(), "count": os.cpu_count(), "arch": platform.machine()},
        "cores": hardware.count_usable_cores(),
        "devices": devices,
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
        "release": platform.release(),
        "python_version": platform.python_version(),
        "fingerprint": caching.compute_digest(*stable),
    }


def get_package_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    with contextlib.suppress(hardware.UnavailableError):
        hardware.get_device_name("cuda")
        versions["nvrtc"] = environment.query_nvrtc_version() or "absent"
    return versions


def start_run(results: list[Result], limits: TimeLimits, cases: Sequence[Case], label: str = "") -> Run:
    """A run on this machine that holds `results`, a list that may still grow."""
    uses_compiler = any(case.compiles_for_cpu for case in cases)
    settings = {
        "versions": get_package_versions(),
        "compiler": clang.find_compiler()[1] if uses_compiler else "",
        "tinygrad_hash": caching.hash_package_source("tinygrad"),
        "env": variables.get_recorded_variables(),
        "contention": CHECKED if contention.can_detect_contention() else NOT_CHECKED,
    }
    return Run(
        results, describe_machine(label), source_info.describe_source(cases), settings | asdict(limits)
    )
