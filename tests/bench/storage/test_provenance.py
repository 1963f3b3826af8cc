"""Results identify what was measured, by commit and content hash, and hold no path or secret."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bench
from bench.analysis.regression import compare_runs
from bench.gate.baselines import Baselines
from bench.runner import measurement
from bench.schema.case import Case
from bench.schema.messages import SetupRequest
from bench.schema.settings import Thresholds
from bench.schema.tuning import ScheduleEntry
from bench.storage import results_file, schedules_file
from minigpt.storage import pretrained

from support.command_helpers import (
    create_model,
    read_tree,
    run_command,  # noqa: F401
)
from support.gate_fakes import MATMUL_CASE, install_fake_workers, make_result, make_run
from support.report_fakes import save_run
from support.timeouts import SUBPROCESS_TIMEOUT_S

# ruff: noqa: F811
FAST = "--workload matmul --engine numpy --budget 0"
TARGET = """
import numpy as np
import safetensors.numpy
from tinygrad import Tensor
from tinygrad.nn.state import safe_load

import layers

def build():
    with open("scratch.txt", "w") as file:
        file.write("temporary")
    open("scratch.txt").close()
    arrays = np.load("a.npy") + safetensors.numpy.load_file("b.safetensors")["w"]
    x = (Tensor(arrays) + safe_load("c.safetensors")["w"].to("CPU")).realize()
    return lambda: x * layers.SCALE
