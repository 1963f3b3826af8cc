"""The first-use check passes on the simulated GPU kernels, and runs them without a fallback."""

import pytest

from minigpt.api import self_test
from minigpt.kernels.gpu.target import CUDA, METAL

from support.gpu_simulator import EmulatedOps


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("gpu", [CUDA, METAL], ids=["cuda", "metal"])
@pytest.mark.parametrize(
    "check_workload", [self_test.check_forward, self_test.check_decode, self_test.check_train]
)
def test_self_test_passes_on_simulated_gpu_without_fallback(check_workload, gpu, dtype):
    with EmulatedOps(gpu).running() as ops:
        check_workload(ops, dtype)
    assert ops.kernels
    assert not ops.fallbacks
