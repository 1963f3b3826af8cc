"""The bytes that each tuned kernel claims, which set its roof, against those the simulator sees it touch."""

from unittest import mock

import numpy as np
import pytest
from tinygrad import Context

from bench.schema.case import Case
from minigpt.config import Config
from minigpt.kernels.cpu import CpuOps
from minigpt.kernels.cpu.target import Cpu
from minigpt.kernels.gpu.target import CUDA
from minigpt.kernels.launch import Launchable
from minigpt.runtime.transfer import upload

from support import gpu_simulator
from support.gpu_simulator import EmulatedOps, simulator
from support.gpu_simulator.memory import NO_THREAD


@pytest.fixture
def launches():
    """For each simulated launch: its name, the bytes that it claimed, and those that it read plus wrote."""
    seen = []

    def simulate(k, arrays):
        with mock.patch.object(simulator, "_Blocks", wraps=simulator._Blocks) as blocks:
            simulator.simulate(k, arrays)
        touched = sum(
            int((threads != NO_THREAD).sum()) * buffer.values.itemsize
            for buffer in blocks.call_args.args[1].values()
            for threads in (buffer.reader, buffer.writer)
        )
        seen.append((k.name, k.traffic, touched))

    with mock.patch.object(gpu_simulator, "simulate", simulate):
        yield seen


def assert_claims_hold(launches):
    assert launches
    # Ids that repeat look up fewer rows than a kernel can know of.
    assert not {row for row in launches if row[1] != pytest.approx(row[2], rel=0.05)}


@pytest.mark.parametrize("tied", [True, False])
def test_a_training_step_with_a_table_far_longer_than_its_batch(tied, launches, verify_case):
    config = Config(vocab=700, context=128, dim=32, heads=1, layers=1, bias=True, tied=tied)
    with EmulatedOps(CUDA).running() as ops, mock.patch("minigpt.ops.for_kernels", lambda _: ops):
        assert verify_case(Case("train", config=config, batch=1, seq=16, kernels="tuned"))["status"] == "ok"
    assert_claims_hold(launches)


def partial_kernels(ops):
    """Each touches a small part of one of its buffers. The cache is half full, as its claim supposes."""

    def create_floats(*shape):
        return upload(np.ones(shape, np.float32))

    def create_integers(values):
        return upload(np.array(values, np.int32))

    ids = create_integers([range(8), range(8, 16)])
    with Context(TRAINING=0):
        return [
            ops.embed(ids, create_floats(500, 32), create_floats(300, 32), 0),
            ops.launch_kernel(
                "embed_gradient", create_floats(500, 32), create_floats(2, 8, 32), ids, onto=True
            )[0],
            ops.launch_kernel(
                "embed_gradient", create_floats(500, 32), create_floats(2, 8, 32), ids, onto=False
            )[0],
            ops.launch_kernel("squared_norm", create_floats(5000), create_floats(64), first=7, count=1)[0],
            ops.cached_attention(
                create_floats(1, 4, 96), create_floats(2, 1, 1, 64, 32), create_integers([32])
            ),
            ops.launch_kernel(
                "pick",
                create_integers(np.zeros((1, 900))),
                create_integers([[0]]),
                create_floats(1, 1, 70),
                create_integers([3]),
            )[0],
        ]


def test_kernels_that_touch_part_of_a_buffer_on_both_devices(launches):
    with EmulatedOps(CUDA).running() as ops:
        for output in partial_kernels(ops):
            output.realize()
    assert_claims_hold(launches)

    claims, program = [], Launchable.build_program

    def record_traffic(k, name):
        claims.append((name, k.traffic))
        return program(k, name)

    with mock.patch.object(Launchable, "build_program", record_traffic):
        partial_kernels(CpuOps(Cpu(4, 2, 2)))  # a tile of its own, so that no kernel is written already
    assert claims == [(name, claimed) for name, claimed, _ in launches]
