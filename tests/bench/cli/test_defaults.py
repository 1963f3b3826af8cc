"""Thread counts, inherited variables, locks, case limits, escaping and `doctor` under default settings."""

import contextlib
import fcntl
import importlib.metadata
import json
import os
import sqlite3
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest

import bench
from bench.planning import axes
from bench.report.writer import write_report
from bench.runner import contention
from bench.runner.worker_process import build_worker_environment
from bench.schema import settings
from minigpt.config import PRESETS
from minigpt.errors import UsageError
from minigpt.runtime import environment
from minigpt.storage import architectures
from minigpt.system import caching, hardware

from support.command_helpers import create_model, run_command  # noqa: F401
from support.gate_fakes import (
    MATMUL_CASE,
    install_fake_workers,
    make_kernel,
    make_profile,
    make_result,
    make_run,
)
from support.llama_options import LLAMA_OPTIONS
from support.report_fakes import UNSAFE_TEXT, save_run

# ruff: noqa: F811


@pytest.mark.parametrize("engine_flags", ["--kernels tuned", "--engine numpy"])
def test_row_claims_no_more_threads_than_usable_cores(engine_flags, run_command, monkeypatch):
    monkeypatch.setattr("bench.runner.recording.add_rooflines", lambda *arguments: None)
    monkeypatch.setattr(
        hardware, "count_usable_cores", lambda: 1
    )  # as under a quota, which no library detects
    _, output = run_command(f"run --workload matmul {engine_flags} --threads 2 --budget 0 --out out")
    (row,) = bench.load("out").itertuples()
    assert (row.status, row.threads) == ("ok", 1)
    assert row.cores == 1
    assert "on 1 usable core" in output


def test_library_settings_reach_workers_only_through_env_flag(monkeypatch):
    for name in ("OPENBLAS_CORETYPE", "MKL_ENABLE_INSTRUCTIONS", "XLA_FLAGS", "TORCHDYNAMO_DISABLE"):
        monkeypatch.setenv(name, "inherited")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "kept")
    monkeypatch.setenv("KMP_DUPLICATE_LIB_OK", "kept")
    variables = build_worker_environment(replace(MATMUL_CASE, engine="numpy", kernels=""), 1)
    assert "inherited" not in variables.values()
    assert variables["TORCHINDUCTOR_CACHE_DIR"] == variables["KMP_DUPLICATE_LIB_OK"] == "kept"
    assert "OPENBLAS_CORETYPE" in axes.get_ignored_settings()
    cases = axes.expand_axes(
        axes.parse_axes({"engine": "tinygrad,numpy,jax", "env": ["OPENBLAS_CORETYPE=Haswell"]})
    )
    assert [build_worker_environment(case, 1).get("OPENBLAS_CORETYPE") for case in cases] == [
        None,
        "Haswell",
        None,
    ]


def test_many_env_lists_are_refused_in_constant_memory():
    names = sorted(name for name in environment.find_tinygrad_settings() if name.startswith("A"))[:5]
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="over 10000 cases"):
            axes.expand_axes(axes.parse_axes({"env": [f"{name}=0,1,2,3,4,5,6,7,8,9" for name in names]}))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1e6


def test_measurement_lock_excludes_runs_with_another_cache(monkeypatch, tmp_path):
    monkeypatch.delenv(settings.ALLOW_BUSY_VARIABLE)
    monkeypatch.setattr(contention, "MACHINE_LOCK", tmp_path / "machine.lock", raising=False)
    lock_file = fcntl.flock
    monkeypatch.setenv(caching.CACHE_VARIABLE, str(tmp_path / "first"))
    with contention.acquire_measurement_lock():
        monkeypatch.setenv(caching.CACHE_VARIABLE, str(tmp_path / "second"))

        def lock_without_waiting(file, operation):
            if not operation & fcntl.LOCK_NB:
                raise RuntimeError("would wait")
            lock_file(file, operation)

        monkeypatch.setattr(fcntl, "flock", lock_without_waiting)
        with pytest.raises(RuntimeError, match="would wait"), contention.acquire_measurement_lock():
            pass


