"""The process that measures one case. It answers the parent's requests, in JSON over a socket."""

import contextlib
import gc
import json
import os
import signal
import statistics
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from bench.schema.case import Case, decode_case, encode_case
from bench.schema.encoding import encode_record
from bench.schema.messages import (
    CandidatesRequest,
    KernelsRequest,
    ProfileRequest,
    Reply,
    Request,
    RooflineRequest,
    SampleRequest,
    SetupRequest,
)
from bench.storage import dependencies
from bench.worker import engines, verification
from bench.worker.fingerprint import compute_fingerprint
from bench.worker.output_sketch import sketch_output
from bench.workloads import inputs
from bench.workloads.user_target import is_user_file
from minigpt.errors import UsageError
from minigpt.system import caching
from minigpt.system.hardware import UnavailableError
from minigpt.verification import VerificationError

_DEFAULT_GC_THRESHOLDS = gc.get_threshold()
_SETUP_GC_THRESHOLD = 200_000  # allocations: tracing makes many small objects and few cycles


class RequestHandler:
    """Serves the parent's requests for one case."""

    def __init__(self, owns_process: bool = False) -> None:
        self._owns_process = owns_process

    def dispatch_request(self, request: Request) -> Reply:
        match request:
            case SetupRequest():
                return self.set_up(decode_case(request.case), request.only_times)
            case SampleRequest():
                return self.collect_sample(request.duration_s)
            case ProfileRequest():
                return self.collect_profile(request.duration_s, request.detailed)
            case KernelsRequest():
                return self.list_tunable_kernels()
            case CandidatesRequest():
                return Reply(candidate_results=self.tuner.measure_candidates(request.candidates))
            case RooflineRequest():
                return self.measure_roofline(request.thread_count)

    def set_up(self, case: Case, only_times: bool = False) -> Reply:
        self.case = case
        gc.set_threshold(_SETUP_GC_THRESHOLD)
        make_engine = engines.import_engine(self.case)
        if case.engine == "tinygrad" and case.device == "cuda":
            from minigpt.tinygrad_adapter.cuda_compiler import require_compiler

            require_compiler()
        if case.schedules:
            from bench.worker.loaded_schedules import LoadedSchedules

            self.schedules = LoadedSchedules(Path(case.schedules))
        weights = inputs.load_weights(self.case)
        engine = make_engine(self.case, weights)
        gc.freeze()  # later collections then skip the imported modules
        started = time.perf_counter()
        with (
            self._track_dependencies() as files,
            self._cache_captures(engine, only_times),
            contextlib.nullcontext() if only_times else self._label_kernels(),
        ):
            self.step, check = verification.prepare_step(self.case, engine)
        reply = Reply(setup_s=time.perf_counter() - started, dependency_files=files)
        if case.engine == "tinygrad":
            from minigpt.tinygrad_adapter.compatibility import MISSING_FEATURES
            from minigpt.tinygrad_adapter.process_state import prepare_for_timing

            reply.warning = None if only_times else MISSING_FEATURES
            self.step.add_python_time()
            prepare_for_timing(self.step.run)
        if not only_times:
            reply.rel_error, reply.kl_divergence = check(weights), self.step.kl_divergence
            reply.outputs = [sketch_output(output, self.step.tolerance) for output in self.step.outputs]
            reply.fingerprint = compute_fingerprint(case, self.step.run, files)
            if case.schedules:
                reply.warning = self.schedules.describe_unused_entries()
        self.step.outputs.clear()
        metrics = engine.collect_metrics(self.step.run)
        gc.collect()
        gc.set_threshold(*_DEFAULT_GC_THRESHOLDS)
        gc.freeze()  # or a collection in a timed step would walk all that tracing left behind
        return msgspec.structs.replace(reply, **metrics)

    def _track_dependencies(self) -> contextlib.AbstractContextManager[list[str]]:
        return dependencies.track_dependencies() if self.case.target else contextlib.nullcontext([])

    def _cache_captures(self, engine: Any, only_times: bool) -> contextlib.AbstractContextManager[None]:
        """Only our own model's steps are known to follow from the source and the case."""
        case = self.case
        is_plain = not (case.target or case.schedules or case.uses_beam_search or case.env)
        if not (self._owns_process and case.compiles_for_cpu and is_plain and os.environ["DEBUG"] == "0"):
            return contextlib.nullcontext()
        return engine.cache_captures(caching.compute_digest(encode_case(case), only_times, sys.version))

    def _label_kernels(self) -> contextlib.AbstractContextManager[None]:
        if self.case.engine != "tinygrad":
            return contextlib.nullcontext()
        from minigpt.tinygrad_adapter.kernel_labels import label_kernels

        return label_kernels(is_user_file if self.case.target else None)

    def collect_sample(self, seconds: float) -> Reply:
        """Run the step for about that long. The sample is the median call."""
        calls: list[float] = []
        while sum(calls) < seconds:
            started = time.perf_counter()
            self.step.run()
            calls.append(time.perf_counter() - started)
        self.step.check_divergence()
        # The first call is dropped, unless it is the only one: the CPU caches hold another case's data.
        return Reply(sample_s=statistics.median(calls[1:] or calls) / self.step.repeats)

    def collect_profile(self, seconds: float, detailed: bool = False) -> Reply:
        """Time each kernel of a tinygrad case, over about that long. `detailed` adds a timeline."""
        from bench.worker.profiler import collection
        from minigpt.tinygrad_adapter import timers

        timer = timers.create_timer(self.case.device)
        profile = collection.collect_profile(self.step.run, self.step.repeats, timer, seconds, detailed)
        self.step.check_divergence()
        profile.host_times = self.step.host_times
        return Reply(profile=profile)

    def list_tunable_kernels(self) -> Reply:
        """The case must have a schedules file, whose table has seen its kernels."""
        from bench.worker.tuner import Tuner

        self.tuner = Tuner(self.step.run, self.schedules.table.seen_kernels.values())
        return Reply(tunable_kernels=self.tuner.list_kernels(), tinygrad_version=self.schedules.version)

    def measure_roofline(self, threads: int) -> Reply:
        """The peaks of the worker's device. It needs no set-up."""
        from bench.worker.profiler import microbenchmarks

        return Reply(roofline=microbenchmarks.measure_roofline(threads))


