"""What a run found, and `results.json`, the one format that stores it."""

import json
import math
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import pytest_benchmark
from msgspec.structs import replace
from pytest_benchmark.stats import Stats

from bench.schema.case import DEVICES, DTYPES, KERNELS, Case, decode_case, encode_case
from bench.schema.encoding import encode_record
from bench.schema.engines import ENGINES
from bench.schema.profile import encode_profile
from bench.schema.results import FORMAT_VERSION, MIN_SAMPLE_COUNT, Result, Run
from bench.storage.paths import redact_paths
from minigpt.errors import UsageError
from minigpt.files import read_prefix, write_atomically

FILE_NAME = "results.json"
EXTENSION_KEY = "minigpt_bench"
HOSTS_DIRECTORY = "hosts"
# pytest-benchmark matches benchmarks by pytest's node id.
TEST_FILE, TEST_NAME = "bench/test_suite.py", "test_case"
_OPTIONAL_KEYS = (
    "dependencies",
    "fingerprint",
    "outputs",
    "sources",
    "contended",
    "kl_divergence",
)  # omitted if unset
AXES = (
    "workload",
    "size",
    "engine",
    "kernels",
    "beam",
    "dtype",
    "device",
    "batch",
    "seq",
    "accumulate",
    "threads",
    "env",
    "model",
    "text",
    "target",
    "schedules",
    "quantize",
    "lora_rank",
)
CONFIG_AXES = ("dim", "heads", "layers", "vocab")


def get_axis_values(case: Case) -> dict[str, Any]:
    """Return the parameters of the case's pytest benchmark."""
    values = {axis: getattr(case, axis) for axis in AXES} | {
        axis: getattr(case.config, axis) for axis in CONFIG_AXES
    }
    return values | {"env": " ".join(map("=".join, case.env))} | dict(case.params)


def is_plain_benchmark_file(file: Path) -> bool:
    """Return whether pytest-benchmark itself wrote `file`. It indents, so even a truncated one shows."""
    return read_prefix(file).replace(b"\r", b"").startswith(b'{\n    "machine_info"') and (
        f'"{EXTENSION_KEY}":'.encode() not in file.read_bytes()
    )


def encode_run(run: Run) -> dict[str, Any]:
    """Return `run` in pytest-benchmark's format. Cases without a time are stored under EXTENSION_KEY."""
    return _encode_header(run) | {"benchmarks": [encode_benchmark(result) for result in run.timed]}


def _encode_header(run: Run) -> dict[str, Any]:
    return {
        "machine_info": run.machine,
        "commit_info": run.commit,
        "datetime": run.datetime,
        "version": pytest_benchmark.__version__,
        EXTENSION_KEY: {
            "format": run.format_version,
            "settings": run.settings,
            "rooflines": encode_record(run.rooflines),
            "timed": [result.status == "ok" for result in run.results],
            "untimed": [encode_result(result) for result in run.results if result.status != "ok"],
        },
    }


def get_node_id(case: Case) -> str:
    return case.target if case.is_test else f"{TEST_FILE}::{TEST_NAME}[{case.id}]"


def encode_result(result: Result) -> dict[str, Any]:
    data = encode_record(replace(result, profile=None, reason=redact_paths(result.reason)))
    del data["samples"]
    for key in _OPTIONAL_KEYS:
        if not data[key] and data[key] != []:
            del data[key]
    profile = encode_profile(result.profile) if result.profile else None
    return data | {"case": encode_case(result.case), "profile": profile}


def encode_benchmark(result: Result) -> dict[str, Any]:
    summary = Stats()
    for sample in result.samples:
        summary.update(sample)
    return {
        "group": result.case.problem_id,
        "name": get_node_id(result.case).partition("::")[2],
        "fullname": get_node_id(result.case),
        "params": {"case": result.case.id, **get_axis_values(result.case)},
        "param": result.case.id,
        "extra_info": encode_result(result),
        "options": {},
        "stats": summary.as_dict() | {"data": result.samples, "iterations": 1},
    }


def write_run(run: Run, path: Path) -> None:
    write_atomically(path, _serialize_run(run, map(_serialize_benchmark, run.timed)))


def _serialize_benchmark(result: Result) -> bytes:
    return json.dumps(encode_benchmark(result), allow_nan=False).encode()


