"""`minigpt-bench tune`, with real workers. Its verdict depends on timing, so no test expects one."""

import json

import pytest

from support.command_helpers import run_command  # noqa: F401

CASE_FLAGS = "--workload matmul --device cpu --batch 2 --seq 16 --dim 32"


@pytest.mark.slow
def test_tune_saves_schedules_exactly_if_faster_and_its_report_rebuilds(run_command, tmp_path):  # noqa: F811
    directory = tmp_path / "out"
    result = run_command(f"tune {CASE_FLAGS} --search-budget 2 --out {directory}")
    assert result.status == 0, result.output
    is_faster = json.loads((directory / "tuning.json").read_bytes())["verdict"] == "faster"
    assert (directory / "schedules.json").exists() == is_faster
    assert not (directory / "unconfirmed-schedules.json").exists()

    expected_report = (directory / "tuning.md").read_text()
    (directory / "tuning.md").unlink()
    assert run_command(f"report {directory}").status == 0
    assert (directory / "tuning.md").read_text() == expected_report
