"""A profile on standard output. Its length does not grow with the step's."""

import textwrap
from collections.abc import Sequence

from rich.console import Console

from bench.analysis import findings
from bench.analysis.case_profile import CaseProfile
from bench.analysis.formatting import format_commit, format_count, format_number, sanitize_line
from bench.analysis.fusion import match_fused_kernels
from bench.analysis.labels import format_case
from bench.analysis.units import format_bytes, format_duration, format_flops, format_percent
from bench.report.tables import Table, print_table
from bench.schema.profile import OVERHEAD_LABEL, HostTimes, KernelStats, Profile, sum_kernels

MAX_KERNELS, MAX_GROUPS = 15, 10
NARROW_WIDTH, PIPE_WIDTH = 100, 160  # columns
TIMER_DESCRIPTIONS = {
    "host": "the host's clock",
    "cupti": "CUPTI",
    "cuda-events": "CUDA events",
    "metal": "Metal's command buffers",
}


def print_profile_summary(case_profile: CaseProfile) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    profile = case_profile.profile
    origin = f"on {case_profile.hardware}, commit {format_commit(case_profile.commit)}"
    console.print(sanitize_line(f"{format_case(case_profile.case)} {origin}"), style="bold")
    for line in [*_summarize_step(case_profile), *findings.collect_warnings(case_profile)]:
        console.print(sanitize_line(line), soft_wrap=True)
    has_backward = any(kernel.phase == "backward" for kernel in profile.kernels)
    _print_section(console, "By kernel" + " (∂: backward)" * has_backward, *_build_kernel_rows(case_profile))
    _print_section(console, "By layer", *_build_group_rows(profile, "layer"))
    _print_section(console, "By kind of op", *_build_group_rows(profile, "kind"))
    if len({kernel.phase for kernel in profile.kernels}) > 1:
        _print_section(console, "By phase", *_build_group_rows(profile, "phase"))
    if case_profile.unfused:
        _print_section(console, "Fusion", *_build_fusion_rows(case_profile.unfused, profile))
        console.print(_summarize_fusion(case_profile.unfused, profile), soft_wrap=True)
    console.print("\nFindings", style="bold")
    step_findings = findings.collect_findings(case_profile)
    for index, finding in enumerate(step_findings, 1):
        saving = f"{format_duration(finding.saves_s)}, {format_percent(finding.saves_s / profile.total_s)}"
        console.print(sanitize_line(f"{index}. {finding.title}: up to {saving} of the step"), soft_wrap=True)
        details = textwrap.fill(
            sanitize_line(f"{finding.evidence} {finding.advice}"), console.width - 3, break_on_hyphens=False
        )
        console.print(textwrap.indent(details, "   "), soft_wrap=True)
    console.print("Savings overlap, so they do not add up." if step_findings else "Nothing stands out.")


def _summarize_step(case_profile: CaseProfile) -> list[str]:
    profile, (compute, memory) = case_profile.profile, case_profile.utilization
    lines = [
        f"{case_profile.unit.capitalize()}: {format_duration(profile.step_s)} unprofiled. "
        f"Profiled: {format_duration(profile.kernel_s)} "
        f"in {format_count(profile.launches, 'kernel')} and {format_duration(profile.overhead_s)} outside; "
        f"medians of {profile.round_count:,}, by {TIMER_DESCRIPTIONS[profile.timer_name]}.",
        f"Utilisation of the whole device: {format_percent(compute)} of its FLOP rate "
        f"({format_flops(case_profile.flops)}), {format_percent(memory)} of its bandwidth "
        f"({format_bytes(case_profile.bytes)} that must move).",
    ]
    if profile.host_times:
        lines.insert(1, _describe_host_times(profile.host_times, case_profile.verified))
    for threads, roofline in case_profile.rooflines.items():
        *caches, (_, main) = roofline.levels
        rates = ", ".join(f"{name} {format_flops(rate)}/s" for name, rate in roofline.flops.items())
        levels = "".join(f"{format_bytes(rate)}/s to {format_bytes(size)}, " for size, rate in caches)
        in_use = " (in use)" * (threads == case_profile.threads and len(case_profile.rooflines) > 1)
        lines.append(
            f"Roof of {case_profile.format_roofline_name(threads)}{in_use}: {rates}; "
            f"{levels}{format_bytes(main)}/s from memory, "
            f"or {format_bytes(roofline.read_bandwidths[-1][1])}/s reading alone; "
            f"{format_duration(roofline.launch_s)} a launch."
        )
    return lines


