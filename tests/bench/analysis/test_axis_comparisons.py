"""Which cases are paired, and what the report says of them."""

import random
import re
from dataclasses import replace

import pytest

from bench.analysis import axis_comparisons
from bench.analysis.merging import build_rows, get_machine_labels, select_latest_rows
from bench.report.sections.claims import build_claims_section
from bench.schema.case import Case
from bench.schema.results import Result
from minigpt.config import PRESETS

from support.report_fakes import (
    CUDA,
    FUSED,
    HALF,
    JAX,
    METAL,
    NUMPY,
    SAMPLE_FACTORS,
    TORCH,
    TUNED,
    UNFUSED,
    make_result,
    make_run,
)


def pairs_of(comparison, *results):
    return comparison.find_pairs(build_rows([make_run(*results)]))


def test_pairs_are_all_and_only_the_cases_that_differ_in_one_axis():
    rng = random.Random(0)
    axes = {
        "workload": ("forward", "train"),
        "batch": (1, 12),
        "kernels": ("unfused", "fused"),
        "beam": (0, 2),
    }
    axes |= {"dtype": ("fp32", "fp16"), "device": ("cpu", "cuda"), "env": ((), (("TC", "0"),))}
    axes |= {"accumulate": (1, 2)}
    cases = {Case(**{axis: rng.choice(values) for axis, values in axes.items()}) for _ in range(100)}
    compared = {"kernels": "FUSION", "beam": "BEAM", "dtype": "FP16", "device": "DEVICE", "env": "ENV"}
    for axis, name in (compared | {"accumulate": "ACCUMULATION"}).items():
        base, other = axes[axis]
        expected = {(replace(case, **{axis: other}), case) for case in cases if getattr(case, axis) == base}
        results = pairs_of(getattr(axis_comparisons, name), *(make_result(case, 1) for case in cases))
        assert results
        assert {(p.subject.case, p.baseline.case) for p in results} == {p for p in expected if p[0] in cases}


def test_numpy_stands_against_every_dtype_and_device_but_peers_only_against_their_own():
    results = [make_result(case, 1) for case in (FUSED, HALF, CUDA, NUMPY, TORCH, replace(FUSED, threads=1))]
    assert {p.subject.case for p in pairs_of(axis_comparisons.NUMPY, *results)} == {FUSED, HALF, CUDA, TORCH}
    peer_pairs = pairs_of(axis_comparisons.PEERS, *results)
    assert [(p.subject.case, p.baseline.case) for p in peer_pairs] == [(FUSED, NUMPY), (FUSED, TORCH)]
    assert not pairs_of(axis_comparisons.PEERS, make_result(FUSED, 1), make_result(NUMPY, 1))


def test_fusion_leaves_out_the_tuned_kernels():
    results = [make_result(case, 1) for case in (UNFUSED, FUSED, TUNED)]
    for comparison, expected in (
        (axis_comparisons.FUSION, (FUSED, UNFUSED)),
        (axis_comparisons.TUNED, (TUNED, FUSED)),
    ):
        assert [(p.subject.case, p.baseline.case) for p in pairs_of(comparison, *results)] == [expected]


def test_only_devices_are_compared_across_machines():
    rows = build_rows(
        [
            make_run(make_result(FUSED, 1)),
            make_run(make_result(UNFUSED, 1), make_result(CUDA, 1), label="other"),
        ]
    )
    assert not axis_comparisons.FUSION.find_pairs(rows)
    assert len(axis_comparisons.DEVICE.find_pairs(rows)) == 1


@pytest.mark.parametrize(("ms", "steps"), [(3, "1,429"), (9.9, "never"), (20, "never")])
def test_beam_search_breaks_even_only_with_clear_speedup(ms, steps):
    searched = make_result(replace(FUSED, beam=2), ms, SAMPLE_FACTORS[::-1], search_s=10.0)
    (pair,) = pairs_of(axis_comparisons.BEAM, make_result(FUSED, 10), searched)
    assert axis_comparisons.BEAM.details(pair) == {"search s": "10.0", "steps to repay": steps}


