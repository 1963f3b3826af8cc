"""The weights and inputs of a case. Every engine gets the same ones."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.schema.case import Case
from bench.workloads.single_ops import OP_WORKLOADS
from minigpt.data import tokenizer
from minigpt.data.text import read_text
from minigpt.errors import UsageError
from minigpt.quantization import round_weights
from minigpt.storage import pretrained
from minigpt.weights import Weights, get_adapter_shapes, shapes

Inputs = dict[str, np.ndarray]
_MAX_CHARACTERS_PER_TOKEN = 64
_ADAPTER_SCALE = 0.1  # a new adapter is zero, which would hide an error in half of its gradient
BATCH_COUNT = 2  # one to capture the step on, and a fresh one to verify its replay on


def load_weights(case: Case) -> Weights:
    """Return the values that every engine and the reference compute with: rounded, if they are quantized."""
    weights = load_original_weights(case)
    rng = np.random.default_rng(3)
    for name, shape in get_adapter_shapes(case.config, case.lora_rank).items():
        weights[name] = _ADAPTER_SCALE * _draw_weight(rng, name, shape)
    return round_weights(weights) if case.quantize else weights


def load_original_weights(case: Case) -> Weights:
    if case.target:
        return {}
    needed = shapes(case.config)
    if op := OP_WORKLOADS.get(case.workload):
        needed = {name: shape for name, shape in needed.items() if name.startswith(op.weight_prefixes)}
    if case.model:
        return {
            name: array for name, array in pretrained.read_weights(Path(case.model)).items() if name in needed
        }
    rng = np.random.default_rng(0)
    return {name: _draw_weight(rng, name, shape) for name, shape in needed.items()}


def _draw_weight(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Larger than training's first weights, at which a model that ignored Q·K would pass in FP16."""
    values = rng.standard_normal(shape, np.float32)
    if len(shape) > 1:
        values *= shape[1] ** -0.5
        return values
    return name.endswith(".weight") + 0.1 * values


def generate_batches(case: Case) -> Iterator[Inputs]:
    """Token `ids` and `targets` for a model workload; `x`, and for the loss `targets`, for a single op."""
    rng = np.random.default_rng(1)
    config = case.config
    text = tokenize_text(case) if case.text else None
    for _ in range(BATCH_COUNT):
        if text is None:
            tokens = rng.integers(0, config.vocab, (case.batch, case.seq + 1), np.int32)
        else:
            tokens = text[rng.integers(0, len(text) - case.seq, (case.batch, 1)) + np.arange(case.seq + 1)]
        ids, targets = tokens[:, :-1].copy(), tokens[:, 1:].copy()
        if op := OP_WORKLOADS.get(case.workload):
            x = rng.standard_normal((case.batch, case.seq, op.get_input_width(config)), np.float32)
            yield {"x": op.transform_input(x)} | ({"targets": targets} if op.has_targets else {})
        else:
            yield {"ids": ids} | ({"targets": targets} if case.workload == "train" else {})


def tokenize_text(case: Case) -> np.ndarray:
    """The start of the case's text: in its model's tokens, or else a token for each distinct character."""
    start = _read_cached_text(case.text, case.encoding)[
        : _MAX_CHARACTERS_PER_TOKEN * case.batch * (case.seq + 1)
    ]
    if case.model:
        tokens = tokenizer.encode(
            pretrained.read_tokenizer(Path(case.model)), start, case.config.vocab, case.text
        )
    else:
        tokens = np.unique(list(start), return_inverse=True)[1]
    if len(tokens) <= case.seq:
        raise UsageError(f"{case.text} has {len(tokens)} tokens, and seq {case.seq} needs {case.seq + 1}")
    if tokens.max() >= case.config.vocab:
        raise UsageError(
            f"{case.text} needs a vocabulary of {tokens.max() + 1}; {case.size} has {case.config.vocab}"
        )
    return tokens.astype(np.int32)


@functools.lru_cache(maxsize=1)
def _read_cached_text(path: str, encoding: str) -> str:
    return read_text(path, encoding or None)
