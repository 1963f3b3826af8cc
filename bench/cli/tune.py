"""`minigpt-bench tune`."""

import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bench.cli.options import Out, Timeout, with_axes
from bench.planning import axes
from bench.planning.availability import check_compiler, get_skip_reason
from bench.planning.axes import Axes
from bench.schema.case import Case
from bench.schema.settings import Thresholds, TimeLimits
from bench.storage import output_files, paths, schedules_file
from bench.storage.output_directory import create_output_directory
from minigpt.cli.exit_status import FAILED
from minigpt.errors import UsageError


@with_axes
def tune(
    selected_axes: Axes,
    search_budget: Annotated[float, typer.Option(metavar="S", help="Seconds to search for.")] = 30,
    out: Out = None,
    timeout: Timeout = TimeLimits.timeout_s,
) -> None:
    """Search for faster schedules of one case's kernels. With --beam, show what BEAM does to each instead."""
    if not 0 < search_budget < math.inf:
        raise UsageError(f"--search-budget takes a positive number of seconds; not {search_budget:g}")
    limits, case = TimeLimits(timeout), _select_single_case(selected_axes)
    check_compiler([case])
    files = [Path(paths.resolve_path(case.schedules))] if case.schedules else []
    if out and (out / schedules_file.FILE_NAME).exists():
        files.append(out / schedules_file.FILE_NAME)
    earlier = {entry.key: entry for file in files for entry in schedules_file.read_schedules(file)}
    output_directory = create_output_directory(out, "tune")
    output_files.reserve_names(
        output_directory, [*output_files.TUNING_NAMES, *output_files.PAIRED_NAMES, "tune-logs"]
    )

    from bench.analysis.formatting import sanitize_line
    from bench.gate.tuning import StepTuner
    from bench.report import tuning_summary
    from bench.runner.profiling import ProfilingError

    tuner = StepTuner(replace(case, beam=0, schedules=""), output_directory, limits, Thresholds())
    try:
        tuning = (
            tuner.audit_beam(case.beam)
            if case.beam
            else tuner.tune_schedules([*earlier.values()], search_budget)
        )
    except ProfilingError as error:
        print(sanitize_line(str(error)), file=sys.stderr)
        raise typer.Exit(FAILED) from error
    tuning_summary.write_tuning_files(tuning, output_directory)
    tuning_summary.print_tuning_summary(tuning)
    if tuning.schedules_file:
        print(f"Use them with --schedules {tuning.schedules_file}, or with bench.load_schedules.")
    elif tuning.comparison and not case.beam:
        print("No schedules were saved.")
    if tuning.has_wrong_outputs:
        raise typer.Exit(FAILED)


def _select_single_case(selected_axes: Axes) -> Case:
    case, *others = axes.expand_axes(selected_axes)
    if others:
        raise UsageError(f"tune takes one value for each axis, and these make {len(others) + 1} cases")
    if case.engine != "tinygrad" or case.kernels == "tuned":
        raise UsageError("tune reschedules tinygrad's own kernels, so it needs --kernels fused or unfused")
    if reason := get_skip_reason(case):
        raise UsageError(reason)
    return case
