"""The roofline microbenchmarks' behaviour on GPUs, NEON and heterogeneous cores, checked on any CPU."""

import numpy as np
import pytest
from tinygrad import dtypes

from bench.worker.profiler import microbenchmarks
from minigpt.kernels.cpu.target import NEON, Cpu
from minigpt.runtime.transfer import read, upload

from support.kernel_assembly import build_program, list_instructions


@pytest.mark.parametrize("streams", [1, microbenchmarks.UNROLL])
@pytest.mark.parametrize("slice_bytes", [2**14, 2 * microbenchmarks.CHUNK_BYTES])
def test_fast_core_takes_over_chunks_within_its_own_slice(slice_bytes, streams):
    def count_visits(threads):
        bench, data = (
            microbenchmarks._Bench(threads),
            upload(np.zeros(microbenchmarks.CHUNK_BYTES, np.float32)),
        )
        lanes = bench.target.lanes
        replay = bench.compile_kernel(
            microbenchmarks.sweep_shared_chunks, data, tasks=2, lanes=lanes, updates=True, streams=streams
        )
        bench.measure_seconds(replay, (6, 0, slice_bytes // (4 * lanes * microbenchmarks.UNROLL)))
        return read(data)

    single_thread_visits = count_visits(1)  # the second task starts only when the first has finished
    assert (single_thread_visits[: slice_bytes // 4] == 6 * microbenchmarks.CHUNK_BYTES // slice_bytes).all()
    assert 4 * single_thread_visits.sum() == 4 * count_visits(2).sum() == 6 * microbenchmarks.CHUNK_BYTES


@pytest.mark.parametrize("relaunches", [False, True])
def test_gpu_trial_amortizes_synchronization(relaunches, monkeypatch):
    bench = microbenchmarks._Bench(1)
    bench.on_cpu = False
    monkeypatch.setattr(
        bench, "measure_seconds", lambda _, counts, launches=1: 3e-4 + 1e-3 * counts[0] * launches
    )
    assert bench.create_rate_trial(None, 1e9, relaunches=relaunches)() == pytest.approx(1e12, rel=0.03)


def test_neon_flop_kernel_has_no_move_per_multiply_add():
    layouts = ((1024,), dtypes.float), ((3,), dtypes.int)
    options = {"tasks": 2, "lanes": 4, "chains": 24, "accumulates": True}
    program = build_program(Cpu(*NEON), microbenchmarks.multiply_add, *layouts, **options)
    instructions = list_instructions(program, "--target=arm64-none-unknown-elf")
    assert instructions.count("fmla") == 24 * microbenchmarks.UNROLL
    assert instructions.count("mov") < 24
