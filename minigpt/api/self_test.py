"""Runs the commands' steps on a small model, and raises VerificationError if they differ from the reference.

Each step is traced on other inputs than it is checked on, so that the replay is what gets checked.
"""

import math
from dataclasses import replace

import numpy as np

from minigpt import verification, weights
from minigpt.config import Config
from minigpt.decoder import Decoder
from minigpt.kernels.stock import Ops
from minigpt.model import GPT
from minigpt.quantization import round_weights
from minigpt.reference import backward
from minigpt.reference.forward import Forward
from minigpt.runtime.transfer import read
from minigpt.scorer import Scorer
from minigpt.trainer import Trainer
from minigpt.verification import OutputVerifier, cast_to_float64, get_tolerance
from minigpt.weights import Weights

# A head_dim of 64 and 256 rows select the tensor-core kernels on a GPU; the vocabulary fills no tile evenly.
# With the normal initialization, attention is so uniform that ignoring Q·K would pass in FP16.
CONFIG = Config(vocab=101, context=128, dim=128, heads=2, layers=1, bias=True, init="glorot")
LLAMA_CONFIG = replace(
    CONFIG, bias=False, positions="rotary", normalization="rms", activation="swiglu", kv_heads=1, mlp_dim=160
)
BATCH_SIZE = 2
_LORA_RANK = 8
_PROMPT_LENGTH = 100


def check_forward(ops: Ops, dtype: str, config: Config = CONFIG, quantize: str = "") -> None:
    arrays = _draw_weights(config, quantize)
    scorer = Scorer(GPT.load(config, arrays, ops, dtype, quantize), BATCH_SIZE, config.context)
    scorer(*_draw_batch(seed=1))
    ids, targets = _draw_batch(seed=2)
    reference = Forward(config, cast_to_float64(arrays))
    expected = reference.compute_token_losses(reference.logits(ids), targets)
    # The mean, near log(vocab) for any logits, would hide an error.
    offset = expected.mean()
    OutputVerifier(get_tolerance(dtype, quantize)).check_array(
        "the token loss", scorer(ids, targets) - offset, expected - offset
    )


def check_decode(ops: Ops, dtype: str, config: Config = CONFIG, quantize: str = "") -> None:
    arrays = _draw_weights(config, quantize)
    decoder = Decoder(GPT.load(config, arrays, ops, dtype, quantize), 1, config.context)
    ids = _draw_batch(seed=2)[0][:1]
    decoder.prepare_fill(_PROMPT_LENGTH)
    decoder.fill(ids[:, :_PROMPT_LENGTH])
    actual = np.stack([decoder.logits_after(token).copy() for token in ids[0, _PROMPT_LENGTH:]])
    expected = Forward(config, cast_to_float64(arrays)).logits(ids)[0, _PROMPT_LENGTH:]
    OutputVerifier(get_tolerance(dtype, quantize)).check_logits(actual, expected)


def check_train(ops: Ops, dtype: str, config: Config = CONFIG, quantize: str = "") -> None:
    arrays = _draw_weights(config, quantize)
    if quantize:  # it is only trained through adapters
        rng = np.random.default_rng(1)
        adapter_shapes = weights.get_adapter_shapes(config, _LORA_RANK).items()
        arrays |= {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in adapter_shapes}
    model = GPT.load(
        config, arrays, ops, dtype if quantize else "fp32", quantize, has_adapters=bool(quantize)
    )
    trainer = Trainer(model, BATCH_SIZE, config.context, dtype)
    trainer.feed(*_draw_batch(seed=1))
    trainer.step(0.0)
    trainer.gradient_norm()

    batch = _draw_batch(seed=2)
    expected_loss, expected_gradients = backward.compute_loss_and_gradients(
        config, cast_to_float64(arrays), *batch
    )
    expected_gradients = {name: expected_gradients[name] for name in model.weights}
    state_tensors = model.weights, trainer.means, trainer.squares
    initial_state = (
        {name: arrays[name] for name in model.weights},
        *verification.draw_moments(expected_gradients),
    )
    for tensors, values in zip(state_tensors, initial_state, strict=True):
        model.write_arrays(tensors, values)
    trainer.steps_taken = verification.PREVIOUS_STEP_COUNT
    trainer.feed(*batch)

    verifier = OutputVerifier(get_tolerance(dtype, quantize))
    verifier.check_array("the loss", read(trainer.backward()), np.array(expected_loss))
    gradients = {
        name: array / trainer.loss_scale for name, array in model.read_arrays(trainer.gradients).items()
    }
    verifier.check_gradients(gradients, expected_gradients)
    expected_norm = math.hypot(*map(np.linalg.norm, expected_gradients.values()))
    verifier.check_array("the gradient norm", np.array(trainer.gradient_norm()), np.array(expected_norm))
    trainer.update(verification.CHECKED_LEARNING_RATE)
    verifier.check_adamw(initial_state, [model.read_arrays(tensors) for tensors in state_tensors], gradients)


def _draw_weights(config: Config, quantize: str) -> Weights:
    """Return initial weights with noise on the gains and biases, whose 1 and 0 would hide their omission."""
    rng = np.random.default_rng(0)
    arrays = weights.initial(config, rng)
    for array in arrays.values():
        if array.ndim == 1:
            array += 0.1 * rng.standard_normal(array.shape, np.float32)
    return round_weights(arrays) if quantize else arrays


def _draw_batch(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return token ids and their targets, each (BATCH_SIZE, context)."""
    ids, targets = np.random.default_rng(seed).integers(
        0, CONFIG.vocab, (2, BATCH_SIZE, CONFIG.context), np.int32
    )
    return ids, targets
