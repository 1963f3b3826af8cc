"""One typical step in Chrome's trace format, which ui.perfetto.dev opens."""

from typing import Any

from bench.analysis.case_profile import CaseProfile
from bench.analysis.formatting import format_commit

_STEP_TRACK, _FIRST_KERNEL_TRACK = 1, 2


def build_chrome_trace(case_profile: CaseProfile) -> dict[str, Any]:
    profile = case_profile.profile
    events = [
        _create_name_event("process_name", _STEP_TRACK, case_profile.case.id),
        _create_name_event("thread_name", _STEP_TRACK, "step"),
    ]
    free_at: list[int] = []  # for each track: slices on one may not overlap, and a GPU's kernels may
    first = min(0, *(launch.start_s for launch in profile.timeline))
    for launch in sorted(profile.timeline, key=lambda launch: launch.start_s):
        start, end = (round(1e9 * (launch.start_s - first + later)) for later in (0, launch.time_s))
        track = next((index for index, time in enumerate(free_at) if time <= start), len(free_at))
        if track == len(free_at):
            events.append(_create_name_event("thread_name", _FIRST_KERNEL_TRACK + track, "kernels"))
        free_at[track : track + 1] = [end]
        kernel = profile.kernels[launch.kernel].get_per_call_stats()
        event_args = {
            "kernel": kernel.name,
            "program": kernel.program,
            "layer": kernel.layer,
            "fused": "; ".join(kernel.fused),
            "flops": kernel.flops,
            "bytes": kernel.bytes,
            "roofline_share": case_profile.roofline_model.get_bound(kernel).efficiency,
        }
        name = f"{kernel.layer}: {kernel.kind}"
        events.append(
            _create_slice_event(name, _FIRST_KERNEL_TRACK + track, start, end)
            | {"cat": kernel.phase, "args": event_args}
        )
        in_use = {"bytes": profile.persistent_bytes + launch.live_bytes}
        events.append({"ph": "C", "name": "memory", "pid": 1, "ts": start / 1e3, "args": in_use})
    events.append(_create_slice_event("step", _STEP_TRACK, 0, max(free_at)))
    return {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        "otherData": {"commit": format_commit(case_profile.commit)},
    }


def _create_name_event(what: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": 1, "tid": track, "args": {"name": name}}


def _create_slice_event(name: str, track: int, start_ns: int, end_ns: int) -> dict[str, Any]:
    return {
        "ph": "X",
        "name": name,
        "pid": 1,
        "tid": track,
        "ts": start_ns / 1e3,
        "dur": (end_ns - start_ns) / 1e3,
    }
