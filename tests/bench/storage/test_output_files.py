"""No command replaces a user's file, or loses an earlier measurement, in its output directory."""

import shutil
import subprocess
from pathlib import Path

import pytest

from bench.runner import profiling
from bench.storage import results_file

from support.command_helpers import (
    read_tree,
    run_command,  # noqa: F401
)
from support.gate_fakes import MATMUL_CASE, install_fake_workers, make_result, make_run
from support.profile_fakes import make_case_profile, make_kernel
from support.report_fakes import save_run
from support.timeouts import SUBPROCESS_TIMEOUT_S

RUN = "run --workload matmul --engine numpy --budget 0"
AGAINST = "compare --against HEAD --target model.py:build --budget 0"
RELEASED = Path(__file__).parents[2] / "released" / "0.2.0"
MANIFEST_NAME = "minigpt-bench-files.json"


@pytest.fixture
def invoke(run_command, monkeypatch):  # noqa: F811
    """Return `run_command` with fake workers, in a repository with a target and a stored run."""

    def profile_with_log(case, logs, *options):
        logs.mkdir(exist_ok=True)
        (logs / "case.log").write_text("profile log")
        return make_case_profile(make_kernel())

    install_fake_workers(monkeypatch)
    monkeypatch.setattr(profiling, "profile_case", profile_with_log)
    save_run(make_run(make_result(MATMUL_CASE, 10)), Path("stored"))
    Path("model.py").write_text("def build(): ...\n")
    for arguments in (
        "init",
        "add model.py",
        "-c user.name=t -c user.email=t@example.invalid commit -m model",
    ):
        subprocess.run(
            ["git", *arguments.split()], check=True, capture_output=True, timeout=SUBPROCESS_TIMEOUT_S
        )
    return run_command


@pytest.mark.parametrize(
    ("command_line", "name"),
    [
        *(
            (RUN, name)
            for name in ("report.md", "results.csv", "results.json", "times.png", "logs/notes.log")
        ),
        *(("profile", name) for name in ("kernels.csv", "memory.png", "trace.json")),
        ("report stored", "report.md"),
        ("compare stored stored", "comparison.md"),
        ("compare --baseline --save --workload matmul --budget 0", "comparison.md"),
        (AGAINST, "new/results.json"),
    ],
)
def test_command_refuses_to_replace_user_file(command_line, name, invoke):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("user data")
    status, output = invoke(f"{command_line} --out out")
    assert read_tree(Path("out")) == {name: b"user data"}
    assert status == 2
    assert f"holds {Path(name).parts[0]}, which minigpt-bench did not write" in output


@pytest.mark.parametrize("command_line", [RUN, "profile", AGAINST, "compare stored stored"])
def test_second_command_keeps_earlier_output_whole(command_line, invoke):
    assert invoke(f"{command_line} --out out").status == 0
    earlier = read_tree(Path("out"))
    earlier.pop(MANIFEST_NAME, None)
    Path("out/notes.txt").write_text("user data")
    assert invoke(f"{command_line} --out out").status == 0
    (archive,) = Path("out").glob("previous-*")
    assert read_tree(archive) == earlier
    assert earlier.keys() | {"notes.txt"} <= read_tree(Path("out")).keys()


def test_run_and_profile_share_directory_without_touching_each_other(invoke):
    invoke(f"{RUN} --out out")
    Path("out/logs/case.log").write_text("run log")
    run_files = read_tree(Path("out"))
    run_files.pop(MANIFEST_NAME, None)
    assert invoke("profile --out out").status == 0
    assert run_files.items() < read_tree(Path("out")).items()


def test_report_rebuild_replaces_only_unedited_files(invoke):
    assert [invoke("report stored").status for _ in range(2)] == [0, 0]
    assert not list(Path("stored").glob("previous-*"))
    edited = Path("stored/report.md").read_text() + "My conclusions.\n"
    Path("stored/report.md").write_text(edited)
    assert invoke("report stored").status == 2
    assert Path("stored/report.md").read_text() == edited


@pytest.mark.parametrize(("name", "command_line"), [("run", RUN), ("run-profile", "profile")])
def test_output_of_release_without_manifest_is_kept_whole(name, command_line, invoke):
    shutil.copytree(RELEASED / name, "out")
    assert invoke(f"{command_line} --out out").status == 0
    (archive,) = Path("out").glob("previous-*")
    assert read_tree(archive) == read_tree(RELEASED / name)


def test_resume_keeps_results_and_logs_in_directory(run_command):  # noqa: F811
    Path("model.py").write_text("def build():\n    raise ValueError('broken target')\n")
    command_line = "run --target model.py:build --out out"
    assert [run_command(f"{command_line} {flag}").status for flag in ("", "--resume")] == [1, 1]
    (log,) = Path("out/logs").iterdir()
    assert log.read_text().count("\nValueError: broken target") == 2
    assert [result.status for result in results_file.read_run("out").results] == ["failed"]


@pytest.mark.parametrize("command", ["tune", "bisect HEAD~1"])
def test_users_comparison_file_is_refused_before_any_worker_starts(command, run_command, monkeypatch):  # noqa: F811
    workers = install_fake_workers(monkeypatch)
    monkeypatch.setattr("bench.gate.bisection.list_commits", lambda *arguments: [])
    Path("comparison.md").write_text("notes")
    status, output = run_command(f"{command} --workload matmul --out .")
    assert (status, workers.recorded_requests) == (2, [])
    assert "it holds comparison.md" in output
