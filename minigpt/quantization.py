"""Block-scaled int8 weights. The format is llama.cpp's Q8_0: an FP16 scale for each 32 values of a row."""

import numpy as np

from minigpt.config import Config
from minigpt.errors import UsageError
from minigpt.weights import Weights, is_adapter

BLOCK_SIZE = 32
BYTES_PER_WEIGHT = 1 + 2 / BLOCK_SIZE
_MAX_MAGNITUDE = 127


def is_quantized(name: str, shape: tuple[int, ...]) -> bool:
    """Matrices are, except the position table, of which a step reads few rows, and LoRA's adapters."""
    return len(shape) == 2 and name != "wpe.weight" and not is_adapter(name)


def validate_quantizable(config: Config) -> None:
    for name, size in (("dim", config.dim), ("MLP width", config.mlp_width)):
        if size % BLOCK_SIZE:
            raise UsageError(f"--quantize int8 needs a {name} that is a multiple of {BLOCK_SIZE}, not {size}")


def quantize_matrix(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 values (out, in) and the FP16 scales (out, in / BLOCK_SIZE)."""
    blocks = matrix.astype(np.float32, copy=False).reshape(len(matrix), -1, BLOCK_SIZE)
    with np.errstate(over="ignore"):
        scales = (np.abs(blocks).max(-1, keepdims=True) / _MAX_MAGNITUDE).astype(np.float16)
    if not np.isfinite(scales).all():
        raise UsageError("a weight is NaN, infinite or too large for --quantize int8")
    values = blocks / np.where(scales, scales, 1).astype(np.float32)
    values = np.rint(values, out=values).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=values)
    return values.astype(np.int8).reshape(matrix.shape), scales[..., 0]


def round_weights(weights: Weights) -> Weights:
    """Return the FP32 weights that a quantized model computes with. Quantizing them again changes nothing."""
    return {name: round_matrix(x) if is_quantized(name, x.shape) else x for name, x in weights.items()}


def round_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the FP32 matrix that the quantized `matrix` stands for."""
    values, scales = quantize_matrix(matrix)
    blocks = values.reshape(*scales.shape, BLOCK_SIZE) * scales[..., None].astype(np.float32)
    return blocks.reshape(matrix.shape)
