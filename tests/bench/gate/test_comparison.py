"""The comparison, its causes, its summaries and its command, on made-up results."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from msgspec import structs

from bench.analysis import attribution
from bench.analysis.labels import format_case
from bench.analysis.regression import compare_runs
from bench.gate import trials
from bench.gate.baselines import Baselines
from bench.report import regression_summary
from bench.schema.profile import OVERHEAD_LABEL
from bench.schema.results import Result
from bench.schema.settings import Thresholds
from bench.storage import results_file

from support.gate_fakes import (
    LAYERNORM_CASE,
    MATMUL_CASE,
    MLP_CASE,
    install_fake_workers,
    make_kernel,
    make_profile,
    make_result,
    make_run,
    run_compare,
)


def compare_results(base, new):
    return compare_runs([make_run(*base)], make_run(*new), Thresholds(), "old")


def get_verdicts(comparison):
    return {finding.case_id: finding.verdict for finding in comparison.cases}


def attribute_profiles(old, new):
    return attribution.attribute_slowdown(old, new, old.total_s, new.total_s)


def get_layer_names(comparison):
    return [slowdown.layer for slowdown in comparison.layers]


def test_new_and_missing_cases_are_listed_and_do_not_fail():
    comparison = compare_results(
        [make_result(MATMUL_CASE, 10), make_result(LAYERNORM_CASE, 10)],
        [make_result(MATMUL_CASE, 10), make_result(MLP_CASE, 10)],
    )
    assert get_verdicts(comparison) == {
        MATMUL_CASE.id: "same",
        MLP_CASE.id: "new",
        LAYERNORM_CASE.id: "missing",
    }
    assert comparison.exit_status == 0
    assert all(
        format_case(case) in show(comparison)
        for case in (LAYERNORM_CASE, MLP_CASE)
        for show in (regression_summary.render_text, regression_summary.render_markdown)
    )


@pytest.mark.parametrize("status", ["wrong", "failed", "timeout"])
def test_case_that_broke_is_a_regression(status):
    comparison = compare_results([make_result(MATMUL_CASE, 10)], [Result(MATMUL_CASE, status, "the reason")])
    assert comparison.exit_status == 1
    assert f"was ok, now {status}: the reason" in regression_summary.render_text(comparison)


def test_skipped_case_exits_2_although_another_was_compared():
    old = [
        make_result(MATMUL_CASE, 10),
        make_result(MLP_CASE, 10),
        Result(LAYERNORM_CASE, "skipped", "no GPU"),
    ]
    comparison = compare_results(old, [Result(MATMUL_CASE, "skipped", "no GPU"), *old[1:]])
    assert get_verdicts(comparison) == {MATMUL_CASE.id: "not judged", MLP_CASE.id: "same"}
    assert comparison.exit_status == 2
    assert regression_summary.format_headline(comparison).startswith("1 case could not be judged")


def test_comparing_nothing_is_an_error():
    comparison = compare_results([make_result(MATMUL_CASE, 10)], [make_result(MLP_CASE, 10)])
    assert comparison.exit_status == 2
    assert "Nothing was compared" in regression_summary.format_headline(comparison)


def test_exact_changes_and_settings_are_reported_though_the_time_is_the_same():
    def make_side(launches, peak_mb, touched, version):
        profile = make_profile(make_kernel("h.0", "a", 9, bytes=touched))
        result = make_result(MATMUL_CASE, 10, launches=launches, peak_mb=peak_mb, profile=profile)
        return make_run(result, settings={"versions": {"tinygrad": version}, "budget_s": launches})

    (comparison,) = compare_runs(
        [make_side(4, 1.0, 100, "1")], make_side(5, 1.000004, 104, "2"), Thresholds(), "old"
    ).cases
    assert comparison.verdict == "same"
    assert comparison.changes == [
        "bytes touched: 100 → 104",
        "kernels launched: 4 → 5",
        "peak bytes: 1,000,000 → 1,000,004",
    ]
    assert comparison.settings == ["versions tinygrad: 1 → 2"]


def test_note_is_given_once_and_unpaired_runs_state_their_rule():
    broken = [Result(case, "failed", "no memory") for case in (MLP_CASE, replace(MLP_CASE, batch=1))]
    comparison = compare_results([make_result(MATMUL_CASE, 10)], [make_result(MATMUL_CASE, 10), *broken])
    for render in (regression_summary.render_text, regression_summary.render_markdown):
        output = " ".join(render(comparison).split())
        assert output.count("no memory") == output.count("These runs were timed apart") == 1
        assert f"{format_case(MLP_CASE)}; {format_case(broken[1].case)}: failed" in output


def test_comparison_names_the_commits_that_it_used():
    unused, old, new = (
        make_run(make_result(MATMUL_CASE, 10)),
        make_run(make_result(MATMUL_CASE, 10)),
        make_run(make_result(MATMUL_CASE, 10)),
    )
    old.commit, new.commit = {"id": "1" * 40}, {"id": "2" * 40, "dirty": True}
    comparison = compare_runs([unused, old], new, Thresholds(), "old")
    for show in (regression_summary.render_text, regression_summary.render_markdown):
        assert "Commits: 1111111111 → 2222222222 (modified)." in show(comparison)


def test_cause_names_changed_new_and_vanished_kernels_with_a_diff():
    steady = make_kernel("h.0", "big", 50)
    old = make_profile(steady, make_kernel("h.1", "a", 2), make_kernel("h.2", "gone", 1))
    new = make_profile(steady, make_kernel("h.1", "b", 9), make_kernel("h.3", "extra", 3))
    comparison = attribute_profiles(old, new)
    assert get_layer_names(comparison) == ["h.1", "h.3", "h.2"]
    assert [slowdown.details for slowdown in comparison.layers] == [
        ["r_b (forward matmul) replaced r_a: 2.00 → 9.00 ms"],
        ["r_extra (forward matmul) appeared: 0 → 3.00 ms"],
        ["r_gone (forward matmul) vanished: 1.00 → 0 ms"],
    ]
    assert {"-// opts: UPCAST a", "+// opts: UPCAST b", "-  a();", "+  b();"} <= set(
        comparison.diffs["r_b in h.1"]
    )


def test_long_diff_shows_some_of_each_side():
    source = "  {0}();\n" * 500
    sides = (make_profile(make_kernel("h.0", name, ms), source=source) for name, ms in (("a", 1), ("b", 2)))
    (diff,) = attribute_profiles(*sides).diffs.values()
    assert {"-  a();", "+  b();"} <= set(diff)
    assert len(diff) <= attribution.MAX_DIFF_LINES


def test_attribution_ignores_uniform_slowdown_of_all_layers():
    old = make_profile(make_kernel("h.0", "a", 50), make_kernel("h.1", "b", 5), outside_ms=1)
    new = make_profile(make_kernel("h.0", "a", 100), make_kernel("h.1", "b", 22), outside_ms=2)
    assert get_layer_names(attribution.attribute_slowdown(old, new, 0.056, 0.062)) == ["h.1"]


def test_overhead_is_attributed_to_layer_only_if_it_adds_launches():
    old = make_profile(make_kernel("h.0", "a", 0.01), make_kernel("h.1", "b", 0.01), outside_ms=2)
    launches = make_profile(
        make_kernel("h.0", "a", 0.04), make_kernel("h.1", "b", 0.02, calls=2), outside_ms=3
    )
    python = make_profile(make_kernel("h.0", "a", 0.01), make_kernel("h.1", "b", 0.01), outside_ms=3)
    assert get_layer_names(attribute_profiles(old, launches)) == ["h.1", "h.0", OVERHEAD_LABEL]
    assert get_layer_names(attribute_profiles(old, python)) == [OVERHEAD_LABEL]


def test_attribution_matches_layer_whose_line_number_changed():
    old = make_profile(make_kernel("f (m.py:3)", "a", 50), make_kernel("f (m.py:4)", "b", 5))
    new = make_profile(make_kernel("f (m.py:4)", "a", 50), make_kernel("f (m.py:5)", "c", 15))
    (slowdown,) = attribute_profiles(old, new).layers
    assert (slowdown.layer, slowdown.base_s) == ("f (m.py:5)", pytest.approx(0.005))


def test_summary_escapes_user_text():
    name = "<b>x</b> | [l](http://a.b) `c` \x1b[2J\n# h"
    case, source = replace(MATMUL_CASE, target=name), "```\n</details><b>{}</b>"
    sides = (
        [make_result(case, ms, profile=make_profile(make_kernel(name, program, ms - 1), source=source))]
        for program, ms in (("a", 10), ("b", 20))
    )
    comparison = compare_results(*sides)
    page = MarkdownIt().enable("table").render(regression_summary.render_markdown(comparison))
    assert "<table>" in page
    assert 'class="language-diff"' in page
    assert not any(tag in page for tag in ("<b>", "<a ", "<h1>", "<code>c"))
    assert page.count("</details>") == 1
    assert "\x1b" not in regression_summary.render_text(comparison)


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_compare_reads_two_stored_runs(in_tmp, capsys):
    results_file.write_run(make_run(make_result(MATMUL_CASE, 10)), in_tmp / "fast.json")
    results_file.write_run(make_run(make_result(MATMUL_CASE, 20)), in_tmp / "slow.json")
    results_file.write_run(
        make_run(make_result(MATMUL_CASE, 10), fingerprint="x", cores=999), in_tmp / "other.json"
    )
    assert run_compare("slow.json", "fast.json") == 0
    assert run_compare("fast.json", "slow.json", "--threshold", "150") == 0
    assert run_compare("fast.json", "slow.json", "--out", "pr") == 1
    assert "Regression against fast.json: 1 slower" in (in_tmp / "pr" / "comparison.md").read_text()
    assert run_compare("other.json", "fast.json") == 2
    assert "different machines: cores: 999" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--budget 1", "takes one of"),
        ("one", "takes one of"),
        ("a b --against HEAD", "takes one of"),
        ("a b --workload matmul", "compared whole"),
        ("absent absent", "cannot read absent"),
        ("--against HEAD --save", "go with --baseline"),
        ("--against HEAD", "not in a git repository"),
        ("--baseline", "no baseline"),
        ("--tinygrad 0.14.0", "takes BASE,NEW"),
        ("--tinygrad 0.14.0,--pre", "neither a version"),
        ("--baseline --save --threshold nan", "--threshold takes"),
    ],
)
def test_bad_usage_gets_one_line_before_any_work(in_tmp, capsys, arguments, expected_message):
    assert run_compare(*arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not (in_tmp / "runs").exists()


@pytest.fixture
def workers(in_tmp, monkeypatch):
    monkeypatch.setattr("bench.report.writer.write_report", lambda runs, output_directory: None)
    return install_fake_workers(monkeypatch)


def run_gate(workers, ms, *flags):
    """Return the exit status of `nox -s bench` with matmul at `ms`, and the time of its baseline after."""
    workers.ms["matmul"] = ms
    status = run_compare("--baseline", "--save", "--workload", "matmul,mlp", "--budget", "0", *flags)
    baseline_ms = round(Baselines.load().find_timed()[MATMUL_CASE.id][0].median_time_s * 1e3, 2)
    workers.base_ms["matmul"] = baseline_ms
    return status, baseline_ms


def test_baseline_moves_only_when_faster_or_accepted(workers, capsys):
    assert run_gate(workers, 10) == (0, 10)
    assert run_gate(workers, 20) == (1, 10)
    assert "h.1: 5.00 → 15.0 ms" in capsys.readouterr().out
    assert run_gate(workers, 9.8) == (0, 10)
    assert run_gate(workers, 20, "--accept") == (0, 20)
    assert run_gate(workers, 12) == (0, 12)


def test_small_slowdowns_do_not_accumulate(workers):
    assert [run_gate(workers, 10 * 1.03**count) for count in range(3)] == [(0, 10), (0, 10), (1, 10)]


def test_own_threshold_applies_to_the_cases_that_it_names(workers, capsys):
    run_gate(workers, 10)
    workers.ms["mlp"] = 12
    assert run_gate(workers, 12, "--threshold", "matmul=30")[0] == 1
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " 1.200 " in line]
    assert [(row[0], row[2], row[-1]) for row in rows] == [
        ("slower", "mlp,", "5%"),
        ("same", "matmul,", "30%"),
    ]
    assert run_gate(workers, 10, "--threshold", "typo=30")[0] == 2


def test_crashed_base_exits_2_until_it_is_accepted(workers, capsys):
    run_gate(workers, 10)
    workers.base_replies["matmul", "set_up"] = {"status": "failed", "reason": "no such module"}
    assert run_gate(workers, 11) == (2, 10)
    output = capsys.readouterr().out
    assert "1 case could not be judged" in output
    assert "the old side is failed: no such module" in output
    assert run_gate(workers, 11, "--accept") == (0, 11)


def test_inconclusive_case_exits_2_at_the_sampling_limit(workers, capsys):
    run_gate(workers, 10)
    workers.base_ms["matmul"] = [8, 12.5] * 15
    workers.fingerprint = "edited"
    assert run_gate(workers, 10)[0] == 2
    assert "1 case could not be judged against baseline 0001: 1 inconclusive" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "message"), [(Path.unlink, "is missing"), (lambda file: file.write_bytes(b"x"), "is corrupt")]
)
def test_lost_snapshot_is_named_with_the_remedy(workers, capsys, damage, message):
    run_gate(workers, 10)
    damage(*Path(".benchmarks/sources").iterdir())
    assert run_gate(workers, 10)[0] == 0  # an identical program needs no source
    assert run_gate(workers, 11)[0] == 2
    assert re.search(f"{message}.*--accept", capsys.readouterr().out)


def test_busy_machine_skips_no_case(workers, monkeypatch):
    monkeypatch.setenv("MINIGPT_ALLOW_BUSY", "0")
    monkeypatch.setattr("bench.runner.contention.MACHINE_LOCK", Path("lock"))
    workers.contended_round_count = 1000
    assert [run_gate(workers, ms)[0] for ms in (10, 10.1, 12)] == [0, 0, 1]


def test_trials_table_counts_each_scenario():
    trial = trials.Trial("slower10", False, "abc", 1, 3, seconds=9, is_right=True, ratios={1: (1.1, 1, 2)})
    missed = structs.replace(trial, is_right=False, failed_pytest_benchmark_gate=True)
    harmless = trials.Trial("harmless", True, "abc", 1, 3, verdicts={1: "same", 64: "inconclusive"})
    lines = trials.format_counts(trials.Record({}, "cpu", [trial, missed, harmless])).splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[-2:]]
    assert cells == [
        ["slower10", "quiet", "1 of 2", "", "1 of 1", "+10.0%", "9.0"],
        ["harmless", "loaded", "0 of 1", "1 of 2", "", "", "0.0"],
    ]
