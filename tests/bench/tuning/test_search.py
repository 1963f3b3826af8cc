"""The search, on a simulated worker."""

import math
from collections import Counter

from bench.schema.tuning import CandidateResult, TunableKernel
from bench.tuning import mutations
from bench.tuning.register_tiles import Simd, rank_register_tiles
from bench.tuning.search import KernelSearch, ScheduleSearch
from minigpt.schedules import LoopNest, Operation, format_schedule, parse_schedule

AVX2 = Simd(8, 16)


def create_linear_nest(rows=96, columns=64, depth=128):
    return LoopNest((rows, columns, depth), 2, ((depth, 0, 1), (0, depth, 1)), 26, "upcast 0 4", False)


def create_search(key, step_s=1.0, min_step_s=0.0, **options):
    return KernelSearch(TunableKernel(key, key, create_linear_nest(**options)), step_s, min_step_s)


def run_search(kernels, get_time, batch_count=20, simd=AVX2):
    search, tried = ScheduleSearch(kernels, simd), []
    for _ in range(batch_count):
        candidates = search.propose_candidates(4)
        times = [get_time(candidate.key, parse_schedule(candidate.schedule)) for candidate in candidates]
        search.record_results(candidates, [CandidateResult(time_s, 1, 0.1) for time_s in times])
        tried += candidates
    return tried


def test_trials_follow_the_time_above_the_roofline():
    kernels = [
        create_search("far"),
        create_search("near", min_step_s=0.99),
        create_search("small", step_s=0.01),
    ]
    counts = Counter(candidate.key for candidate in run_search(kernels, lambda *_: 1))
    assert counts["far"] > 2 * counts["near"] > 4 * counts["small"]


def test_no_schedule_is_tried_twice_and_each_divides_its_axes():
    for simd in (AVX2, None):
        kernel = create_search("a", rows=30, columns=7)
        tried = [candidate.schedule for candidate in run_search([kernel], lambda *_: 1, simd=simd)]
        assert len(set(tried)) == len(tried) > 20
        for schedule in map(parse_schedule, tried):
            splits = [x for x in schedule if x.operation is not Operation.VECTORIZE]
            for axis, size in enumerate((30, 7, 128)):
                assert size % math.prod(x.amount for x in splits if x.axis == axis) == 0


def test_mutation_reaches_an_optimum_that_the_cost_model_does_not_propose():
    def get_time(_, schedule):
        unroll = math.prod(x.amount for x in schedule if x.operation is Operation.UNROLL)
        return 0.5 + abs(math.log2(unroll) - 3) / 8

    kernel = create_search("a")
    run_search([kernel], get_time, batch_count=40)
    assert "unroll 2 8" in format_schedule(kernel.best_schedule)


def test_gain_within_noise_or_failure_keeps_the_default_schedule():
    for time_s in (0.97, None):
        kernel = create_search("a")
        run_search([kernel], lambda *_, time_s=time_s: time_s)
        assert kernel.best_schedule is None


def test_winner_of_a_similar_kernel_is_fitted_and_tried_first():
    solved, other = create_search("solved", step_s=1e-9), create_search("other", rows=50, columns=32)
    solved.speedups[parse_schedule("upcast 0 6, upcast 1 2, tile 1 4, vectorize 2 8")] = 3
    (candidate,) = ScheduleSearch([solved, other], AVX2).propose_candidates(1)
    assert candidate.schedule == "upcast 0 5, upcast 1 2, tile 1 4, vectorize 2 8"


def test_search_of_a_tiny_kernel_runs_out_of_candidates():
    nest = LoopNest((2,), 1, ((1,),), 5, "", False)
    search = ScheduleSearch([KernelSearch(TunableKernel("a", "a", nest), 1, 0)], AVX2)
    assert 0 < len(search.propose_candidates(100)) < 100
    assert not search.propose_candidates(1)


def test_first_tile_vectorizes_the_contiguous_axis():
    along_depth = rank_register_tiles(create_linear_nest(), AVX2)[0]
    nest = LoopNest((96, 64, 128), 2, ((128, 0, 1), (0, 1, 64)), 26, "", False)
    along_columns = rank_register_tiles(nest, AVX2)[0]
    assert (along_depth[-1].axis, along_columns[-1].axis) == (2, 1)
    assert mutations.is_feasible(nest, along_columns)