def handle_request(handler: RequestHandler, request: dict[str, Any]) -> dict[str, Any]:
    """Return the encoded reply to the encoded `request`."""
    return encode_record(_compute_reply(handler, request))


def _compute_reply(handler: RequestHandler, request: dict[str, Any]) -> Reply:
    try:
        return handler.dispatch_request(msgspec.convert(request, Request))
    except VerificationError as wrong:
        return Reply("wrong", str(wrong), rel_error=wrong.error)
    except UnavailableError as absent:
        return Reply("skipped", str(absent))
    except Exception as error:
        traceback.print_exc()
        if cache_error := caching.describe_cache_error(error):
            return Reply("failed", cache_error)
        if isinstance(error, UsageError):
            return Reply("failed", str(error))
        kind = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
        first_line = str(error).strip().partition("\n")[0][:300]
        return Reply("failed", f"{kind}: {first_line}")


def _exit_with_parent(parent_liveness_fd: int) -> None:
    os.read(parent_liveness_fd, 1)  # returns when the parent's end closes, however the parent ended
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    channel, parent_liveness_fd = map(int, sys.argv[1:])
    with contextlib.suppress(OSError):  # when memory runs out, Linux should end this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_exit_with_parent, args=(parent_liveness_fd,), daemon=True).start()
    connection, handler = Connection(channel), RequestHandler(owns_process=True)
    while True:
        reply = handle_request(handler, json.loads(connection.recv_bytes()))
        sys.stdout.flush()
        connection.send_bytes(json.dumps(reply).encode())
