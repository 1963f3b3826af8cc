"""`minigpt-bench run` and `doctor`, as a user meets them."""

import importlib.metadata
import signal
import subprocess
import sys

import pytest

import bench
from bench import cli
from bench.planning import axes
from minigpt.system import caching, clang, hardware

from support.command_helpers import create_model
from support.timeouts import SUBPROCESS_TIMEOUT_S

TINY = "--dim 8 --heads 2 --layers 1 --vocab 11 --batch 2 --seq 6 --budget 0"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command in-process and returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv(clang.COMPILER_VARIABLE, "")  # so that what --cc sets is undone

    def run_main(arguments):
        monkeypatch.setattr(sys, "argv", ["minigpt-bench", *arguments.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run_main


@pytest.fixture
def no_gpu(monkeypatch):
    """A machine with neither NVIDIA's driver nor macOS, wherever the tests run."""
    present = hardware.get_device_name

    def device_name(device):
        if device != "cpu":
            raise hardware.UnavailableError(f"no {device} here")
        return present(device)

    monkeypatch.setattr(hardware, "get_device_name", device_name)


def assert_refused(outcome, complaint):
    status, output, errors = outcome
    assert (status, output) == (2, "")
    (line,) = errors.splitlines()
    assert line.startswith("minigpt-bench: error: ")
    assert complaint in line


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("sprint", "No such command"),
        ("run --speed 3", "--speed"),
        ("run --dtype fp8", "fp32, fp16, bf16; not 'fp8'"),
        ("run --dtype fp32,", "not ''"),
        ("run --suite slow", "quick or full"),
        ("run --beam -1", "--beam takes integers"),
        ("run --batch 1.5", "--batch takes integers"),
        ("run --threads 0", "--threads takes integers"),
        ("run --timeout 0", "--timeout"),
        ("run --budget nan", "--budget"),
        ("run --env NOOPT", "NAME=a,b"),
        ("run --env NO_SUCH_SETTING=1", "no setting"),
        ("run --env BEAM=2", "use --beam"),
        ("run --cc no-such-clang", "not found"),
        ("run --dim 100 --heads 3", "not divisible"),
        ("run --size gpt2 --seq 1025", "beyond the context"),
        ("run --workload decode --seq 1", "2 or more"),
        ("run --workload train --batch 5 --accumulate 2", "does not split"),
        ("run --model . --dim 8", "--model fixes the shape"),
        ("run --model .", "lacks config.json"),
        ("run --text missing.txt", "cannot read missing.txt"),
        ("compare --against HEAD --engine numpy --dtype fp16", "no selected case can run"),
        ("bisect HEAD --engine numpy --dtype fp16", "no selected case can run"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2_before_any_work(arguments, complaint, command, tmp_path):
    assert_refused(command(arguments), complaint)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "value"), [("DEV", "WEBGPU"), ("BEAM", "wide"), ("DEBUG", "-1")])
def test_invalid_environment_variable_exits_with_status_2(name, value, command, monkeypatch):
    monkeypatch.setenv(name, value)
    assert_refused(command("run --workload matmul"), name)


@pytest.mark.parametrize(
    ("flags", "blocked"), [("--out file/run", "file"), ("--out file", "file"), ("", "runs")]
)
def test_unwritable_output_directory_exits_with_status_2(flags, blocked, command, tmp_path):
    (tmp_path / blocked).write_text("kept")  # permissions would not stop root
    assert_refused(command(f"run --engine numpy {flags}"), f"cannot write to {blocked}")
    assert (tmp_path / blocked).read_text() == "kept"


def test_axes_ignore_letter_case_and_drop_inapplicable_values(command):
    status, output, _ = command("run --plan --engine TinyGrad,NUMPY --beam 0,2")
    variants = ["tinygrad-fused-fp32-cpu", "numpy-fp32-cpu", "tinygrad-fused-beam2-fp32-cpu"]
    assert (status, sorted(output.split())) == (0, sorted(f"forward-nano-{name}" for name in variants))


def test_run_times_what_it_can_and_skips_absent_devices_with_the_cause(command, no_gpu, tmp_path):
    status, output, _ = command(
        f"run --workload matmul --engine tinygrad,numpy --device cpu,cuda,metal {TINY}"
    )
    (output_directory,) = (tmp_path / "runs").iterdir()
    rows = bench.load(output_directory).set_index(["engine", "device"])
    assert status == 0
    assert "NumPy" in output
    assert {"results.json", "results.csv", "report.md"} <= {file.name for file in output_directory.iterdir()}
    assert rows.median_ms.dropna().index.tolist() == [("tinygrad", "cpu"), ("numpy", "cpu")]
    assert rows[rows.status == "skipped"].reason.tolist() == ["no cuda here", "no metal here"]


def test_run_that_can_measure_nothing_ends_with_status_2(command, no_gpu):
    status, output, _ = command("run --device cuda")
    assert status == 2
    assert "no cuda here" in output


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal is present")
def test_doctor_ignores_cc_and_prints_fix_for_each_missing_component(user_env):
    env = user_env | {"CC": "gcc", "CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(
        [sys.executable, "-m", "bench", "doctor"],
        env=env,
        capture_output=True,
        text=True,
        timeout=SUBPROCESS_TIMEOUT_S,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    *_, cpu, cuda, metal = (" ".join(line.split()) for line in ran.stdout.splitlines())
    assert f"tinygrad {importlib.metadata.version('tinygrad')}" in ran.stdout
    assert cpu.startswith("ok cpu:") and cpu.endswith("autograd is right")
    assert cuda.startswith("absent cuda:") and "NVIDIA" in cuda
    assert metal.startswith("absent metal:") and "run this on a Mac" in metal


def test_doctor_finds_a_compiler_that_does_not_work(command, no_gpu, tmp_path, monkeypatch):
    broken = tmp_path / "clang"
    broken.write_text('#!/bin/sh\necho clang\ntest "$1" = --version\n')
    broken.chmod(0o755)
    monkeypatch.setenv(clang.COMPILER_VARIABLE, str(broken))
    monkeypatch.setenv(caching.CACHE_VARIABLE, str(tmp_path))
    status, output, _ = command("doctor")
    (problem,) = (line for line in output.splitlines() if line.startswith("problem"))
    assert status == 1
    assert "cpu:" in problem and "Fix:" in problem


def test_model_directory_name_does_not_select_preset(tmp_path):
    (case,) = axes.expand_axes(axes.parse_axes({"model": create_model(tmp_path / "mini")}))
    assert (case.batch, case.seq) == (1, 32)
