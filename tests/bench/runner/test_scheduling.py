"""The runner's plan, with fake workers; and what happens to real ones."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import psutil
import pytest
from msgspec import structs

from bench.analysis.estimates import estimate_time
from bench.runner import profiling
from bench.runner.recording import get_exit_status, record_run
from bench.runner.scheduling import Runner, partition_setup_batches, partition_timing_groups
from bench.runner.worker_process import Worker, build_worker_environment
from bench.schema.case import Case
from bench.schema.results import MIN_SAMPLE_COUNT
from bench.schema.settings import TimeLimits
from bench.storage import results_file
from bench.workloads import costs
from minigpt.runtime import environment
from minigpt.system import hardware

from support.gate_fakes import LAYERNORM_CASE, MATMUL_CASE, MLP_CASE, ROOFLINE, install_fake_workers

NUMPY = replace(MATMUL_CASE, engine="numpy", kernels="")
TARGETS = """
import os, signal, subprocess, time
from tinygrad import Tensor

def good():
    x = Tensor([1.0, 2.0]).realize()
    return lambda: x + 1

def crashes():
    os.kill(os.getpid(), signal.SIGSEGV)

def is_killed_for_memory():
    os.kill(os.getpid(), signal.SIGKILL)

def allocates_too_much():
    bytearray(2**60)

def hangs():
    helper = subprocess.Popen(["sleep", "600"])
    with open(__file__ + ".part", "w") as file:
        print(os.getpid(), helper.pid, file=file)
    os.rename(__file__ + ".part", __file__ + ".pids")
    time.sleep(600)
"""


@pytest.fixture
def target(tmp_path):
    (file := tmp_path / "targets.py").write_text(TARGETS)
    return lambda name: Case(workload="target", size="", dtype="", batch=0, seq=0, target=f"{file}:{name}")


def measure_cases(cases, logs, **limits):
    runner = Runner(logs, TimeLimits(**{"budget_s": 0} | limits))
    runner.measure_cases(cases)
    return runner.results


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def has_process_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_timing_group_is_sampled_in_alternating_order(monkeypatch, tmp_path):
    workers = install_fake_workers(monkeypatch)
    results = measure_cases([MATMUL_CASE, LAYERNORM_CASE, NUMPY], tmp_path)
    sampled_cases = [case for case, request in workers.recorded_requests if request == "turn"]
    assert sampled_cases == [NUMPY, MATMUL_CASE, MATMUL_CASE, NUMPY] * 3 + [LAYERNORM_CASE] * 6
    assert [result.case for result in results] == [MATMUL_CASE, LAYERNORM_CASE, NUMPY]
    assert results[0].timing_group_id == results[2].timing_group_id != results[1].timing_group_id


def test_nothing_is_set_up_or_profiled_while_a_case_is_timed(monkeypatch, tmp_path):
    workers = install_fake_workers(monkeypatch)
    results = measure_cases([MATMUL_CASE, NUMPY], tmp_path)
    requests = [request for _, request in workers.recorded_requests]
    assert requests == ["set_up"] * 2 + ["turn"] * 12 + ["profile"] + ["end"] * 2
    assert [bool(result.profile) for result in results] == [True, False]


@pytest.mark.parametrize("reply", [{"status": "timeout", "reason": "too slow"}, {"profile": {"odd": 1}}])
def test_failed_profile_keeps_the_timing(monkeypatch, tmp_path, reply):
    install_fake_workers(monkeypatch).replies["matmul", "profile"] = reply
    (results,) = measure_cases([MATMUL_CASE], tmp_path)
    assert (results.status, results.profile, len(results.samples)) == ("ok", None, MIN_SAMPLE_COUNT)
    assert "No profile" in (tmp_path / f"{MATMUL_CASE.id}.log").read_text()


def test_sampling_stops_at_convergence_and_skips_wrong_case(monkeypatch, tmp_path):
    workers = install_fake_workers(monkeypatch)
    workers.replies["layernorm", "set_up"] = {"status": "wrong", "reason": "off"}
    tight, wrong = measure_cases([MATMUL_CASE, LAYERNORM_CASE], tmp_path, budget_s=1000)
    assert (tight.stopped, len(tight.samples)) == ("tight", 12)
    assert (wrong.status, wrong.samples) == ("wrong", [])
    assert (LAYERNORM_CASE, "turn") not in workers.recorded_requests


def test_few_identical_samples_are_not_converged(monkeypatch, tmp_path):
    install_fake_workers(monkeypatch)
    (results,) = measure_cases([MATMUL_CASE], tmp_path)
    assert (results.stopped, estimate_time(results).relative_width, len(results.samples)) == ("budget", 0, 6)


@pytest.mark.parametrize(("rates", "measured"), [([1e6], 1), ([1, 1e6], 2), ([1] * 9, 4)])
def test_roofline_below_a_kernel_is_measured_again(monkeypatch, tmp_path, rates, measured):
    install_fake_workers(monkeypatch)
    rooflines = mock.Mock(side_effect=[structs.replace(ROOFLINE, flops={"fp32": rate}) for rate in rates])
    monkeypatch.setattr(profiling, "get_roofline", rooflines)
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: 1)
    run, _ = record_run([MATMUL_CASE], tmp_path, TimeLimits(budget_s=0), with_rooflines=True)
    assert (rooflines.call_count, run.rooflines["cpu"]["1"].flops["fp32"]) == (measured, rates[-1])


def test_workers_alive_together_fit_in_memory():
    room = 1.5 * costs.estimate_worker_bytes(MATMUL_CASE)
    assert partition_timing_groups([MATMUL_CASE, LAYERNORM_CASE, NUMPY], 1e12) == [
        [MATMUL_CASE, NUMPY],
        [LAYERNORM_CASE],
    ]
    assert partition_timing_groups([MATMUL_CASE, NUMPY], room) == [[MATMUL_CASE], [NUMPY]]
    assert partition_setup_batches([[MATMUL_CASE, NUMPY], [LAYERNORM_CASE], [MLP_CASE]], 1e12, 3) == [
        [[MATMUL_CASE, NUMPY], [LAYERNORM_CASE]],
        [[MLP_CASE]],
    ]
    assert partition_setup_batches([[MATMUL_CASE], [LAYERNORM_CASE]], room, 3) == [
        [[MATMUL_CASE]],
        [[LAYERNORM_CASE]],
    ]


def test_no_other_tinygrad_variable_reaches_a_worker(monkeypatch):
    for name in environment.find_tinygrad_settings() - {"DEBUG"}:
        monkeypatch.setenv(name, "leaked")
    monkeypatch.setenv("UNRELATED", "kept")
    env = build_worker_environment(replace(MATMUL_CASE, beam=2, env=(("NOOPT", "1"),)), 1)
    assert "leaked" not in env.values()
    assert [env[name] for name in ("DEV", "BEAM", "NOOPT", "UNRELATED")] == ["CPU", "2", "1", "kept"]


def test_worker_that_dies_costs_only_its_case_and_debug_goes_to_its_log(tmp_path, target, monkeypatch, capfd):
    monkeypatch.setenv("DEBUG", "2")
    names = "crashes", "is_killed_for_memory", "allocates_too_much", "good"
    run, _ = record_run([target(name) for name in names], tmp_path / ".", TimeLimits(budget_s=0))
    assert [result.status for result in run.results] == ["failed"] * 3 + ["ok"]
    for result, cause in zip(run.results, ["SIGSEGV", "memory runs out", "MemoryError"], strict=False):
        assert cause in result.reason
    assert get_exit_status(run) == 1
    assert run.results[-1].profile.kernels
    (log,) = (tmp_path / "logs").glob("*good*")
    assert "*** CPU" in log.read_text()
    assert "*** CPU" not in "".join(capfd.readouterr())


def test_worker_that_hangs_costs_only_its_case(tmp_path, target, monkeypatch):
    send_request, pids = Worker.send_request, tmp_path / "targets.py.pids"

    def send_with_short_timeout(worker, request):
        if "hangs" in worker.log.name:
            poll, worker._timeout = worker._connection.poll, 0.1
            # The limit must find it hanging, however slowly it starts.
            worker._connection.poll = lambda seconds: wait_until(pids.exists) and poll(seconds)
        return send_request(worker, request)

    monkeypatch.setattr(Worker, "send_request", send_with_short_timeout)
    hung, other = measure_cases([target("hangs"), NUMPY], tmp_path)
    assert (hung.status, other.status) == ("timeout", "ok")
    assert "--timeout" in hung.reason
    wait_until(lambda: all(has_process_exited(int(pid)) for pid in pids.read_text().split()))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system cannot pin a process")
def test_worker_is_pinned_only_during_sample(tmp_path):
    worker, allowed = Worker(NUMPY, tmp_path / "log", 60), os.sched_getaffinity(0)
    try:
        with worker.pin_to_core(min(allowed)):
            assert os.sched_getaffinity(worker._process.pid) == {min(allowed)}
        assert os.sched_getaffinity(worker._process.pid) == allowed
    finally:
        worker.close()


def start_parent(code, tmp_path, *cases):
    imports = "from pathlib import Path; from bench.schema.case import Case, Config"
    script = f"{imports}\ncases = {list(cases)!r}\n{code}"
    return subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True)


def test_ctrl_c_keeps_the_finished_cases_and_leaves_no_process(tmp_path, target):
    code = """
