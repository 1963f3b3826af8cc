"""pytest as the gate: run inside this process with fake workers, and once for real after nox."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

from bench.gate.baselines import Baselines
from bench.planning import suites
from bench.planning.availability import get_skip_reason
from bench.runner.source import PROJECT_ROOT
from bench.storage import results_file
from minigpt.errors import UsageError

from support.gate_fakes import (
    LAYERNORM_CASE,
    MATMUL_CASE,
    MLP_CASE,
    install_fake_workers,
    make_result,
    make_run,
)
from support.timeouts import SUBPROCESS_TIMEOUT_S


@pytest.fixture
def workers(monkeypatch):
    return install_fake_workers(monkeypatch)


@pytest.fixture
def storage(tmp_path):
    return tmp_path / "storage"


@pytest.fixture
def save(storage, workers):
    def write_baseline(*results, **machine):
        for result in results:
            workers.base_ms[result.case.workload] = result.median_time_s * 1e3
            result.fingerprint = f"{result.median_time_s * 1e3:g}"
        run = make_run(*results, settings={"budget_s": 0}, **machine)
        return Baselines.load(storage).save_results(run, results, "test")

    return write_baseline


@pytest.fixture
def run(workers, storage, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(PROJECT_ROOT)
    monkeypatch.setattr("bench.storage.output_directory.RUNS_DIRECTORY", tmp_path / "runs")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    # A nested session may import conftest.py again, which sets it.
    monkeypatch.setenv("MINIGPT_CACHE", os.environ["MINIGPT_CACHE"])
    monkeypatch.setattr("bench.pytest_plugin._USER_ENVIRONMENT", dict(os.environ))

    def run_pytest(*arguments):
        workers.recorded_requests.clear()
        path_options = [f"--benchmark-storage={storage}", f"--basetemp={tmp_path / 'base'}"]
        status = pytest.main([*path_options, "-p", "no:cacheprovider", "--capture=sys", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run_pytest


def saved_ms(storage):
    return {
        case: round(results.median_time_s * 1e3)
        for case, (results, _) in Baselines.load(storage).find_timed().items()
    }


def test_plain_pytest_runs_no_benchmark(run, workers):
    assert run("bench")[0] == pytest.ExitCode.NO_TESTS_COLLECTED
    assert workers.recorded_requests == []


def test_node_ids_are_those_that_results_store(run):
    _, output = run("bench/test_suite.py", "--collect-only", "-q")
    assert [line for line in output.splitlines() if "::" in line] == [
        results_file.get_node_id(case) for case in suites.select_cases(None, {}) if not get_skip_reason(case)
    ]


def test_with_no_baseline_it_says_how_to_save_one(run, workers):
    status, output = run("--benchmark-compare")
    assert (status, workers.recorded_requests) == (2, [])
    assert "nox -s bench" in output


def test_each_case_is_compared_with_its_latest_result_and_nothing_is_saved(run, workers, save, storage):
    save(make_result(MATMUL_CASE, 99), make_result(LAYERNORM_CASE, 10))
    save(make_result(MATMUL_CASE, 10))
    status, output = run("--benchmark-compare")
    assert (status, sorted(workers.get_started_workloads())) == (0, ["layernorm", "matmul"])
    assert "against baselines 0001, 0002: 2 same (2 identical)" in output
    assert not [request for _, request in workers.recorded_requests if request == "turn"]
    workers.fingerprint = "edited"
    status, output = run("--benchmark-compare")
    assert "against baselines 0001, 0002: 2 same (threshold" in output
    assert f"[{MATMUL_CASE.id}] (0002_test)" in output
    assert f"[{LAYERNORM_CASE.id}] (0001_test)" in output
    assert len(Baselines.load(storage).runs) == 2
    workers.base_ms["matmul"] = 99
    assert "1 faster, 1 same" in run("--benchmark-compare=0001")[1]


def test_results_are_kept_under_runs_by_default(run, save, tmp_path):
    save(make_result(MATMUL_CASE, 10))
    assert run("--benchmark-compare")[0] == 0
    (directory,) = (tmp_path / "runs").glob("*-pytest")
    assert [result.case for result in results_file.read_run(directory / "new").results] == [MATMUL_CASE]
    assert (directory / "comparison.md").exists()


def test_k_measures_only_what_it_selects(run, workers, save):
    save(make_result(MATMUL_CASE, 10), make_result(LAYERNORM_CASE, 10))
    status, output = run("--benchmark-compare", "-k", "matmul")
    assert (status, workers.get_started_workloads()) == (0, ["matmul"])
    assert "1 same (1 identical), 1 missing" in output


@pytest.mark.parametrize("choice", ["-knothing", "--bench=--workload mlp"])
def test_comparing_nothing_is_an_error(run, save, choice):
    save(make_result(MATMUL_CASE, 10))
    status, output = run("--benchmark-compare", choice)
    assert status == 2
    assert "nothing was compared" in output


def test_slowdown_is_timed_in_pairs_fails_and_is_not_promoted(run, workers, save, storage):
    save(make_result(MATMUL_CASE, 10), make_result(LAYERNORM_CASE, 10))
    workers.ms["matmul"] = 13
    assert run("--benchmark-compare")[0] == 1
    assert workers.get_started_workloads().count("layernorm") == 1
    flags = "--bench=--workload matmul --budget 0"
    assert run("--benchmark-autosave", flags)[0] == 1
    assert saved_ms(storage) == {MATMUL_CASE.id: 10, LAYERNORM_CASE.id: 10}
    assert run("--benchmark-save=slower", f"{flags} --accept")[0] == 0
    assert saved_ms(storage) == {MATMUL_CASE.id: 13, LAYERNORM_CASE.id: 10}


def test_one_outlier_process_passes_the_gate(run, workers, save):
    save(make_result(MATMUL_CASE, 10))
    workers.ms["matmul"], workers.fingerprint = [10, 20, *[10] * 30], "edited"
    assert run("--benchmark-compare")[0] == 0


def test_case_that_cannot_be_judged_exits_2(run, workers, save):
    save(make_result(MATMUL_CASE, 10), make_result(LAYERNORM_CASE, 10))
    workers.replies["matmul", "set_up"] = {"status": "skipped", "reason": "no room"}
    status, output = run("--benchmark-compare")
    assert status == 2
    assert "1 case could not be judged" in output


@pytest.mark.parametrize(
    ("axis", "groups"), [("dtype", ["fp16", "fp32"]), ("workload", ["matmul"]), ("dim", ["128"])]
)
def test_every_axis_is_a_parameter(run, axis, groups):
    status, output = run(f"--benchmark-group-by=param:{axis}", f"{ONE_CASE} --dtype fp32,fp16")
    assert (status, re.findall(f"benchmark '{axis}=(.*)'", output)) == (0, groups)


def test_wrong_case_fails_and_nothing_is_saved(run, workers, storage):
    workers.replies["matmul", "set_up"] = {"status": "wrong", "reason": "off by 1"}
    status, output = run("--benchmark-autosave", "--bench=--workload matmul,mlp --budget 0")
    assert (status, saved_ms(storage)) == (1, {})
    assert "off by 1" in output


def test_case_whose_target_has_gone_is_missing(run, save, tmp_path):
    (target := tmp_path / "gone.py").touch()
    save(make_result(MATMUL_CASE, 10), make_result(replace(MLP_CASE, target=f"{target}:f"), 10))
    target.unlink()
    status, output = run("--benchmark-compare")
    assert status == 0
    assert "1 same (1 identical), 1 missing" in output


def test_corrupt_baseline_is_named_and_stops_the_run(run, workers, save):
    save(make_result(MATMUL_CASE, 10))
    (file := save(make_result(MATMUL_CASE, 10))).write_text("{")
    status, output = run("--benchmark-compare")
    assert (status, workers.recorded_requests) == (2, [])
    assert f"{file} is corrupt" in output


def test_another_machines_baseline_is_refused(run, save):
    save(make_result(MATMUL_CASE, 1), fingerprint="other", cores=999)
    status, output = run("--benchmark-compare")
    assert status == 2
    assert "different machine (cores: 999" in output


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("-n2", "never timed in parallel"),
        ("--benchmark-disable", "--benchmark-disable"),
        ("--bench=--nonsense", "--nonsense"),
        ("--bench=--dtype fp8", "--dtype takes"),
    ],
)
def test_invalid_benchmark_options_exit_with_status_2(run, workers, save, flag, expected_message):
    save(make_result(MATMUL_CASE, 10))
    status, output = run("--benchmark-compare", flag)
    assert (status, workers.recorded_requests) == (2, [])
    assert expected_message in output


def test_pytest_benchmarks_own_flags_work(run, workers, save, storage, tmp_path):
    save(make_result(MATMUL_CASE, 10))
    workers.ms["matmul"] = 10.2
    file = tmp_path / "out.json"
    flags = "--benchmark-columns=median,rounds", "--benchmark-cprofile=tottime", f"--benchmark-json={file}"
    status, output = run("--benchmark-compare", *flags)
    assert status == 0
    assert "10.2000 (1.02)" in output
    assert "ncalls" not in output  # a profile of this process would be of none of the work
    assert (
        json.loads(file.read_text())["benchmarks"][0]["stats"]["data"]
        == results_file.read_run(file).results[0].samples
    )


@pytest.mark.parametrize("flag", ["-q", "--no-summary"])
def test_compare_fail_fails_the_run_and_saves_nothing(run, workers, save, storage, flag):
    save(make_result(MATMUL_CASE, 10))
    workers.ms["matmul"] = 10.2
    assert run("--benchmark-compare-fail=median:3%", flag)[0] == 0
    assert run("--benchmark-compare-fail=median:1%", "--benchmark-autosave", flag)[0] == 1
    assert len(Baselines.load(storage).runs) == 1


ONE_CASE = "--bench=--workload matmul --budget 0"


def test_compare_fail_with_no_baseline_yet_saves_one_and_says_that_it_compared_nothing(run, storage):
    status, output = run("--benchmark-compare-fail=median:1%", "--benchmark-autosave", ONE_CASE)
    assert (status, saved_ms(storage)) == (2, {MATMUL_CASE.id: 10})
    assert "nothing was compared" in output


@pytest.mark.parametrize("flags", [["--benchmark-autosave", ONE_CASE], [ONE_CASE], ["bench"]], ids=str)
@pytest.mark.parametrize("name", ["", "0009"])
def test_mistyped_baseline_stops_the_run(run, workers, save, storage, name, flags):
    save(make_result(MATMUL_CASE, 5))
    assert run(f"--benchmark-compare={name}", *flags)[0] == 2
    assert (workers.recorded_requests, saved_ms(storage)) == ([], {MATMUL_CASE.id: 5})


def test_slowdown_fails_even_if_its_test_never_runs(run, save):
    save(make_result(MATMUL_CASE, 5))
    assert run("--benchmark-compare", "--setup-only")[0] == 1


def test_saving_nothing_is_an_error(run, workers):
    workers.replies["matmul", "set_up"] = {"status": "skipped", "reason": "no room"}
    status, output = run("--benchmark-autosave", ONE_CASE)
    assert status == 2
    assert "nothing was timed" in output


def test_json_is_of_this_run_even_if_nothing_was_timed(run, workers, tmp_path):
    file = tmp_path / "new" / "out.json"
    assert run(f"--benchmark-json={file}", ONE_CASE)[0] == 0
    workers.replies["matmul", "set_up"] = {"status": "wrong", "reason": "off by 1"}
    assert run(f"--benchmark-json={file}", ONE_CASE)[0] == 1
    assert [result.status for result in results_file.read_run(file).results] == ["wrong"]


def test_output_that_cannot_be_written_is_refused_before_measuring(run, workers, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygal", None)
    for flag in (f"--benchmark-histogram={tmp_path / 'plot'}", f"--benchmark-json={tmp_path}"):
        assert (run(flag, ONE_CASE)[0], workers.recorded_requests) == (2, [])


def test_refusal_to_measure_is_no_regression(run, save, monkeypatch):
    save(make_result(MATMUL_CASE, 10))
    monkeypatch.setattr(
        "bench.gate.check.BaselineCheck.identify_cases",
        mock.Mock(side_effect=UsageError("another run is on")),
    )
    status, output = run("--benchmark-compare")
    assert status == 2
    assert "another run is on" in output


def test_comparison_works_from_subdirectory(run, workers, save, monkeypatch):
    save(make_result(MATMUL_CASE, 5))
    monkeypatch.chdir(PROJECT_ROOT / "docs")
    status, output = run("--benchmark-compare", "-x")
    assert status == 1
    assert f"[{MATMUL_CASE.id}] (0001_test)" in output


@pytest.mark.slow
def test_nox_saves_a_baseline_that_a_bare_pytest_compares_with(tmp_path, user_env):
    pytest.importorskip("nox")
    shutil.copy(PROJECT_ROOT / "noxfile.py", tmp_path)
    variables = {name: value for name, value in user_env.items() if name != "PYTEST_XDIST_WORKER"}

    def run_module(working_directory, *arguments):
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=working_directory,
            env=variables,
            capture_output=True,
            text=True,
            timeout=SUBPROCESS_TIMEOUT_S,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    run_module(
        tmp_path, "nox", "-s", "bench", "--", "--workload", "layernorm", "--engine", "numpy", "--budget", "0"
    )
    assert len(list(tmp_path.glob("runs/*/report.md"))) == 1
    path_options = f"--benchmark-storage={tmp_path / '.benchmarks'}", f"--basetemp={tmp_path / 'base'}"
    output = run_module(
        PROJECT_ROOT,
        "pytest",
        "--benchmark-compare",
        f"--bench=--threshold 1e9 --out {tmp_path / 'gate'}",
        *path_options,
    )
    assert "No regression found against baseline 0001" in output
    assert "1 passed" in output
    assert "Ignoring" not in output
    assert "settings that differ" not in output


def test_target_params_are_saved_compared_and_grouped(run, workers, storage, tmp_path):
    (tmp_path / "model.py").write_text("def build(width=1, request=None): ...\ndef plain(): ...\n")
    flags = f"--bench=--budget 0 --target {tmp_path / 'model.py'}"
    params = "--param width=2,3 --param request=a"
    status, output = run(
        "--benchmark-autosave", "--benchmark-group-by=param:width", f"{flags}:build {params}"
    )
    assert (status, re.findall(r"benchmark 'width=(\d)'", output)) == (0, ["2", "3"]), output
    assert run("--benchmark-autosave", f"{flags}:plain")[0] == 0
    status, output = run("--benchmark-compare")
    assert status == 0
    assert "3 same (3 identical)" in output


def test_external_target_is_saved_if_conftest_changes_the_cache_directory(run, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text("def build(): ...\n")
    user_environment = os.environ | {"MINIGPT_CACHE": str(tmp_path / "cache")}
    monkeypatch.setattr("bench.pytest_plugin._USER_ENVIRONMENT", user_environment)
    status, output = run("--benchmark-autosave", f"--bench=--budget 0 --target {tmp_path / 'model.py'}:build")
    assert (status, "Saved 1 case" in output) == (0, True), output


def test_baseline_with_deleted_schedules_file_is_missing(run, save, tmp_path):
    scheduled = replace(MLP_CASE, schedules="deleted.json")
    save(make_result(MATMUL_CASE, 10), make_result(scheduled, 10))
    status, output = run("--benchmark-compare")
    assert status == 0
    assert "1 same (1 identical), 1 missing" in output
