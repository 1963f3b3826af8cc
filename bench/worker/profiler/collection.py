"""Profiles a step that was traced under `label_kernels`."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace
from tinygrad import Device, UOp

from bench.schema.profile import UNNAMED, KernelStats, Launch, Profile, Program, sum_kernels
from minigpt.errors import UsageError
from minigpt.system.caching import compute_digest
from minigpt.tinygrad_adapter import tensor_cores
from minigpt.tinygrad_adapter.buffer_usage import BufferUsage
from minigpt.tinygrad_adapter.kernel_analysis import Label
from minigpt.tinygrad_adapter.kernel_labels import get_label
from minigpt.tinygrad_adapter.launches import (
    estimate_launch_costs,
    get_applied_opts,
    get_kernel_name,
    get_kernel_source,
    get_launch_sizes,
    uses_narrow_floats,
)
from minigpt.tinygrad_adapter.provenance import NodeProvenance, OpLocation
from minigpt.tinygrad_adapter.timers import KernelInterval, KernelTimer, Recording

MIN_ROUNDS, MAX_ROUNDS = 3, 1000
MAX_BUDGET_MULTIPLIER = 10  # how far the time budget may be exceeded to reach MIN_ROUNDS
_SHORT_SECONDS = 0.02
_RECOMPUTATION_RATIO = 1.9  # a split sum does a little more than its node's work, and that is no repeat


def collect_profile(
    step: Callable[[], object], repeats: int, timer: KernelTimer, seconds: float, detailed: bool = False
) -> Profile:
    """`step` takes `repeats` of the reported steps. Plain and profiled calls alternate for `seconds`."""
    unprofiled_times: list[float] = []
    walls: list[float] = []
    timestamps: list[np.ndarray] = []  # for each round: (repeat, launch, start and end)
    began = time.perf_counter()
    while not unprofiled_times or not _has_enough_rounds(
        len(unprofiled_times), time.perf_counter() - began, seconds
    ):
        if is_short := bool(unprofiled_times) and unprofiled_times[-1] * repeats < _SHORT_SECONDS:
            step()  # the bookkeeping between rounds has cooled caches and let threads fall asleep
        started = time.perf_counter()
        step()
        unprofiled_times.append((time.perf_counter() - started) / repeats)
        recording = timer.record_step(step, warm_up=is_short)
        walls.append((recording.end - recording.start) / repeats)
        timestamps.append(_get_timestamps(recording, repeats))

    if len(launch_counts := sorted({stamp.shape[1] for stamp in timestamps})) > 1:
        raise UsageError(
            f"the step launches {launch_counts[0]} to {launch_counts[-1]} kernels from one call to the next; "
            "a profile needs the same kernels in each call"
        )
    times = np.array([np.diff(stamp)[..., 0].mean(0) for stamp in timestamps])  # (round, launch)
    busy = np.array([_compute_busy_time(stamp.reshape(-1, 2)) / repeats for stamp in timestamps])
    overhead = np.median(np.array(walls if timer.has_negligible_overhead else unprofiled_times) - busy)
    step_s, overhead_s = float(np.median(unprofiled_times)), max(0.0, float(overhead))
    profile = Profile([], {}, step_s, overhead_s, len(unprofiled_times), timer.name)

    count = times.shape[1]
    calls = [span.call for span in recording.spans[:count]]
    buffers = BufferUsage(calls)
    rows = _build_launch_rows(
        [recording.spans[index::count] for index in range(count)], buffers, profile.programs
    )
    kernel_indices = _add_kernels(profile, rows, times)
    if detailed:
        typical = timestamps[np.argsort(walls)[len(walls) // 2]]
        origin = typical[repeats // 2 - 1, :, 1].max() if repeats > 1 else 0
        launches = zip(
            kernel_indices, typical[repeats // 2] - origin, buffers.count_live_bytes(), calls, strict=True
        )
        profile.timeline = [
            Launch(kernel_index, start, end - start, live, _get_node_ids(get_label(call)))
            for kernel_index, (start, end), live, call in launches
        ]
        profile.persistent_bytes = buffers.persistent_bytes
    return profile


def _has_enough_rounds(rounds: int, spent: float, seconds: float) -> bool:
    return rounds >= MAX_ROUNDS or spent >= seconds * (1 if rounds >= MIN_ROUNDS else MAX_BUDGET_MULTIPLIER)


def _get_timestamps(recording: Recording, repeats: int) -> np.ndarray:
    if not recording.spans:
        raise UsageError("the step replays no kernel, so there is nothing to profile; is JIT=0 set?")
    pairs = np.array([(span.start, span.end) for span in recording.spans], float)
    return pairs.reshape(repeats, -1, 2) - recording.start


def _compute_busy_time(pairs: np.ndarray) -> float:
    """The time in which any kernel runs. On a GPU they may overlap."""
    starts, ends = pairs[pairs[:, 0].argsort()].T
    covered = np.maximum.accumulate(np.concatenate([starts[:1], ends[:-1]]))
    return float(np.maximum(ends - np.maximum(starts, covered), 0).sum())


def _add_kernels(profile: Profile, rows: list[KernelStats], times: np.ndarray) -> list[int]:
    """Merge per-launch `rows` into `profile.kernels`. Return each launch's kernel index."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault((row.program, row.layer, row.phase), []).append(index)
    merged = []
    for group in groups.values():
        low, median, high = map(float, np.quantile(times[:, group].sum(1), [0.25, 0.5, 0.75]))
        fused = list(dict.fromkeys(part for index in group for part in rows[index].fused))
        kernel = replace(
            sum_kernels(rows[index] for index in group), time_s=median, low_s=low, high_s=high, fused=fused
        )
        merged.append((kernel, group))
    kernel_indices = [0] * len(rows)
    for kernel_index, (kernel, group) in enumerate(sorted(merged, key=lambda pair: -pair[0].time_s)):
        profile.kernels.append(kernel)
        for index in group:
            kernel_indices[index] = kernel_index
    return kernel_indices


