"""The gradients, derived by hand, and AdamW. Each method differentiates its counterpart in `Forward`."""

from typing import Any

import numpy as np
from numpy import ndarray

from minigpt.config import AdamWConfig, Config
from minigpt.reference.forward import GELU_CUBE, GELU_SCALE, Array, Forward, rotate_heads
from minigpt.weights import Weights


def compute_loss_and_gradients(
    config: Config, weights: Weights, ids: ndarray, targets: ndarray
) -> tuple[ndarray, Weights]:
    backward = _Backward(config, weights)
    forward = Forward(config, weights, saved=backward.saved)
    loss = forward.loss(forward.logits(ids), targets)
    backward.backpropagate_model(ids, targets)
    return loss, backward.gradients


def adamw(
    adam: AdamWConfig,
    rate: float,
    step: int,
    weight: Array,
    gradient: Array,
    mean: Array,
    square: Array,
    xp: Any = np,
) -> tuple[Array, Array, Array]:
    """The new weight and moments: in NumPy the given arrays, updated in place. The first step is step 1."""
    mean *= adam.beta1
    mean += (1 - adam.beta1) * gradient
    square *= adam.beta2
    square += (1 - adam.beta2) * gradient * gradient
    if weight.ndim > 1:
        weight *= 1 - rate * adam.weight_decay
    denominator = xp.sqrt(square / (1 - adam.beta2**step))
    denominator += adam.eps
    weight -= rate / (1 - adam.beta1**step) * mean / denominator
    return weight, mean, square


class _Backward:
    """Every `d` is the gradient of the loss with respect to a layer's output; the input's is returned."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self.saved: dict = {}
        self.gradients: Weights = {}

    def backpropagate_model(self, ids: ndarray, targets: ndarray) -> None:
        d = self.layernorm("ln_f", self.linear("wte" if self.config.tied else "lm_head", self.loss(targets)))
        for layer in reversed(range(self.config.layers)):
            d = self.apply_block(f"h.{layer}", d)
        if not self.config.tied:
            self.gradients["wte.weight"] = np.zeros_like(self.weights["wte.weight"])
        np.add.at(self.gradients["wte.weight"], ids, d)
        if self.config.positions == "learned":
            self.gradients["wpe.weight"] = np.pad(d.sum(0), ((0, self.config.context - ids.shape[1]), (0, 0)))

    def apply_block(self, name: str, d: ndarray) -> ndarray:
        def apply_attention(d: ndarray) -> ndarray:
            d = self.attention(f"{name}.attn", self.linear(f"{name}.attn.c_proj", d))
            return self.linear(f"{name}.attn.c_attn", d)

        def mlp(d: ndarray) -> ndarray:
            activate = self.gelu if self.config.activation == "gelu" else self.swiglu
            return self.linear(
                f"{name}.mlp.c_fc", activate(f"{name}.mlp", self.linear(f"{name}.mlp.c_proj", d))
            )

        for norm, branch in ((f"{name}.ln_2", mlp), (f"{name}.ln_1", apply_attention)):
            if self.config.norm == "pre":
                d = d + self.layernorm(norm, branch(d))
            else:
                d = self.layernorm(norm, d)
                d = d + branch(d)
        return d

    def linear(self, name: str, d: ndarray) -> ndarray:
        x, rows = self.saved.pop(name), d.reshape(-1, d.shape[-1])
        self.gradients[f"{name}.weight"] = rows.T @ x.reshape(-1, x.shape[-1])
        self.store_bias_gradient(name, d)
        d_x = rows @ self.weights[f"{name}.weight"]
        if f"{name}.lora_a.weight" in self.weights:
            d_x += self.linear(f"{name}.lora_a", self.linear(f"{name}.lora_b", rows))
        return d_x.reshape(x.shape)

    def store_bias_gradient(self, name: str, d: ndarray) -> None:
        if f"{name}.bias" in self.weights:
            self.gradients[f"{name}.bias"] = d.sum((0, 1))

    def layernorm(self, name: str, d: ndarray) -> ndarray:
        normalized, scale = self.saved.pop(name)
        self.gradients[f"{name}.weight"] = (d * normalized).sum((0, 1))
        self.store_bias_gradient(name, d)
        d = d * self.weights[f"{name}.weight"]
        grad_dot_normalized = (d * normalized).mean(-1, keepdims=True)
        if self.config.normalization == "layer":
            d -= d.mean(-1, keepdims=True)
        d -= normalized * grad_dot_normalized
        d *= scale
        return d

    def gelu(self, name: str, d: ndarray) -> ndarray:
        # With gate = (1 + tanh u) / 2, its derivative is 2 · gate · (1 − gate) · u′.
        x, gate = self.saved.pop(name)
        derivative = x * x
        derivative *= 6 * GELU_SCALE * GELU_CUBE
        derivative += 2 * GELU_SCALE
        derivative *= x
        derivative *= 1 - gate
        derivative += 1
        derivative *= gate
        derivative *= d
        return derivative

    def swiglu(self, name: str, d: ndarray) -> ndarray:
        gates, values, sigmoid = self.saved.pop(name)
        d = d * sigmoid
        return np.concatenate([d * values * (1 + gates * (1 - sigmoid)), d * gates], -1)

    def attention(self, name: str, d: ndarray) -> ndarray:
        q, k, v, attention_weights = self.saved.pop(name)
        batch, *_, seq, head_dim = q.shape
        d = d.reshape(batch, seq, -1, head_dim).transpose(0, 2, 1, 3).reshape(q.shape)
        d_scores = d @ v.swapaxes(-1, -2)
        d_scores -= (d_scores * attention_weights).sum(-1, keepdims=True)
        d_scores *= attention_weights
        d_scores *= head_dim**-0.5
        d_q, d_k, d_v = d_scores @ k, d_scores.swapaxes(-1, -2) @ q, attention_weights.swapaxes(-1, -2) @ d
        if q.ndim == 5:  # grouped
            d_q, d_k, d_v = d_q.reshape(batch, -1, seq, head_dim), d_k.sum(2), d_v.sum(2)
        if self.config.positions == "rotary":
            cos, sin = self.saved.pop(f"{name}.rotation")
            d_q, d_k = (rotate_heads(part, cos, -sin) for part in (d_q, d_k))
        return np.concatenate([x.transpose(0, 2, 1, 3) for x in (d_q, d_k, d_v)], 2).reshape(batch, seq, -1)

    def loss(self, targets: ndarray) -> ndarray:
        d, total = self.saved.pop("loss")
        d /= total
        d.reshape(targets.size, -1)[np.arange(targets.size), targets.ravel()] -= 1
        d /= targets.size
        return d
