"""Initial weights and sinusoidal positions."""

import math

import numpy as np
import pytest

from minigpt.config import Config
from minigpt.weights import compute_sinusoids, initial, shapes


@pytest.mark.parametrize("init", ["normal", "glorot"])
def test_initial_weights_have_documented_distribution(init):
    config = Config(vocab=100, context=64, dim=128, heads=4, layers=8, bias=True, tied=False, init=init)
    weights = initial(config, np.random.default_rng(0))
    assert {name: array.shape for name, array in weights.items()} == shapes(config)
    for name, array in weights.items():
        assert array.dtype == np.float32
        if array.ndim == 1:
            assert (array == (0 if name.endswith("bias") else 1)).all(), name
            continue
        if init == "glorot":
            stddev, kurtosis = math.sqrt(2 / sum(array.shape)), 1.8
        else:
            stddev, kurtosis = 0.005 if "c_proj" in name else 0.02, 3
        standardized = array / stddev
        assert [standardized.mean(), standardized.std()] == pytest.approx([0, 1], abs=0.04), name
        assert (standardized**4).mean() / standardized.var() ** 2 == pytest.approx(kurtosis, abs=0.25), name


def test_sinusoids_follow_the_transformer_papers_formula(tiny_case):
    table = compute_sinusoids(tiny_case.config) * math.sqrt(8)
    np.testing.assert_allclose(table[3, 0::2], np.sin([3, 0.3, 0.03, 0.003]), rtol=1e-6)
    np.testing.assert_allclose(table[3, 1::2], np.cos([3, 0.3, 0.03, 0.003]), rtol=1e-6)
