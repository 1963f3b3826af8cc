"""The environment that tinygrad must be imported in: its device, compiler and kernel cache."""

import functools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping

from minigpt.system import hardware, nvrtc
from minigpt.system.caching import (
    compute_digest,
    find_package_directory,
    get_cache_directory,
    hash_package_source,
)
from minigpt.system.clang import find_compiler

# tinygrad reads these too, but they do not affect the computation.
_NON_COMPUTE_VARIABLES = {"CUDA_PATH", "XDG_CACHE_HOME", "PATH", "HOME", "CI", "NO_COLOR"}
_UNKEYED_SETTINGS = {"DEV", "CC", "CACHEDB", "DEBUG", "BEAM", "PARALLEL", "PYTEST_XDIST_WORKER_COUNT"}


@functools.cache
def find_tinygrad_settings() -> frozenset[str]:
    """Return the name of every setting that tinygrad reads from the environment."""
    reads = re.compile(rb"""(?:getenv|ContextVar|_DEV)\(["']([A-Z][A-Z0-9_]*)["']""")
    files = (file for file in find_package_directory("tinygrad").rglob("*.py") if "autogen" not in file.parts)
    return (
        frozenset(name.decode() for file in files for name in reads.findall(file.read_bytes()))
        - _NON_COMPUTE_VARIABLES
    )


def list_kernel_settings(environment: Mapping[str, str]) -> list[str]:
    """Return the names in `environment` of tinygrad's settings that may change its kernels."""
    return sorted((find_tinygrad_settings() - _UNKEYED_SETTINGS) & environment.keys())


@functools.cache
def query_nvrtc_version() -> str:
    """Return the version of tinygrad's NVRTC, or "". A subprocess loads it, so tinygrad stays unimported."""
    script = find_package_directory("minigpt") / "tinygrad_adapter" / "nvrtc_version.py"
    env = dict(os.environ) | nvrtc.build_environment(os.environ) | {"DEV": "CUDA", "DEBUG": "0"}
    query = subprocess.run([sys.executable, "-P", script], env=env, capture_output=True, text=True)
    return query.stdout.strip()


def build_tinygrad_environment(device: str, base_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to `base_environment` for tinygrad to use `device`.

    tinygrad's cache keys omit the hardware, compiler and most settings, so each combination gets a file.
    """
    variables = {"DEV": device.upper()}
    identity: list[object] = [device, hardware.get_device_name(device)]
    if device == "cpu":
        variables["CC"], description = find_compiler()
        identity += [description, hardware.get_cpu_identity(), sorted(hardware.get_cpu_features())]
    elif device == "cuda":
        variables |= nvrtc.build_environment(base_environment)
        identity += [query_nvrtc_version(), variables.get("NVRTC_PATH"), variables.get("CUDA_PATH")]
    else:  # Metal's compiler comes with the system
        identity.append(platform.release())
    identity += [(name, base_environment[name]) for name in list_kernel_settings(base_environment)]
    file_name = f"{device}-{compute_digest(*identity)}-tinygrad-{hash_package_source('tinygrad')}.db"
    return variables | {"CACHEDB": str(get_cache_directory() / file_name)}


def select(device: str | None = None) -> str:
    """Select this process's device. Call it before importing tinygrad, which reads its settings once.

    Otherwise tinygrad probes backends that change a GPU's clocks and can reset it.
    """
    device = device or hardware.detect_default_device()
    os.environ.update(build_tinygrad_environment(device, os.environ))
    if device == "cuda":
        nvrtc.preload_builtins(os.environ)
    return device
