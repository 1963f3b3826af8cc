"""Locating NVRTC and its headers, and compiling with pip's packages. No test needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from minigpt.system import hardware, nvrtc

CUDA_13_LIBRARY = "nvidia/cu13/lib/libnvrtc.so.13"
CUDA_13_HEADER = "nvidia/cu13/include/cuda_fp16.h"
CUDA_12_LIBRARY = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
CUDA_12_HEADER = "nvidia/cuda_runtime/include/cuda_fp16.h"
# Compiles in the process and in a compile worker, and prints the include options.
COMPILE_SCRIPT = """
from minigpt.runtime import environment
from minigpt.system import hardware
hardware.get_device_name = lambda device: "Fake GPU"
environment.select("cuda")
from tinygrad.engine.worker import get_worker_pool
from tinygrad.runtime.support.compiler_cuda import NVRTCCompiler
source = '''
#include <cuda_fp16.h>
#include <cuda_bf16.h>
extern "C" __global__ void square(half* x, nv_bfloat16* y) { x[0] *= x[0]; y[0] *= y[0]; }
'''
compiler = NVRTCCompiler("sm_90", ptx=False)
assert compiler.compile(source).startswith(b"\\x7fELF")
assert get_worker_pool().apply(compiler.compile, [source]).startswith(b"\\x7fELF")
print(*(option for option in compiler.compile_options if option.startswith("-I")))
"""


def install_fake_gpu(monkeypatch, driver_major_version, capability):
    monkeypatch.setattr(hardware, "get_cuda_driver_major_version", lambda: driver_major_version)
    monkeypatch.setattr(hardware, "get_cuda_capability", lambda: capability)


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    """An empty directory that replaces every sys.path entry with NVIDIA's packages."""
    other_entries = [entry for entry in sys.path if not Path(entry, "nvidia").is_dir()]
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *other_entries])
    install_fake_gpu(monkeypatch, 13, (9, 0))
    return tmp_path / "site"


@pytest.fixture
def run_compile_script(user_env):
    if nvrtc.build_environment({}).keys() < {"NVRTC_PATH", "CUDA_PATH", "LD_LIBRARY_PATH"}:
        pytest.skip("the cuda extra is not installed")

    def run_script(script=COMPILE_SCRIPT, **variables):
        env = {name: value for name, value in user_env.items() if name not in ("NVRTC_PATH", "CUDA_PATH")}
        env |= {"PARALLEL": "1"} | variables
        return subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=300
        )

    return run_script


def test_select_cuda_compiles_fp16_with_only_pip_headers(run_compile_script):
    process = run_compile_script()
    assert process.returncode == 0, process.stderr
    (include_option,) = process.stdout.split()
    assert Path(include_option).parents[1].name == "nvidia"


def test_cubin_renderer_compiles_to_cubin_in_a_compile_worker_too(run_compile_script):
    script = COMPILE_SCRIPT.replace(
        'compiler = NVRTCCompiler("sm_90", ptx=False)',
        "import pickle\n"
        "from tinygrad.helpers import Target\n"
        "from minigpt.tinygrad_adapter.cuda_compiler import CubinRenderer\n"
        'compiler = pickle.loads(pickle.dumps(CubinRenderer(Target("CUDA", arch="sm_90")))).compiler',
    )
    assert script != COMPILE_SCRIPT
    process = run_compile_script(script)
    assert process.returncode == 0, process.stderr


def test_describe_cuda_problem_recognizes_real_missing_header_error(run_compile_script, tmp_path):
    process = run_compile_script(CUDA_PATH=str(tmp_path))
    assert "headers were not found" in nvrtc.describe_cuda_problem(process.stderr)


def test_describe_cuda_problem_recognizes_real_architecture_error(run_compile_script, monkeypatch):
    process = run_compile_script(COMPILE_SCRIPT.replace("sm_90", "sm_30"))
    install_fake_gpu(monkeypatch, 13, (6, 1))
    assert "older than sm_75; run `pip install nvidia-cuda-nvrtc-cu12" in nvrtc.describe_cuda_problem(
        process.stderr
    )
    install_fake_gpu(monkeypatch, 13, (12, 0))
    assert "--upgrade" in nvrtc.describe_cuda_problem(process.stderr)


