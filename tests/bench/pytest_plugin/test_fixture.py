"""`tinygrad_benchmark` in a user's own project, beside pytest-benchmark's plain fixture."""

import json
import os
import subprocess
import sys

import pytest

from bench.runner.source import PROJECT_ROOT

from support.timeouts import SUBPROCESS_TIMEOUT_S

TESTS = """
import pytest
from tinygrad import Tensor

@pytest.fixture
def x():
    return Tensor([[1.0] * 8] * 8).realize()

@pytest.mark.tinygrad_benchmark(threshold=900)
@pytest.mark.parametrize("scale", [2.0])
def test_model(tinygrad_benchmark, x, scale):
    assert tinygrad_benchmark(lambda: x * scale).shape == (8, 8)

def test_skipped(tinygrad_benchmark):
    pytest.skip("not today")

def test_plain(benchmark):
    benchmark.pedantic(sum, ([1, 2],), rounds=2)
"""


@pytest.fixture
def run_pytest(tmp_path, user_env):
    (tmp_path / "test_mine.py").write_text(TESTS)
    variables = {name: value for name, value in user_env.items() if name != "PYTEST_XDIST_WORKER"}

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "bench.pytest_plugin", *arguments],
            cwd=tmp_path,
            env=variables | {"DEV": "CPU", "CC": os.environ["CC"], "PYTHONPATH": str(PROJECT_ROOT)},
            capture_output=True,
            text=True,
            timeout=SUBPROCESS_TIMEOUT_S,
        )
        return done.returncode, done.stdout + done.stderr

    return run


def read_saved_names(directory):
    files = sorted(directory.glob(".benchmarks/*/0*.json"))
    return {
        file.name: [entry["name"] for entry in json.loads(file.read_text())["benchmarks"]] for file in files
    }


def test_plain_pytest_runs_the_step_and_starts_no_worker(run_pytest, tmp_path):
    status, output = run_pytest()
    assert (status, "2 passed, 1 skipped" in output, "warning" in output) == (0, True, False)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_fixture_is_gated_and_plain_benchmarks_keep_their_own_files(run_pytest, tmp_path):
    status, output = run_pytest("--benchmark-save=first")
    assert status == 0, output
    assert read_saved_names(tmp_path) == {
        "0001_first.json": ["test_plain"],
        "0001_first.tinygrad.json": ["test_model[2.0]"],
    }
    status, output = run_pytest("--benchmark-compare")
    assert status == 0, output
    assert "1 same (1 identical)" in output
    assert "test_plain (0001_first)" in output
    (tmp_path / "test_mine.py").write_text(TESTS.replace("x * scale", "x * scale + 1"))
    status, output = run_pytest("--benchmark-compare", "--benchmark-autosave")
    assert status == 1, output
    assert "changed output: output 1 differs by about 0.5" in output
    assert "900%" in output
    assert list(read_saved_names(tmp_path).values())[2:] == [["test_plain"]]


def test_project_with_only_plain_benchmarks_needs_no_baseline_of_the_gate(run_pytest, tmp_path):
    (directory := tmp_path / ".benchmarks" / "elsewhere").mkdir(parents=True)
    (directory.parent / "0001_corrupt.json").write_text("{")
    status, output = run_pytest("--benchmark-compare", "--benchmark-save=plain", "-k", "plain")
    assert status == 0, output
    assert "minigpt-bench =" not in output
    assert read_saved_names(tmp_path) == {"0002_plain.json": ["test_plain"]}
