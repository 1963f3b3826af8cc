"""The one comparison, behind `minigpt-bench compare`, `nox -s bench` and `pytest --benchmark-compare`."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bench.analysis import attribution
from bench.analysis.attribution import SlowdownAttribution
from bench.analysis.differences import (
    describe_changed_counts,
    describe_changed_settings,
    describe_differences,
)
from bench.analysis.estimates import SLOWER
from bench.analysis.formatting import format_commit
from bench.analysis.outputs import describe_output_change, is_identical
from bench.analysis.verdict import INCONCLUSIVE, SAME, ChangeEstimate, classify_change
from bench.schema.case import Case
from bench.schema.results import Result, Run
from bench.schema.settings import Thresholds
from bench.storage.case_files import find_changed_file, get_public_id
from minigpt.errors import UsageError

NEW, MISSING, BROKEN, CHANGED, UNJUDGED = "new", "missing", "broken", "changed output", "not judged"
_EXIT_STATUSES = {SLOWER: 1, BROKEN: 1, CHANGED: 1, INCONCLUSIVE: 2, UNJUDGED: 2}


@dataclass
class CaseComparison:
    case_id: str
    verdict: str
    base: Result | None
    new: Result | None
    note: str = ""
    change: ChangeEstimate | None = None  # in time, if both sides were timed
    threshold: float = 0
    is_identical: bool = False
    changes: list[str] = field(default_factory=list)  # in what is counted, not timed
    settings: list[str] = field(default_factory=list)  # versions and settings that differ
    attribution: SlowdownAttribution | None = None

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUSES.get(self.verdict, 0)


@dataclass
class RunComparison:
    cases: list[CaseComparison]
    threshold: float  # the default one
    against: str  # names the old side
    base_commits: list[str]  # each case has its own baseline
    new_commit: str
    lists_kernels: bool = False  # whether summaries give every case's kernel times, whatever its verdict

    @property
    def has_compared_case(self) -> bool:
        return any(case.change or case.is_identical for case in self.cases)

    @property
    def exit_status(self) -> int:
        statuses = {case.exit_status for case in self.cases}
        return 1 if 1 in statuses else 2 if 2 in statuses or not self.has_compared_case else 0


def select_latest_results(runs: Sequence[Run], cases: Iterable[Case] = ()) -> dict[str, tuple[Result, Run]]:
    """For each case id, its last timing, or else its last result. Runs come oldest first.

    For an id among `cases`, a result with that case's model and text takes precedence.
    """
    cases_by_id = {get_public_id(case): case for case in cases}

    def rank_result(result: Result) -> tuple[bool, bool]:
        current = cases_by_id.get(get_public_id(result.case), result.case)
        return not find_changed_file(result.case, current), result.status == "ok"

    latest: dict[str, tuple[Result, Run]] = {}
    for run in runs:
        for result in run.results:
            case_id = get_public_id(result.case)
            if case_id not in latest or rank_result(result) >= rank_result(latest[case_id][0]):
                latest[case_id] = result, run
    return latest


def compare_runs(
    bases: Sequence[Run], new: Run, thresholds: Thresholds, against: str, case_count: int = 0
) -> RunComparison:
    """`case_count` cases share the false alarms: by default, those of `new` that were timed on both sides."""
    for base in bases:
        if difference := describe_machine_mismatch(base.machine, new.machine):
            raise UsageError(f"cannot compare runs from different machines: {difference}")
    known = select_latest_results(bases, (result.case for result in new.results))
    measured = {get_public_id(result.case): result for result in new.results}
    case_count = case_count or sum(
        case_id in known and _needs_statistics(known[case_id][0], result)
        for case_id, result in measured.items()
    )
    comparisons, base_commits = [], list[str]()
    for case_id in measured | known:
        before, run = known.get(case_id, (None, None))
        threshold = thresholds.get_threshold(case_id)
        if comparison := _compare_case(case_id, before, measured.get(case_id), threshold, case_count):
            if run and comparison.new:
                comparison.settings = describe_changed_settings(run, new)
                base_commits.append(format_commit(run.commit))
            comparisons.append(comparison)
    return RunComparison(
        comparisons, thresholds.default, against, [*dict.fromkeys(base_commits)], format_commit(new.commit)
    )


def _needs_statistics(base: Result, new: Result) -> bool:
    return base.status == new.status == "ok" and not is_identical(base, new)


def _compare_case(
    case_id: str, base: Result | None, new: Result | None, threshold: float, case_count: int
) -> CaseComparison | None:
    """Compare one case's results. Return None if it was selected on neither side."""
    create = functools.partial(CaseComparison, case_id, base=base, new=new, threshold=threshold)
    was_correct = base is not None and base.is_correct
    if new is None:
        return create(MISSING) if was_correct else None
    if new.status == "skipped":
        is_never_run = base is not None and (base.status, base.reason) == (new.status, new.reason)
        return None if is_never_run else create(UNJUDGED, note=f"skipped: {new.reason}")
    if new.broken:
        return create(BROKEN, note=f"{'was ok, now ' if was_correct else ''}{new.status}: {new.reason}")
    if base is None:
        return create(NEW)
    if not was_correct:
        return create(
            UNJUDGED, note=f"the old side is {base.status}: {base.reason}" if base.broken else base.reason
        )
    if changed_file := find_changed_file(base.case, new.case):
        return create(NEW, note=f"the content of {changed_file} differs from the old side's")
    if is_identical(base, new):
        return create(SAME, is_identical=True)
    if not _needs_statistics(base, new):
        return create(UNJUDGED, note="the programs differ, and one side was not timed")
    return _classify_times(create(SAME, changes=describe_changed_counts(base, new)), base, new, case_count)


def _classify_times(comparison: CaseComparison, base: Result, new: Result, case_count: int) -> CaseComparison:
    comparison.change = change = classify_change(base, new, comparison.threshold, case_count)
    comparison.verdict = change.verdict
    if change.verdict == SLOWER and base.profile and new.profile:
        new_s = base.median_time_s * change.ratio.value
        comparison.attribution = attribution.attribute_slowdown(
            base.profile, new.profile, base.median_time_s, new_s
        )
    if output_change := describe_output_change(base, new):
        comparison.verdict, comparison.note = CHANGED, output_change
    elif change.verdict == INCONCLUSIVE:
        comparison.note = "the interval is not within the threshold, and the change is not surely beyond it"
    elif change.verdict == SLOWER and new.case.engine == "tinygrad" and not comparison.attribution:
        comparison.note = "no kernel can be named, since a side has no profile; its log says why"
    elif base.outputs is None and base.fingerprint:
        comparison.note = (
            "outputs were not compared, since they differ between runs of the old side; seed the inputs"
        )
    return comparison


def describe_machine_mismatch(base: dict, new: dict) -> str | None:
    """Return the differences between two machines, or None if their timings are comparable."""
    if base.get("fingerprint") == new.get("fingerprint"):
        return None
    keys = ("cpu", "cores", "system", "devices")
    lines = describe_differences(*({key: side.get(key) for key in keys} for side in (base, new)))
    return "; ".join(lines) or "their processors are different models under one name"
