"""What `minigpt.tinygrad_adapter` needs of tinygrad beyond its public names. Run it first in an upgrade."""

import pkgutil

import numpy as np
import pytest
from tinygrad import Context, Tensor, TinyJit, codegen
from tinygrad.engine import realize

from minigpt.runtime import environment
from minigpt.runtime.transfer import read, upload, write
from minigpt.tinygrad_adapter import kernel_cache
from minigpt.tinygrad_adapter.jit import CapturedStep, flatten_graph_launch
from minigpt.tinygrad_adapter.scheduler import unfused

NAMES = {
    "buffers": [
        "device:Buffer.ensure_allocated",
        "device:Allocator._copyin",
        "device:Allocator._copyout",
        "dtype:_from_np_dtype",
        "dtype:_to_np_dtype",
        "uop.ops:UOp.buffer",
        "uop.ops:UOp.has_buffer_identity",
        "uop.ops:UOp.marg",
        "uop.ops:Ops.SHRINK",
    ],
    "rng": ["tensor:Tensor._device_seeds", "tensor:Tensor._device_rng_counters"],
    "initialization": ["helpers:NUM_CPU_THREADS.key", "helpers:PARALLEL.key"],
    "compile_workers": ["engine.worker:_WorkerContext.Process", "engine.worker:_WorkerProcess"],
    "jit": ["uop.ops:Ops.CUSTOM_FUNCTION"],
    "scheduler": [
        "tensor:create_linear_with_vars",
        "uop.ops:GroupOp.ALU",
        "uop.ops:GroupOp.Comparison",
        "uop.ops:UOp.base",
        "uop.ops:UOp.max_numel",
    ],
    "kernel_cache": [
        "codegen.opt.search:beam_search",
        "engine.realize:to_program_cache",
        "engine.worker:terminate_worker_pool",
        "helpers:_db_connection",
        "helpers:_db_tables",
        "helpers:getenv.cache_clear",
        "helpers:diskcache_get",
        "helpers:diskcache_put",
        "uop.ops:KernelInfo.beam",
        "uop.ops:Ops.PARAM",
    ],
}


@pytest.mark.parametrize(("user", "name"), [(user, name) for user in NAMES for name in NAMES[user]])
def test_private_name_exists(user, name):
    try:
        pkgutil.resolve_name(f"tinygrad.{name}")
    except (ImportError, AttributeError):
        pytest.fail(f"tinygrad.{name} has moved, and minigpt/tinygrad_adapter/{user}.py uses it")


def test_settings_are_detected_in_tinygrad_source():
    assert {
        "DEV",
        "BEAM",
        "DEBUG",
        "CC",
        "CACHEDB",
        "PCONTIG",
        "JITBEAM",
    } <= environment.find_tinygrad_settings()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_transfers_agree_with_tinygrads_own(dtype):
    values = np.arange(6, dtype=dtype).reshape(2, 3)
    tensor = upload(np.zeros_like(values))
    write(tensor, values)
    np.testing.assert_array_equal(tensor.numpy(), values, strict=True)
    np.testing.assert_array_equal(read(Tensor(values).realize()), values, strict=True)
    np.testing.assert_array_equal(read(tensor[1:, 1:]), values[1:, 1:], strict=True)


def test_step_is_captured_on_first_call():
    assert TinyJit(print).cnt == 0, "TinyJit no longer counts its calls in `cnt`"
    x, traces = upload(np.ones(3, np.float32)), []
    replay = CapturedStep(lambda: traces.append("traced") or x * 2)
    assert read(replay()).tolist() == [2, 2, 2]
    write(x, np.arange(3))
    assert read(replay()).tolist() == [0, 2, 4]
    assert traces == ["traced"]
    assert [len(flatten_graph_launch(launch)) for launch in replay.launches] == [1]


def test_unfusing_still_reaches_the_scheduler_and_keeps_a_matmul_whole():
    x = upload(np.eye(3, dtype=np.float32))
    fused, unfused_step = (
        CapturedStep(lambda: (x @ x).sqrt() + 1),
        CapturedStep(lambda: (x @ x).sqrt() + 1, unfused),
    )
    np.testing.assert_array_equal(read(fused()), read(unfused_step()))
    assert (len(fused.launches), len(unfused_step.launches)) == (1, 3)


@pytest.fixture
def as_new_process(monkeypatch):
    """Clears the kernels and searches that are in memory, and keeps those on disk."""

    def clear_memory_caches():
        monkeypatch.setattr(realize, "to_program_cache", type(realize.to_program_cache)())
        monkeypatch.setattr(codegen, "to_program_cache", {})
        monkeypatch.setattr(kernel_cache, "search_seconds", {})

    return clear_memory_caches


def test_a_kernel_from_the_disk_cache_runs_without_being_lowered(as_new_process, monkeypatch):
    def run_kernel():
        as_new_process()
        return (upload(np.arange(7, dtype=np.float32)) * 3 + 11).tolist()

    first = run_kernel()
    monkeypatch.setattr(realize, "to_program", lambda *_: pytest.fail("lowered again"))
    assert run_kernel() == first == [11, 14, 17, 20, 23, 26, 29]


def test_search_time_is_reported_with_warm_cache(as_new_process):
    def run_search():
        as_new_process()
        with Context(BEAM=1):
            assert (upload(np.ones(2, np.float32)) * 19).tolist() == [19, 19]
        return sum(kernel_cache.search_seconds.values())

    assert run_search() == run_search() > 0
