"""Verifies a target's timed step against an eager run of a second instance, which has the same seed."""

import time

import numpy as np

from bench.worker.engines import Target, TargetRun
from minigpt.config import PRECISIONS
from minigpt.verification import OutputVerifier, VerificationError

# For values that depend on an update of the state: Adam turns rounding in tiny gradients into whole steps.
UPDATE_TOLERANCE = 0.05
DIVERGENCE_STEP_COUNT, DIVERGENCE_TIMEOUT_S = 32, 1.0


def verify_target(target: Target, actual: TargetRun) -> float | None:
    """Return the largest error of `actual`, or None if the target cannot be verified."""
    expected = target.run_reference()
    for run in (expected, actual):
        _check_run_is_finite(run, expected)
    if target.has_state:
        deadline = time.perf_counter() + DIVERGENCE_TIMEOUT_S
        for _ in range(DIVERGENCE_STEP_COUNT):
            if time.perf_counter() < deadline:
                target.run_step()
        check_divergence(target, actual)
    if not (expected.outputs[1] or expected.state_changes):
        return None
    verifier = OutputVerifier(PRECISIONS[target.dtype].tolerance)
    is_captured_step_correct = False
    try:
        _compare_outputs(verifier, actual.outputs[1], expected.outputs[1], verifier.tolerance)
        _compare_state_changes(verifier, actual, expected)
        is_captured_step_correct = True
        tolerance = UPDATE_TOLERANCE if expected.state_changes else verifier.tolerance
        _compare_outputs(verifier, actual.outputs[2], expected.outputs[2], tolerance)
    except VerificationError:
        if not target.host_times.has_own_jit:
            if is_captured_step_correct:
                return None  # the capture froze state that the step keeps in Python
            if not all(map(np.array_equal, actual.outputs[0], expected.outputs[0])):
                return None  # step 1 is eager in both, so the instances started from different states
        if not _are_runs_equal(expected, target.run_reference()):
            return None  # the seed does not determine the step
        raise
    return max(verifier.errors, default=None)


def check_divergence(target: Target, initial_run: TargetRun) -> None:
    """Raise VerificationError if the latest outputs hold a NaN, or an infinity that the first did not."""
    _check_outputs_are_finite(target.get_output(), initial_run.outputs[0], "a later step")


def _check_run_is_finite(run: TargetRun, reference: TargetRun) -> None:
    for index, output in enumerate(run.outputs[0], 1):
        if np.isposinf(output).any() and not reference.has_positive_infinity:
            raise VerificationError(
                f"output {index} of step 1 holds an infinity that is no mask: it overflows"
            )
    for number, outputs in enumerate(run.outputs, 1):
        _check_outputs_are_finite(outputs, reference.outputs[0], f"step {number}")
    for path, change in run.state_changes.items():
        if not np.isfinite(change).all():
            raise VerificationError(f"step 2 writes NaN or infinity to {path}: the step diverges")


def _check_outputs_are_finite(outputs: list[np.ndarray], initial: list[np.ndarray], step_name: str) -> None:
    for index, (output, first) in enumerate(zip(outputs, initial, strict=False), 1):
        if not np.isin(output[~np.isfinite(output)], first[np.isinf(first)]).all():
            cause = ": the step diverges" if np.isfinite(first).all() else ""
            raise VerificationError(f"output {index} of {step_name} holds NaN or infinity{cause}")


def _compare_outputs(
    verifier: OutputVerifier, outputs: list[np.ndarray], references: list[np.ndarray], tolerance: float
) -> None:
    if len(outputs) != len(references):
        raise VerificationError(f"the step returns {len(outputs)} outputs; expected {len(references)}")
    for index, (actual, expected) in enumerate(zip(outputs, references, strict=True), 1):
        if actual.shape == expected.shape:  # an infinity that both have, as in a mask, is no error
            actual, expected = np.where(np.isinf(expected) & (actual == expected), 0, [actual, expected])
        verifier.check_array(f"output {index}", np.asarray(actual), np.asarray(expected), tolerance)


def _compare_state_changes(verifier: OutputVerifier, actual: TargetRun, expected: TargetRun) -> None:
    """Compare the changes as one vector: that of a tensor with a zero gradient is only rounding error."""
    changes = actual.state_changes | expected.state_changes
    if paths := sorted(changes.keys() & actual.state_paths & expected.state_paths):
        vectors = (
            np.concatenate([run.state_changes.get(path, np.zeros_like(changes[path])) for path in paths])
            for run in (actual, expected)
        )
        actual_change, expected_change = (vector.astype(np.float64) for vector in vectors)
        verifier.check_array("the update of the state", actual_change, expected_change, UPDATE_TOLERANCE)


def _are_runs_equal(first: TargetRun, second: TargetRun) -> bool:
    arrays = (
        [*(output for outputs in run.outputs for output in outputs), *run.state_changes.values()]
        for run in (first, second)
    )
    return all(np.array_equal(left, right) for left, right in zip(*arrays, strict=False))
