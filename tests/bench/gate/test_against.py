"""`compare --against`, in repositories made for the test."""

import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from bench.gate.bisection import narrow_range
from bench.runner import checkout, source
from bench.runner.checkout import Commit
from bench.runner.measurement import CaseMeasurement
from bench.runner.source import PROJECT_ROOT, Source
from bench.storage import results_file
from minigpt.errors import UsageError

from support.gate_fakes import MATMUL_CASE, install_fake_workers, run_compare, time_by_launches
from support.repositories import commit_all, read_files, run_git

MODEL = """
from tinygrad import Tensor
from minigpt.scopes import scope
from settings import REPEATS

def net():
    x = Tensor([[1.0] * 64] * 64).realize()
    def step():
        with scope("steady"):
            y = (x + 1).contiguous()
        with scope("planted"):
            for _ in range(REPEATS):
                y = (y @ x / 64).contiguous()
        return y
    return step
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Its model imports from a directory of the repository that is on the path, as after `pip install -e`."""
    root = tmp_path.resolve() / "their project"
    (root / "src").mkdir(parents=True)
    (root / "model.py").write_text(MODEL)
    (root / "src" / "settings.py").write_text("REPEATS = 1")
    (root / ".gitattributes").write_text("src export-ignore")
    commit_all(root)
    monkeypatch.chdir(root)
    monkeypatch.syspath_prepend(root / "src")
    return root


def compare_against_head(repository, *flags):
    return run_compare(
        "--against", "HEAD", "--target", "model.py:net", "--out", repository.parent / "out", *flags
    )


def test_each_side_runs_its_own_code_and_the_checkout_is_untouched(repository, monkeypatch, capsys):
    (repository / "src" / "settings.py").write_text("REPEATS = 12")
    run_git(repository, "add", ".")
    before = read_files(repository)
    time_by_launches(monkeypatch, repeats_processes=True)
    assert compare_against_head(repository) == 1
    output = capsys.readouterr().out
    assert "kernels launched: 2 → 13" in output
    assert "is slower:\n  planted: " in output
    assert read_files(repository) == before
    assert run_compare(repository.parent / "out" / "base", repository.parent / "out" / "new") == 1


def test_sides_alternate_and_a_clear_case_stops_early(repository, monkeypatch):
    workers = install_fake_workers(monkeypatch)
    workers.fingerprint = "edited"
    assert compare_against_head(repository) == 0
    sampled_sides = [
        "new" if case.target == "model.py:net" else "old"
        for case, asked in workers.recorded_requests
        if asked == "turn"
    ]
    assert sampled_sides == ["old", "new", "new", "old"] * 5 + ["new", "old", "old", "new"] * 5


def test_ctrl_c_keeps_what_there_is_and_removes_the_copy(repository, monkeypatch):
    workers = install_fake_workers(monkeypatch)
    workers.fingerprint = "edited"
    workers.replies["target", "turn"] = KeyboardInterrupt()
    assert compare_against_head(repository) == 130
    assert [request for _, request in workers.recorded_requests[-2:]] == ["end", "end"]
    (copied,) = {case.target for case, _ in workers.recorded_requests} - {"model.py:net"}
    assert not Path(copied).parent.exists()
    assert results_file.read_run(repository.parent / "out" / "new").results == []


@pytest.mark.parametrize("ref", ["nonsense", "--all", "HEAD:model.py", ""])
def test_ref_that_is_no_commit_is_refused(repository, ref):
    with pytest.raises(UsageError, match="is not a commit"):
        Commit.from_ref(ref, [replace(MATMUL_CASE, target="model.py:net")])


def test_another_repository_needs_a_target(repository):
    with pytest.raises(UsageError, match="--target"):
        Commit.from_ref("HEAD", [MATMUL_CASE])


