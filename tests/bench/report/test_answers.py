"""The sentences that open a report."""

from dataclasses import replace

from bench.analysis.merging import build_rows
from bench.report.answers import build_answers
from bench.schema.profile import KernelStats, Profile
from bench.schema.results import Result

from support.report_fakes import CUDA, FUSED, HALF, JAX, NUMPY, TORCH, TUNED, UNFUSED, make_result, make_run


def get_answers(*results):
    return {
        answer.comparison.key: answer.sentences for answer in build_answers(build_rows([make_run(*results)]))
    }


def make_profile(matmul_ms, overhead_ms, launch_count):
    seconds = matmul_ms / 1e3
    kernel = KernelStats("a", "r", "mlp", "forward", "matmul", [], launch_count, *[seconds] * 3, 8e7, 1e6)
    return Profile([kernel], {}, seconds + overhead_ms / 1e3, overhead_ms / 1e3, 5, "host")


def test_fusion_has_its_ratio_interval_and_reason_and_ignores_tuned():
    (sentence,) = get_answers(
        make_result(UNFUSED, 10, profile=make_profile(4, 6, 310)),
        make_result(FUSED, 5, spread=[1] * 7, profile=make_profile(4, 1, 94)),
        make_result(TUNED, 0.1),
    )["fusion"]
    assert sentence == (
        "On nano, forward: fused is 2.00× faster than unfused (95% interval 1.94–2.06); launches go from "
        "310 to 94, and launch overhead, 60% of the step, goes from 6.00 ms to 1.00 ms."
    )


def test_ratio_within_the_threshold_is_not_called_faster():
    results = (
        make_result(UNFUSED, 10.2, profile=make_profile(8, 2.2, 9)),
        make_result(FUSED, 10, profile=make_profile(8, 2, 4)),
    )
    (sentence,) = get_answers(*results)["fusion"]
    assert "fused shows no clear difference from unfused (1.02×" in sentence
    assert sentence.endswith("80% of the step is matmuls, at 10.0 GFLOP/s.")


def test_largest_effect_leads_even_if_it_is_a_loss_and_the_range_follows():
    results = []
    for workload, ms in (("forward", 5), ("train", 40), ("decode", 10.1), ("mlp", 0.1)):
        results += [
            make_result(replace(UNFUSED, workload=workload), 10),
            make_result(replace(FUSED, workload=workload), ms),
        ]
    (sentence,) = get_answers(*results)["fusion"]
    assert sentence.startswith("On nano, train: fused is 4.00× slower than unfused (95% interval 4.00–4.00)")
    assert sentence.endswith("the 3 cases range from 4.00× slower to 2.00× faster.")  # without the single op


def test_unclear_ratio_does_not_bound_the_range():
    results = []
    for workload, ms, spread in (("forward", 20, 1), ("train", 40, 1), ("decode", 80, 100)):
        results += [
            make_result(replace(UNFUSED, workload=workload), 10, spread=[1] * 7),
            make_result(replace(FUSED, workload=workload), ms, spread=[1 / spread] * 3 + [1] * 4),
        ]
    (sentence,) = get_answers(*results)["fusion"]
    assert sentence.endswith("the 3 cases range from 4.00× slower to no clear difference.")


def test_unequal_thread_counts_are_named_beside_the_equal_thread_ratio():
    results = [make_result(FUSED, 40), make_result(NUMPY, 5, threads=2)]
    assert "1 thread against 2 (equal threads were not measured" in get_answers(*results)["numpy"][0]
    (sentence,) = get_answers(*results, make_result(replace(NUMPY, threads=1), 10))["numpy"]
    assert "is 8.00× slower than NumPy" in sentence
    assert "with 1 thread against 2, and 4.00× slower with 1 each" in sentence


def test_each_device_gets_its_own_sentence():
    results = [
        make_result(case, ms)
        for case, ms in ((FUSED, 1), (HALF, 2), (CUDA, 3), (replace(CUDA, dtype="fp16"), 1))
    ]
    on_cpu, on_cuda = get_answers(*results)["fp16"]
    assert on_cpu.startswith("On nano, forward, fused, CPU: FP16 is 2.00× slower than FP32")
    assert on_cuda.startswith("On nano, forward, fused, CUDA: FP16 is 3.00× faster than FP32")


def test_best_peer_may_be_numpy():
    results = [make_result(case, ms) for case, ms in ((TUNED, 1), (NUMPY, 2), (TORCH, 3), (JAX, 4))]
    (sentence,) = get_answers(*results)["peers"]
    assert "tuned is 2.00× faster than NumPy" in sentence


def test_question_without_an_answer_gives_the_cause_or_the_flags():
    answers = get_answers(
        make_result(FUSED, 1), Result(HALF, "wrong", "NaN"), Result(CUDA, "skipped", "no driver; get one")
    )
    assert answers["fp16"] == ["Not measured: NaN."]
    assert answers["devices"] == ["Not measured: no driver."]
    assert answers["fusion"] == ["Not measured: add --kernels unfused,fused."]
    assert "peers" not in answers


def test_absent_devices_are_named_before_unsupported_combinations():
    peer = replace(NUMPY, engine="llama.cpp")
    answers = get_answers(
        Result(peer, "skipped", "llama.cpp runs only decode, prefill"),
        Result(replace(peer, device="cuda"), "skipped", "no driver"),
        make_result(FUSED, 1),
        Result(CUDA, "skipped", "no driver"),
        Result(replace(FUSED, device="metal"), "skipped", "not a Mac"),
    )
    assert answers["devices"] == ["Not measured: no driver; not a Mac."]
