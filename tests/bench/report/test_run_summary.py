"""A run on the terminal."""

import re
from dataclasses import replace

import pytest

from bench.report import run_summary
from bench.schema.results import Result

from support.report_fakes import (
    FUSED,
    HALF,
    NUMPY,
    TORCH,
    TUNED,
    UNSAFE_TEXT,
    make_mixed_run,
    make_result,
    make_run,
)


def test_terminal_at_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    run_summary.print_run_summary(make_mixed_run())
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    words = [" ".join(line.split()) for line in lines]
    assert "fused, FP32 1 10.0 9.70–10.3 5.00× slower 10.0× slower" in words
    assert "unfused, FP32 1 5.00 4.85–5.15* 2.50× slower 5.00× slower" in words
    assert "nano, forward, fused, FP32 2.00× slower 0.500–0.500" in words
    assert "wrong: nano, forward, fused, FP16, CPU: error 0.3 in logits" in words
    assert "skipped: 2 cases: no driver" in words
    assert any("4 tight, 1 on budget (*)" in line for line in words)


@pytest.mark.parametrize("is_terminal", ["0", "1"])
def test_terminal_cuts_no_name_or_number(is_terminal, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    case = replace(FUSED, env=(("A", "[bold]" + "q" * 90),))
    run_summary.print_run_summary(make_run(make_result(case, 123_456), Result(HALF, "failed", UNSAFE_TEXT)))
    output = capsys.readouterr().out
    assert output.count("q") == 90
    assert all(part in output for part in ("123,456", "119,752–127,160", "[l](http://a.b)"))
    assert "\x1b[2J" not in output
    assert all(len(line) <= 50 for line in re.sub(r"\x1b\[[\d;]*m", "", output).splitlines() if "q" in line)


def test_terminals_best_peer_may_be_numpy(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    run_summary.print_run_summary(
        make_run(make_result(TUNED, 1), make_result(NUMPY, 2), make_result(TORCH, 3))
    )
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith(" tuned, FP32")]
    assert line.count("2.00× faster") == 2
