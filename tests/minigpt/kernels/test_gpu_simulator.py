"""The simulator must catch each kind of mistake that the other GPU tests trust it to."""

from unittest import mock

import numpy as np
import pytest

from minigpt.kernels.gpu import intrinsics
from minigpt.kernels.gpu.kernel import GpuKernel
from minigpt.kernels.gpu.target import CUDA, METAL
from minigpt.kernels.launch import launch
from minigpt.runtime.transfer import upload

from support.gpu_simulator import EmulatedOps
from support.gpu_simulator.memory import SimulationError


def past_the_end(k, x):
    x.store(k.thread + 200, 1.0)


def load_misaligned(k, x):
    x.store(k.thread, x.load(k.thread * 2, 4)[0])


def two_writers(k, x):
    x.store(k.thread // 2, 1.0)


def two_blocks_write(k, x):
    k.declare_grid(2, 64)
    x.store(k.thread, 1.0)


def never_written(k, x):
    x.store(k.thread, k.allocate_shared(64).load(k.thread))


def overwritten_while_read(k, x):
    (shared_buffer := k.allocate_shared(64)).store(k.thread, 1.0)
    k.emit_barrier()
    shared_buffer.store(k.thread, shared_buffer.load(k.thread ^ 32))


def divergent_barrier(k, x):
    with k.when(k.warp < 1):
        k.emit_barrier()


def divergent_shuffle(k, x):
    with k.when(k.lane < 16):
        x.store(k.thread, intrinsics.shuffle_warp(k, k.lane, k.lane ^ 16))


def copy_left_behind(k, x):
    intrinsics.copy(k, k.allocate_shared(256) + k.thread * 4, x + k.thread * 4, True)


MISTAKES = {
    past_the_end: "out of bounds",
    load_misaligned: "misaligned",
    two_writers: "races with another thread's write",
    two_blocks_write: "races with another thread's write",
    never_written: "before it is written",
    overwritten_while_read: "races with another thread's read",
    divergent_barrier: "only some threads reach a barrier",
    divergent_shuffle: "only some threads reach a shuffle",
    copy_left_behind: "ends with a copy under way",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_a_fault(mistake):
    def planted(k, x):
        k.declare_grid(1, 64)
        mistake(k, x)

    with EmulatedOps(CUDA).running() as ops, pytest.raises(SimulationError, match=MISTAKES[mistake]):
        launch(ops.target, planted, upload(np.zeros(256, np.float32)))[0].realize()


def run_matmul(gpu):
    with EmulatedOps(gpu).running() as ops:
        x = upload(np.ones((32, 512), np.float16))
        return ops.linear(x, x, None).numpy()


@pytest.mark.parametrize("gpu", [CUDA, METAL], ids=["cuda", "metal"])
def test_the_matmul_without_its_barrier_is_a_race(gpu):
    assert (run_matmul(gpu) == 512).all()
    with mock.patch.object(GpuKernel, "emit_barrier"), pytest.raises(SimulationError, match="races"):
        run_matmul(gpu)


def test_the_matmul_that_waits_for_one_group_too_few_is_a_race():
    wait = intrinsics.await_copies
    with (
        mock.patch.object(intrinsics, "await_copies", lambda k, pending: wait(k, pending + 1)),
        pytest.raises(SimulationError, match="not waited for"),
    ):
        run_matmul(CUDA)