def _describe_host_times(times: HostTimes, is_verified: bool) -> str:
    timed = "your own call, with its TinyJit" if times.has_own_jit else "a replay plus your Python"
    return (
        f"The step is {timed}, and is {'verified' if is_verified else 'unverified'}. "
        f"Your call without a JIT: {format_duration(times.eager_s)}, of which "
        f"{format_duration(times.python_s)} in your Python, {format_duration(times.trace_s)} tracing and "
        f"{format_duration(times.schedule_s)} scheduling. "
        f"Compiling, once: {format_duration(times.compile_s)}."
    )


Rows = tuple[list[str], int, list[list[str]]]  # the headers, how many of them are over names, and the cells


def _format_time_cells(profile: Profile, calls: int, seconds: float) -> list[str]:
    return [
        f"{calls:,}" if calls else "",
        format_number(seconds * 1e3),
        format_percent(seconds / profile.total_s),
    ]


def _build_remainder_rows(profile: Profile, rest: Sequence[KernelStats], blanks: int) -> list[list[str]]:
    rows = [(f"({len(rest):,} more)", sum_kernels(rest).calls, sum_kernels(rest).time_s)] if rest else []
    rows.append((OVERHEAD_LABEL, 0, profile.overhead_s))
    return [[name, *[""] * blanks, *_format_time_cells(profile, calls, time)] for name, calls, time in rows]


def _build_kernel_rows(case_profile: CaseProfile) -> Rows:
    profile, rows = case_profile.profile, []
    kernels = profile.aggregate_across_layers()
    for kernel in kernels[:MAX_KERNELS]:
        bound = case_profile.roofline_model.get_bound(kernel)
        op = kernel.kind + " ∂" * (kernel.phase == "backward")
        half_iqr = format_percent((kernel.high_s - kernel.low_s) / 2 / (kernel.time_s or 1))
        times = _format_time_cells(profile, kernel.calls, kernel.time_s)
        rows.append(
            [kernel.name, kernel.layer, op, *times, half_iqr, format_percent(bound.efficiency), bound.bound]
        )
    headers = ["kernel", "layer", "op", "calls", "ms", "share", "±", "roof", "bound"]
    return headers, 3, rows + _build_remainder_rows(profile, kernels[MAX_KERNELS:], 2)


def _build_group_rows(profile: Profile, field: str) -> Rows:
    groups = profile.aggregate_by(lambda kernel: getattr(kernel, field))
    rows = [[name, *_format_time_cells(profile, group.calls, group.time_s)] for name, group in groups.items()]
    rest, headers = list(groups.values())[MAX_GROUPS:], [field]
    if field == "layer" and any(group.inputs for group in groups.values()):
        headers.append("inputs")
        for row, group in zip(rows, groups.values(), strict=True):
            row.insert(1, group.inputs)
    remainder = _build_remainder_rows(profile, rest, len(headers) - 1)
    return [*headers, "calls", "ms", "share"], len(headers), rows[:MAX_GROUPS] + remainder


def _build_fusion_rows(unfused: Profile, fused: Profile) -> Rows:
    changed = [fusion for fusion in match_fused_kernels(unfused, fused) if fusion.compute_saving("calls")]
    rows = [
        [
            fusion.combined_stats.name if fusion.fused else "(removed)",
            fusion.combined_stats.layer,
            fusion.ops or "(added)",
            f"{len(fusion.unfused):,} → {len(fusion.fused):,}",
            format_number(fusion.compute_saving("bytes") / 1e6),
            format_number(fusion.compute_saving("time_s") * 1e3),
        ]
        for fusion in changed[:MAX_KERNELS]
    ]
    if rest := changed[MAX_KERNELS:]:
        rows.append([f"({len(rest):,} more)"])
    return ["fused kernel", "layer", "made from", "launches", "MB saved", "ms saved"], 3, rows


def _summarize_fusion(before: Profile, after: Profile) -> str:
    moved = (format_bytes(sum_kernels(profile.kernels).bytes) for profile in (before, after))
    return (
        f"Unfused → fused: {before.launches:,} → {after.launches:,} launches, {' → '.join(moved)} touched, "
        f"{format_duration(before.kernel_s)} → {format_duration(after.kernel_s)} in kernels, "
        f"{format_duration(before.overhead_s)} → {format_duration(after.overhead_s)} outside."
    )


def _print_section(
    console: Console, title: str, headers: list[str], names: int, rows: list[list[str]]
) -> None:
    """Print a titled table whose first `names` columns are text. A narrow terminal omits the ± column."""
    if console.width < NARROW_WIDTH and "±" in headers:
        dropped = headers.index("±")
        headers, *rows = (row[:dropped] + row[dropped + 1 :] for row in [headers, *rows])
    console.print(f"\n{title}", style="bold")
    cells = [list(map(sanitize_line, row)) for row in rows]
    print_table(console, Table(headers, cells, range(names)), folds_text=True)
