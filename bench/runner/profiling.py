"""Runs the workers behind `minigpt-bench profile`, one at a time while any of them measures."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from bench.analysis.case_profile import CaseProfile, get_thread_counts
from bench.analysis.roofline import RooflineModel
from bench.runner.measurement import CaseMeasurement, set_up_all
from bench.runner.worker_process import Worker
from bench.schema.case import Case
from bench.schema.messages import ProfileRequest, Reply, RooflineRequest
from bench.schema.profile import Profile
from bench.schema.results import Run
from bench.schema.roofline import Roofline
from bench.schema.settings import TimeLimits
from minigpt.files import write_atomically
from minigpt.system import caching, clang, hardware

MAX_EFFICIENCY, MAX_REMEASUREMENTS = 1.05, 3
_ROOFLINE_VERSION = 7  # of the probes: raise it when they change


class ProfilingError(Exception):
    """The case was wrong, failed or ran out of time."""


def profile_case(case: Case, logs: Path, limits: TimeLimits, fusion: bool, remeasure: bool) -> CaseProfile:
    cases = [case, *[replace(case, kernels="unfused")] * fusion]
    with contextlib.ExitStack() as stack:
        measurements = [
            stack.enter_context(contextlib.closing(CaseMeasurement.from_case(each, "", logs)))
            for each in cases
        ]
        set_up_all(
            measurements,
            limits.timeout_s,
            lambda description, done: None if done else _print_progress(description),
        )
        profile, *unfused = [request_profile(each, limits.budget_s, detailed=True) for each in measurements]
    result = measurements[0].result
    threads, cores = get_thread_counts(result, hardware.count_usable_cores())
    rooflines = {
        count: get_roofline(case.device, count, logs, limits, remeasure) for count in sorted({threads, cores})
    }
    rooflines[threads] = _remeasure_if_exceeded(
        [profile], rooflines[threads], case.device, threads, logs, limits
    )
    return CaseProfile(
        case, result.hardware, threads, result.rel_error is not None, profile, rooflines, *unfused
    )


def add_rooflines(run: Run, logs: Path, limits: TimeLimits) -> None:
    """Those that the run's profiles need. One that can't be measured costs only the report's findings."""
    needed: dict[tuple[str, int], list[Profile]] = {}
    for result in run.results:
        if result.profile:
            threads, cores = get_thread_counts(result, hardware.count_usable_cores())
            needed.setdefault((result.case.device, cores), [])
            needed.setdefault((result.case.device, threads), []).append(result.profile)
    with contextlib.ExitStack() as stack:
        get_worker = _share_workers(stack, logs, limits)
        for (device, threads), profiles in sorted(needed.items()):
            try:
                roofline = get_roofline(device, threads, logs, limits, remeasure=False, get_worker=get_worker)
                roofline = _remeasure_if_exceeded(profiles, roofline, device, threads, logs, limits)
            except ProfilingError as error:
                _print_progress(str(error))
            else:
                run.rooflines.setdefault(device, {})[str(threads)] = roofline


def _remeasure_if_exceeded(
    profiles: list[Profile], roofline: Roofline, device: str, threads: int, logs: Path, limits: TimeLimits
) -> Roofline:
    """Remeasure a CPU roofline that a kernel exceeds: a vCPU's peaks vary with host load and placement.

    A GPU's do not, so it is measured once.
    """
    for _ in range(MAX_REMEASUREMENTS if device == "cpu" else 0):
        models = [(RooflineModel(roofline, profile), profile.kernels) for profile in profiles]
        if all(
            model.get_bound(kernel).efficiency <= MAX_EFFICIENCY
            for model, kernels in models
            for kernel in kernels
        ):
            break
        with contextlib.suppress(ProfilingError):  # the last one stands, and the output warns of it
            roofline = get_roofline(device, threads, logs, limits, remeasure=False, at_least=roofline)
    return roofline


def get_roofline(
    device: str,
    threads: int,
    logs: Path,
    limits: TimeLimits,
    remeasure: bool,
    at_least: Roofline | None = None,
    get_worker: Callable[[str], Worker] | None = None,
) -> Roofline:
    """Return the device's first measurement, or with `at_least`, that roofline merged with a higher one.

    The cache holds both ends of the measured range, so that one run's peaks do not become every run's.
    """
    # The host's CPU sets a GPU's launch cost.
    identity: list[object] = [
        _ROOFLINE_VERSION,
        hardware.get_device_name(device),
        hardware.get_cpu_identity(),
    ]
    if device == "cpu":
        identity += [threads, sorted(hardware.get_cpu_features()), clang.find_compiler()[1]]
    first_file = caching.get_cache_directory() / f"roofline-{device}-{caching.compute_digest(*identity)}.json"
    highest_file = first_file.with_stem(f"{first_file.stem}-highest")
    if remeasure:
        highest_file.unlink(missing_ok=True)
    file = highest_file if at_least else first_file
    if not remeasure and (cached := _read_roofline(file)):
        cached = cached.merge_peaks(at_least) if at_least else cached
        if cached != at_least:
            return cached
    _print_progress(
        f"measuring the roofline of {device}" + f" with {threads} of its threads" * (device == "cpu")
    )
    with contextlib.ExitStack() as stack:
        worker = (get_worker or _share_workers(stack, logs, limits))(device)
        reply = worker.send_request(RooflineRequest(threads))
    if reply.roofline is None:
        raise ProfilingError(f"the roofline could not be measured: {reply.reason}")
    measured = reply.roofline.merge_peaks(at_least) if at_least else reply.roofline
    if not measured.contended:  # a contended measurement is too low to cache
        write_atomically(file, msgspec.json.encode(measured))
    return measured


def _share_workers(stack: contextlib.ExitStack, logs: Path, limits: TimeLimits) -> Callable[[str], Worker]:
    """Return a function from a device to its worker, which starts on demand and ends with `stack`."""

    @functools.cache
    def get_worker(device: str) -> Worker:
        worker = Worker(Case(device=device), logs / "roofline.log", limits.timeout_s)
        return stack.enter_context(contextlib.closing(worker))

    return get_worker


def _read_roofline(file: Path) -> Roofline | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=Roofline)
    except (OSError, ValueError, msgspec.DecodeError):  # absent or damaged
        return None


def request_profile(measurement: CaseMeasurement, duration_s: float, *, detailed: bool) -> Profile:
    """Return the profile of a case that has been set up, or raise ProfilingError."""
    reply = Reply(measurement.result.status, measurement.result.reason)
    if measurement.is_running and measurement.worker:
        _print_progress(f"profiling {measurement.result.case.id}")
        reply = measurement.worker.send_request(ProfileRequest(duration_s, detailed))
    if reply.profile is None:
        raise ProfilingError(f"{reply.status}: {reply.reason}")
    return reply.profile


def _print_progress(description: str) -> None:
    sys.stderr.write(f"{description}\n")  # one write, since set-ups report from several threads
