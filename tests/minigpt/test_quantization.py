"""Rounding weights to block-scaled int8."""

import numpy as np
import pytest

from minigpt import quantization
from minigpt.errors import UsageError


@pytest.mark.parametrize("seed", range(5))
def test_error_is_within_half_a_step_and_rounding_again_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    matrix = (rng.standard_normal((7, 96)) * 10 ** rng.uniform(-2, 2, (7, 1))).astype(np.float32)
    matrix[0, :32] = 0
    rounded = quantization.round_matrix(matrix)
    steps = np.abs(matrix).reshape(7, 3, 32).max(-1).repeat(32, -1) / 127
    assert (np.abs(rounded - matrix) <= 0.501 * steps).all()
    np.testing.assert_array_equal(quantization.round_matrix(rounded), rounded, strict=True)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e8])
def test_weight_without_fp16_scale_is_rejected(value):
    with pytest.raises(UsageError, match="too large"):
        quantization.quantize_matrix(np.full((1, 32), value, np.float32))
