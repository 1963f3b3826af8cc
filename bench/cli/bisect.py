"""`minigpt-bench bisect`."""

from typing import Annotated

import typer

from bench.cli.compare import print_comparison
from bench.cli.options import Budget, Out, Suite, Threshold, Timeout, with_axes
from bench.planning import suites
from bench.planning.availability import check_compiler, select_judged_cases
from bench.planning.axes import Axes
from bench.schema.settings import Thresholds, TimeLimits
from bench.storage import output_files
from bench.storage.output_directory import create_output_directory
from minigpt.cli.exit_status import BAD_USAGE


@with_axes
def bisect(
    selected_axes: Axes,
    good: Annotated[str, typer.Argument(metavar="GOOD", help="A commit that is fast.")],
    bad: Annotated[str, typer.Argument(metavar="[BAD]", help="A later one that is slower.")] = "HEAD",
    threshold: Threshold = None,
    suite: Suite = None,
    out: Out = None,
    timeout: Timeout = TimeLimits.timeout_s,
    budget: Budget = TimeLimits.budget_s,
) -> None:
    """Find the commit that made a case slower, and show its layer and its kernels' diff."""
    thresholds, limits = Thresholds.parse(threshold or ()), TimeLimits(timeout, budget)
    selected = suites.select_cases(suite, selected_axes)
    cases = select_judged_cases(selected, is_suite=suites.uses_suite(suite, selected_axes))
    thresholds.require_matches([case.id for case in cases])
    check_compiler(cases)

    from bench.analysis.formatting import sanitize_line
    from bench.gate.bisection import Bisector, list_commits
    from bench.report import regression_summary
    from bench.runner.paired import PairedRunner

    commits = list_commits(good, bad, cases)
    output_directory = create_output_directory(out, "bisect")
    output_files.reserve_names(output_directory, [regression_summary.FILE_NAME])
    suspects, comparison = Bisector(cases, PairedRunner(output_directory, limits, thresholds)).find_commit(
        commits
    )
    print_comparison(comparison, output_directory)
    if not suspects:
        print(sanitize_line(f"No case is slower at {bad} than at {good}, so there is no commit to find."))
        raise typer.Exit(BAD_USAGE)
    title = "The first slower commit" + (" is one of these; only the last runs" if len(suspects) > 1 else "")
    print(f"\n{title}:", *(f"  {sanitize_line(line)}" for line in suspects), sep="\n")
