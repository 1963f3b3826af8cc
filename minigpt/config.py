"""The shape and options of a GPT, and of its optimizer."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from minigpt.errors import UsageError

KERNELS = ("unfused", "fused", "tuned")  # from the least fused to the most
NORM_EPS = 1e-5
MAX_LAYERS = 1024


@dataclass(frozen=True)
class Precision:
    array_dtype: str  # the name in NumPy and in tinygrad
    item_size: int  # in bytes
    tolerance: float  # the maximum relative L2 error against the float64 reference
    loss_scale: float = 1.0  # lifts gradients out of the subnormal range


PRECISIONS = {
    "fp32": Precision("float32", item_size=4, tolerance=1e-4),
    "fp16": Precision("float16", item_size=2, tolerance=2e-2, loss_scale=1024.0),
    "bf16": Precision("bfloat16", item_size=2, tolerance=8e-2),  # NumPy knows it through ml_dtypes
}
DTYPES = tuple(PRECISIONS)
QUANTIZATIONS = ("none", "int8")


def describe_unsupported(device: str, kernels: str, dtype: str) -> str | None:
    if device != "cpu" and (kernels, dtype) == ("tuned", "bf16"):
        return "the tuned GPU kernels have no bf16; use --dtype fp16 or --kernels fused"
    return None


class NormSpec(NamedTuple):
    eps: float = NORM_EPS
    subtracts_mean: bool = True  # RMSNorm does not


LAYERNORM = NormSpec()


@dataclass(frozen=True)
class Config:
    vocab: int
    context: int
    dim: int
    heads: int
    layers: int
    positions: Literal["learned", "sinusoidal", "rotary"] = "learned"
    norm: Literal["pre", "post"] = "pre"
    bias: bool = False
    tied: bool = True
    dropout: float = 0.0
    init: Literal["normal", "glorot"] = "normal"
    normalization: Literal["layer", "rms"] = "layer"
    activation: Literal["gelu", "swiglu"] = "gelu"
    kv_heads: int = 0  # 0 for one per query head
    mlp_dim: int = 0  # 0 for 4 × dim
    norm_eps: float = NORM_EPS
    rotary_base: float = 10000.0

    def __post_init__(self) -> None:
        for name in ("vocab", "context", "dim", "heads", "layers"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise UsageError(f"{name} must be a positive integer, not {value!r}")
        for name in ("kv_heads", "mlp_dim"):
            if type(value := getattr(self, name)) is not int or value < 0:
                raise UsageError(f"{name} must be a positive integer, or 0 for the default, not {value!r}")
        for name in ("norm_eps", "rotary_base"):
            if type(value := getattr(self, name)) not in (int, float) or not 0 < value < math.inf:
                raise UsageError(f"{name} must be a positive number, not {value!r}")
        if self.layers > MAX_LAYERS:
            raise UsageError(f"layers must be at most {MAX_LAYERS}, not {self.layers}")
        if self.dim % self.heads:
            raise UsageError(f"dim {self.dim} is not divisible by {self.heads} heads")
        if self.heads % self.kv_head_count:
            raise UsageError(f"{self.heads} heads do not divide among {self.kv_heads} kv_heads")
        if self.positions == "rotary" and self.head_dim % 2:
            raise UsageError(f"rotary positions need an even dim / heads, not {self.head_dim}")
        if not 0 <= self.dropout < 1:
            raise UsageError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UsageError(f"{name} must be {' or '.join(choices)}, not {value!r}")

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def qkv_width(self) -> int:
        return self.dim + 2 * self.kv_head_count * self.head_dim

    @property
    def mlp_width(self) -> int:
        return self.mlp_dim or 4 * self.dim

    @property
    def mlp_input_width(self) -> int:
        """SwiGLU takes a gate and a value for each of its outputs."""
        return self.mlp_width * (2 if self.activation == "swiglu" else 1)

    @property
    def uses_llama_ops(self) -> bool:
        options = {self.positions, self.activation, self.normalization}
        return self.kv_head_count < self.heads or bool(options & {"rotary", "swiglu", "rms"})

    @property
    def norm_spec(self) -> NormSpec:
        return NormSpec(self.norm_eps, subtracts_mean=self.normalization == "layer")


@dataclass(frozen=True)
class AdamWConfig:
    """AdamW's fixed settings. Only matrices decay. The learning rate is set step by step."""

    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.1


CHOICES = {
    "positions": ("learned", "sinusoidal", "rotary"),
    "norm": ("pre", "post"),
    "init": ("normal", "glorot"),
    "normalization": ("layer", "rms"),
    "activation": ("gelu", "swiglu"),
}

PRESETS = {
    "nano": Config(vocab=65, context=64, dim=128, heads=4, layers=4),
    "mini": Config(vocab=65, context=128, dim=256, heads=4, layers=6),
    "gpt2": Config(vocab=50257, context=1024, dim=768, heads=12, layers=12, bias=True),
}
BATCH_AND_SEQ = {"nano": (12, 64), "mini": (8, 128), "gpt2": (1, 256)}
