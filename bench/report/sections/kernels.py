"""Where the time of a step goes, from the kernel tables that runs store."""

from bench.analysis.formatting import format_integer, format_number
from bench.analysis.merging import Row
from bench.report.document import SOURCE_COLUMN, Section, build_table
from bench.schema.profile import OVERHEAD_LABEL, Profile
from bench.workloads.single_ops import OP_WORKLOADS

MAX_CASES, MAX_KERNELS, MAX_SUMMARY_LINES = 20, 5, 3


def build_kernels_section(rows: list[Row]) -> Section:
    section = Section("kernels", "Top kernels")
    profiled = [row for row in rows if row.result.profile]
    profiles = {row: row.result.profile for row in select_representative_rows(rows) if row.result.profile}
    if not profiles:
        return section
    section.notes = [
        f"The {MAX_KERNELS} slowest kernels of each case. Times are totals for a step, and a kernel that "
        "every block repeats is one row. In the HTML page a kernel's name opens its source."
        + f" {MAX_CASES} of {len(profiled):,} cases are shown."
        * (len(profiled) > MAX_CASES)
    ]
    if any(profile.timer_name == "cuda-events" for profile in profiles.values()):
        section.notes.append(
            "CUDA kernels were timed with events, which inflate them: install the cuda extra."
        )
    section.tables = [build_table([record for item in profiles.items() for record in _format_kernels(*item)])]
    section.summary_lines = [
        _describe_slowest_kernel(*item) for item in list(profiles.items())[:MAX_SUMMARY_LINES]
    ]
    return section


def select_representative_rows(rows: list[Row]) -> list[Row]:
    return sorted((row for row in rows if row.ok and row.result.profile), key=_rank_row)[:MAX_CASES]


def _rank_row(row: Row) -> tuple[bool, ...]:
    """Return a sort key that puts whole models with default settings first."""
    case = row.case
    is_narrow = case.dtype in ("fp16", "bf16") or bool(case.quantize)
    return case.workload in OP_WORKLOADS, case.kernels == "unfused", bool(case.env), is_narrow


def _describe_slowest_kernel(row: Row, profile: Profile) -> str:
    kernel = profile.aggregate_across_layers()[0]
    share = kernel.time_s / profile.total_s
    return (
        f"{row.name}: the slowest kernel, of {kernel.layer} ({kernel.phase}), takes {share:.0%} of the step."
    )


def _format_kernels(row: Row, profile: Profile) -> list[dict[str, str]]:
    def format_cost(seconds: float) -> dict[str, str]:
        return {"ms": format_number(1e3 * seconds), "share": f"{seconds / profile.total_s:.1%}"}

    records = [
        {
            "case": row.name,
            "kernel": kernel.name,
            "layer": kernel.layer,
            "phase": kernel.phase,
            "calls": format_integer(kernel.calls),
            **format_cost(kernel.time_s),
            SOURCE_COLUMN: profile.programs[kernel.program].source,
        }
        for kernel in profile.aggregate_across_layers()[:MAX_KERNELS]
    ]
    return [*records, {"case": row.name, "kernel": OVERHEAD_LABEL, **format_cost(profile.overhead_s)}]
