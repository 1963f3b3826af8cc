"""What a baseline stores, and what the gate then sees, with real workers."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from bench.analysis.outputs import describe_output_change
from bench.gate.baselines import Baselines
from bench.schema.results import Result
from bench.storage import results_file
from bench.worker.output_sketch import sketch_output

from support.gate_fakes import MATMUL_CASE, run_compare, time_by_launches
from support.repositories import commit_all

MODEL = """
import json
import numpy as np
from tinygrad import Tensor
import local_settings
from layers import REPEATS

def net():
    x = Tensor(np.full((8, 8), json.load(open("data.json")), np.float32)).realize()
    def step():
        y = x + 1
        for _ in range(REPEATS):
            y = (y.contiguous() * x).contiguous()
        return y
    return step
"""


@pytest.fixture(scope="module")
def saved_repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository").resolve()
    files = {
        "model.py": MODEL,
        "layers.py": "REPEATS = 9",
        "data.json": "1",
        "unused.py": "",
        ".gitignore": "local_settings.py",
    }
    for name, text in (files | {"local_settings.py": "TOKEN = 'secret'"}).items():
        (root / name).write_text(text)
    commit_all(root)
    (root / "layers.py").write_text("REPEATS = 1")  # the baseline is of uncommitted code
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(root)
        skip_report(monkeypatch)
        assert run_gate("--save") == 0
    return root


@pytest.fixture
def repository(saved_repository, tmp_path, monkeypatch):
    root = shutil.copytree(saved_repository, tmp_path.resolve() / "moved")
    monkeypatch.chdir(root)
    skip_report(monkeypatch)
    return root


def skip_report(monkeypatch):
    time_by_launches(monkeypatch)
    monkeypatch.setattr("bench.report.writer.write_report", lambda runs, output_directory: None)
    monkeypatch.setattr("bench.runner.recording.add_rooflines", lambda *arguments: None)


def run_gate(*flags):
    return run_compare("--baseline", "--target", "model.py:net", "--budget", "0", *flags)


def edit_file(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_snapshot_holds_only_imported_code_that_is_not_ignored(repository):
    (file,) = (repository / ".benchmarks" / "sources").iterdir()
    with zipfile.ZipFile(file) as archive:
        assert archive.namelist() == ["layers.py", "model.py"]
        assert archive.read("layers.py") == b"REPEATS = 1"


def test_comment_leaves_the_program_identical(repository, capsys):
    edit_file("model.py", "def net():", "def net():  # the model")
    assert run_gate() == 0
    assert "1 same (1 identical)" in capsys.readouterr().out


def test_slowdown_is_timed_against_the_uncommitted_source(repository, capsys):
    edit_file("layers.py", "1", "3")
    assert run_gate() == 1
    assert "kernels launched: 2 → 4" in capsys.readouterr().out


def test_changed_output_fails_until_it_is_accepted(repository, capsys):
    edit_file("model.py", "y = x + 1", "y = x * 0 + 7")
    assert run_gate() == 1
    assert "output 1 differs by about 2.5 (relative L2" in capsys.readouterr().out
    assert (run_gate("--accept"), len(Baselines.load().runs)) == (0, 2)


@pytest.mark.parametrize("name", ["data.json", "local_settings.py"])
def test_change_in_a_file_that_is_not_stored_is_not_judged(repository, capsys, name):
    Path(name).write_text("2")
    assert run_gate() == 2
    assert f"{name} has changed" in capsys.readouterr().out


def test_unseeded_inputs_are_not_called_a_changed_output(repository, capsys):
    edit_file("model.py", 'json.load(open("data.json"))', "__import__('random').SystemRandom().uniform(1, 9)")
    assert run_gate("--accept") == 0
    edit_file("layers.py", "= 1", "= 2 - 1")
    assert run_gate() == 0
    assert "outputs were not compared" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("is_dirty", "status", "message"), [(False, 0, "1 faster"), (True, 2, "save a new one with --accept")]
)
def test_baseline_without_source_is_rebuilt_from_its_commit(repository, capsys, is_dirty, status, message):
    ((file, run),) = Baselines.load().runs.items()
    run.commit["dirty"] = is_dirty
    run.results[0].sources, run.results[0].fingerprint = {}, ""
    results_file.write_run(run, file)
    assert run_gate() == status
    assert message in capsys.readouterr().out


def compare_outputs(old, new):
    results = (
        Result(MATMUL_CASE, "ok", outputs=[sketch_output(x, 1e-4) for x in side]) for side in (old, new)
    )
    return describe_output_change(*results)


@pytest.mark.parametrize("size", [1, 5, 1024, 70_001])
def test_sketch_estimates_the_relative_l2_distance(size):
    rng = np.random.default_rng(size)
    x = rng.standard_normal(size)
    assert compare_outputs([x], [x * (1 + 1e-5 * rng.standard_normal(size))]) is None
    changed = x.copy()
    changed[-1] += 0.01 * np.linalg.norm(x)
    assert 0.001 < float(compare_outputs([x], [changed]).split()[5]) < 0.1


def test_shape_count_and_nan_changes_are_named():
    x = np.ones(4)
    assert "has shape (2, 2), and had (4,)" in compare_outputs([x], [x.reshape(2, 2)])
    assert "has 2 outputs, and had 1" in compare_outputs([x], [x, x])
    assert "has 4 NaN or infinite values, and had 0" in compare_outputs([x], [x * np.nan])
    assert compare_outputs([x * np.inf, x[:0]], [x * np.inf, x[:0]]) is None
