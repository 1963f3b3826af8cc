"""The forward pass, for NumPy or any array library like it. It shares no arithmetic with the model.

Updates in place touch only fresh arrays, so they are also right where `+=` rebinds, as in JAX.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigpt.config import Config
from minigpt.weights import compute_rotations, compute_sinusoids

Array = Any
GELU_SCALE, GELU_CUBE = math.sqrt(2 / math.pi), 0.044715
# Given a layer's name and its new keys and values: all its keys and values so far.
Cache = Callable[[str, Array, Array], tuple[Array, Array]]


def rotate_heads(x: Array, cos: Array, sin: Array, xp: Any = np) -> Array:
    first, second = xp.split(x, 2, -1)
    rotated = xp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x.dtype, copy=False)


@dataclass
class Forward:
    config: Config
    weights: dict[str, Array]
    xp: Any = np
    saved: dict[str, Any] | None = None  # if given, collects what the backward pass needs, by layer

    def logits(
        self, ids: Array, cache: Cache | None = None, start: Any = 0, last_only: bool = False
    ) -> Array:
        x = self.weights["wte.weight"][ids]
        if self.config.positions != "rotary":
            x += self.positions[start + self.xp.arange(ids.shape[1])].astype(x.dtype, copy=False)
        for layer in range(self.config.layers):
            x = self.apply_block(f"h.{layer}", x, cache, start)
        x = self.layernorm("ln_f", x[:, -1:] if last_only else x)
        return self.linear("wte" if self.config.tied else "lm_head", x)

    def prefill(self, ids: Array) -> tuple[Array, dict[str, tuple[Array, Array]]]:
        """Return the last position's logits, and each layer's keys and values."""
        cache: dict[str, tuple[Array, Array]] = {}
        return self.logits(ids, lambda name, k, v: cache.setdefault(name, (k, v)), last_only=True), cache

    def __post_init__(self) -> None:
        compute_table = {"sinusoidal": compute_sinusoids, "rotary": compute_rotations}.get(
            self.config.positions
        )
        self.positions: Array = (
            self.xp.asarray(compute_table(self.config)) if compute_table else self.weights.get("wpe.weight")
        )

    def apply_block(self, name: str, x: Array, cache: Cache | None, start: Any) -> Array:
        def apply_attention(x: Array) -> Array:
            attention_output = self.attention(
                f"{name}.attn", self.linear(f"{name}.attn.c_attn", x), cache, start
            )
            return self.linear(f"{name}.attn.c_proj", attention_output)

        for norm, branch in (
            (f"{name}.ln_1", apply_attention),
            (f"{name}.ln_2", lambda x: self.mlp(f"{name}.mlp", x)),
        ):
            y = branch(self.layernorm(norm, x) if self.config.norm == "pre" else x)
            y += x
            x = y if self.config.norm == "pre" else self.layernorm(norm, y)
        return x

    def mlp(self, name: str, x: Array) -> Array:
        activate = self.gelu if self.config.activation == "gelu" else self.swiglu
        return self.linear(f"{name}.c_proj", activate(name, self.linear(f"{name}.c_fc", x)))

    def linear(self, name: str, x: Array) -> Array:
        self.save_activations(name, x)
        rows = x.reshape(-1, x.shape[-1])  # one BLAS call, not one for each batch row
        y = self.multiply_weight(rows, self.weights[f"{name}.weight"])
        if f"{name}.bias" in self.weights:
            y += self.weights[f"{name}.bias"]
        if f"{name}.lora_a.weight" in self.weights:
            y += self.linear(f"{name}.lora_b", self.linear(f"{name}.lora_a", rows))
        return y.reshape(*x.shape[:-1], -1)

    def multiply_weight(self, rows: Array, weight: Array) -> Array:
        return rows @ weight.T

    def layernorm(self, name: str, x: Array) -> Array:
        is_centered = self.config.normalization == "layer"
        normalized = x - x.mean(-1, keepdims=True) if is_centered else x.copy()
        scale = ((normalized * normalized).mean(-1, keepdims=True) + self.config.norm_eps) ** -0.5
        normalized *= scale
        self.save_activations(name, (normalized, scale))
        y = normalized * self.weights[f"{name}.weight"]
        if f"{name}.bias" in self.weights:
            y += self.weights[f"{name}.bias"]
        return y

    def gelu(self, name: str, x: Array) -> Array:
        inner = x * x
        inner *= GELU_SCALE * GELU_CUBE
        inner += GELU_SCALE
        inner *= x
        gate = self.xp.tanh(inner)
        gate += 1
        gate *= 0.5
        self.save_activations(name, (x, gate))
        return x * gate

    def swiglu(self, name: str, x: Array) -> Array:
        gates, values = self.xp.split(x, 2, -1)
        sigmoid = self.xp.tanh(gates * 0.5)
        sigmoid += 1
        sigmoid *= 0.5
        self.save_activations(name, (gates, values, sigmoid))
        y = gates * sigmoid
        y *= values
        return y

    def attention(self, name: str, qkv: Array, cache: Cache | None = None, start: Any = 0) -> Array:
        batch, seq, _ = qkv.shape
        heads, kv_heads = self.config.heads, self.config.kv_head_count
        if heads == kv_heads:
            q, k, v = qkv.reshape(batch, seq, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        else:
            parts = qkv.reshape(batch, seq, heads + 2 * kv_heads, -1).transpose(0, 2, 1, 3)
            q, k, v = parts[:, :heads], parts[:, heads:-kv_heads], parts[:, -kv_heads:]
        if self.config.positions == "rotary":
            cos, sin = self.xp.split(self.positions[start + self.xp.arange(seq)], 2, -1)
            self.save_activations(f"{name}.rotation", (cos, sin))
            q, k = (rotate_heads(x, cos, sin, self.xp) for x in (q, k))
        if cache is not None:
            k, v = cache(name, k, v)
        return self.compute_attention(name, q, k, v, start).transpose(0, 2, 1, 3).reshape(batch, seq, -1)

    def compute_attention(self, name: str, q: Array, k: Array, v: Array, start: Any) -> Array:
        xp, shape = self.xp, q.shape
        if q.shape[1] != k.shape[1]:  # each group of query heads shares one head of keys and values
            q, k, v = q.reshape(shape[0], k.shape[1], -1, *shape[2:]), k[:, :, None], v[:, :, None]
        scores = (q * self.config.head_dim**-0.5) @ k.swapaxes(-1, -2)
        if q.shape[-2] > 1:  # a lone query is the newest position, and sees every key
            future = xp.arange(k.shape[-2]) > start + xp.arange(q.shape[-2])[:, None]
            scores += xp.where(future, -xp.inf, 0).astype(scores.dtype)
        scores -= self.compute_row_max(scores)
        attention_weights = xp.exp(scores)
        attention_weights /= attention_weights.sum(-1, keepdims=True)
        self.save_activations(name, (q, k, v, attention_weights))
        return (attention_weights @ v).reshape(shape)

    def compute_row_max(self, scores: Array) -> Array:
        return scores.max(-1, keepdims=True)

    def loss(self, logits: Array, targets: Array) -> Array:
        return self.compute_token_losses(logits, targets).mean()

    def compute_token_losses(self, logits: Array, targets: Array) -> Array:
        shifted = logits - logits.max(-1, keepdims=True)
        exp_scores = self.xp.exp(shifted)
        total = exp_scores.sum(-1, keepdims=True)
        self.save_activations("loss", (exp_scores, total))
        return (self.xp.log(total) - self.xp.take_along_axis(shifted, targets[..., None], -1))[..., 0]

    def single_op(self, workload: str, inputs: dict[str, Array]) -> Array:
        """One of the single-op workloads, on the first block's weights."""
        x = inputs["x"]
        return {
            "matmul": lambda: self.linear("h.0.mlp.c_fc", x),
            "layernorm": lambda: self.layernorm("h.0.ln_1", x),
            "attention": lambda: self.attention("h.0.attn", x),
            "mlp": lambda: self.mlp("h.0.mlp", x),
            "loss": lambda: self.loss(x, inputs["targets"]),
        }[workload]()

    def save_activations(self, name: str, value: Any) -> None:
        if self.saved is not None:
            self.saved[name] = value
