"""`results.csv`, and the DataFrame that `bench.load` returns."""

import csv
import io
from dataclasses import replace

import pandas as pd
import pytest

import bench
from bench.analysis.formatting import format_csv
from bench.cli.report import report
from bench.report.dataframe import build_dataframe
from bench.report.writer import write_report
from bench.schema.case import Case

from support.report_fakes import FUSED, UNSAFE_TEXT, make_mixed_run, make_result, make_run, save_run


def test_load_equals_the_csv_and_only_ok_rows_have_times(tmp_path):
    output_directory = save_run(make_mixed_run(), tmp_path / "run")
    report([output_directory])
    loaded = bench.load(output_directory)
    pd.testing.assert_frame_equal(loaded, pd.read_csv(output_directory / "results.csv"), check_dtype=False)
    assert " ".join(loaded.columns).startswith(
        "case workload size engine kernels beam dtype device batch seq threads status reason median_ms "
        "ci_low_ms ci_high_ms tokens_per_s launches peak_mb rel_error setup_s"
    )
    times = loaded[["median_ms", "ci_low_ms", "ci_high_ms", "tokens_per_s"]]
    assert times.iloc[0].tolist() == pytest.approx([10, 9.7, 10.3, 12 * 64 * 100])
    assert times[loaded.status != "ok"].isna().all(axis=None)
    assert loaded.threads[2] == 2


def test_decode_counts_one_token_a_step():
    row = build_dataframe([make_run(make_result(replace(FUSED, workload="decode", batch=1), 4))]).iloc[0]
    assert (row.median_ms, row.tokens_per_s) == pytest.approx((4, 250))


def test_target_has_no_tokens_and_no_model_shape(tmp_path):
    case = Case(workload="target", size="", target="=net.py:step", batch=0, seq=0, dtype="")
    results = [
        make_result(each, 2, rel_error=None)
        for each in (case, replace(case, batch=2), replace(case, batch=4))
    ]
    write_report([make_run(*results)], tmp_path)
    row = pd.read_csv(tmp_path / "results.csv").iloc[0]
    assert (row.target, row.median_ms) == ("'=net.py:step", 2)
    assert row[["tokens_per_s", "batch", "seq", "dim", "rel_error"]].isna().all()


@pytest.mark.parametrize("label", [UNSAFE_TEXT, "+1", "-1", "@SUM(A1)", "\t=1", " \r=1"])
def test_users_names_stay_text_in_a_spreadsheet(label):
    (row,) = csv.DictReader(
        io.StringIO(format_csv(build_dataframe([make_run(make_result(FUSED, 1), label=label)])))
    )
    assert row["machine"].startswith("'" + label.strip()[:2])
