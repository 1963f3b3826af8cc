"""What needs a real GPU, beyond the values in test_gpu_kernels.py. docs/gpu.md gives the command."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_gpu_kernels import GPU_DEVICE

import bench

pytestmark = [
    pytest.mark.skipif(
        not GPU_DEVICE, reason="set MINIGPT_CARD to cuda or metal, on a machine with that GPU"
    ),
    pytest.mark.timeout(7200),  # the sanitizer and GPT-2's stock kernels outlast the default
]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool, user_env):
    if GPU_DEVICE != "cuda" or not shutil.which("compute-sanitizer"):
        pytest.skip("needs CUDA, and its toolkit's compute-sanitizer on the PATH")
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    tests = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("test_gpu_kernels.py"))]
    assert subprocess.run([*sanitizer, *tests], env=user_env).returncode == 0


@pytest.mark.parametrize(
    "work",
    [
        "--size mini --workload forward,decode,train",
        "--size gpt2 --workload decode --batch 1,8,64",
        "--size gpt2 --workload forward,train --batch 4 --seq 1024",
    ],
)
def test_real_sizes_are_verified_and_timed(work, user_env, tmp_path):
    variants = "--engine tinygrad,torch-compile --kernels fused,tuned --dtype fp16,fp32 --timeout 1800"
    command = [sys.executable, "-m", "bench", "run", "--device", GPU_DEVICE, *work.split(), *variants.split()]
    assert subprocess.run([*command, "--out", str(tmp_path)], env=user_env).returncode == 0
    assert set(bench.load(tmp_path)["status"]) == {"ok"}  # a run with skipped cases also exits 0
