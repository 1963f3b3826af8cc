import json

import pytest

from bench.schema.tuning import ScheduleEntry
from bench.storage.schedules_file import read_schedules, write_schedules
from minigpt.errors import UsageError

ENTRIES = [
    ScheduleEntry("blocks.*.attn \N{SNOWMAN}", "upcast 0 4, vectorize 2 8", "ab", "cpu", "0.14.0"),
    ScheduleEntry("head", "", "cd", "cpu", "0.14.0"),
]


@pytest.fixture
def file(tmp_path):
    write_schedules(tmp_path / "schedules.json", reversed(ENTRIES))
    return tmp_path / "schedules.json"


def test_file_has_a_sorted_line_for_each_entry(file):
    assert read_schedules(file) == ENTRIES
    assert [json.loads(line.rstrip(","))["kernel"] for line in file.read_text().splitlines()[1:-1]] == [
        "ab",
        "cd",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_by_a_windows_editor_reads_the_same(file, encoding):
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert read_schedules(file) == ENTRIES


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("upcast 0 4", "upcast 0", "OPERATION AXIS AMOUNT"),
        ("upcast 0 4", "widen 0 4", "OPERATION AXIS AMOUNT"),
        ("upcast 0 4", "upcast -1 4", "negative axis"),
        ("upcast 0 4, vectorize 2 8", "vectorize 2 8, upcast 0 4", "vectorize must be last"),
        ("vectorize 2 8", "vectorize 2 7", "with a width"),
        ('"cd"', '"ab"', "two different schedules"),
        ('schedules": 1', 'schedules": 2', "format 2"),
        ('"device"', '"devise"', "missing required field `device`"),
        ("\n ", "\n<<<<<<< HEAD\n", "line 2"),
    ],
)
def test_damaged_file_is_refused_with_the_cause(file, old, new, message):
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UsageError, match=f"schedules.json is not a valid schedules file: .*{message}"):
        read_schedules(file)
