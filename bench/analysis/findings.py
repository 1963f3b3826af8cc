"""Optimization opportunities in a step, ranked by the maximum time that each could save."""

from collections.abc import Iterator
from typing import NamedTuple

from bench.analysis.case_profile import CaseProfile
from bench.analysis.formatting import format_count
from bench.analysis.units import format_bytes, format_duration, format_flops, format_percent
from bench.schema.profile import KernelStats, Profile, sum_kernels, wildcard_layer_index

MAX_FINDINGS, MAX_FINDINGS_PER_KIND = 6, 2
MIN_SAVING_FRACTION = 0.02  # of the step
LAUNCH_BOUND_FRACTION = 0.2  # of the step
LOW_EFFICIENCY = 0.4  # of a kernel's roofline bound
# An upper bound on one exp or log: about 30 vector instructions, each as long as a 2-FLOP multiply-add.
TRANSCENDENTAL_FLOPS = 64
MAX_PLAUSIBLE_EFFICIENCY = 1.15
MAX_TOTAL_TIME_ERROR = 0.05


class Finding(NamedTuple):
    saves_s: float  # at most; findings overlap, so these do not add up
    title: str
    evidence: str
    advice: str


def collect_findings(case_profile: CaseProfile) -> list[Finding]:
    findings: list[Finding] = []
    for kind in (
        _find_python_time,
        _find_launch_overhead,
        _find_single_threading,
        _find_missed_tensor_cores,
        _find_recomputation,
        _find_inefficient_kernels,
    ):
        findings += sorted(kind(case_profile), reverse=True)[:MAX_FINDINGS_PER_KIND]
    worthwhile = (
        finding
        for finding in findings
        if finding.saves_s >= MIN_SAVING_FRACTION * case_profile.profile.total_s
    )
    return sorted(worthwhile, reverse=True)[:MAX_FINDINGS]


def collect_warnings(case_profile: CaseProfile) -> Iterator[str]:
    """Yield a warning for each condition that makes the profile less reliable."""
    profile = case_profile.profile
    if not case_profile.verified:
        yield (
            "Unverified: the seed does not determine the step, it has no output and no state, "
            "or its replay freezes state that it keeps in Python."
        )
    if profile.timer_name == "cuda-events":
        yield (
            "These kernel times come from CUDA events and are inflated, the more so for short kernels. "
            'For true ones, install CUPTI: pip install -e ".[cuda]"'
        )
    if abs(profile.total_s / profile.step_s - 1) > MAX_TOTAL_TIME_ERROR:
        cause = "the machine may be busy; try a larger --budget"
        if profile.timer_name != "host":
            cause = "kernels overlap on a GPU, and run slower when timed one by one"
        yield f"The rows add up to {profile.total_s / profile.step_s:.0%} of the unprofiled step: {cause}."
    yield from collect_roofline_warnings(case_profile)


def collect_roofline_warnings(case_profile: CaseProfile) -> Iterator[str]:
    if any(roofline.contended for roofline in case_profile.rooflines.values()):
        yield "The roofline was measured on a busy machine, so it may be too low; use profile --remeasure."
    if above := [
        kernel
        for kernel in case_profile.profile.kernels
        if case_profile.roofline_model.get_bound(kernel).efficiency > MAX_PLAUSIBLE_EFFICIENCY
    ]:
        yield (
            f"Above the roof: {format_count(len(above), 'kernel')} of {case_profile.case.id}, "
            f"such as {above[0].name}. "
            "If the machine was busy when the roofline was measured, use profile --remeasure."
        )


def _can_use_tuned(case_profile: CaseProfile) -> bool:
    return (
        not case_profile.case.target
        and case_profile.case.kernels != "tuned"
        and case_profile.case.device == "cpu"
    )


def _get_python_time(profile: Profile) -> float:
    """Return the part of the outside row that is a target's own Python."""
    python_s = profile.host_times.python_s if profile.host_times else 0
    # Far more than the outside row is inside the user's own TinyJit, and no replay runs it.
    return min(python_s, profile.overhead_s) if python_s < 2 * profile.overhead_s else 0


def _find_python_time(case_profile: CaseProfile) -> Iterator[Finding]:
    if python_s := _get_python_time(case_profile.profile):
        yield Finding(
            python_s,
            "Your Python takes much of the step",
            f"{format_duration(python_s)} of each call is in your own code, outside tinygrad.",
            "Move it to the set-up, or express it in Tensor operations; cProfile names the function.",
        )


def _find_launch_overhead(case_profile: CaseProfile) -> Iterator[Finding]:
    profile = case_profile.profile
    tiny = [
        kernel
        for kernel in profile.kernels
        if case_profile.roofline_model.get_bound(kernel).bound == "launch"
    ]
    overhead_s = profile.overhead_s - _get_python_time(profile)
    lost = overhead_s + sum(
        kernel.time_s - case_profile.roofline_model.get_bound(kernel).min_time_s for kernel in tiny
    )
    if lost >= LAUNCH_BOUND_FRACTION * profile.total_s:
        yield Finding(
            lost,
            "Launches take much of the step",
            f"{format_percent(overhead_s / profile.total_s)} of it is outside kernels, "
            f"{format_duration(overhead_s / profile.launches)} for each of "
            f"{profile.launches:,} launches; "
            f"{sum(kernel.calls for kernel in tiny):,} kernels take under twice the cost of a launch.",
            "Do more in each launch: a larger batch, or fewer realize() and contiguous() calls."
            + " --kernels tuned launches the whole step at once." * _can_use_tuned(case_profile),
        )