def test_latest_attempt_counts_even_if_it_failed_but_a_skip_hides_nothing():
    new = make_run(Result(FUSED, "wrong", "NaN"), Result(CUDA, "skipped", "no driver"), day=2)
    rows = select_latest_rows(build_rows([new, make_run(make_result(FUSED, 1), make_result(CUDA, 1))]))
    assert [row.result.status for row in rows] == ["wrong", "ok"]


def test_different_machines_with_one_label_are_not_merged():
    first, second = (make_run(make_result(CUDA, 1, hardware=gpu_result)) for gpu_result in ("A100", "H100"))
    runs = [first, second, make_run(make_result(FUSED, 1)), make_run(fingerprint="other"), second]
    assert get_machine_labels(runs) == ["box", "box (2)", "box", "box (3)", "box (2)"]


def gpt2_training(case):
    return replace(case, workload="train", size="gpt2", config=PRESETS["gpt2"])


@pytest.mark.parametrize(
    ("claim", "results", "expected"),
    [
        (
            0,
            [
                make_result(UNFUSED, 31),
                make_result(FUSED, 10),
                make_result(replace(UNFUSED, beam=2), 1),
                make_result(replace(FUSED, beam=2), 1),
            ],
            "1.00× .* to 3.10× .* 3× or more in 1 of 2",
        ),
        (0, [make_result(UNFUSED, 29), make_result(FUSED, 10), make_result(TUNED, 1)], "^2.90× .* in 0 of 1"),
        (0, [make_result(UNFUSED, 29), make_result(TUNED, 1)], "not measured"),
        (
            1,
            [make_result(FUSED, 1, peak_mb=10), make_result(HALF, 1, peak_mb=5.2)],
            "^0.520 .* halved in 1 of 1",
        ),
        (
            1,
            [make_result(FUSED, 1, peak_mb=10), make_result(HALF, 1, peak_mb=7)],
            "^0.700 .* halved in 0 of 1",
        ),
        (
            2,
            [make_result(NUMPY, 11), make_result(CUDA, 1), make_result(replace(CUDA, kernels="unfused"), 9)],
            "^11.0× .* in 1 of 1",
        ),
        (
            1,
            [make_result(UNFUSED, 1, peak_mb=1), make_result(replace(UNFUSED, dtype="fp16"), 1, peak_mb=2)],
            "not measured",
        ),
        (
            2,
            [make_result(NUMPY, 11), make_result(CUDA, 1), make_result(METAL, 2)],
            "^5.50× .* to 11.0× .* in 1 of 2",
        ),
        (2, [make_result(NUMPY, 11), make_result(FUSED, 1)], "not measured"),
        (3, [make_result(gpt2_training(UNFUSED), 9), make_result(gpt2_training(HALF), 1)], "not measured"),
        (3, [make_result(UNFUSED, 9), make_result(replace(HALF, accumulate=2), 2)], "^4.50× .* in 1 of 1"),
        (
            3,
            [make_result(UNFUSED, 9), make_result(replace(HALF, accumulate=2), 3), make_result(HALF, 1)],
            "^3.00× .* in 0 of 1",
        ),
        (
            4,
            [make_result(gpt2_training(JAX), 21), make_result(gpt2_training(FUSED), 10)],
            "^2.10× .* in 1 of 1",
        ),
        (
            4,
            [make_result(gpt2_training(JAX), 19), make_result(gpt2_training(FUSED), 10)],
            "^1.90× .* in 0 of 1",
        ),
        (
            4,
            [
                make_result(replace(JAX, workload="train"), 9),
                make_result(replace(FUSED, workload="train"), 1),
            ],
            "not measured",
        ),
    ],
)
def test_tutorial_claims_show_what_was_measured(claim, results, expected):
    rows = build_rows([make_run(*results)])
    section = build_claims_section(
        rows, {each.key: each.find_pairs(rows) for each in axis_comparisons.COMPARISONS}
    )
    assert re.search(expected, section.tables[0].measured[claim])


def test_int8_training_without_kl_divergence_is_not_labeled_unverified():
    lora = replace(FUSED, workload="train", lora_rank=8)
    results = make_result(lora, 2), make_result(replace(lora, quantize="int8"), 1)
    (pair,) = pairs_of(axis_comparisons.QUANTIZATION, *results)
    assert axis_comparisons.QUANTIZATION.details(pair)["KL divergence"] == ""