@pytest.mark.parametrize(("cpu_time_s", "expected"), [(0, "not checked"), (1, "checked")])
def test_run_records_whether_contention_was_checked(cpu_time_s, expected, run_command, monkeypatch):
    install_fake_workers(monkeypatch)
    monkeypatch.setattr(contention.CpuTimes, "from_pid", lambda pid: contention.CpuTimes(0, 0, cpu_time_s, 0))
    _, output = run_command("run --workload matmul --engine numpy --budget 0 --out out")
    assert f"| {expected} " in Path("out/report.md").read_text()
    assert ("contention was not checked" in output) == (expected == "not checked")


def test_html_report_holds_no_control_character(tmp_path):
    profile = make_profile(
        make_kernel("scope\x1b[2J\x9b", "a", 9), source="void f() {{\n\t{}(); // \x1b[2J\n}}"
    )
    write_report([make_run(make_result(MATMUL_CASE, 10, profile=profile))], tmp_path)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "\x1b" not in html and "\x9b" not in html
    assert "scope\ufffd[2J" in html and "{\n\ta();" in html


def test_load_returns_strings_unescaped(tmp_path):
    assert (
        bench.load(
            save_run(make_run(make_result(MATMUL_CASE, 10), label=UNSAFE_TEXT), tmp_path / "run")
        ).machine[0]
        == UNSAFE_TEXT
    )


@pytest.fixture
def run_doctor(run_command, monkeypatch, tmp_path):
    """Return a function that runs `doctor` on a new cache, with every device check passing."""
    monkeypatch.setenv(caching.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(sys.modules["bench.cli.doctor"], "_check_device", lambda device: ("ok", "fake"))
    return lambda: run_command("doctor")


def test_doctor_names_wrong_tinygrad_version(run_doctor, monkeypatch):
    get_version = importlib.metadata.version
    pinned = get_version("tinygrad")
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "0.13.0" if name == "tinygrad" else get_version(name)
    )
    status, output = run_doctor()
    assert status == 1
    assert "problem  tinygrad 0.13.0" in output and f'pip install "tinygrad=={pinned}"' in output


def test_doctor_names_wrong_tinygrad_checkout_on_pythonpath(tmp_path, user_env):
    (tmp_path / "tinygrad").mkdir()
    (tmp_path / "tinygrad" / "__init__.py").touch()
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "tinygrad"\nversion = "0.12.0"\n')
    variables = user_env | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "bench", "doctor"]
    output = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300).stdout
    assert f"problem  tinygrad 0.12.0 is in {tmp_path / 'tinygrad'}" in output


@pytest.mark.parametrize("kept_bytes", [50, 8192, -5000])
def test_doctor_names_truncated_kernel_cache(kept_bytes, run_doctor, tmp_path):
    cache = tmp_path / "cpu-0123.db"
    with contextlib.closing(sqlite3.connect(cache)) as database, database:
        database.execute("CREATE TABLE programs AS SELECT randomblob(100000)")
    assert run_doctor().status == 0
    cache.write_bytes(cache.read_bytes()[:kept_bytes])
    status, output = run_doctor()
    assert status == 1
    assert f"problem  the kernel cache {cache} is unusable" in output and "delete it" in output


def test_doctor_gives_specific_fix_for_cuda_failure(monkeypatch):
    doctor = sys.modules["bench.cli.doctor"]
    failure = subprocess.CompletedProcess([], 1, "", 'cannot open source file "cuda_fp16.h"\nCompileError')
    monkeypatch.setattr(doctor, "get_skip_reason", lambda case: "")
    monkeypatch.setattr("bench.runner.worker_process.build_worker_environment", lambda case, compile_jobs: {})
    monkeypatch.setattr(subprocess, "run", lambda *arguments, **options: failure)
    state, detail = doctor._check_device("cuda")
    assert state == "problem" and "the CUDA headers were not found" in detail


@pytest.mark.parametrize("suite", ["quick", "full"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_suite_includes_single_ops_only_for_gpt2(suite, model_type, run_command, tmp_path):
    directory = create_model(tmp_path / "model")
    config = replace(PRESETS["nano"], **(LLAMA_OPTIONS if model_type == "llama" else {}))
    (directory / "config.json").write_text(json.dumps(architectures.format_config(config)))
    result = run_command(f"run --suite {suite} --model {directory} --plan")
    assert result.status == 0, result.output
    assert "decode-" in result.output
    assert ("matmul-" in result.output) == (model_type == "gpt2")