def _find_single_threading(case_profile: CaseProfile) -> Iterator[Finding]:
    if case_profile.threads > 1 or case_profile.cores == 1:
        return
    saved = 0.0
    for kernel in case_profile.profile.kernels:
        if (alone := case_profile.roofline_model.get_bound(kernel)).bound != "launch" and alone.min_time_s:
            saved += kernel.time_s * max(
                0, 1 - case_profile.device_roofline_model.get_bound(kernel).min_time_s / alone.min_time_s
            )
    one, every = (
        format_flops(case_profile.rooflines[count].flops["fp32"]) for count in (1, case_profile.cores)
    )
    advice = "Stock tinygrad runs CPU kernels on one thread; "
    advice += (
        "--kernels tuned uses every core."
        if _can_use_tuned(case_profile)
        else "try a GPU, or a process for each core."
    )
    yield Finding(
        saved,
        f"One CPU thread of {case_profile.cores} is in use",
        f"One peaks at {one}/s, and all at {every}/s.",
        "Raise --threads." if case_profile.case.kernels == "tuned" else advice,
    )


def _find_missed_tensor_cores(case_profile: CaseProfile) -> Iterator[Finding]:
    roofline = case_profile.roofline_model.roofline
    for reason, group in case_profile.profile.group_kernels(
        lambda kernel: kernel.why_no_tensor_cores
    ).items():
        if reason:
            min_time_s = sum(
                max(k.flops / roofline.flops["fp16"], case_profile.roofline_model.get_bound(k).memory_s)
                for k in group
            )
            missed = sum_kernels(group)
            yield Finding(
                missed.time_s - min_time_s,
                f"Tensor cores are missed by {format_count(missed.calls, 'matmul')}",
                f"The slowest is {_describe_kernel(group[0])}. Together they reach "
                f"{format_flops(missed.flops / missed.time_s)}/s; tensor cores reach "
                f"{format_flops(roofline.flops['fp16'])}/s in FP16.",
                f"Why: {reason}.",
            )


def _find_recomputation(case_profile: CaseProfile) -> Iterator[Finding]:
    def estimate_saving(kernel: KernelStats) -> float:
        return kernel.recomputed_fraction * max(
            0, kernel.time_s - case_profile.roofline_model.get_bound(kernel).memory_s
        )

    def describe_recomputed_op(kernel: KernelStats) -> str:
        layer, _, op = kernel.recomputed_op.rpartition(": ")
        return f"{op} in {wildcard_layer_index(layer)}" if op else ""

    for repeated, group in case_profile.profile.group_kernels(describe_recomputed_op).items():
        if repeated:
            worst = max(group, key=estimate_saving)
            yield Finding(
                sum(map(estimate_saving, group)),
                f"{repeated} is computed more than once",
                f"It is fused into {format_count(sum_kernels(group).calls, 'kernel')}. "
                f"In {_describe_kernel(worst)}, "
                f"{format_percent(worst.recomputed_fraction)} of the arithmetic repeats other work.",
                "Store its result once, with contiguous(), or its gradient, with contiguous_backward().",
            )


def _find_inefficient_kernels(case_profile: CaseProfile) -> Iterator[Finding]:
    for kernel in case_profile.profile.aggregate_across_layers():
        bound = case_profile.roofline_model.get_bound(kernel)
        transcendental_s = (
            TRANSCENDENTAL_FLOPS
            * kernel.transcendental_count
            / case_profile.roofline_model.roofline.flops["fp32"]
        )
        min_time_s = max(bound.compute_s + transcendental_s, bound.memory_s)
        if bound.bound != "launch" and min_time_s < LOW_EFFICIENCY * kernel.time_s:
            reached = format_flops(kernel.flops / kernel.time_s)
            if bound.bound == "memory":
                reached = format_bytes(kernel.bytes / kernel.time_s)
            advice = "Read its source in sources.txt."
            if case_profile.case.kernels != "tuned" and not case_profile.case.uses_beam_search:
                advice = "Search for a better schedule with `minigpt-bench tune`"
                advice += ", or use --kernels tuned." if _can_use_tuned(case_profile) else "."
            yield Finding(
                kernel.time_s - bound.min_time_s,
                f"{_describe_kernel(kernel)} is far below its roof",
                f"It reaches {reached}/s, {format_percent(bound.efficiency)} of its {bound.bound} roof, "
                f"in {format_count(kernel.calls, 'call')}.",
                advice,
            )


def _describe_kernel(kernel: KernelStats) -> str:
    return f"{kernel.name} ({kernel.layer}, {kernel.phase} {kernel.kind})"
