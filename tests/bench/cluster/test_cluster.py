"""Runs on a real local Dask cluster: a scheduler and two workers, each a host with its own lock."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import bench
from bench.storage import results_file

from support.paths import PROJECT_ROOT
from support.repositories import commit_all
from support.timeouts import SUBPROCESS_TIMEOUT_S

pytest.importorskip("distributed")
pytestmark = pytest.mark.slow
BATCHES = list(range(1, 17))
GROUPS = [
    "run",
    "--workload",
    "layernorm",
    "--engine",
    "numpy",
    "--batch",
    ",".join(map(str, BATCHES)),
    "--budget",
    "0",
]
MODEL = """
from tinygrad import Tensor
from layers import FACTOR

def net(batch=2):
    x = Tensor.ones(batch, 8).contiguous().realize()
    return lambda: x * FACTOR
"""


def wait_until(condition, process):
    deadline = time.monotonic() + SUBPROCESS_TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    return value


class LocalCluster:
    def __init__(self, directory, variables):
        self.directory, self.variables, self.processes = directory, variables, []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{self.port}"

    def start_process(self, *arguments, **variables):
        log = self.directory / f"dask-{len(self.processes)}.log"
        options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with log.open("wb") as output:
            command = [sys.executable, "-m", "dask", *arguments, *options]
            process = subprocess.Popen(
                command, cwd=self.directory, env=self.variables | variables, stderr=output
            )
        self.processes.append(process)
        return process, log

    def start_all(self, *worker_variables):
        self.scheduler, _ = self.start_process("scheduler", "--port", str(self.port))
        self.workers, logs = [], []
        for index, variables in enumerate(worker_variables or ({}, {})):
            cache = {"MINIGPT_CACHE": f"{os.environ['MINIGPT_CACHE']}{'-host' * index}"}
            options = ["--no-nanny", "--name", f"host{index}", "--local-directory", str(self.directory)]
            worker, log = self.start_process("worker", self.address, *options, **cache | variables)
            self.workers.append(worker)
            logs.append(log)
        wait_until(lambda: all("Registered to" in log.read_text() for log in logs), self.scheduler)

    def stop_all(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def start_command(self, *arguments):
        command = [sys.executable, "-m", "bench", *arguments, "--scheduler", self.address, "--out", "out"]
        return subprocess.Popen(
            command, env=self.variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )


def finish_command(process):
    output = process.communicate(timeout=SUBPROCESS_TIMEOUT_S)[0]
    return process.returncode, output


@pytest.fixture
def cluster(tmp_path, monkeypatch, user_env):
    for name in ("client", "hosts"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "client")
    cluster = LocalCluster(tmp_path / "hosts", user_env)
    yield cluster
    cluster.stop_all()


def read_samples():
    runs = map(results_file.read_run, results_file.list_host_files(Path("out")))
    return {result.case: result.samples for run in runs for result in run.results}


def wait_for_first_results(command):
    return wait_until(read_samples, command)


def test_killed_worker_loses_and_duplicates_no_case_and_leaves_no_process(cluster):
    cluster.start_all()
    command = cluster.start_command(*GROUPS)
    first_samples = wait_for_first_results(command)

    def find_busy_worker():
        return next(
            ((x, children) for x in cluster.workers if (children := psutil.Process(x.pid).children())), None
        )

    victim, children = wait_until(find_busy_worker, command)
    victim.send_signal(signal.SIGKILL)
    status, output = finish_command(command)
    assert status == 0, output
    table = bench.load("out")
    assert (list(table.batch), set(table.status)) == (BATCHES, {"ok"})
    assert first_samples.items() <= read_samples().items()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE


def test_lost_scheduler_and_wrong_address_are_named_and_resume_completes_the_run(cluster):
    cluster.start_all()
    command = cluster.start_command(*GROUPS)
    first_samples = wait_for_first_results(command)
    cluster.scheduler.kill()
    status, output = finish_command(command)
    assert (status, "was lost" in output, "Traceback" in output) == (2, True, False), output
    status, output = finish_command(cluster.start_command(*GROUPS, "--resume"))
    assert (status, f"cannot reach a Dask scheduler at {cluster.address}" in output) == (2, True), output
    cluster.stop_all()
    cluster.start_all()
    status, output = finish_command(cluster.start_command(*GROUPS, "--resume"))
    assert status == 0, output
    table = bench.load("out")
    assert sorted(table.batch) == BATCHES
    assert first_samples.items() <= read_samples().items()


def test_host_with_another_version_is_refused_by_name(cluster, tmp_path):
    shutil.copytree(PROJECT_ROOT / "minigpt", tmp_path / "edited" / "minigpt")
    (tmp_path / "edited" / "minigpt" / "extra.py").touch()
    cluster.start_all({}, {"PYTHONPATH": str(tmp_path / "edited")})
    status, output = finish_command(cluster.start_command(*GROUPS))
    assert (status, "the host host1 has minigpt-bench" in output) == (2, True), output
    assert not Path("out").exists()


def test_both_sides_of_a_target_travel_to_the_hosts(cluster):
    cluster.start_all()
    Path("model.py").write_text(MODEL)
    Path("layers.py").write_text("FACTOR = 2\n")
    commit_all(Path.cwd())
    Path("layers.py").write_text("FACTOR = 3\n")
    flags = ["--target", "model.py:net", "--batch", "2,3", "--device", "cpu,metal", "--threshold", "1000"]
    status, output = finish_command(cluster.start_command("compare", "--against", "HEAD", *flags))
    assert status == 1, output
    assert "2 changed output" in output
    assert ("no host can run it" in output) == (sys.platform != "darwin")
