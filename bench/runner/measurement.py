"""One case's worker process and its accumulating result."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from msgspec import structs

from bench.analysis.formatting import sanitize_line
from bench.runner.source import Source, get_working_source
from bench.runner.worker_process import Worker
from bench.schema.case import Case, encode_case
from bench.schema.messages import ProfileRequest, Reply, Request, SampleRequest, SetupRequest
from bench.schema.results import MIN_SAMPLE_COUNT, Result
from bench.storage import case_files, dependencies
from bench.workloads import costs
from minigpt.system import hardware

ProgressCallback = Callable[[str, float], None]  # what is being done, and how many more cases that finishes

_SETUP_METRICS = (
    "setup_s",
    "rel_error",
    "kl_divergence",
    "threads",
    "launches",
    "peak_mb",
    "search_s",
    "fallbacks",
    "fingerprint",
    "outputs",
)
_SETUP_ORDER = {"unfused": 0, "fused": 0, "tuned": 1}
_MAX_LOG_NAME_LENGTH = 200


@dataclass
class CaseMeasurement:
    result: Result
    log: Path
    source: Source | None = None  # None for the working tree
    worker: Worker | None = None
    only_times: bool = False  # another process has verified the case
    cancelled: bool = False
    contended_round_count: int = 0

    @classmethod
    def from_case(
        cls, case: Case, timing_group_id: str, logs: Path, source: Source | None = None
    ) -> "CaseMeasurement":
        logs.mkdir(parents=True, exist_ok=True)
        case_id = replace(case, target=Path(case.target).name).id  # without a temporary checkout's path
        name = re.sub(r"[^\w=.-]", "_", case_id, flags=re.ASCII)[-_MAX_LOG_NAME_LENGTH:]
        result = Result(
            case, "ok", timing_group_id=timing_group_id, hardware=hardware.get_device_name(case.device)
        )
        return cls(result, logs / f"{name}.log", source)

    @property
    def is_running(self) -> bool:
        return self.result.status == "ok"

    def set_up(self, timeout_s: float, compile_jobs: int) -> None:
        started = time.time()
        source = self.source or get_working_source(self.result.case)
        if not self.cancelled:
            self.worker = Worker(self.result.case, self.log, timeout_s, compile_jobs, source)
        if not self.cancelled:  # Ctrl-C may have come while it started
            local_case = case_files.resolve_case(self.result.case)
            reply = self._send_request(SetupRequest(encode_case(local_case), self.only_times))
            for name in _SETUP_METRICS:
                setattr(self.result, name, getattr(reply, name))
            if reply.warning:
                sys.stderr.write(f"{self.result.case.id}: {sanitize_line(reply.warning)}\n")
            if self.source is None:  # a paired measurement is neither resumed nor saved as a baseline
                files = filter(None, [*reply.dependency_files, local_case.schedules])
                self.result.dependencies = dependencies.hash_dependencies(files, started)
            if self.result.status == "timeout" and self.result.case.uses_beam_search:
                self.result.reason += (
                    ". The kernels searched so far are cached, and a rerun goes on from them"
                )

    def collect_sample(self, seconds: float, core: int | None) -> None:
        assert self.worker
        before = self.worker.read_cpu_times()
        with self.worker.pin_to_core(core if self.result.threads == 1 else None):
            if (sample := self._send_request(SampleRequest(seconds)).sample_s) is not None:
                self.result.samples.append(sample)
                self.contended_round_count += self.worker.read_cpu_times().was_contended_since(before)

    def collect_profile(self, seconds: float, detailed: bool = False) -> None:
        """Call it last, since it may kill the worker. A failure is logged, and the timing is kept."""
        if self.is_running and self.result.case.engine == "tinygrad":
            assert self.worker
            reply = self.worker.send_request(ProfileRequest(seconds, detailed))
            self.result.profile = reply.profile
            if reply.profile is None:
                with self.log.open("a") as log:
                    print(f"No profile: {reply.reason}", file=log)

    def _send_request(self, request: Request) -> Reply:
        assert self.worker
        reply = self.worker.send_request(request)
        if not self.cancelled:
            self.result.status, self.result.reason = reply.status, reply.reason
        if not self.is_running:
            self.worker.kill()
            if self.result.status == "failed" and self.log.stat().st_size:
                self.result.reason += f" (log: {self.log.parent.name}/{self.log.name})"
        return reply

    def cancel(self) -> None:
        self.cancelled = True
        if self.worker:
            self.worker.kill()

    def close(self) -> None:
        if self.worker:
            with contextlib.suppress(OSError):
                self.worker.close()

    def get_final_result(self) -> Result | None:
        """Return the result, or None if it was interrupted before MIN_SAMPLE_COUNT samples."""
        if not self.is_running:
            return structs.replace(self.result, samples=[])
        return self.result if len(self.result.samples) >= MIN_SAMPLE_COUNT else None


def set_up_all(
    measurements: Sequence[CaseMeasurement], timeout_s: float, on_progress: ProgressCallback
) -> None:
    """Set up the cases concurrently, except BEAM searches, which time kernels and so run alone."""
    cores = hardware.count_usable_cores()
    without_search = [
        measurement for measurement in measurements if not measurement.result.case.uses_beam_search
    ]
    # The longest first, so that no core is idle at the end: tinygrad's own kernels take longest to lower.
    without_search.sort(key=lambda measurement: _SETUP_ORDER.get(measurement.result.case.kernels, 2))
    concurrency = _count_concurrent_setups([measurement.result.case for measurement in without_search], cores)

    def set_up(measurement: CaseMeasurement, compile_jobs: int) -> None:
        on_progress(f"setting up {measurement.result.case.id}", 0)
        measurement.set_up(timeout_s, compile_jobs)
        on_progress(f"set up {measurement.result.case.id}", 0.75)

    with ThreadPoolExecutor(concurrency) as pool:
        try:
            list(pool.map(set_up, without_search, [cores // concurrency] * len(without_search)))
        except BaseException:
            for measurement in measurements:
                measurement.cancel()
            raise
    for measurement in measurements:
        if measurement.result.case.uses_beam_search:
            set_up(measurement, cores)


def _count_concurrent_setups(cases: Sequence[Case], core_count: int) -> int:
    """Return how many set-ups may run at a time: one per core, if their transient host memory fits."""
    count = min(len(cases), core_count)
    if transient_bytes := max(map(costs.estimate_transient_bytes, cases), default=0):
        spare_bytes = psutil.virtual_memory().available - sum(map(costs.estimate_resident_bytes, cases))
        count = min(count, int(spare_bytes // transient_bytes))
    return max(1, count)