"""


def commit_all(repository):
    """Commit every file in `repository`, and return the commit's id."""
    git = ["git", "-C", repository, "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    for arguments in ("init", "add .", "commit -m files"):
        subprocess.run(
            [*git, *arguments.split()], check=True, capture_output=True, timeout=SUBPROCESS_TIMEOUT_S
        )
    return subprocess.check_output(
        [*git, "rev-parse", "HEAD"], text=True, timeout=SUBPROCESS_TIMEOUT_S
    ).strip()


@pytest.mark.parametrize("parent", ["project", "private"])
@pytest.mark.parametrize(
    ("flag", "name"), [("model", "gpt"), ("text", "book.txt"), ("target", "model.py:build")]
)
def test_outputs_hold_no_absolute_path_but_worker_gets_it(
    flag, name, parent, run_command, monkeypatch, tmp_path
):
    directory = create_model(tmp_path / parent / "gpt").parent
    (directory / "book.txt").write_text("the cat sat. " * 50)
    (directory / "model.py").write_text("def build(): ...\n")
    install_fake_workers(monkeypatch)
    worker_paths = []
    original_ask = measurement.Worker.send_request

    def record_request(worker, request):
        if isinstance(request, SetupRequest):
            worker_paths.append(Path(request.case[flag]).absolute())
        return original_ask(worker, request)

    monkeypatch.setattr(measurement.Worker, "send_request", record_request)
    assert run_command(f"compare --baseline --save --budget 0 --{flag} {directory / name}").status == 0
    assert set(worker_paths) == {directory / name}
    for file, content in read_tree(Path()).items():
        assert tmp_path.name.encode() not in content + file.encode(), file
    (result,) = results_file.read_run(next(Path("runs").iterdir())).results
    assert Baselines.load().get_available_cases() == [result.case]


def test_hub_model_is_stored_by_id(run_command, monkeypatch, tmp_path):
    install_fake_workers(monkeypatch)
    snapshot = create_model(tmp_path / "hub" / "snapshot")
    monkeypatch.setattr(pretrained, "locate_model", {"owner/gpt": snapshot}.get)
    assert run_command(f"run {FAST} --model owner/gpt --out out").status == 0
    assert results_file.read_run("out").results[0].case.model == "hub:owner/gpt"


def test_failure_reason_is_stored_without_absolute_paths(run_command, monkeypatch):
    reason = f"cannot open '/home/alice/data/w.npy' or {Path.cwd()}/data/w.npy at 3 GB/s"
    install_fake_workers(monkeypatch).replies["matmul", "set_up"] = {"status": "failed", "reason": reason}
    _, output = run_command(f"compare --baseline --save {FAST} --out out")
    assert reason in " ".join(output.split())
    assert results_file.read_run("out").results[0].reason == "cannot open 'w.npy' or data/w.npy at 3 GB/s"
    assert not [name for name, content in read_tree(Path("out")).items() if b"alice" in content]


def test_only_allowlisted_variables_are_recorded(run_command, monkeypatch):
    install_fake_workers(monkeypatch)
    for name in ("TORCH_TOKEN", "JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS"):
        monkeypatch.setenv(name, "s3cret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    run_command(f"run {FAST} --out out")
    assert results_file.read_run("out").settings["env"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert not [name for name, content in read_tree(Path("out")).items() if b"s3cret" in content]


def test_report_and_comparison_hide_variables_that_format_1_stored(run_command):
    save_run(make_run(make_result(MATMUL_CASE, 10), settings={"env": {"TORCH_TOKEN": "s3cret"}}), Path("old"))
    save_run(make_run(make_result(MATMUL_CASE, 10), settings={"env": {}}), Path("new"))
    run_command("report old --out out")
    run_command("compare old new --out out")
    for name in ("report.md", "report.html", "comparison.md"):
        content = Path("out", name).read_text()
        assert "TOKEN" in content and "s3cret" not in content


@pytest.fixture(params=["model", "text"])
def same_name_flags(request, run_command):
    """Return two flags that name different content under one base name."""
    for directory in (Path("a"), Path("b")):
        create_model(directory / "gpt", seed=ord(directory.name))
        (directory / "book.txt").write_text(f"the {directory} sat. " * 50)
    name = {"model": "gpt", "text": "book.txt"}[request.param]
    return [f"--{request.param} {directory}/{name}" for directory in "ab"]


def test_same_base_name_keeps_id_but_not_baseline(same_name_flags, run_command, monkeypatch):
    worker_state = install_fake_workers(monkeypatch)
    first, second = (f"compare --baseline {FAST} {flags}" for flags in same_name_flags)
    assert run_command(f"{first} --save --out first").status == 0
    worker_state.ms["matmul"] = 30
    status, output = run_command(f"{second} --save --out second")
    assert status == 0
    assert "1 new" in output and "differs from the old side's" in output
    assert bench.load("first", "second").case.nunique() == 1
    assert run_command(second).status == 0
    assert run_command(first).status == 1  # against its own, older baseline


def test_merged_report_keeps_same_name_contents_apart(same_name_flags, run_command, monkeypatch):
    install_fake_workers(monkeypatch)
    for index, flags in enumerate(same_name_flags):
        run_command(f"run {FAST} {flags} --out run{index}")
    run_command("report run0 run1 --out merged")
    report = Path("merged/report.md").read_text()
    assert "2 cases: 2 ok" in report and "History" not in report


def test_format_1_baseline_with_absolute_target_matches_new_run(run_command):
    old, new = (
        Case(workload="target", size="", target=f"{path}:build") for path in (Path("m.py").absolute(), "m.py")
    )
    (finding,) = compare_runs(
        [make_run(make_result(old, 10))], make_run(make_result(new, 20)), Thresholds(), "baseline"
    ).cases
    assert (finding.case_id, finding.verdict) == (new.id, "slower")


def test_resume_names_replaced_model_or_text(same_name_flags, run_command, monkeypatch):
    install_fake_workers(monkeypatch)
    command_line = f"run {FAST} {same_name_flags[0]} --out out"
    run_command(command_line)
    assert run_command(f"{command_line} --resume").status == 0
    shutil.copytree("b", "a", dirs_exist_ok=True)
    status, output = run_command(f"{command_line} --resume")
    assert status == 2
    assert f"{same_name_flags[0].split()[1]} has changed since" in output


def test_resume_names_changed_module_or_weights_of_target(run_command, monkeypatch):
    monkeypatch.setattr("bench.runner.recording.add_rooflines", lambda *arguments: None)
    Path("model.py").write_text(TARGET)
    Path("layers.py").write_text("SCALE = 2\n")
    np.save("a.npy", np.ones(4, np.float32))
    for name in ("b.safetensors", "c.safetensors"):
        safetensors.numpy.save_file({"w": np.ones(4, np.float32)}, name)
    command_line = "run --target model.py:build --budget 0 --out out"
    assert run_command(command_line).status == 0
    Path("scratch.txt").unlink()
    names = ["a.npy", "b.safetensors", "c.safetensors", "layers.py"]
    for file in map(Path, names):
        content, status = file.read_bytes(), file.stat()
        file.write_bytes(content[:-1] + b" ")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        outcome = run_command(f"{command_line} --resume")
        assert (outcome.status, f"{file} has changed since" in outcome.output) == (2, True)
        file.write_bytes(content)
    (result,) = results_file.read_run("out").results
    assert list(result.dependencies) == [*names, "model.py"]
    assert run_command(f"{command_line} --resume").status == 0
    assert results_file.read_run("out").results == [result]


def test_commit_is_that_of_measured_code_and_covers_untracked_modules(run_command, monkeypatch, tmp_path):
    install_fake_workers(monkeypatch)
    Path("unrelated.txt").touch()
    unrelated_commit = commit_all(Path())
    (repository := tmp_path / "models").mkdir()
    (repository / "model.py").write_text("def build(): ...\n")
    target_commit = commit_all(repository)

    def record_commit(flags=f"--target {repository}/model.py:build --budget 0"):
        assert run_command(f"run {flags} --out out").status == 0
        return json.loads(Path("out/results.json").read_text())["commit_info"]

    assert record_commit(FAST)["id"] != unrelated_commit
    (repository / "notes.txt").touch()
    clean = record_commit()
    assert (clean["id"], clean["dirty"]) == (target_commit, False)
    (repository / "layers.py").touch()
    assert record_commit()["dirty"]
    (repository / "model.py").write_text("def build(): pass\n")
    content_hash = record_commit()["content_hash"]
    assert content_hash != clean["content_hash"]
    assert f"(modified), source {content_hash[:8]}" in Path("out/report.md").read_text()


@pytest.mark.parametrize(
    ("first_command", "second_command"),
    [("run", "run --resume"), ("compare --baseline --save", "compare --baseline")],
)
def test_changed_schedules_file_is_named(first_command, second_command, run_command, monkeypatch):
    workers = install_fake_workers(monkeypatch)
    monkeypatch.setattr("bench.report.writer.write_report", lambda runs, output_directory: None)
    schedules_file.write_schedules(Path("tuned.json"), [])
    flags = "--workload matmul --schedules tuned.json --budget 0 --out out"
    assert run_command(f"{first_command} {flags}").status == 0
    assert run_command(f"{second_command} {flags}").status == 0
    entry = ScheduleEntry("h.0.mlp.c_fc", "upcast 0 2", "90821846387ee3e8", "cpu", "0.14.0")
    schedules_file.write_schedules(Path("tuned.json"), [entry])
    workers.fingerprint = "rescheduled"
    status, output = run_command(f"{second_command} {flags}")
    assert status == 2
    assert "tuned.json has changed" in output
