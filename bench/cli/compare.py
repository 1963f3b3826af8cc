"""`minigpt-bench compare`."""

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bench.cli.options import (
    Accept,
    Label,
    Plan,
    Scheduler,
    Suite,
    SuiteBudget,
    Threshold,
    Timeout,
    connect_cluster,
    with_axes,
)
from bench.cli.run import measure_and_report, show_plan
from bench.planning import suites
from bench.planning.availability import check_compiler, get_unsupported_reason, select_judged_cases
from bench.planning.axes import Axes
from bench.schema.case import Case
from bench.schema.settings import Thresholds, TimeLimits
from bench.storage import output_files
from bench.storage.output_directory import create_output_directory
from bench.storage.paths import to_public_path
from minigpt.cli.exit_status import INTERRUPTED
from minigpt.errors import UsageError

if TYPE_CHECKING:
    from bench.analysis.regression import RunComparison
    from bench.gate.check import BaselineCheck

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Where comparison.md and any results go.")]


@with_axes
def compare(
    selected_axes: Axes,
    runs: Annotated[
        list[Path] | None, typer.Argument(metavar="[BASE NEW]", help="Two run directories or results files.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="GIT_REF", help="Time that commit and the working tree in alternation."),
    ] = None,
    tinygrad: Annotated[
        str | None,
        typer.Option(metavar="BASE,NEW", help="Time two tinygrads, each a version or a directory."),
    ] = None,
    baseline: Annotated[
        bool, typer.Option("--baseline", help="Run, report, and compare with the baselines in .benchmarks.")
    ] = False,
    save: Annotated[
        bool, typer.Option("--save", help="With --baseline: save the cases that are new or faster.")
    ] = False,
    accept: Accept = False,
    threshold: Threshold = None,
    suite: Suite = None,
    out: Out = None,
    timeout: Timeout = TimeLimits.timeout_s,
    budget: SuiteBudget = None,
    label: Label = "",
    plan: Plan = False,
    scheduler: Scheduler = None,
) -> None:
    """Say whether a change made any case slower, and in which kernel."""
    budget = suites.get_default_budget(suite, selected_axes) if budget is None else budget
    thresholds, limits = Thresholds.parse(threshold or ()), TimeLimits(timeout, budget)
    mode_count = sum((bool(runs), against is not None, tinygrad is not None, baseline))
    if mode_count != 1 or (runs and len(runs) != 2):
        raise UsageError("compare takes one of: BASE NEW, --against GIT_REF, --tinygrad BASE,NEW, --baseline")
    if scheduler is not None and against is None:
        raise UsageError("--scheduler goes with --against")
    if (save or accept) and not baseline:
        raise UsageError("--save and --accept go with --baseline")
    if runs:
        if selected_axes or suite or plan:
            raise UsageError("two stored runs are compared whole; axes go with --against or --baseline")
        raise typer.Exit(_compare_stored_runs(runs[0], runs[1], thresholds, out))
    cases, is_suite = suites.select_cases(suite, selected_axes), suites.uses_suite(suite, selected_axes)
    if plan:
        show_plan(cases)
        return
    thresholds.require_matches([case.id for case in cases])
    check_compiler(cases)
    if baseline:
        from bench.gate.check import BaselineCheck

        check = BaselineCheck.load(limits, thresholds, saves=save or accept, accepts=accept)
        raise typer.Exit(_compare_with_baselines(check, cases, out, label, is_suite=is_suite))

    from bench.gate import comparison
    from bench.runner.paired import PairedRunner

    def create_runner() -> PairedRunner:
        return PairedRunner(create_output_directory(out, "compare"), limits, thresholds)

    if scheduler is not None and against is not None:
        with connect_cluster(scheduler) as cluster:
            from bench.cluster.recording import compare_on_cluster

            cases = [
                x for x in cases if not (cluster.get_skip_reason if is_suite else get_unsupported_reason)(x)
            ]
            measure = functools.partial(compare_on_cluster, cluster)
            outcome = comparison.compare_with_commit(against, cases, create_runner, label, measure)
    elif against is not None:
        cases = select_judged_cases(cases, is_suite=is_suite)
        outcome = comparison.compare_with_commit(against, cases, create_runner, label)
    else:
        cases = select_judged_cases(cases, is_suite=is_suite)
        cases = [x for x in cases if x.engine == "tinygrad" and not (is_suite and x.kernels == "tuned")]
        outcome = comparison.compare_tinygrads(tinygrad or "", cases, create_runner, label)
    status = print_comparison(outcome.comparison, outcome.output_directory)
    raise typer.Exit(INTERRUPTED if outcome.is_interrupted else status)


def print_comparison(comparison: "RunComparison", output_directory: Path | None) -> int:
    from bench.report import regression_summary

    print(regression_summary.render_text(comparison), flush=True)
    if output_directory:
        print(
            f"Summary for a pull request: {regression_summary.write_summary(comparison, output_directory)}",
            file=sys.stderr,
        )
    return comparison.exit_status


def _compare_stored_runs(base: Path, new: Path, thresholds: Thresholds, out: Path | None) -> int:
    from bench.analysis import regression
    from bench.report import regression_summary
    from bench.storage import results_file

    base_run, new_run = results_file.read_run(base), results_file.read_run(new)
    thresholds.require_matches([result.case.id for result in new_run.results])
    comparison = regression.compare_runs([base_run], new_run, thresholds, to_public_path(str(base)))
    tinygrad_hashes = {run.settings.get("tinygrad_hash") for run in (base_run, new_run)} - {None}
    comparison.lists_kernels = len(tinygrad_hashes) > 1
    if out:
        output_files.reserve_names(create_output_directory(out), [regression_summary.FILE_NAME])
    return print_comparison(comparison, out)


def _compare_with_baselines(
    check: "BaselineCheck", cases: list[Case], out: Path | None, label: str, *, is_suite: bool
) -> int:
    from bench.storage import results_file

    output_directory = create_output_directory(out)
    if measure_and_report(cases, output_directory, check.limits, label) == INTERRUPTED:
        return INTERRUPTED
    run = results_file.read_run(output_directory)
    judged = select_judged_cases(cases, is_suite=is_suite, baseline_ids=check.baselines.find_timed())
    run.results = [result for result in run.results if result.case in judged]
    comparison = check.compare_run(run, output_directory)
    if check.baselines.unavailable_reason and not check.failures:
        print(f"\nNothing to compare with: {check.baselines.unavailable_reason}.")
    else:
        print()
        print_comparison(comparison, output_directory)
    if check.saves:
        print(check.save_baseline())
    return check.exit_status
