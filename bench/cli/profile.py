"""`minigpt-bench profile`."""

import sys
from typing import Annotated

import typer

from bench.cli.options import Budget, Out, Timeout, with_axes
from bench.planning import axes
from bench.planning.availability import check_compiler, get_skip_reason
from bench.planning.axes import Axes
from bench.schema.case import Case
from bench.schema.settings import TimeLimits
from bench.storage import output_files
from bench.storage.output_directory import create_output_directory
from minigpt.errors import UsageError


@with_axes
def profile(
    selected_axes: Axes,
    out: Out = None,
    fusion: Annotated[
        bool, typer.Option("--fusion", help="Also profile the step unfused, and show what fusion did.")
    ] = False,
    remeasure: Annotated[
        bool, typer.Option("--remeasure", help="Measure the roofline again, instead of using the cached one.")
    ] = False,
    timeout: Timeout = TimeLimits.timeout_s,
    budget: Budget = TimeLimits.budget_s,
) -> None:
    """Time each kernel of one case, name its layer, and say how far it is from the hardware's limit."""
    limits, case = TimeLimits(timeout, budget), _select_single_case(selected_axes, fusion)
    check_compiler([case])
    output_directory = create_output_directory(out, "profile")

    from bench.analysis.formatting import sanitize_line
    from bench.report import profile_files, profile_summary
    from bench.runner import profiling
    from bench.runner.contention import acquire_measurement_lock
    from bench.runner.recording import warn_of_ignored_settings
    from bench.runner.source_info import describe_source

    warn_of_ignored_settings()
    commit = describe_source([case])  # before the workers read the code
    logs = output_directory / "profile-logs"  # `logs` belongs to any run in the same directory
    try:
        with acquire_measurement_lock():
            output_files.reserve_names(output_directory, [*output_files.PROFILE_NAMES, logs.name])
            case_profile = profiling.profile_case(case, logs, limits, fusion, remeasure)
    except profiling.ProfilingError as error:
        print(sanitize_line(str(error)), f"Logs: {logs}", sep="\n", file=sys.stderr)
        raise typer.Exit(1) from error
    case_profile.commit = commit
    profile_files.write_profile_files(case_profile, output_directory)
    profile_summary.print_profile_summary(case_profile)
    print(f"Tables, sources, trace and plots: {output_directory}", file=sys.stderr)


def _select_single_case(selected_axes: Axes, fusion: bool) -> Case:
    case, *others = axes.expand_axes(selected_axes)
    if others:
        raise UsageError(
            f"profile takes one value for each axis, and these make {len(others) + 1} cases; "
            "to set fused beside unfused, use --fusion"
        )
    if case.engine != "tinygrad":
        raise UsageError(f"profile reads tinygrad's kernels, so --engine {case.engine} cannot be set")
    if fusion and case.kernels != "fused":
        raise UsageError(f"--fusion shows what tinygrad fuses, so --kernels {case.kernels} cannot be set")
    if dict(case.env).get("JIT") == "0":
        raise UsageError("profile times the replayed step, so JIT=0 cannot be set")
    if reason := get_skip_reason(case):
        raise UsageError(reason)
    return case
