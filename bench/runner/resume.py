"""Which results of an interrupted run still hold."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from bench.analysis.regression import describe_machine_mismatch
from bench.runner import source_info
from bench.runner.source import PROJECT_ROOT
from bench.schema.case import Case
from bench.schema.results import Result, Run
from bench.storage import case_files, dependencies, results_file
from minigpt.errors import UsageError


def read_finished_results(file: Path, fresh: Run, cases: Sequence[Case]) -> list[Result]:
    if not file.exists() and results_file.list_host_files(file.parent):
        raise UsageError(f"cannot resume {file.parent} without --scheduler: it was made on a cluster")
    require_resumable(file.parent, earlier := results_file.read_run(file), fresh, cases)
    return select_finished_results(earlier.results, cases)


def require_resumable(directory: Path, earlier: Run, fresh: Run, cases: Sequence[Case]) -> None:
    if difference := _describe_incompatibility(earlier, fresh, cases):
        raise UsageError(f"cannot resume {directory}: {difference}")


def select_finished_results(results: Sequence[Result], cases: Sequence[Case]) -> list[Result]:
    """Return the reusable `results`. A problem's cases are kept or dropped together."""
    done = {result.case: result for result in results if _is_final(result)}
    unfinished = {case.problem_id for case in cases if case not in done}
    return [result for case, result in done.items() if case.problem_id not in unfinished]


def _is_final(result: Result) -> bool:
    """Whatever stopped the run, such as a full disk or a shutdown, may also have failed a case."""
    cut_short = result.stopped == "interrupted" or result.status in ("failed", "timeout")
    if result.case.target and result.status == "wrong":  # its dependencies are unknown, and may be fixed
        return False
    return not cut_short


def _describe_incompatibility(earlier: Run, fresh: Run, cases: Sequence[Case]) -> str:
    if describe_machine_mismatch(earlier.machine, fresh.machine):
        return "it was made on a different machine"
    if earlier.format_version != fresh.format_version:
        return "an earlier release wrote it"
    cases_by_id = {case.id: case for case in cases}
    for result in earlier.results:
        changed_file = case_files.find_changed_file(result.case, cases_by_id.get(result.case.id, result.case))
        if changed_file := changed_file or dependencies.find_changed_dependency(result.dependencies):
            return f"{changed_file} has changed since"
    if unasked := {result.case for result in earlier.results} - set(cases):
        return f"it contains {min(case.id for case in unasked)}; pass the same flags as the original run"
    settings = fresh.settings.keys() - {"timeout_s"}  # a longer one changes no time, and lets a search end
    if changed := sorted(name for name in settings if earlier.settings.get(name) != fresh.settings[name]):
        return f"these settings differ: {', '.join(changed)}"
    code = [file for package in ("bench", "minigpt") for file in (PROJECT_ROOT / package).rglob("*.py")]
    code += source_info.get_target_files(cases)
    started = datetime.fromisoformat(earlier.datetime).timestamp()
    if edited := next((file for file in code if file.stat().st_mtime > started), None):
        return f"{edited} has changed since"
    if earlier.commit.get("content_hash") != fresh.commit["content_hash"]:
        return "the source of minigpt-bench or of the target has changed since"
    return ""
