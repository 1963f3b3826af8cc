import numpy as np
import pytest
import scipy.stats

from bench.analysis.estimates import (
    Estimate,
    divide_estimates,
    estimate_median,
    estimate_paired_ratio,
    estimate_speedup,
    estimate_time,
)
from bench.analysis.formatting import classify_speedup

from support.gate_fakes import MATMUL_CASE, make_result


def test_medians_interval_matches_the_sign_tests_table():
    assert estimate_median(range(1, 7)) == (3.5, 1, 6)
    assert estimate_median(range(1, 21)) == (10.5, 6, 15)


def test_medians_interval_covers_a_skewed_distributions_median():
    rng = np.random.default_rng(0)
    intervals = [estimate_median(list(rng.lognormal(0, 1, 14))) for _ in range(300)]
    assert np.mean([estimate.low <= 1 <= estimate.high for estimate in intervals]) >= 0.95


def test_pairing_cancels_drift_that_an_unpaired_ratio_must_allow_for():
    machine = np.linspace(1, 2, 10)
    slow, fast = list(3 * machine), list(machine)
    assert estimate_paired_ratio(slow, fast) == pytest.approx((3, 3, 3))
    unpaired = divide_estimates(estimate_median(slow), estimate_median(fast))
    assert unpaired.low < 2 < unpaired.value == pytest.approx(3)
    assert unpaired.high > 4


@pytest.mark.parametrize(("process_ms", "expected_ms"), [((20, 10), 15), ((20, 10, 11), 11)])
def test_time_and_speedup_use_every_process(process_ms, expected_ms):
    result = make_result(MATMUL_CASE, *process_ms, timing_group_id="group")
    baseline = make_result(MATMUL_CASE, 33, timing_group_id="group")
    assert estimate_time(result).value == result.median_time_s == pytest.approx(expected_ms / 1e3)
    assert estimate_speedup(result, baseline).value == pytest.approx(33 / expected_ms)


@pytest.mark.parametrize(
    ("speedup", "expected"),
    [
        (Estimate(1.02, 1.01, 1.03), "no clear difference"),
        (Estimate(0.98, 0.97, 0.99), "no clear difference"),
        (Estimate(1.2, 0.9, 1.5), "no clear difference"),
        (Estimate(1.06, 1.01, 1.1), "faster"),
        (Estimate(0.94, 0.9, 0.99), "slower"),
    ],
)
def test_report_verdict_requires_significance_and_gate_threshold(speedup, expected):
    assert classify_speedup(speedup) == expected


@pytest.mark.parametrize("count", [6, 7, 9, 12, 17, 50, 1500])
def test_interval_of_median_matches_scipy(count):
    expected = scipy.stats.quantile_test(range(count)).confidence_interval(0.95)
    assert estimate_median(range(count))[1:] == (expected.low, expected.high)
