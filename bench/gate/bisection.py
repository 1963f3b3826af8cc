"""Finds the commit that made a case slower, by paired comparisons of temporary copies of commits."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bench.analysis.estimates import SLOWER
from bench.analysis.formatting import sanitize_line
from bench.analysis.regression import CaseComparison, RunComparison
from bench.analysis.verdict import INCONCLUSIVE
from bench.gate.comparison import compare_sides, start_runs
from bench.runner import git
from bench.runner.checkout import Commit
from bench.runner.paired import PairedCase, PairedRunner
from bench.schema.case import Case
from bench.schema.settings import Thresholds
from bench.storage.output_directory import create_output_directory
from minigpt.errors import UsageError


class Bisection(NamedTuple):
    suspects: list[
        str
    ]  # a line for each commit: one, unless its parents do not run; none if BAD is not slower
    comparison: RunComparison  # of the last good commit and the first slower one, or of GOOD and BAD


def narrow_range(count: int, is_slower: Callable[[int], bool | None]) -> tuple[int, int]:
    """Return the indices of the last good commit and the first slower one. The ends are known to be such.

    `is_slower` returns None for a commit that does not run.
    """
    good, bad = 0, count - 1
    skipped: set[int] = set()
    while candidates := [index for index in range(good + 1, bad) if index not in skipped]:
        middle = min(candidates, key=lambda index: abs(2 * index - good - bad))
        match is_slower(middle):
            case None:
                skipped.add(middle)
            case True:
                bad = middle
            case False:
                good = middle
    return good, bad


@dataclass
class Bisector:
    cases: Sequence[Case]
    runner: PairedRunner

    def find_commit(self, commits: Sequence[Commit]) -> Bisection:
        overall = self._compare_commits(commits[0], commits[-1], self.cases, self.runner.thresholds)
        slower = [x for x in overall.cases if x.change and x.change.verdict == SLOWER]
        if not slower:
            return Bisection([], overall)
        worst = max(slower, key=_get_ratio)
        cases = [case for case in self.cases if case.id == worst.case_id]
        # Halfway, where each commit is farthest from the boundary and so takes the fewest pairs.
        halfway = _get_ratio(worst) ** 0.5

        def is_slower(index: int) -> bool | None:
            (result,) = self._compare_commits(
                commits[0], commits[index], cases, Thresholds(halfway - 1)
            ).cases
            verdict = None
            if result.change:
                is_beyond = result.change.verdict == INCONCLUSIVE and _get_ratio(result) > halfway
                verdict = result.change.verdict == SLOWER or is_beyond
            elif result.is_identical:
                verdict = False
            outcome = {True: "slower", False: "good", None: f"skipped ({result.note})"}[verdict]
            print(sanitize_line(f"{_describe_commit(commits[index])}: {outcome}"), file=sys.stderr)
            return verdict

        good, bad = narrow_range(len(commits), is_slower)
        final = overall
        if (good, bad) != (0, len(commits) - 1):
            final = self._compare_commits(commits[good], commits[bad], cases, Thresholds(halfway - 1))
        return Bisection([_describe_commit(commit) for commit in commits[good + 1 : bad + 1]], final)

    def _compare_commits(
        self, old: Commit, new: Commit, cases: Sequence[Case], thresholds: Thresholds
    ) -> RunComparison:
        directory = create_output_directory(self.runner.output_directory / f"{old.id[:7]}-{new.id[:7]}")
        runner = replace(self.runner, output_directory=directory, thresholds=thresholds)
        with contextlib.ExitStack() as stack:
            old_copy, new_copy = (stack.enter_context(commit.check_out()) for commit in (old, new))
            paired = [
                PairedCase(case, old_copy.relocate_case(case), new_copy.relocate_case(case)) for case in cases
            ]
            base_run, new_run = start_runs(paired, runner)
            base_run.commit, new_run.commit = ({"id": commit.id, "dirty": False} for commit in (old, new))
            comparison, _, is_interrupted = compare_sides(paired, runner, base_run, new_run, old.id[:10])
        if is_interrupted:
            raise KeyboardInterrupt
        return comparison


def _get_ratio(comparison: CaseComparison) -> float:
    assert comparison.change
    return comparison.change.ratio.value


def list_commits(good_ref: str, bad_ref: str, cases: Sequence[Case]) -> list[Commit]:
    """Follow first parents, so that a merged branch counts as one commit."""
    good, bad = (Commit.from_ref(ref, cases) for ref in (good_ref, bad_ref))
    if good == bad or git.query_git(good.repository, "merge-base", "--is-ancestor", good.id, bad.id) is None:
        raise UsageError(f"GOOD, {good.id[:10]}, must be an ancestor of BAD, {bad.id[:10]}")
    listing = git.run_git(good.repository, "rev-list", "--reverse", "--first-parent", f"{good.id}..{bad.id}")
    return [good, *(Commit(good.repository, commit_id) for commit_id in listing.split())]


def _describe_commit(commit: Commit) -> str:
    return (
        f"{commit.id[:10]} {git.run_git(commit.repository, 'show', '--no-patch', '--format=%s', commit.id)}"
    )
