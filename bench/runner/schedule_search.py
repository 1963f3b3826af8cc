"""Runs the schedule search on one worker, until its budget is spent or Ctrl-C."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bench.analysis.roofline import RooflineModel
from bench.analysis.units import format_duration
from bench.runner.progress import show_progress
from bench.runner.worker_process import Worker
from bench.schema.messages import CandidatesRequest, KernelsRequest, Reply, Request
from bench.schema.profile import Profile
from bench.schema.roofline import Roofline
from bench.schema.tuning import ScheduleEntry, SearchPoint
from bench.tuning.register_tiles import detect_simd
from bench.tuning.search import KernelSearch, ScheduleSearch
from minigpt.schedules import format_schedule, parse_schedule
from minigpt.system import hardware

_CANDIDATES_PER_CORE = 3  # in a batch: more keep the compilers busy, and fewer let the search adapt sooner


class SearchOutcome(NamedTuple):
    kernel_keys: set[str]  # of every kernel that the search could tune
    entries: list[ScheduleEntry]
    curve: list[SearchPoint]


class _WorkerError(Exception):
    pass


def search_schedules(
    worker: Worker,
    device: str,
    profile: Profile,
    roofline: Roofline,
    seeds: Sequence[ScheduleEntry],
    budget_s: float,
    on_improvement: Callable[[list[ScheduleEntry]], None],
) -> SearchOutcome:
    """`profile` is of the worker's step. `seeds` are earlier winners, which are tried first."""
    started = time.monotonic()
    search = ScheduleSearch([], None)
    kernels = profile.aggregate_by(lambda kernel: kernel.program)
    curve = [SearchPoint(0, profile.total_s, 0)]
    version = ""

    def send_request(request: Request) -> Reply:
        if (reply := worker.send_request(request)).status != "ok":
            raise _WorkerError(reply.reason)
        return reply

    def list_entries() -> list[ScheduleEntry]:
        return [
            ScheduleEntry(
                kernels[x.kernel.program].layer, format_schedule(x.best_schedule), key, device, version
            )
            for key, x in search.kernels.items()
            if x.best_schedule is not None
        ]

    try:
        with contextlib.suppress(KeyboardInterrupt), show_progress(budget_s) as report_progress:
            reply = send_request(KernelsRequest())
            version = reply.tinygrad_version
            model = RooflineModel(roofline, profile)
            searches = [
                KernelSearch(
                    kernel,
                    kernels[kernel.program].time_s,
                    model.get_bound(kernels[kernel.program]).min_time_s,
                    [
                        parse_schedule(x.schedule)
                        for x in seeds
                        if (x.device, x.kernel) == (device, kernel.key)
                    ],
                )
                for kernel in reply.tunable_kernels
            ]
            search = ScheduleSearch(searches, detect_simd() if device == "cpu" else None)
            while curve[-1].search_s < budget_s:
                candidates = search.propose_candidates(_CANDIDATES_PER_CORE * hardware.count_usable_cores())
                if not candidates:
                    break
                search.record_results(
                    candidates, send_request(CandidatesRequest(candidates)).candidate_results
                )
                previous = curve[-1]
                step_s = profile.total_s - search.saved_s
                point = SearchPoint(
                    time.monotonic() - started, step_s, previous.trial_count + len(candidates)
                )
                curve.append(point)
                description = f"about {format_duration(step_s)} a step, after {point.trial_count} schedules"
                report_progress(description, point.search_s - previous.search_s)
                if step_s < previous.step_s:
                    on_improvement(list_entries())
    except _WorkerError as error:
        print(f"The search stopped early, and keeps its best schedules so far: {error}", file=sys.stderr)
    return SearchOutcome(set(search.kernels), list_entries(), curve)
