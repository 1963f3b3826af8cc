"""Verifies each workload's replayed step against NumPy in float64.

Each function here checks a workload and returns the step that it checked, to be timed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from bench.schema.case import MODEL_WORKLOADS, Case
from bench.schema.engines import ENGINES
from bench.schema.profile import HostTimes
from bench.worker import target_verification
from bench.worker.engines import Engine, Target, TrainingState
from bench.workloads import inputs
from minigpt.config import PRECISIONS
from minigpt.reference import backward
from minigpt.reference.forward import Forward
from minigpt.verification import (
    CHECKED_LEARNING_RATE,
    PREVIOUS_STEP_COUNT,
    OutputVerifier,
    VerificationError,
    cast_to_float64,
    draw_moments,
    get_tolerance,
)
from minigpt.weights import Weights, is_adapter

# The timed steps do all their work and move no weight, so that every sample times the same numbers.
TIMED_LEARNING_RATE = 0.0


@dataclass
class Step:
    run: Callable[[], object]
    repeats: int = 1  # how many of the reported steps one `run` takes
    # What the check found, for a comparison with another version.
    outputs: list[np.ndarray] = field(default_factory=list)
    tolerance: float = PRECISIONS["fp32"].tolerance
    compute_reference: Callable[[Weights], np.ndarray] | None = None  # the logits that are checked
    kl_divergence: float | None = None  # of a quantized model's predictions from the original's
    host_times: HostTimes | None = None  # a target's
    add_python_time: Callable[[], None] = lambda: None  # called once kernels are no longer being labelled
    check_divergence: Callable[[], None] = lambda: None  # raises VerificationError; called after timing


def prepare_step(case: Case, engine: Engine) -> tuple[Step, Callable[[Weights], float | None]]:
    """Trace and compile a case. Returns its step, and a check of it that gives the largest error.

    The error is None for a target that cannot be verified.
    """
    if case.target:
        return _prepare_target(cast(Target, engine))
    capture_inputs, verification_inputs = inputs.generate_batches(case)
    peer_tolerance = ENGINES[case.engine].tolerances.get(case.quantize, 0)
    verifier = OutputVerifier(max(get_tolerance(case.dtype, case.quantize), peer_tolerance))
    build = {"decode": _prepare_decode, "train": _prepare_train}.get(case.workload, _prepare_forward)
    step, check_outputs = build(case, engine, capture_inputs, verification_inputs)

    def verify_outputs(weights: Weights) -> float:
        check_outputs(verifier, weights)
        step.outputs, step.tolerance = [verifier.first_array], verifier.tolerance
        if case.quantize and step.compute_reference:
            original_logits = step.compute_reference(inputs.load_original_weights(case))
            step.kl_divergence = compute_kl_divergence(original_logits, verifier.first_array)
        return max(verifier.errors)

    return step, verify_outputs


def compute_kl_divergence(expected_logits: np.ndarray, actual_logits: np.ndarray) -> float:
    """Return the mean over positions, in nats."""
    from scipy.special import log_softmax  # slow to import

    expected, actual = (log_softmax(x.astype(np.float64), -1) for x in (expected_logits, actual_logits))
    return float((np.exp(expected) * (expected - actual)).sum(-1).mean())


def _prepare_target(target: Target) -> tuple[Step, Callable[[Weights], float | None]]:
    run = target.set_up()
    step = Step(target.run_step, outputs=list(run.outputs[1]), tolerance=PRECISIONS[target.dtype].tolerance)
    step.host_times, step.add_python_time = target.host_times, target.add_python_time
    if target.has_state:
        step.check_divergence = lambda: target_verification.check_divergence(target, run)

    def verify_outputs(_: Weights) -> float | None:
        try:
            return target_verification.verify_target(target, run)
        finally:
            run.state_changes.clear()  # as large as the model

    return step, verify_outputs


Prepared = tuple[Step, Callable[[OutputVerifier, Weights], None]]


def _prepare_forward(
    case: Case, engine: Engine, capture_inputs: inputs.Inputs, verification_inputs: inputs.Inputs
) -> Prepared:
    function = engine.create_forward()
    function.set_inputs(capture_inputs)
    function.run_step()

    def compute_reference(weights: Weights) -> np.ndarray:
        reference = Forward(case.config, weights)
        if case.workload in MODEL_WORKLOADS:
            return reference.logits(verification_inputs["ids"], last_only=case.workload == "prefill")
        return reference.single_op(case.workload, cast_to_float64(verification_inputs))

    def check_outputs(verifier: OutputVerifier, weights: Weights) -> None:
        function.set_inputs(verification_inputs)
        function.run_step()
        actual, expected = function.get_output(), compute_reference(cast_to_float64(weights))
        if case.workload in MODEL_WORKLOADS:
            verifier.check_logits(actual, expected)
        else:
            verifier.check_array("output", actual, expected)

    return Step(function.run_step, compute_reference=compute_reference), check_outputs


def _prepare_decode(
    case: Case, engine: Engine, capture_inputs: inputs.Inputs, verification_inputs: inputs.Inputs
) -> Prepared:
    decoding = engine.create_decode()
    decoding.decode_teacher_forced(capture_inputs["ids"][:, 0], 0)
    decoding.generate_tokens(capture_inputs["ids"][:, 1], 1, 1)
    start, count = case.prompt_tokens, case.decoded_tokens
    ids = verification_inputs["ids"][:, : start + count]

    def decode_teacher_forced(tokens: np.ndarray, position: int) -> np.ndarray:
        if hasattr(decoding, "decode_sequence"):
            return decoding.decode_sequence(tokens, position)
        return np.stack(
            [decoding.decode_teacher_forced(column, position + i) for i, column in enumerate(tokens.T)],
            axis=1,
        )

    def generate_tokens() -> np.ndarray:
        return decoding.generate_tokens(ids[:, start], start, count)

    def compute_reference(weights: Weights) -> np.ndarray:
        return Forward(case.config, weights).logits(ids)

    def check_outputs(verifier: OutputVerifier, weights: Weights) -> None:
        # Forced tokens, since two right greedy paths may part by rounding. This also fills in the prompt.
        verifier.check_logits(decode_teacher_forced(ids, 0), compute_reference(cast_to_float64(weights)))
        # The timed loop must then pick what those checked logits rank first.
        generated_ids = generate_tokens()
        logits = decode_teacher_forced(np.column_stack([ids[:, start], generated_ids[:, :-1]]), start).astype(
            np.float64
        )
        behind = logits.max(-1) - np.take_along_axis(logits, generated_ids[..., None], -1)[..., 0]
        if not (behind <= verifier.tolerance * logits.std(-1)).all():
            raise VerificationError("greedy decoding picked a token that its own logits do not rank first")

    return Step(generate_tokens, count, compute_reference=compute_reference), check_outputs


def _prepare_train(
    case: Case, engine: Engine, capture_inputs: inputs.Inputs, verification_inputs: inputs.Inputs
) -> Prepared:
    training = engine.create_train()
    training.set_inputs(capture_inputs)
    training.run_step(TIMED_LEARNING_RATE)

    def check_outputs(verifier: OutputVerifier, weights: Weights) -> None:
        loss, gradients = backward.compute_loss_and_gradients(
            case.config, cast_to_float64(weights), **verification_inputs
        )
        if case.lora_rank:
            weights, gradients = ({k: x[k] for k in x if is_adapter(k)} for x in (weights, gradients))
        before = TrainingState(weights, *draw_moments(gradients), PREVIOUS_STEP_COUNT)
        training.restore_state(before)
        training.set_inputs(verification_inputs)
        training.run_step(CHECKED_LEARNING_RATE)
        own_loss, own_gradients = training.loss_and_gradients()
        verifier.check_array("the loss", np.array(own_loss), np.array(loss))
        verifier.check_gradients(own_gradients, gradients)
        del gradients  # as large as the model, in float64
        after = training.get_state()
        verifier.check_adamw(
            (before.weights, before.first_moments, before.second_moments),
            (after.weights, after.first_moments, after.second_moments),
            own_gradients,
        )
        training.restore_state(before)

    return Step(lambda: training.run_step(TIMED_LEARNING_RATE)), check_outputs
