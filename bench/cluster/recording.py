"""Whole runs and comparisons on a cluster. Each kind of host gets a results file of its own."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from msgspec.structs import replace

from bench.analysis.labels import format_problem
from bench.analysis.merging import group_by
from bench.analysis.regression import compare_runs
from bench.cluster import host, transport
from bench.cluster.connection import Cluster, Task
from bench.gate.comparison import PairedComparison
from bench.runner import machine_info, resume
from bench.runner.paired import SIDES, PairedCase, PairedRunner
from bench.runner.progress import show_progress
from bench.runner.source import Variant, get_working_source
from bench.schema.case import Case
from bench.schema.results import Result, Run
from bench.schema.settings import TimeLimits
from bench.storage import dependencies, output_files, results_file
from bench.storage.results_file import HOSTS_DIRECTORY, IncrementalWriter
from minigpt.errors import UsageError
from minigpt.system import caching


@dataclass
class HostResults:
    """Hosts with equal hardware and library versions share a file. No others do."""

    output_directory: Path
    case_indices: dict[Case, int]  # results are stored in this order, not as they arrive
    writers: dict[tuple[str, str], IncrementalWriter] = field(default_factory=dict)  # by kind and side

    @property
    def runs(self) -> list[Run]:
        return [writer.run for writer in self.writers.values()]

    def add_run(self, run: Run, side: str = "") -> None:
        versions = run.settings["versions"] | {"tinygrad": None}  # it differs only between sides
        kind = caching.compute_digest(run.machine["fingerprint"], versions)[:8]
        if (kind, side) not in self.writers:
            (directory := self.output_directory / HOSTS_DIRECTORY / kind / side).mkdir(
                parents=True, exist_ok=True
            )
            self.writers[kind, side] = IncrementalWriter(replace(run, results=[], rooflines={}), directory)
        stored = self.writers[kind, side].run
        stored.results += run.results
        stored.results.sort(key=lambda result: self.case_indices.get(result.case, -1))
        stored.settings["compiler"] = stored.settings["compiler"] or run.settings["compiler"]
        for device, rooflines in run.rooflines.items():
            stored.rooflines[device] = stored.rooflines.get(device, {}) | rooflines
        self.writers[kind, side].write_results()

    def add_logs(self, logs: dict[str, bytes]) -> None:
        for name, content in logs.items():
            file = self.output_directory / "logs" / "-".join(x for x in Path(name).parts if x != "logs")
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(content)


def record_cluster_run(
    cluster: Cluster, cases: Sequence[Case], output_directory: Path, limits: TimeLimits, resumes: bool
) -> tuple[list[Run], bool]:
    """Measure `cases` and store the results as they arrive. Return the runs, and whether Ctrl-C came."""
    started, local_run = time.time(), machine_info.start_run([], limits, cases)
    cases_by_target = {case.target: case for case in cases}
    sources = {target: get_working_source(case) for target, case in cases_by_target.items()}
    variants = {case: transport.make_portable(Variant(case, sources[case.target]), case) for case in cases}
    files = transport.collect_files(variants.values())
    source_hashes = {
        target: dependencies.hash_dependencies(map(str, transport.list_source_files(variants[case])), started)
        for target, case in cases_by_target.items()
    }
    hashes = {
        case: source_hashes[case.target]
        | dependencies.hash_dependencies(filter(None, [variant.case.schedules]), started)
        for case, variant in variants.items()
    }
    earlier_runs = _read_finished_runs(output_directory, local_run, cases, limits) if resumes else []
    output_files.reserve_names(output_directory, output_files.RUN_NAMES, keep_earlier=resumes)
    store = HostResults(output_directory, {case: index for index, case in enumerate(cases)})
    for run in earlier_runs:
        store.add_run(run)
    finished = {result.case for run in earlier_runs for result in run.results}
    reasons = {case: cluster.get_skip_reason(case) for case in cases if case not in finished}
    skipped = [Result(case, "skipped", reason) for case, reason in reasons.items() if reason]
    if skipped:
        store.add_run(replace(local_run, results=skipped))
    runnable = [case for case, reason in reasons.items() if not reason]
    tasks = [
        Task(part, ({case: variants[case] for case in part}, limits))
        for group in group_by(runnable, lambda case: case.problem_id).values()
        for part in cluster.split_by_host(group)
    ]
    try:
        with show_progress(len(runnable)) as report_progress:
            for task, outcome in cluster.run_tasks(host.measure_group, files, tasks):
                run = outcome.runs[""]
                results = [replace(x, dependencies=hashes[x.case]) for x in run.results]
                store.add_run(
                    replace(run, results=results, commit=local_run.commit, datetime=local_run.datetime)
                )
                store.add_logs(outcome.logs)
                for case_count in (len(task.cases), 0):  # the second prints a line where there is no bar
                    report_progress(f"timed {format_problem(task.cases[0])}", case_count)
    except KeyboardInterrupt:
        return store.runs, True
    return store.runs, False


def _read_finished_runs(
    directory: Path, local_run: Run, cases: Sequence[Case], limits: TimeLimits
) -> list[Run]:
    if (directory / results_file.FILE_NAME).exists():
        raise UsageError(f"cannot resume {directory}: it was not made on a cluster")
    runs = [results_file.read_run(file) for file in results_file.list_host_files(directory)]
    for run in runs:  # its hosts may be gone, so only what this machine decides is compared
        fresh = replace(local_run, machine=run.machine, settings=run.settings | asdict(limits))
        resume.require_resumable(directory, run, fresh, cases)
    kept = {x.case for x in resume.select_finished_results([x for run in runs for x in run.results], cases)}
    return [replace(run, results=[x for x in run.results if x.case in kept]) for run in runs]


def compare_on_cluster(
    cluster: Cluster, cases: Sequence[PairedCase], runner: PairedRunner, base: Run, new: Run, against: str
) -> PairedComparison:
    """As `compare_sides`. Both sides of a case run on one host."""
    portable = [
        PairedCase(
            x.case, x.base and transport.make_portable(x.base, x.case), transport.make_portable(x.new, x.case)
        )
        for x in cases
    ]
    files = transport.collect_files(side for paired in portable for side in paired[1:] if side)
    output_files.reserve_names(runner.output_directory, [*output_files.PAIRED_NAMES, "logs"])
    store = HostResults(runner.output_directory, {x.case: index for index, x in enumerate(cases)})
    templates = dict(zip(SIDES, (base, new), strict=True))
    tasks, is_interrupted = [], False
    for paired in portable:
        if reason := cluster.get_skip_reason(paired.case):
            new.results.append(Result(paired.case, "skipped", reason))
        else:
            tasks.append(Task([paired.case], (paired, runner.limits, runner.thresholds, len(cases))))
    for side, run in templates.items():
        store.add_run(run, side)
    try:
        for _, outcome in cluster.run_tasks(host.measure_pair, files, tasks):
            for side, run in outcome.runs.items():
                template = templates[side]  # it has that side's commit and tinygrad
                versions = run.settings["versions"] | {"tinygrad": template.settings["versions"]["tinygrad"]}
                settings = run.settings | {
                    "versions": versions,
                    "tinygrad_hash": template.settings["tinygrad_hash"],
                }
                store.add_run(replace(run, commit=template.commit, settings=settings), side)
            store.add_logs(outcome.logs)
    except KeyboardInterrupt:
        is_interrupted, against = True, f"{against}, in the cases that finished before Ctrl-C"
    comparisons = [
        compare_runs([writer.run], store.writers[kind, "new"].run, runner.thresholds, against, len(cases))
        for (kind, side), writer in store.writers.items()
        if side == "base"
    ]
    comparisons[0].cases = [case for comparison in comparisons for case in comparison.cases]
    comparisons[0].base_commits = [*dict.fromkeys(x for each in comparisons for x in each.base_commits)]
    return PairedComparison(comparisons[0], runner.output_directory, is_interrupted)
