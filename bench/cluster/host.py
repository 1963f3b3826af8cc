"""What runs on a Dask worker: a description of its host, and the local runners on one task."""

import contextlib
import importlib.metadata
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import distributed
from msgspec.structs import replace

from bench.cluster import transport
from bench.planning.availability import get_skip_reason
from bench.runner import machine_info
from bench.runner.contention import acquire_measurement_lock
from bench.runner.paired import PairedCase, PairedRunner
from bench.runner.profiling import add_rooflines
from bench.runner.scheduling import Runner
from bench.runner.source import Variant
from bench.schema.case import DEVICES, Case
from bench.schema.engines import ENGINES
from bench.schema.results import Run
from bench.schema.settings import Thresholds, TimeLimits
from minigpt.system import caching

# A worker has one, so it takes one task at a time. The machine's lock serializes a host's several workers.
TIMING_RESOURCE = "minigpt-timing"


class HostInfo(NamedTuple):
    name: str
    version: str
    absences: dict[str, str | None]  # by resource: why the host lacks it, or None


class TaskOutcome(NamedTuple):
    runs: dict[str, Run]  # by side; an unpaired run has the side ""
    logs: dict[str, bytes]  # by relative path


def get_resource(case: Case) -> str:
    return f"minigpt-{case.engine}-{case.device}"


def get_product_version() -> str:
    digest = caching.compute_digest(*map(caching.hash_package_source, ("bench", "minigpt", "tinygrad")))
    return f"{importlib.metadata.version('minigpt-bench')} (source {digest[:8]})"


def describe_host(dask_worker: Any) -> HostInfo:
    cases = (Case("decode", engine=x, device=device) for x, device in itertools.product(ENGINES, DEVICES))
    return HostInfo(
        str(dask_worker.name), get_product_version(), {get_resource(x): get_skip_reason(x) for x in cases}
    )


class ResourcePlugin(distributed.WorkerPlugin):
    """Declares a host's devices and engines to the scheduler, also for a worker that joins or restarts."""

    name = "minigpt-bench"

    def __init__(self, version: str) -> None:
        self.version = version

    async def setup(self, worker: Any) -> None:
        host = describe_host(worker)
        resources = [TIMING_RESOURCE, *(name for name, reason in host.absences.items() if not reason)]
        await worker.set_resources(**dict.fromkeys(resources, int(host.version == self.version)))


@contextlib.contextmanager
def _prepare_task(files: transport.Files) -> Iterator[Path]:
    # Dask removes its own directory even if the worker is killed.
    with tempfile.TemporaryDirectory(dir=distributed.get_worker().local_directory) as directory:
        transport.write_files(files, Path(directory, "files"))
        with acquire_measurement_lock():
            yield Path(directory)


def _read_logs(directory: Path) -> dict[str, bytes]:
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*.log")}


def measure_group(files: transport.Files, variants: dict[Case, Variant], limits: TimeLimits) -> TaskOutcome:
    """Measure the cases of one problem. `variants` has the portable form of each."""
    with _prepare_task(files) as directory:
        moved = {
            case: transport.move_variant(variant, directory / "files") for case, variant in variants.items()
        }
        originals = {variant.case: case for case, variant in moved.items()}
        runner = Runner(directory / "out" / "logs", limits, source=next(iter(moved.values())).source)
        run = machine_info.start_run(runner.results, limits, list(originals))
        runner.measure_cases(list(originals))
        add_rooflines(run, runner.logs, limits)
        run.results = [replace(result, case=originals[result.case]) for result in run.results]
        return TaskOutcome({"": run}, _read_logs(directory / "out"))


def measure_pair(
    files: transport.Files, paired: PairedCase, limits: TimeLimits, thresholds: Thresholds, case_count: int
) -> TaskOutcome:
    """Measure both sides of one of the `case_count` cases of a comparison."""
    with _prepare_task(files) as directory:
        base = paired.base and transport.move_variant(paired.base, directory / "files")
        new = transport.move_variant(paired.new, directory / "files")
        runner = PairedRunner(directory / "out", limits, thresholds)
        results = runner.measure_case(PairedCase(paired.case, base, new), case_count)
        run = machine_info.start_run([], limits, [new.case])
        runs = {side: replace(run, results=[x] if x else []) for side, x in results._asdict().items()}
        return TaskOutcome(runs, _read_logs(directory / "out"))
