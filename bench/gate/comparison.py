"""Compares the working tree with a commit, or two tinygrads with each other, and stores both sides."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from bench.analysis.regression import RunComparison, compare_runs
from bench.runner import machine_info, tinygrad_versions
from bench.runner.checkout import Commit
from bench.runner.contention import acquire_measurement_lock
from bench.runner.paired import SIDES, PairedCase, PairedResults, PairedRunner
from bench.runner.recording import warn_of_ignored_settings
from bench.runner.source import Variant, get_working_source
from bench.schema.case import Case
from bench.schema.results import Run
from bench.storage import output_files, results_file
from bench.storage.paths import to_public_path
from minigpt.errors import UsageError
from minigpt.system import caching

_KERNEL_TABLE_DURATION_S = 0.5


class PairedComparison(NamedTuple):
    comparison: RunComparison
    output_directory: Path
    is_interrupted: bool  # it then holds the cases that finished before Ctrl-C


def compare_sides(
    cases: Sequence[PairedCase], runner: PairedRunner, base: Run, new: Run, against: str
) -> PairedComparison:
    """Measure `cases`, add their results to the two runs, and store those in `base/` and `new/`."""
    writers = [
        results_file.IncrementalWriter(run, runner.output_directory / side)
        for run, side in zip((base, new), SIDES, strict=True)
    ]

    def store_results(results: PairedResults | None = None) -> None:
        for writer, result in zip(writers, results or (None, None), strict=True):
            writer.run.results += filter(None, [result])
            writer.file.parent.mkdir(exist_ok=True)
            writer.write_results()

    is_interrupted = False
    with acquire_measurement_lock():
        output_files.reserve_names(runner.output_directory, output_files.PAIRED_NAMES)
        try:
            store_results()
            runner.measure_cases(cases, store_results)
        except KeyboardInterrupt:
            is_interrupted = True
            against += ", in the cases that finished before Ctrl-C"
    return PairedComparison(
        compare_runs([base], new, runner.thresholds, against), runner.output_directory, is_interrupted
    )


def start_runs(cases: Sequence[PairedCase], runner: PairedRunner, label: str = "") -> tuple[Run, Run]:
    """Return an empty run for each side, which records that side's tinygrad."""
    warn_of_ignored_settings()
    run = machine_info.start_run([], runner.limits, [paired.case for paired in cases], label)

    def describe_side(variants: list[Variant | None]) -> Run:
        settings: dict[str, Any] = dict(run.settings)
        if variant := next(filter(None, variants), None):
            directory = variant.source.find_tinygrad()
            settings["tinygrad_hash"] = caching.hash_source_directory(directory)
            settings["versions"] = settings["versions"] | {
                "tinygrad": tinygrad_versions.read_version(directory)
            }
        return structs.replace(run, results=[], settings=settings)

    return describe_side([paired.base for paired in cases]), describe_side([paired.new for paired in cases])


def compare_with_commit(
    ref: str,
    cases: Sequence[Case],
    create_runner: Callable[[], PairedRunner],
    label: str,
    measure: Callable[..., PairedComparison] = compare_sides,
) -> PairedComparison:
    commit = Commit.from_ref(ref, cases)
    with commit.check_out() as checkout:
        paired = [PairedCase(x, checkout.get_variant(x), checkout.get_working_variant(x)) for x in cases]
        runner = create_runner()
        base, new = start_runs(paired, runner, label)
        base.commit = {"id": commit.id, "dirty": False}
        return measure(paired, runner, base, new, f"{ref} ({commit.id[:7]})")


def compare_tinygrads(
    specifications: str, cases: Sequence[Case], create_runner: Callable[[], PairedRunner], label: str
) -> PairedComparison:
    """`specifications` is BASE,NEW, each a released version or a directory."""
    names = [name.strip() for name in specifications.split(",")]
    if len(names) != len(SIDES):
        raise UsageError(f"--tinygrad takes BASE,NEW, each a version or a directory; not {specifications!r}")
    if not cases:
        raise UsageError("--tinygrad needs a case that runs on tinygrad")
    base_paths, new_paths = map(tinygrad_versions.locate_tinygrad, names)

    def get_variant(case: Case, tinygrad_paths: tuple[Path, ...]) -> Variant:
        source = get_working_source(case)
        return Variant(case, replace(source, import_paths=(*tinygrad_paths, *source.import_paths)))

    paired = [PairedCase(case, get_variant(case, base_paths), get_variant(case, new_paths)) for case in cases]
    runner = replace(create_runner(), profile_duration_s=_KERNEL_TABLE_DURATION_S)
    outcome = compare_sides(
        paired, runner, *start_runs(paired, runner, label), f"tinygrad {to_public_path(names[0])}"
    )
    outcome.comparison.lists_kernels = True
    return outcome