def _serialize_run(run: Run, benchmarks: Iterable[bytes]) -> bytes:
    heading = json.dumps(_encode_header(run), allow_nan=False).encode().removesuffix(b"}")
    return b'%s, "benchmarks": [\n%s\n]}\n' % (heading, b",\n".join(benchmarks))


class IncrementalWriter:
    """The file of a run that is still growing. A result is encoded once, however often the run is saved."""

    def __init__(self, run: Run, output_directory: Path) -> None:
        self.run, self.file = run, output_directory / FILE_NAME
        self.saved_count: int | None = None  # how many of its results are in the file
        self._benchmarks: dict[Case, bytes] = {}

    def write_results(self) -> None:
        timed = self.run.timed
        self._benchmarks |= {
            new.case: _serialize_benchmark(new) for new in timed if new.case not in self._benchmarks
        }
        data = _serialize_run(self.run, (self._benchmarks[result.case] for result in timed))
        write_atomically(self.file, data, keep_as=self._name_for_earlier())
        self.saved_count = len(self.run.results)

    def _name_for_earlier(self) -> Path | None:
        """Another run's file is kept under its date: a run takes minutes, and can't be made again."""
        if self.saved_count is not None or not self.file.exists():
            return None
        written = datetime.fromtimestamp(self.file.stat().st_mtime)
        return self.file.with_stem(f"{self.file.stem}-{written:%Y%m%d-%H%M%S-%f}")


def list_host_files(directory: Path) -> list[Path]:
    """Return the results files of a cluster run, one for each kind of host."""
    return sorted(directory.glob(f"{HOSTS_DIRECTORY}/*/{FILE_NAME}"))


def list_results_files(path: Path) -> list[Path]:
    """Return the results files that `path` stands for: itself, or those of a run's directory."""
    return (list_host_files(path) or [path / FILE_NAME]) if path.is_dir() else [path]


def read_run(path: str | Path) -> Run:
    """Read a run from its directory, or from a results file with any name."""
    file = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{file} is corrupt: it is not valid JSON ({error})") from error
    if not isinstance(data, dict) or EXTENSION_KEY not in data:
        raise UsageError(f"{file} was not written by minigpt-bench")
    try:
        version = data[EXTENSION_KEY]["format"]
        if version <= FORMAT_VERSION:
            return _decode_run(data)
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{file} is corrupt: {error!r}") from error
    raise UsageError(f"{file} has format {version}, newer than this release reads; upgrade minigpt-bench")


def _decode_run(data: dict[str, Any]) -> Run:
    extension = data[EXTENSION_KEY]
    timed = [entry["extra_info"] | {"samples": entry["stats"]["data"]} for entry in data["benchmarks"]]
    if sorted(extension["timed"]) != [False] * len(extension["untimed"]) + [True] * len(timed):
        raise ValueError("cases are missing")
    # Matched by index, since a later release may format ids differently.
    sources = {True: iter(timed), False: iter(extension["untimed"])}
    rows = [next(sources[is_timed]) for is_timed in extension["timed"]]
    values = {
        "results": [row | {"case": decode_case(row["case"])} for row in rows],
        "machine": data["machine_info"],
        "commit": data["commit_info"],
        "settings": extension["settings"],
        "datetime": data["datetime"],
        "rooflines": extension["rooflines"],
        "format_version": extension["format"],
    }
    run = msgspec.convert(values, Run)
    for result in run.results:
        _validate_result(result)
    datetime.fromisoformat(run.datetime)
    return run


def _validate_result(result: Result) -> None:
    case = result.case
    known = case.engine in ENGINES and case.device in DEVICES and case.kernels in ("", *KERNELS)
    if not known or case.dtype not in ("", *DTYPES):
        raise ValueError(f"{case.id} names an unknown engine, device, dtype or kind of kernels")
    if result.status == "ok":
        times = [time for samples in result.samples_by_process for time in samples]
        if min(map(len, result.samples_by_process)) < MIN_SAMPLE_COUNT or not all(
            0 < t < math.inf for t in times
        ):
            raise ValueError("samples are missing or not positive")
    profile = result.profile
    if profile and not {kernel.program for kernel in profile.kernels} <= profile.programs.keys():
        raise ValueError("a kernel's program is missing")
