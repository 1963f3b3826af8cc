"""The CPU kernels' property tests on NEON code, under qemu-user. KERNEL_SEEDS=200 makes it a long sweep."""

import os
import shutil

import numpy as np
import pytest
import test_cpu_kernels as properties
from ml_dtypes import bfloat16

from bench.worker.profiler.microbenchmarks import multiply_bfloat16
from minigpt.kernels.cpu.target import NEON, Cpu
from minigpt.kernels.launch import launch
from minigpt.runtime.transfer import upload

from support.arm_emulator import ArmOps

pytestmark = pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="qemu-aarch64 is not on the PATH")
SEEDS = range(int(os.environ.get("KERNEL_SEEDS", 2)))


class KernelTestCase(properties.KernelTestCase):
    def draw_size(self, small, large):
        return super().draw_size(small, min(large, 4 * small))


@pytest.fixture(params=SEEDS)
def trial(request):
    case = KernelTestCase(request.param)
    with ArmOps(Cpu(*NEON, threads=3, features=frozenset({"asimd", "bf16"}))).running() as case.ops:
        yield case


test_linear = properties.test_linear
test_layernorm = properties.test_layernorm
test_attention = properties.test_attention
test_grouped_attention = properties.test_decoding_with_grouped_queries_equals_attention_on_repeated_heads
test_cached_attention = properties.test_cached_attention_in_pieces_equals_attention
test_cross_entropy = properties.test_cross_entropy
test_embedding = properties.test_embedding
test_adamw_and_norm = properties.test_adamw_and_norm
test_pick = properties.test_pick_takes_the_first_largest
test_quantized_linear = properties.test_quantized_linear


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dot_kernel_count"),
    [(50, 38, 22, 3), (300, 2070, 18, 3), (54, 9, 2060, 2), (51, 37, 23, 0)],  # an odd depth has no pairs
)
def test_bf16_linear_and_its_gradients_use_the_dot_product(rows, depth, columns, dot_kernel_count):
    trial = KernelTestCase(0)
    trial.dtype, trial.tolerance = bfloat16, 3e-3
    x, d = trial.draw_normal(1, rows, depth), trial.draw_normal(1, rows, columns)
    weight = trial.draw_normal(columns, depth)
    with ArmOps(Cpu(*NEON, threads=2, features=frozenset({"bf16"}))).running() as trial.ops:
        gradients = [d @ weight, d[0].T @ x[0]]
        trial.check_op(
            lambda x, weight: trial.ops.linear(x, weight, None), [x, weight], x @ weight.T, d, gradients
        )
    assert sum("bfdot" in kernel.source for kernel in trial.ops.kernels) == dot_kernel_count


def test_bf16_roofline_kernel_runs_every_dot_product():
    """It stores the total of its chains only if that is negative."""
    with ArmOps(Cpu(*NEON, features=frozenset({"bf16"}))).running() as ops:
        values = np.zeros(64, np.float32)
        values[:8] = np.repeat([-1, 2], 8).astype(bfloat16).view(np.float32)
        operands = upload(values), upload(np.array([5], np.int32))
        total = launch(ops.target, multiply_bfloat16, *operands, tasks=1, chains=3)[0].numpy()[0]
    assert total == -2 * 8 * 5 * 3
