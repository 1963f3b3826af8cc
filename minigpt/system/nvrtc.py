"""Locates NVRTC, CUDA's run-time compiler, and its headers. tinygrad does not search pip's packages."""

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from minigpt.system import hardware

# For each major version of CUDA, newest first: the directories of NVRTC and of the headers in pip's packages.
_PIP_LAYOUTS = {
    13: ("nvidia/cu13", "nvidia/cu13"),
    12: ("nvidia/cuda_nvrtc", "nvidia/cuda_runtime"),
}
_MIN_CUDA_13_CAPABILITY = (7, 5)
_INSTALL_EXTRA = 'run `pip install ".[cuda]"` in the minigpt-bench checkout'
_INSTALL_CUDA_12 = "run `pip install nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12`"
_UNSET_OVERRIDES = "and unset NVRTC_PATH and CUDA_PATH if they are set"


def build_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that point tinygrad at NVRTC and its headers; those in `environment` win.

    Whatever is not found is left to tinygrad, which searches LD_LIBRARY_PATH and the system's toolkit.
    """
    library = environment.get("NVRTC_PATH")
    toolkit = environment.get("CUDA_PATH")
    search_path = [entry for entry in environment.get("LD_LIBRARY_PATH", "").split(os.pathsep) if entry]
    if toolkit and not library:
        library = _find_library([Path(toolkit, "lib64"), Path(toolkit, "lib"), *map(Path, search_path)])
    if library and not toolkit:
        major_version = re.search(r"libnvrtc\.so\.(\d+)", os.path.realpath(library))
        toolkit = _find_pip_headers(int(major_version[1])) if major_version else None
    if not library and (installation := _find_pip_installation()):
        library = installation[0]
        toolkit = toolkit or installation[1]

    variables = {"CUDA_PATH": toolkit} if toolkit else {}
    if library:
        # NVRTC loads libnvrtc-builtins by name, and the 13.0 wheel has no RPATH that would locate it.
        search_path.append(str(_get_library_directory(library)))
        variables |= {"NVRTC_PATH": library, "LD_LIBRARY_PATH": os.pathsep.join(dict.fromkeys(search_path))}
    return variables


def preload_builtins(environment: Mapping[str, str]) -> None:
    """Load the libnvrtc-builtins beside NVRTC_PATH: a running process ignores a new LD_LIBRARY_PATH."""
    if library := environment.get("NVRTC_PATH"):
        for builtins in _get_library_directory(library).glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))


def describe_cuda_problem(error_text: str) -> str:
    """Return the fix for a CUDA set-up failure, given its error message or traceback."""
    max_major_version = _get_max_major_version()
    if max_major_version < min(_PIP_LAYOUTS):
        return f"the NVIDIA driver supports only CUDA {max_major_version}; update it to version 525 or later"
    install = _INSTALL_EXTRA if max_major_version >= 13 else _INSTALL_CUDA_12
    if architecture_error := re.search(
        r"invalid value for --gpu-architecture|unsupported gpu arch", error_text
    ):
        capability = hardware.get_cuda_capability()
        if capability and capability >= _MIN_CUDA_13_CAPABILITY:
            return (
                f"this NVRTC is older than the GPU ({architecture_error[0]}); "
                f"run `pip install --upgrade nvidia-cuda-nvrtc nvidia-cuda-runtime`, {_UNSET_OVERRIDES}"
            )
        return f"NVRTC 13 does not support GPUs older than sm_75; {_INSTALL_CUDA_12}, {_UNSET_OVERRIDES}"
    # CUDA_ERROR_INSUFFICIENT_DRIVER, _INVALID_IMAGE, _NO_BINARY_FOR_GPU and _UNSUPPORTED_PTX_VERSION.
    if re.search(r"CUDA Error (35|200|209|222)\b", error_text):
        return (
            "the NVIDIA driver is older than NVRTC's major version; update the driver "
            f"(CUDA 13 needs version 580), or {_INSTALL_CUDA_12}, {_UNSET_OVERRIDES}"
        )
    if re.search(r"(cannot|could not) open source file", error_text):
        return f"the CUDA headers were not found; {install}, and unset CUDA_PATH if it is set"
    if re.search(r"NVRTC was not found|failed to load library nvrtc|nvrtc-builtins", error_text):
        return f"no NVRTC for this driver and GPU was found; {install}, {_UNSET_OVERRIDES}"
    return f"check that nvidia-smi lists the GPU, then {install}, {_UNSET_OVERRIDES}"


def _get_max_major_version() -> int:
    """Return the newest major version of CUDA that both the driver and the GPU support."""
    major_version = hardware.get_cuda_driver_major_version() or max(_PIP_LAYOUTS)
    capability = hardware.get_cuda_capability()
    return min(major_version, 12) if capability and capability < _MIN_CUDA_13_CAPABILITY else major_version


def _find_pip_installation() -> tuple[str, str | None] | None:
    """Return the newest usable NVRTC and the root of its headers, preferring one that has headers."""
    installations = []
    for major_version, (package, _) in _PIP_LAYOUTS.items():
        library = _find_library(Path(entry, package, "lib") for entry in sys.path)
        if library and major_version <= _get_max_major_version():
            installations.append((library, _find_pip_headers(major_version)))
    return min(installations, key=lambda installation: installation[1] is None, default=None)


def _find_pip_headers(major_version: int) -> str | None:
    if major_version not in _PIP_LAYOUTS:
        return None
    roots = (Path(entry, _PIP_LAYOUTS[major_version][1]).absolute() for entry in sys.path)
    return next((str(root) for root in roots if (root / "include" / "cuda_fp16.h").is_file()), None)


def _find_library(directories: Iterable[Path]) -> str | None:
    libraries = (file for directory in directories for file in sorted(directory.glob("libnvrtc.so.*")))
    return next((str(library.absolute()) for library in libraries), None)


def _get_library_directory(library: str) -> Path:
    """Return the directory of NVRTC_PATH, which tinygrad accepts as either a file or a directory."""
    path = Path(library).resolve()
    return path if path.is_dir() else path.parent