import signal
from bench.runner import recording, scheduling
signal.signal(signal.SIGINT, signal.default_int_handler)
scheduling.FREE_MEMORY_FRACTION = 0  # one worker at a time
print(recording.record_run(cases, Path(), recording.TimeLimits(budget_s=0))[1])
"""
    with start_parent(code, tmp_path, NUMPY, target("hangs")) as process:
        try:
            wait_until((tmp_path / "targets.py.pids").exists)
            descendants = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "True\n"
    assert [(result.case, result.status) for result in results_file.read_run(tmp_path).results] == [
        (NUMPY, "ok")
    ]
    assert set(map(int, (tmp_path / "targets.py.pids").read_text().split())) <= set(descendants)
    wait_until(lambda: all(map(has_process_exited, descendants)))


@pytest.mark.skipif(sys.platform != "linux", reason="uses prctl")
def test_killed_parent_leaves_no_process_even_where_the_kernel_wakes_none(tmp_path):
    # Orphans pass to a process of their own session, as they do to the shell of a container.
    code = """
import ctypes, os, time
from bench.schema.case import encode_case
from bench.schema.messages import SetupRequest
from bench.runner.worker_process import Worker
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
if os.fork() == 0:
    worker = Worker(cases[0], Path("log"), 60)
    worker.send_request(SetupRequest(encode_case(cases[0])))
    print(os.getpid(), flush=True)
time.sleep(600)
"""
    with start_parent(code, tmp_path, NUMPY) as process:
        try:
            victim = psutil.Process(int(process.stdout.readline()))
            descendants = victim.children(recursive=True)
            wait_until(lambda: any(child.status() == psutil.STATUS_STOPPED for child in descendants))
            victim.kill()
            wait_until(lambda: all(has_process_exited(child.pid) for child in descendants))
        finally:
            process.kill()