def test_in_this_project_workers_run_the_commits_own_code(repository, monkeypatch):
    for package in ("bench", "minigpt"):
        shutil.copytree(
            PROJECT_ROOT / package, repository / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    monkeypatch.setattr(checkout, "PROJECT_ROOT", repository)
    monkeypatch.setattr(checkout, "get_working_source", lambda case: Source((repository,)))
    with (repository / "minigpt" / "weights.py").open("a") as file:
        file.write("\nraise SystemExit(42)\n")
    commit_all(repository)
    with pytest.raises(UsageError, match="cannot be measured"):
        Commit.from_ref("HEAD~", [MATMUL_CASE])
    shutil.copy(PROJECT_ROOT / "minigpt" / "weights.py", repository / "minigpt")
    with Commit.from_ref("HEAD", [MATMUL_CASE]).check_out() as copy:
        measurement = CaseMeasurement.from_case(
            MATMUL_CASE, "", repository.parent / "logs", copy.relocate_case(MATMUL_CASE).source
        )
        measurement.set_up(120, 1)
        measurement.close()
    assert "exited with status 42" in measurement.result.reason


def test_slowdown_in_a_submodule_is_measured(repository, tmp_path, monkeypatch, capsys):
    library = tmp_path / "library"
    library.mkdir()
    (library / "settings.py").write_text("REPEATS = 1")
    commit_all(library)
    run_git(repository, "rm", "-r", "src")
    run_git(repository, "submodule", "add", library, "src")
    commit_all(repository)
    (repository / "src" / "settings.py").write_text("REPEATS = 3")
    time_by_launches(monkeypatch)
    assert compare_against_head(repository) == 1
    assert "kernels launched: 2 → 4" in capsys.readouterr().out


def test_commit_that_a_shallow_clone_lacks_names_the_remedy(repository, tmp_path, monkeypatch, capsys):
    (repository / "notes").touch()
    commit_all(repository)
    run_git(tmp_path, "clone", "--depth=1", repository.as_uri(), "clone")
    monkeypatch.chdir(tmp_path / "clone")
    assert run_compare("--against", "HEAD~", "--target", "model.py:net") == 2
    assert "a shallow clone; run `git fetch --unshallow`" in capsys.readouterr().err


def test_target_that_the_commit_lacks_is_new(repository, monkeypatch, capsys):
    install_fake_workers(monkeypatch)
    (repository / "model.py").write_text(MODEL + "other = net")
    assert run_compare("--against", "HEAD", "--target", "model.py:other") == 2
    assert "Nothing was compared against HEAD" in capsys.readouterr().out


def test_each_side_gets_its_own_tinygrad_pin(repository, monkeypatch):
    monkeypatch.setattr(checkout.tinygrad_versions, "locate_release", lambda version: (Path(version),))
    case = replace(MATMUL_CASE, target="model.py:net")
    (repository / "requirements.txt").write_text("tinygrad==0.13.0\n")
    commit_all(repository)
    with Commit.from_ref("HEAD", [case]).check_out() as copy:
        assert (
            Path("0.13.0") not in copy.relocate_case(case).source.import_paths
        )  # the installed one serves both
        (repository / "requirements.txt").write_text("tinygrad==0.14.0\n")
        sides = copy.relocate_case(case), copy.get_working_variant(case)
    assert [side.source.import_paths[0].name for side in sides] == ["0.13.0", "0.14.0"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("requirements.txt", "# tinygrad==0.9.0\r\nnumpy\r\ntinygrad[testing] == 0.13.0\r\n", "0.13.0"),
        ("pyproject.toml", 'dependencies = ["numpy", "tinygrad==0.14.0"]', "0.14.0"),
        ("uv.lock", '[[package]]\nname = "tinygrad"\nversion = "0.13.0"\n', "0.13.0"),
        ("requirements.txt", "my-tinygrad==1.0\ntinygrad>=0.13\n", None),
        ("requirements.txt", "tinygrad==0.13.*\n", None),
    ],
)
def test_pin_is_read_from_the_usual_files(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert checkout.tinygrad_versions.find_pin(tmp_path) == expected


def test_package_installed_from_the_repository_is_imported_from_the_working_tree(
    repository, tmp_path, monkeypatch
):
    (repository / "package" / "src").mkdir(parents=True)
    metadata = tmp_path / "site-packages" / "mine-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "WHEEL").write_text("Root-Is-Purelib: true")
    (metadata / "direct_url.json").write_text(
        json.dumps({"url": (repository / "package").as_uri(), "dir_info": {}})
    )
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.setattr(source, "_list_local_projects", source._list_local_projects.__wrapped__)
    import_paths = source.get_working_source(replace(MATMUL_CASE, target="model.py:net")).import_paths
    assert repository / "package" / "src" in import_paths


def test_bisect_names_the_commit_and_layer_and_skips_a_broken_commit(repository, monkeypatch, capsys):
    good = run_git(repository, "rev-parse", "HEAD")
    for message, text in (
        ("Slow down", "REPEATS = 3"),
        ("Break", "REPEATS ="),
        ("Fix", "REPEATS = 3"),
        ("Edit", "REPEATS = 3 # x"),
    ):
        (repository / "src" / "settings.py").write_text(text)
        commit_all(repository, message)
    before = read_files(repository)
    time_by_launches(monkeypatch)
    flags = "--target", "model.py:net", "--out", repository.parent / "out"
    assert run_compare(good, *flags, command="bisect") == 0
    output, errors = capsys.readouterr()
    assert "Break: skipped" in errors
    assert "is slower:\n  planted: " in output
    assert re.search(r"The first slower commit:\n  \w+ Slow down\n$", output)
    assert read_files(repository) == before
    assert run_compare("HEAD", good, *flags, command="bisect") == 2


@pytest.mark.parametrize("seed", range(20))
def test_bisection_brackets_the_first_slower_commit(seed):
    rng = random.Random(seed)
    count = rng.randrange(2, 40)
    first_slower = rng.randrange(1, count)
    broken = {index for index in range(1, count - 1) if rng.random() < 0.3}
    good, bad = narrow_range(count, lambda index: None if index in broken else index >= first_slower)
    assert good < first_slower <= bad
    assert set(range(good + 1, bad)) <= broken