def _get_kernel_dtype(call: UOp, program: Program) -> str:
    if program.name.startswith("quantized_linear"):
        return "int8"
    if "vdpbf16ps" in program.source or "bfdot" in program.source:
        return "bf16"
    return "fp16" if uses_narrow_floats(call) else "fp32"


def _build_launch_rows(
    launches: list[list[KernelInterval]], buffers: BufferUsage, programs: dict[str, Program]
) -> list[KernelStats]:
    """A row for each launch, without times. Each is given as its spans in the repeats."""
    computed: Counter[NodeProvenance] = Counter()
    for label in {get_label(spans[0].call) for spans in launches}:
        computed.update(label.work)
    key_of = functools.cache(compute_digest)
    costs = [_estimate_costs(spans, get_label(spans[0].call)) for spans in launches]
    cold_bytes = buffers.count_cold_bytes([traffic for _, traffic in costs])
    rows = []
    for index, spans in enumerate(launches):
        call, key = spans[0].call, key_of(get_kernel_source(spans[0].call))
        if key not in programs:
            programs[key] = _describe_program(spans[-1])
        label, program = get_label(call), programs[key]
        site = label.locations[0] if label.locations else OpLocation("", "", "forward")
        flops, traffic = costs[index]
        repeats = _count_recomputation(label, computed)
        on_cores = any(word in program.source for word in ("WMMA", "mma.", "simdgroup_multiply"))
        why_not = (
            ""
            if on_cores
            else tensor_cores.explain_missed_tensor_cores(label.matmul, Device.default.renderer)
        )
        rows.append(
            KernelStats(
                program=key,
                name=program.name,
                layer=site.layer or UNNAMED,
                phase=site.phase,
                kind=label.kind,
                inputs=site.inputs,
                fused=list(dict.fromkeys(_describe_location(site) for site in label.locations if site.layer)),
                calls=1,
                time_s=0,
                low_s=0,
                high_s=0,
                flops=flops,
                bytes=traffic,
                footprint=min(traffic, buffers.get_footprint_bytes(index)),
                cold_bytes=cold_bytes[index],
                dtype=_get_kernel_dtype(call, program),
                tensor_cores=on_cores,
                why_no_tensor_cores=why_not,
                recomputed_fraction=repeats.total() / (sum(label.work.values()) or 1),
                recomputed_op=_describe_location(repeats.most_common(1)[0][0]) if repeats else "",
                transcendental_count=label.transcendental_count * flops / label.flops if label.flops else 0,
            )
        )
    return rows


def _describe_program(span: KernelInterval) -> Program:
    call = span.call
    sizes = get_launch_sizes(call, span.variables)
    return Program(get_kernel_name(call), get_kernel_source(call), get_applied_opts(call), *sizes)


def _estimate_costs(spans: Sequence[KernelInterval], label: Label) -> tuple[float, float]:
    """FLOPs and bytes, averaged over the values that the kernel's variables took."""
    operations, traffic, max_op_count = estimate_launch_costs(
        spans[0].call, [span.variables for span in spans]
    )
    # tinygrad's count is the lower only where lowering removed work, as when it turns a sum into a look-up.
    if label.flops is not None and label.flops < max_op_count:
        operations *= label.flops / max_op_count
    return operations, traffic


def _count_recomputation(label: Label, computed: Counter[NodeProvenance]) -> Counter[OpLocation]:
    """The kernel's part of the work that goes beyond computing each value once."""
    repeats: Counter[OpLocation] = Counter()
    for origin, count in label.work.items():
        if computed[origin] >= _RECOMPUTATION_RATIO * origin.size > 0:
            repeats[origin.location] += round(count * (1 - origin.size / computed[origin]))
    return repeats


def _describe_location(site: OpLocation) -> str:
    return f"{site.layer or UNNAMED}: {site.op}" + f" ({site.phase})" * (site.phase != "forward")


def _get_node_ids(label: Label) -> list[str]:
    return [compute_digest(origin) for origin, _ in Counter(label.work).most_common()]
