"""Compares outputs with the float64 reference, for the benchmarks and for the first-use check."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from minigpt.config import PRECISIONS, AdamWConfig
from minigpt.reference import backward
from minigpt.weights import Weights

# A large rate, so that the update far exceeds the rounding error of the weights.
CHECKED_LEARNING_RATE = 0.1
PREVIOUS_STEP_COUNT = 3
_ROUNDED_ACTIVATION_TOLERANCE = 2e-2  # the tuned int8 kernels round activations to 16 bits, as FP16 does


def get_tolerance(dtype: str, quantize: str = "") -> float:
    return max(PRECISIONS[dtype].tolerance, _ROUNDED_ACTIVATION_TOLERANCE if quantize else 0)


class VerificationError(Exception):
    def __init__(self, reason: str, error: float | None = None) -> None:
        super().__init__(reason)
        self.error = error


@dataclass
class OutputVerifier:
    """Raises VerificationError for a relative L2 error above `tolerance`, and records the other errors."""

    tolerance: float
    errors: list[float] = field(default_factory=list)
    first_array: np.ndarray = field(default_factory=lambda: np.empty(0))  # that passed: logits, or a loss

    def check_array(
        self, name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float | None = None
    ) -> None:
        if actual.shape != expected.shape:
            raise VerificationError(f"{name} has shape {actual.shape}, not {expected.shape}")
        if not np.isfinite(actual).all():
            raise VerificationError(f"{name} holds NaN or infinity")
        if not np.isfinite(expected).all():
            raise VerificationError(f"the reference for {name} holds NaN or infinity")
        size = np.linalg.norm(expected.ravel())
        error = float(np.linalg.norm((actual - expected).ravel()) / (size or 1))
        limit = tolerance or self.tolerance
        if not error <= limit:
            raise VerificationError(
                f"{name} has a relative L2 error of {error:.2g}, above the tolerance {limit:g}", error
            )
        if not self.errors:
            self.first_array = actual
        self.errors.append(error)

    def check_logits(self, actual: np.ndarray, expected: np.ndarray) -> None:
        # Softmax ignores a row's offset, and real GPT-2's, near −100, would hide any error.
        actual, expected = (x - x.mean(-1, keepdims=True, dtype=np.float64) for x in (actual, expected))
        self.check_array("logits", actual, expected)

    def check_gradients(self, actual: Weights, expected: Weights) -> None:
        for name, gradient in expected.items():
            self.check_array(f"the gradient of {name}", actual[name], gradient)

    def check_adamw(self, before: Sequence[Weights], after: Sequence[Weights], gradients: Weights) -> None:
        """Check the step after PREVIOUS_STEP_COUNT. A state is (weights, first and second moments).

        `gradients` are the optimizer's own inputs, since Adam turns rounding in tiny ones into large errors.
        The optimizer is FP32 in either dtype, and FP16's tolerance would let a missing weight decay through.
        """
        for name, start in before[0].items():
            weight, mean, square = (group[name].astype(np.float64) for group in before)
            gradient = gradients[name].astype(np.float64)
            backward.adamw(
                AdamWConfig(), CHECKED_LEARNING_RATE, PREVIOUS_STEP_COUNT + 1, weight, gradient, mean, square
            )
            new_weight, new_mean, new_square = (group[name] for group in after)
            update = new_weight.astype(np.float64) - start
            self.check_array(f"the first moment of {name}", new_mean, mean, PRECISIONS["fp32"].tolerance)
            self.check_array(f"the second moment of {name}", new_square, square, PRECISIONS["fp32"].tolerance)
            self.check_array(f"the update of {name}", update, weight - start, PRECISIONS["fp32"].tolerance)


def cast_to_float64(arrays: Weights) -> Weights:
    return {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in arrays.items()}


def draw_moments(gradients: Weights) -> tuple[Weights, Weights]:
    """Return AdamW moments of the gradients' own size. From zero, the first update ignores the betas."""
    rng = np.random.default_rng(2)
    first_moments: Weights = {}
    second_moments: Weights = {}
    for name, gradient in gradients.items():
        size = float(np.sqrt(np.mean(gradient**2)))
        first_moments[name] = rng.standard_normal(gradient.shape, np.float32) * size
        second_moments[name] = (0.5 + rng.random(gradient.shape, np.float32)) * size**2
    return first_moments, second_moments
