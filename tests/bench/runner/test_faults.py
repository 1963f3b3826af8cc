"""A busy machine, a second run, an interruption, a bad cache and a case that is too big."""

import errno
import fcntl
import os
import pickle
import sqlite3
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs
from tinygrad import helpers

from bench.cli.run import print_run
from bench.planning import axes
from bench.runner import contention
from bench.runner.recording import record_run
from bench.schema.case import Case
from bench.schema.settings import TimeLimits
from bench.storage import results_file
from bench.workloads import costs
from minigpt import files
from minigpt.cli.exit_status import format_user_error
from minigpt.errors import UsageError
from minigpt.runtime import environment
from minigpt.system import caching, clang

from support.gate_fakes import LAYERNORM_CASE, MATMUL_CASE, install_fake_workers
from support.timeouts import SUBPROCESS_TIMEOUT_S

QUICK = TimeLimits(budget_s=0)


@pytest.mark.parametrize(("contended_round_count", "is_marked"), [(3, False), (4, True)])
def test_case_contended_in_a_majority_of_rounds_is_marked(
    monkeypatch, tmp_path, contended_round_count, is_marked
):
    install_fake_workers(monkeypatch).contended_round_count = contended_round_count
    (result,) = record_run([MATMUL_CASE], tmp_path, QUICK)[0].results
    assert (result.status, len(result.samples), result.contended) == ("ok", 6, is_marked)


def test_oversubscribed_engine_is_not_reported_as_contention():
    assert not contention.CpuTimes(1, 2, 2, 1).was_contended_since(contention.CpuTimes(0, 0, 0, 0))


def test_one_run_measures_at_a_time():
    lock = caching.get_cache_directory() / "measuring.lock"
    with contention.acquire_measurement_lock(), lock.open() as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def interrupted_in_the_second_case(monkeypatch, output_directory):
    install_fake_workers(monkeypatch).replies[LAYERNORM_CASE.workload, "turn"] = KeyboardInterrupt()
    assert record_run([MATMUL_CASE, LAYERNORM_CASE], output_directory, QUICK)[1]
    return install_fake_workers(monkeypatch)


def test_interrupted_run_resumes_without_measuring_again(monkeypatch, tmp_path):
    workers = interrupted_in_the_second_case(monkeypatch, tmp_path)
    (kept,) = results_file.read_run(tmp_path).results
    record_run([MATMUL_CASE, LAYERNORM_CASE], tmp_path, QUICK, resume=True)
    first, second = results_file.read_run(tmp_path).results
    assert (first, second.case, second.status) == (kept, LAYERNORM_CASE, "ok")
    assert workers.get_started_workloads() == [LAYERNORM_CASE.workload]


@pytest.mark.parametrize("cause", ["same flags", "budget_s", "has changed since"])
def test_run_that_differs_is_not_resumed(monkeypatch, tmp_path, cause):
    interrupted_in_the_second_case(monkeypatch, tmp_path)
    if cause == "has changed since":
        # The code was edited after the run began, though before its last save.
        results_file.write_run(
            structs.replace(results_file.read_run(tmp_path), datetime="2001-01-01"),
            tmp_path / results_file.FILE_NAME,
        )
    cases, limits = (
        [LAYERNORM_CASE] if cause == "same flags" else [MATMUL_CASE, LAYERNORM_CASE],
        TimeLimits(budget_s=cause == "budget_s"),
    )
    with pytest.raises(UsageError, match=cause):
        record_run(cases, tmp_path, limits, resume=True)
    assert [result.case for result in results_file.read_run(tmp_path).results] == [MATMUL_CASE]


@pytest.mark.parametrize("status", ["failed", "timeout"])
def test_resume_retries_failed_or_timed_out_case(monkeypatch, tmp_path, status):
    cases = [replace(MATMUL_CASE, beam=2), LAYERNORM_CASE]
    install_fake_workers(monkeypatch).replies[MATMUL_CASE.workload, "set_up"] = {
        "status": status,
        "reason": "ended",
    }
    assert ("cached" in record_run(cases, tmp_path, QUICK)[0].results[0].reason) == (status == "timeout")
    workers = install_fake_workers(monkeypatch)
    resumed, _ = record_run(cases, tmp_path, replace(QUICK, timeout_s=5000), resume=True)
    assert [result.status for result in resumed.results] == ["ok"] * 2
    assert workers.get_started_workloads() == [MATMUL_CASE.workload]


