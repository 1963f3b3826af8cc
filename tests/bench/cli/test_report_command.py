"""`minigpt-bench report`: where it writes, and what it refuses."""

from pathlib import Path

import pandas as pd
import pytest

from bench.analysis.tuning import Tuning
from bench.cli.report import report
from bench.report import run_summary
from bench.report.tuning_summary import write_tuning_files
from bench.report.writer import write_report
from bench.schema.results import Result
from bench.schema.tuning import SearchPoint
from bench.storage import results_file
from minigpt.errors import UsageError

from support.report_fakes import CUDA, FUSED, make_result, make_run, parse_page, save_run


@pytest.mark.parametrize(
    "results", [[], [Result(CUDA, "skipped", "no driver")], [make_result(FUSED, 1, [1] * 6, rel_error=None)]]
)
def test_report_accepts_empty_and_minimal_runs(results, tmp_path, capsys):
    write_report([make_run(*results)], tmp_path)
    run_summary.print_run_summary(make_run(*results))
    assert len(pd.read_csv(tmp_path / "results.csv")) == len(results)
    expected = "No case was run" if not results else results[0].reason or "unverified"
    for output in (capsys.readouterr().out, *(parse_page(file).text for file in tmp_path.glob("report.*"))):
        assert expected in output


def test_merge_never_overwrites_a_runs_own_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (
        save_run(make_run(Result(FUSED, "failed", name), label=name), Path(name)) for name in "ab"
    )
    for runs in ([first, second], [second]):
        with pytest.raises(UsageError, match="holds a run"):
            report(runs, out=first)
    report([first, second, first / results_file.FILE_NAME])
    (table,) = tmp_path.rglob("results.csv")
    assert table.parent.parent == tmp_path / "runs"
    assert pd.read_csv(table).machine.tolist() == ["a", "b"]


def test_bad_input_is_refused_before_anything_is_written(tmp_path):
    good = save_run(make_run(), tmp_path / "good")
    with pytest.raises(UsageError, match="missing"):
        report([good, tmp_path / "missing"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(UsageError, match="cannot write"):
        report([good], out=good / results_file.FILE_NAME / "below")


def test_report_rebuilds_tuning_without_a_faster_schedule(tmp_path):
    write_tuning_files(Tuning(FUSED, "tune", 2, [SearchPoint(0, 1e-3, 0)]), tmp_path)
    (tmp_path / "tuning.md").unlink()
    report([tmp_path])
    assert "In 2.00 s, no schedule beat" in (tmp_path / "tuning.md").read_text()


def test_report_rebuilds_run_that_shares_a_directory_with_tuning(tmp_path):
    directory = save_run(make_run(Result(FUSED, "failed", "no compiler")), tmp_path / "tuned")
    write_tuning_files(Tuning(FUSED, "tune", 2, []), directory)
    report([directory])
    assert pd.read_csv(directory / "results.csv").reason.tolist() == ["no compiler"]