@pytest.mark.parametrize(
    ("error_text", "driver_major_version", "expected_fix"),
    [
        ("NVRTC was not found", 13, ".[cuda]"),
        ("AttributeError: failed to load library nvrtc: try setting NVRTC_PATH?", 13, ".[cuda]"),
        ("NVRTC was not found", 12, "nvidia-cuda-nvrtc-cu12"),
        ("NVRTC was not found", 11, "update it to version 525"),
        (
            "CUDA Error 222, the provided PTX was compiled with an unsupported toolchain",
            12,
            "driver is older",
        ),
        ("CUDA Error 200, device kernel image is invalid", 12, "driver is older"),
        ("CUDA Error 999, unknown error", 13, "nvidia-smi"),
    ],
)
def test_describe_cuda_problem_names_fix(error_text, driver_major_version, expected_fix, monkeypatch):
    install_fake_gpu(monkeypatch, driver_major_version, (9, 0))
    assert expected_fix in nvrtc.describe_cuda_problem(error_text)


@pytest.mark.parametrize(
    ("driver_major_version", "capability", "library", "header"),
    [
        (13, (9, 0), CUDA_13_LIBRARY, CUDA_13_HEADER),
        (12, (9, 0), CUDA_12_LIBRARY, CUDA_12_HEADER),
        (13, (7, 0), CUDA_12_LIBRARY, CUDA_12_HEADER),
    ],
)
def test_build_environment_selects_newest_usable_version(
    driver_major_version, capability, library, header, site_packages, monkeypatch
):
    create_files(site_packages, CUDA_13_LIBRARY, CUDA_13_HEADER, CUDA_12_LIBRARY, CUDA_12_HEADER)
    install_fake_gpu(monkeypatch, driver_major_version, capability)
    variables = nvrtc.build_environment({"LD_LIBRARY_PATH": "/other"})
    assert variables == {
        "NVRTC_PATH": str(site_packages / library),
        "CUDA_PATH": str((site_packages / header).parents[1]),
        "LD_LIBRARY_PATH": f"/other{os.pathsep}{(site_packages / library).parent}",
    }
    assert nvrtc.build_environment(variables) == variables


def test_build_environment_finds_packages_in_separate_path_entries(site_packages, tmp_path):
    create_files(site_packages, CUDA_13_LIBRARY, "nvidia/cu13/include/nvrtc.h")
    create_files(tmp_path / "second", CUDA_13_HEADER)
    sys.path.append(str(tmp_path / "second"))
    variables = nvrtc.build_environment({})
    assert variables["NVRTC_PATH"] == str(site_packages / CUDA_13_LIBRARY)
    assert variables["CUDA_PATH"] == str(tmp_path / "second/nvidia/cu13")


def test_build_environment_without_usable_package_defers_to_system_toolkit(site_packages, monkeypatch):
    assert nvrtc.build_environment({}) == {}
    create_files(site_packages, CUDA_13_LIBRARY, CUDA_13_HEADER)
    install_fake_gpu(monkeypatch, 12, (9, 0))
    assert nvrtc.build_environment({}) == {}


def test_build_environment_prefers_user_variables(site_packages, tmp_path):
    create_files(site_packages, CUDA_13_LIBRARY, CUDA_13_HEADER)
    create_files(tmp_path, "toolkit/lib64/libnvrtc.so.12")
    library = str(tmp_path / "toolkit/lib64/libnvrtc.so.12")
    variables = nvrtc.build_environment({"CUDA_PATH": str(tmp_path / "toolkit")})
    assert (variables["NVRTC_PATH"], variables["CUDA_PATH"]) == (library, str(tmp_path / "toolkit"))
    variables = nvrtc.build_environment({"NVRTC_PATH": library})
    assert variables["NVRTC_PATH"] == library
    assert "CUDA_PATH" not in variables  # pip's headers are of another major version
