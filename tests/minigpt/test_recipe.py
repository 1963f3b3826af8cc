"""The learning-rate schedule."""

import pytest

from minigpt.recipe import Recipe


def test_learning_rate_has_linear_warmup_and_cosine_decay():
    rates = list(map(Recipe(batch=1, seq=2).compute_learning_rate, (1, 50, 100, 575, 1050, 2000)))
    assert rates == pytest.approx([1e-5, 5e-4, 1e-3, 1e-4 + 9e-4 * (2 + 2**0.5) / 4, 5.5e-4, 1e-4])
