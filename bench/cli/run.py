"""`minigpt-bench run`."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bench.cli.options import (
    Label,
    Out,
    Plan,
    Scheduler,
    Suite,
    SuiteBudget,
    Timeout,
    connect_cluster,
    with_axes,
)
from bench.planning import suites
from bench.planning.availability import check_compiler, get_skip_reason
from bench.planning.axes import Axes
from bench.schema.case import Case
from bench.schema.settings import TimeLimits
from bench.storage.output_directory import create_output_directory
from minigpt.cli.exit_status import INTERRUPTED
from minigpt.errors import UsageError

if TYPE_CHECKING:
    from bench.schema.results import Run


@with_axes
def run(
    selected_axes: Axes,
    suite: Suite = None,
    out: Out = None,
    timeout: Timeout = TimeLimits.timeout_s,
    budget: SuiteBudget = None,
    label: Label = "",
    plan: Plan = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the interrupted run in --out.")
    ] = False,
    scheduler: Scheduler = None,
) -> None:
    """Verify and time cases, and write their tables and plots. A,B flags take lists; their product runs."""
    budget = suites.get_default_budget(suite, selected_axes) if budget is None else budget
    limits, cases = TimeLimits(timeout, budget), suites.select_cases(suite, selected_axes)
    if plan:
        show_plan(cases)
        return
    if resume and not (out and out.is_dir()):
        raise UsageError("--resume needs --out, with the directory of the interrupted run")
    if scheduler is not None:
        if label:
            raise UsageError("--label names one machine, so it cannot be used with --scheduler")
        raise typer.Exit(_measure_on_cluster(scheduler, cases, out, limits, resume))
    check_compiler(cases)
    raise typer.Exit(measure_and_report(cases, create_output_directory(out), limits, label, resume))


def show_plan(cases: list[Case]) -> None:
    for case in cases:
        print(case.id + (f"  (skipped: {why})" if (why := get_skip_reason(case)) else ""))


def measure_and_report(
    cases: list[Case], output_directory: Path, limits: TimeLimits, label: str, resume: bool = False
) -> int:
    """Measure `cases`, print and write the report, and return the exit status."""
    print(_summarize_plan(cases), file=sys.stderr)

    from bench.runner.recording import record_run

    recorded, interrupted = record_run(
        cases, output_directory, limits, label, resume, with_rooflines=True, on_save_error=print_run
    )
    return _report_runs([recorded], output_directory, interrupted)


def _measure_on_cluster(
    address: str, cases: list[Case], out: Path | None, limits: TimeLimits, resume: bool
) -> int:
    with connect_cluster(address) as cluster:
        from bench.cluster.recording import record_cluster_run

        output_directory = create_output_directory(out)
        print(f"{len(cases)} cases, on {len(cluster.hosts)} Dask workers.", file=sys.stderr)
        print(f"Results are stored as they arrive, for --resume --out {output_directory}", file=sys.stderr)
        runs, interrupted = record_cluster_run(cluster, cases, output_directory, limits, resume)
    return _report_runs(runs, output_directory, interrupted) if runs else INTERRUPTED


def _report_runs(runs: list["Run"], output_directory: Path, interrupted: bool) -> int:
    from bench.report.writer import write_report
    from bench.runner.recording import get_exit_status

    print_run(*runs)
    write_report(runs, output_directory)
    if interrupted:
        print(
            f"Interrupted. To go on, repeat `run` with --resume --out {output_directory}",
            file=sys.stderr,
        )
        return INTERRUPTED
    print(f"Results and report: {output_directory}", file=sys.stderr)
    return get_exit_status(*runs)


def print_run(*runs: "Run") -> None:
    from bench.report import run_summary  # slow to import

    run_summary.print_run_summary(*runs)


def _summarize_plan(cases: list[Case]) -> str:
    runnable = [case for case in cases if not get_skip_reason(case)]
    counts = ", ".join(
        f"{work} ({count})" for work, count in Counter(case.problem_id for case in runnable).items()
    )
    lines = [
        f"{len(runnable)} to run, {len(cases) - len(runnable)} to skip" + (f": {counts}." if counts else ".")
    ]
    if searches := sum(case.uses_beam_search for case in runnable):
        lines.append(f"{searches} with a BEAM search, which takes minutes for a whole model the first time.")
    return "\n".join(lines)
