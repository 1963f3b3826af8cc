"""Reads and writes `schedules.json`. It has a line for each kernel, in a fixed order, for readable diffs."""

import json
from collections.abc import Iterable
from pathlib import Path

import msgspec

from bench.schema.tuning import ScheduleEntry
from minigpt.errors import UsageError
from minigpt.files import write_atomically
from minigpt.schedules import parse_schedule

FILE_NAME = "schedules.json"
FORMAT_VERSION = 1
_MAX_FILE_BYTES = 16 << 20


class _Header(msgspec.Struct):
    minigpt_bench_schedules: int


class _File(_Header):
    schedules: list[ScheduleEntry]


def read_schedules(path: Path) -> list[ScheduleEntry]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise UsageError(f"it is over the limit of {_MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(data)  # unlike msgspec's parser, it accepts UTF-16 and byte-order marks
        if (version := msgspec.convert(document, _Header).minigpt_bench_schedules) != FORMAT_VERSION:
            raise UsageError(f"it has format {version}, and this version reads {FORMAT_VERSION}")
        entries = msgspec.convert(document, _File).schedules
        schedules: dict[tuple[str, str, str], object] = {}
        for entry in entries:
            schedule = parse_schedule(entry.schedule)
            if schedules.setdefault(entry.key, schedule) != schedule:
                raise UsageError(f"kernel {entry.kernel} has two different schedules; delete one")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, UsageError) as error:
        raise UsageError(f"{path} is not a valid schedules file: {error}") from error
    return entries


def write_schedules(path: Path, entries: Iterable[ScheduleEntry]) -> None:
    ordered = sorted(entries, key=lambda entry: (entry.tinygrad, entry.device, entry.layer, entry.kernel))
    lines = ",".join(f"\n {json.dumps(msgspec.to_builtins(entry))}" for entry in ordered)
    write_atomically(
        path, f'{{"minigpt_bench_schedules": {FORMAT_VERSION}, "schedules": [{lines}\n]}}\n'.encode()
    )
