"""The names, shapes and initial values of a GPT's weights, as NumPy arrays. Matrices are (out, in)."""

import math

import numpy as np

from minigpt.config import Config

Weights = dict[str, np.ndarray]


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    dim = config.dim
    block = {
        "ln_1": (dim,),
        "attn.c_attn": (config.qkv_width, dim),
        "attn.c_proj": (dim, dim),
        "ln_2": (dim,),
        "mlp.c_fc": (config.mlp_input_width, dim),
        "mlp.c_proj": (dim, config.mlp_width),
    }
    weight_shapes: dict[str, tuple[int, ...]] = {"wte.weight": (config.vocab, dim)}
    if config.positions == "learned":
        weight_shapes["wpe.weight"] = (config.context, dim)
    layers = {f"h.{i}.{name}": shape for i in range(config.layers) for name, shape in block.items()}
    for name, shape in (layers | {"ln_f": (dim,)}).items():
        weight_shapes[f"{name}.weight"] = shape
        if config.bias:
            weight_shapes[f"{name}.bias"] = shape[:1]
    if not config.tied:
        weight_shapes["lm_head.weight"] = (config.vocab, dim)
    return weight_shapes


def get_adapter_shapes(config: Config, rank: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of LoRA's matrices, which add B · A to each attention projection. Rank 0 has none."""
    adapters: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes(config).items():
        if rank and ".attn." in name and len(shape) == 2:
            layer = name.removesuffix(".weight")
            adapters[f"{layer}.lora_a.weight"] = (rank, shape[1])
            adapters[f"{layer}.lora_b.weight"] = (shape[0], rank)
    return adapters


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def create_adapters(config: Config, rank: int, rng: np.random.Generator) -> Weights:
    """B is zero, so that the adapted model starts as the original."""
    return {
        name: rng.standard_normal(shape, np.float32) * (shape[1] ** -0.5 if ".lora_a." in name else 0)
        for name, shape in get_adapter_shapes(config, rank).items()
    }


def count_parameters(config: Config) -> int:
    return sum(map(math.prod, shapes(config).values()))


def initial(config: Config, rng: np.random.Generator) -> Weights:
    """Return randomly initialized weights."""

    def draw_weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, name.endswith(".weight"), np.float32)
        if config.init == "glorot":
            limit = math.sqrt(6 / sum(shape))
            return rng.uniform(-limit, limit, shape).astype(np.float32)
        # Every block adds two projections to the residual stream; this keeps their sum's variance constant.
        stddev = 0.02 / math.sqrt(2 * config.layers) if "c_proj" in name else 0.02
        return rng.standard_normal(shape, np.float32) * stddev

    return {name: draw_weight(name, shape) for name, shape in shapes(config).items()}


def compute_sinusoids(config: Config) -> np.ndarray:
    """Alternating sines and cosines, at wavelengths from 2π to 10000·2π.

    Unscaled, they dominate the token embeddings, so they are divided by √dim. The paper scales the tokens.
    """
    column = np.arange(config.dim)
    angles = np.arange(config.context)[:, None] / 10000 ** (column // 2 * 2 / config.dim)
    return (np.where(column % 2, np.cos(angles), np.sin(angles)) / math.sqrt(config.dim)).astype(np.float32)


def compute_rotations(config: Config) -> np.ndarray:
    """Return each position's cosines and then its sines. Angle i turns elements i and i + head_dim / 2."""
    frequencies = float(config.rotary_base) ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = np.arange(config.context)[:, None] * frequencies
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