def test_full_disk_leaves_the_finished_cases(monkeypatch, tmp_path, capsys):
    workers, sync = install_fake_workers(monkeypatch), os.fsync

    def fill_up(descriptor):
        if (LAYERNORM_CASE, "turn") in workers.recorded_requests:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(files.os, "fsync", fill_up)
    with pytest.raises(OSError, match="No space") as caught:
        record_run([MATMUL_CASE, LAYERNORM_CASE], tmp_path, QUICK, on_save_error=print_run)
    message = format_user_error(caught.value)
    assert message.startswith(
        f"{tmp_path / results_file.FILE_NAME}: No space left on device; it holds 1 of the 2"
    )
    assert "nano, layernorm" in capsys.readouterr().out
    with pytest.raises(OSError, match="No space"):
        record_run([MATMUL_CASE, LAYERNORM_CASE], tmp_path, QUICK, resume=True)
    assert [result.case for result in results_file.read_run(tmp_path).results] == [MATMUL_CASE]
    assert not list(tmp_path.glob(".*"))


def test_case_beyond_the_memory_fails_without_a_worker(monkeypatch, tmp_path):
    workers = install_fake_workers(monkeypatch)
    huge, small = record_run(
        [replace(MATMUL_CASE, config=replace(MATMUL_CASE.config, dim=2**20), batch=2**20), LAYERNORM_CASE],
        tmp_path,
        QUICK,
    )[0].results
    assert (huge.status, small.status, workers.get_started_workloads()) == (
        "failed",
        "ok",
        [LAYERNORM_CASE.workload],
    )
    assert "out of memory" in huge.reason


def test_corrupt_cache_error_names_file_and_fix(monkeypatch, tmp_path):
    monkeypatch.setenv(caching.CACHE_VARIABLE, str(tmp_path / "a caché"))
    cache = environment.build_tinygrad_environment("cpu", {"NUM_CPU_THREADS": "1"})["CACHEDB"]
    Path(cache).write_bytes(b"not a database" * 100)
    (result,) = record_run([replace(MATMUL_CASE, threads=1)], tmp_path, QUICK)[0].results
    assert result.status == "failed"
    assert cache in result.reason
    assert "delete it" in result.reason


@pytest.mark.parametrize("entry", [b"", pickle.dumps("kernel")[:-3], b"cno_such_module\nname\n."])
def test_any_error_from_a_damaged_entry_names_the_cache(entry, monkeypatch):
    monkeypatch.setattr(helpers, "_db_connection", sqlite3.connect(":memory:"))
    monkeypatch.setattr(helpers, "_db_tables", set())
    helpers.diskcache_put("damaged", repr(entry), entry, prepickled=True)
    with pytest.raises((EOFError, pickle.UnpicklingError, ImportError)) as caught:
        helpers.diskcache_get("damaged", repr(entry))
    assert f"{os.environ['CACHEDB']} is unusable" in format_user_error(caught.value)
    assert "is unusable (disk is full)" in format_user_error(sqlite3.OperationalError("disk is full"))
    assert not format_user_error(EOFError("from elsewhere"))


def test_damaged_compiler_script_is_written_again(monkeypatch, tmp_path):
    monkeypatch.setenv(caching.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.delenv(clang.COMPILER_VARIABLE, raising=False)
    Path(clang.find_compiler()[0]).write_bytes(b"")
    assert b"clang" in subprocess.check_output(
        [clang.find_compiler()[0], "--version"], timeout=SUBPROCESS_TIMEOUT_S
    )


def test_unwritable_cache_is_one_line(tmp_path, user_env):
    (tmp_path / "file").touch()
    env = user_env | {caching.CACHE_VARIABLE: str(tmp_path / "file" / "cache")}
    command = [sys.executable, "-m", "bench", "run", "--engine", "numpy", "--out", tmp_path / "out"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=SUBPROCESS_TIMEOUT_S)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert caching.CACHE_VARIABLE in done.stderr
    assert not (tmp_path / "out").exists()


def test_large_single_op_is_not_charged_for_a_whole_model():
    flags = {"workload": "layernorm", "size": "gpt2", "batch": "64", "seq": "1024"}
    (case,) = axes.expand_axes(axes.parse_axes(flags))
    assert costs.estimate_worker_bytes(case) < 3e9  # its input has 200 MB


def test_memory_estimate_of_target_ignores_the_presets_shapes():
    small, large = (Case("target", "", target="model.py:build", batch=batch, seq=1024) for batch in (1, 4096))
    assert costs.estimate_worker_bytes(large) == costs.estimate_worker_bytes(small) == 300e6
