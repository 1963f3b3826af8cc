"""Starts a worker process, and manages its environment, log, timeout and termination."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench.runner.contention import CpuTimes
from bench.runner.source import Source
from bench.schema.case import Case
from bench.schema.encoding import encode_record
from bench.schema.engines import ENGINES
from bench.schema.messages import (
    CandidatesRequest,
    KernelsRequest,
    ProfileRequest,
    Reply,
    Request,
    RooflineRequest,
    SampleRequest,
    SetupRequest,
    decode_reply,
)
from bench.schema.variables import THREAD_LIMITS, is_library_setting
from minigpt.runtime import environment

# A stopped worker cannot notice that its parent has gone. The kernel wakes it on most systems, but not in a
# container whose first process is the user's shell.
_WATCHDOG = 'read line; kill -s KILL -- "-$0"'
_REQUEST_DESCRIPTIONS = {
    SetupRequest: "set-up",
    SampleRequest: "a sample",
    ProfileRequest: "a profile",
    RooflineRequest: "a roofline",
    KernelsRequest: "copying the kernels' inputs",
    CandidatesRequest: "a batch of schedules",
}


def build_worker_environment(case: Case, compile_jobs: int) -> dict[str, str]:
    """This process's environment, with no tinygrad or library setting but the case's own, and DEBUG."""
    threads = str(case.usable_threads)
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in environment.find_tinygrad_settings() and not is_library_setting(name)
    }
    env |= dict.fromkeys(THREAD_LIMITS, threads)
    if case.engine == "tinygrad":
        env |= {"BEAM": str(case.beam), "DEBUG": os.environ.get("DEBUG") or "0", "NO_COLOR": "1"}
        env |= {"NUM_CPU_THREADS": threads, "PARALLEL": str(compile_jobs if compile_jobs > 1 else 0)}
        env |= dict(case.env)
        env |= environment.build_tinygrad_environment(case.device, env)
    return env | dict(ENGINES[case.engine].worker_variables) | dict(case.env)


class Worker:
    """A worker process, suspended by SIGSTOP between requests: BLAS and OpenMP threads spin when idle.

    It leads a process group, so that whatever it starts, such as BEAM's helpers, sleeps and ends with it.
    """

    def __init__(
        self, case: Case, log: Path, timeout: float, compile_jobs: int = 1, source: Source | None = None
    ) -> None:
        source = source or Source()
        self.log, self._timeout = log, timeout
        env = build_worker_environment(case, compile_jobs)
        paths = [*map(str, source.import_paths), env.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._connection, child_connection = multiprocessing.Pipe()
        liveness_reader, self._parent_liveness_pipe = multiprocessing.Pipe(duplex=False)
        with child_connection, liveness_reader, log.open("ab") as output:
            shared = child_connection.fileno(), liveness_reader.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bench.worker", *map(str, shared)],
                env=env,
                cwd=source.working_directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=shared,
                process_group=0,
            )
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, str(self._process.pid)],
                stdin=liveness_reader.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )

    def send_request(self, request: Request) -> Reply:
        """Return the worker's reply, or a `failed` or `timeout` reply if it crashed or timed out."""
        deadline = time.monotonic() + self._timeout
        self._send_signal(signal.SIGCONT)
        try:
            self._connection.send_bytes(json.dumps(encode_record(request)).encode())
            while not self._connection.poll(0.5):
                if self._process.poll() is not None:  # a child of its own may be holding the socket open
                    raise EOFError
                if time.monotonic() > deadline:
                    self.kill()
                    action = _REQUEST_DESCRIPTIONS[type(request)]
                    return Reply("timeout", f"{action} took over {self._timeout:g} s; see --timeout")
            reply = decode_reply(self._connection.recv_bytes())
        except (EOFError, OSError):
            return Reply("failed", self._describe_exit_status())
        self._send_signal(signal.SIGSTOP)
        return reply

    @contextlib.contextmanager
    def pin_to_core(self, core: int | None) -> Iterator[None]:
        """Keep the worker's main thread on one core for a while."""
        if core is None:
            yield
            return
        with contextlib.suppress(OSError):  # it has died, which `send_request` reports
            os.sched_setaffinity(self._process.pid, {core})
        yield
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self._process.pid, os.sched_getaffinity(0))

    def read_cpu_times(self) -> CpuTimes:
        return CpuTimes.from_pid(self._process.pid)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)
        self._watchdog.kill()
        self._process.wait()
        self._watchdog.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._parent_liveness_pipe.close()
        if self.log.exists() and not self.log.stat().st_size:
            self.log.unlink()

    def _send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS's word for a dead group
            os.killpg(self._process.pid, number)

    def _describe_exit_status(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.kill()
        if (code := self._process.returncode) >= 0:
            return f"the worker exited with status {code}"
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return f"the worker was killed by {signal.Signals(-code).name}{hint}"
