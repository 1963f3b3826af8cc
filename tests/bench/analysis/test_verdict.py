"""Error rates, on simulated machines whose truth is known."""

from collections import Counter

import numpy as np
import pytest

from bench.analysis.verdict import MAX_PAIRS, classify_change
from bench.runner.paired import MIN_ROUNDS_PER_PAIR, should_stop_sampling
from bench.schema.results import Result

from support.gate_fakes import MATMUL_CASE, make_result

THRESHOLD, CASES = 0.05, 3


def simulate_process(rng, level, spread, outliers=0.05):
    """Now and then a process is far slower, and so is a sample."""
    luck = rng.normal(0, spread) + (rng.random() < outliers) * rng.uniform(0.05, 0.2)
    noise = rng.normal(0, 0.015, MIN_ROUNDS_PER_PAIR) + (rng.random(MIN_ROUNDS_PER_PAIR) < 0.05) * 0.5
    return (level * np.exp(luck + noise)).tolist()


def simulate_drift(rng):
    return np.exp(np.cumsum(rng.normal(0, 0.01, MIN_ROUNDS_PER_PAIR)))


def simulate_paired(rng, slowdown, spread, threshold=THRESHOLD):
    pair = None
    while not (pair and should_stop_sampling(*pair, threshold, CASES)):
        machine = simulate_drift(rng) * rng.lognormal(0, 0.1)
        more = [
            Result(
                MATMUL_CASE, "ok", samples=simulate_process(rng, machine * by, spread), timing_group_id="h"
            )
            for by in (1, 1 + slowdown)
        ]
        pair = tuple(map(Result.with_rerun, pair, more)) if pair else tuple(more)
    return classify_change(*pair, threshold, CASES), len(pair[0].samples_by_process)


def count_verdict_fractions(changes):
    counts = Counter(outcome.verdict for outcome in changes)
    return Counter({verdict: count / counts.total() for verdict, count in counts.items()})


# Intervals start from a spread of 1%, so they cover less where it is far more. Alarms must hold everywhere.
@pytest.mark.parametrize(
    ("spread", "least_same", "coverage"), [(0.01, 0.95, 0.95), (0.025, 0.85, 0.88), (0.05, 0.3, 0.88)]
)
def test_paired_gate_has_low_false_positive_rate(spread, least_same, coverage):
    rng = np.random.default_rng(1)
    outcome = [simulate_paired(rng, 0, spread)[0] for _ in range(600)]
    assert count_verdict_fractions(outcome)["slower"] <= 0.01 / CASES
    assert count_verdict_fractions(outcome)["same"] >= least_same
    assert np.mean([each.ratio.low <= 1 <= each.ratio.high for each in outcome]) >= coverage


@pytest.mark.parametrize(("spread", "least"), [(0.01, 0.95), (0.02, 0.9)])
def test_paired_gate_detects_10_percent_slowdown(spread, least):
    rng = np.random.default_rng(2)
    outcome = count_verdict_fractions(simulate_paired(rng, 0.1, spread)[0] for _ in range(200))
    assert outcome["slower"] >= least
    assert outcome["same"] <= 0.01


def test_paired_gate_adds_pairs_only_while_inconclusive():
    rng = np.random.default_rng(3)
    clear, borderline = (
        [simulate_paired(rng, slowdown, 0.005)[1] for _ in range(30)] for slowdown in (0, 0.048)
    )
    assert np.median(clear) == 2
    assert max(borderline) == MAX_PAIRS


def test_paired_gate_detects_4_percent_slowdown_at_a_threshold_of_2():
    rng = np.random.default_rng(4)
    outcomes = (simulate_paired(rng, 0.04, 0.01, threshold=0.02)[0] for _ in range(60))
    assert count_verdict_fractions(outcomes)["slower"] >= 0.9


@pytest.mark.parametrize(
    ("ms", "verdict"), [(10.1, "same"), (13, "slower"), (7, "faster"), (10.7, "inconclusive")]
)
def test_unpaired_runs_allow_for_the_spread_between_processes(ms, verdict):
    outcome = classify_change(make_result(MATMUL_CASE, 10), make_result(MATMUL_CASE, ms), THRESHOLD, CASES)
    assert (outcome.verdict, outcome.ratio.value) == (verdict, pytest.approx(ms / 10))


def test_sure_slowdown_under_the_threshold_is_no_regression():
    base, new = (
        make_result(MATMUL_CASE, *[10] * 10, timing_group_id="h"),
        make_result(MATMUL_CASE, *[11.5] * 10, timing_group_id="h"),
    )
    assert [classify_change(base, new, threshold, CASES).verdict for threshold in (0.1, 0.2)] == [
        "slower",
        "same",
    ]


def test_more_cases_need_more_evidence():
    assert [
        classify_change(make_result(MATMUL_CASE, 10), make_result(MATMUL_CASE, 11.4), THRESHOLD, n).verdict
        for n in (1, 100)
    ] == [
        "slower",
        "inconclusive",
    ]
