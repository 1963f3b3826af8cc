"""Results, profiles and workers with made-up times, so that no test of the gate depends on a clock."""

import contextlib
import json
import sys
from dataclasses import dataclass, field

import pytest
from msgspec import structs

from bench import cli
from bench.analysis.outputs import describe_output_change
from bench.runner import machine_info, measurement, profiling
from bench.runner.contention import CpuTimes
from bench.runner.paired import PairedRunner
from bench.schema.case import Case
from bench.schema.encoding import encode_record
from bench.schema.messages import decode_reply
from bench.schema.profile import KernelStats, Profile, Program
from bench.schema.results import Result, Run
from bench.schema.roofline import Roofline
from minigpt.cli import exit_status

MATMUL_CASE, LAYERNORM_CASE, MLP_CASE = (
    Case(workload=workload) for workload in ("matmul", "layernorm", "mlp")
)


def make_result(case, *ms, **fields):
    """A process for each time."""
    first, *reruns = ([time / 1e3] * 6 for time in ms)
    return Result(case, "ok", samples=first, **{"reruns": reruns} | fields)


def make_run(*results, settings=None, **differently):
    return Run(list(results), machine_info.describe_machine() | differently, {"id": "abc"}, settings or {})


ROOFLINE = Roofline(
    {"fp32": 1e11, "fp16": 1e11}, [(2**14, 1e11), (2**28, 1e10)], [(2**14, 1e11), (2**28, 1e10)], 2e-5
)


def make_kernel(layer, program, ms, calls=1, kind="matmul", bytes=100):
    seconds = ms / 1e3
    times = seconds, 0.98 * seconds, 1.02 * seconds
    return KernelStats(program, f"r_{program}", layer, "forward", kind, [], calls, *times, 10, bytes)


def make_profile(*kernels, outside_ms=1.0, source="void f() {{\n  {}();\n}}"):
    programs = {
        k.program: Program(k.name, source.format(k.program), [f"UPCAST {k.program}"], [1], [1])
        for k in kernels
    }
    step_s = sum(k.time_s for k in kernels) + outside_ms / 1e3
    return Profile(list(kernels), programs, step_s, outside_ms / 1e3, 5, "host")


@dataclass
class FakeWorkerState:
    """What fake workers answer, and what they were asked."""

    ms: dict = field(default_factory=dict)  # by workload: a time, or a list with one for each process
    replies: dict = field(default_factory=dict)  # by workload and request
    recorded_requests: list = field(default_factory=list)
    base_ms: dict = field(default_factory=dict)  # the same for the base side of a comparison
    base_replies: dict = field(default_factory=dict)
    fingerprint: str = ""  # of the new side; by default each side's is its time
    contended_round_count: int = 0

    def get_started_workloads(self):
        return [case.workload for case, request in self.recorded_requests if request == "set_up"]


def install_fake_workers(monkeypatch):
    workers = FakeWorkerState()

    class Worker:
        def __init__(self, case, log, *rest):
            self.is_base = log.parent.parent.name == "base"
            self.case, ms = case, (workers.base_ms if self.is_base else workers.ms).get(case.workload, 10)
            self.ms = ms.pop(0) if isinstance(ms, list) else ms
            log.touch()

        def send_request(self, message):
            request = encode_record(message)["do"]
            workers.recorded_requests.append((self.case, request))
            usual = {
                "set_up": {
                    "status": "ok",
                    "threads": 1,
                    "rel_error": 1e-7,
                    "fingerprint": (not self.is_base and workers.fingerprint) or f"{self.ms:g}",
                },
                "turn": {"sample": self.ms / 1e3},
                "profile": {
                    "profile": make_profile(make_kernel("h.0", "a", 4), make_kernel("h.1", "b", self.ms - 5))
                },
            }
            replies = workers.base_replies if self.is_base else workers.replies
            reply = replies.get((self.case.workload, request), usual[request])
            if isinstance(reply, BaseException):
                raise reply
            return decode_reply(json.dumps(encode_record(reply)))

        def pin_to_core(self, core):
            return contextlib.nullcontext()

        def read_cpu_times(self):
            sample_count = workers.recorded_requests.count((self.case, "turn"))
            contended_count = min(sample_count, workers.contended_round_count)
            return CpuTimes(
                wall_time_s=sample_count,
                machine_cpu_time_s=sample_count + contended_count,
                cpu_time_s=sample_count,
                run_queue_wait_s=contended_count,
            )

        def kill(self):
            workers.recorded_requests.append((self.case, "end"))

        close = kill

    monkeypatch.setattr(measurement, "Worker", Worker)
    monkeypatch.setattr(profiling, "get_roofline", lambda *arguments, **options: ROOFLINE)
    return workers


def time_by_launches(monkeypatch, *, repeats_processes=False):
    """Keep the workers real, but give each launch a millisecond. Later pairs then only repeat the first."""
    add_pair = PairedRunner._add_pair

    def add_or_copy_pair(self, paired, earlier, threshold):
        if repeats_processes or not earlier or describe_output_change(*earlier):
            return add_pair(self, paired, earlier, threshold)
        return [structs.replace(result, reruns=[*result.reruns, result.samples]) for result in earlier]

    monkeypatch.setattr(PairedRunner, "_add_pair", add_or_copy_pair)
    collect_sample = measurement.CaseMeasurement.collect_sample

    def collect_made_up_sample(self, seconds, core):
        collect_sample(self, 1e-9, core)
        self.result.samples[-1] = self.result.launches / 1e3

    monkeypatch.setattr(measurement.CaseMeasurement, "collect_sample", collect_made_up_sample)


def run_compare(*arguments, command="compare"):
    """The command's exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["minigpt-bench", command, *map(str, arguments)])
        patch.setattr(exit_status.signal, "signal", lambda *arguments: None)
        cli.main()
    return ended.value.code or 0
