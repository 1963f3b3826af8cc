"""The commands exit on a signal to their process group, and leave no process."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.paths import RELEASED_DIRECTORY

CHECKPOINT = RELEASED_DIRECTORY / "0.2.0" / "checkpoint"
TIMEOUT_S = 60
# Signals its own process group after the first parallel compilation, when a worker holds the queue's lock.
SIGNAL_WHILE_COMPILING = """
import os, signal, sys
from minigpt.runtime import environment
environment.select("cpu")
from tinygrad.engine import realize, worker
from minigpt.cli import commands

signal_number = int(sys.argv.pop(1))
lower_and_compile = realize.lower_and_compile

def compile_and_signal(linear):
    result = lower_and_compile(linear)
    if worker.worker_pool is not None:
        os.killpg(0, signal_number)
    return result

signal.signal(signal.SIGINT, signal.default_int_handler)
realize.lower_and_compile = compile_and_signal
commands.main()
"""
SIGNAL_IN_FINALIZER = """
import signal, time, typer
from minigpt.cli.exit_status import run_app

class Buffer:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

app = typer.Typer()

@app.command()
def run_forever(name: str):
    Buffer()
    time.sleep(3600)

run_app(app, "test")
"""


def list_group_processes(group_id):
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == group_id and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


def run_in_process_group(arguments, env, working_directory):
    """Return the exit status and the processes that outlive the command."""
    command = [sys.executable, "-c", *map(str, arguments)]
    with subprocess.Popen(command, env=env, cwd=working_directory, process_group=0) as process:
        try:
            status = process.wait(TIMEOUT_S)
            deadline = time.monotonic() + TIMEOUT_S
            while (remaining := list_group_processes(process.pid)) and time.monotonic() < deadline:
                time.sleep(0.1)
            return status, remaining
        finally:
            if list_group_processes(process.pid):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("signal_number", "arguments"),
    [
        (signal.SIGTERM, ["train", "--out", "run", "--text", "cat.txt", "--dim", 16, "--layers", 1]),
        (signal.SIGTERM, ["generate", "--model", CHECKPOINT]),
        (signal.SIGTERM, ["eval", "--model", CHECKPOINT, "--text", "cat.txt"]),
        (signal.SIGINT, ["generate", "--model", CHECKPOINT]),
    ],
    ids=["train", "generate", "eval", "generate SIGINT"],
)
def test_command_with_empty_cache_exits_on_group_signal(signal_number, arguments, tmp_path, user_env):
    (tmp_path / "cat.txt").write_text("the cat sat on the mat.\n" * 50)
    env = user_env | {"MINIGPT_CACHE": str(tmp_path / "cache"), "PARALLEL": "2", "DEV": "CPU"}
    script_arguments = [SIGNAL_WHILE_COMPILING, int(signal_number), *arguments]
    assert run_in_process_group(script_arguments, env, tmp_path) == (130, [])


def test_command_exits_on_signal_during_finalizer(tmp_path, user_env):
    assert run_in_process_group([SIGNAL_IN_FINALIZER, "name"], user_env, tmp_path) == (130, [])
