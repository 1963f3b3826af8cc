"""The same GPT in PyTorch's own fused ops, on the same named weights."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from minigpt.config import Config
from minigpt.weights import Weights, compute_rotations, compute_sinusoids

# A tensor of one element keeps the position on the device, and out of the compiled code.
type Position = int | Tensor
Cache = dict[str, tuple[Tensor, Tensor]]  # each layer's keys and values: (batch, heads, seq, head_dim)
_ROW_PER_TOKEN = ("wte.weight", "lm_head.weight")
# Tensor cores want aligned sizes, and GPT-2's vocabulary is odd.
VOCAB_MULTIPLE = {"cpu": 1, "cuda": 64, "mps": 64}


class GPT:
    def __init__(self, config: Config, weights: Weights, device: str, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self.weights: dict[str, Tensor] = {
            name: torch.nn.Parameter(self.pad_vocabulary(name, array).to(device, dtype))
            for name, array in weights.items()
        }
        if config.positions == "learned":
            self.positions = self.weights["wpe.weight"]
        elif config.positions == "rotary":
            self.positions = torch.from_numpy(compute_rotations(config)).to(device)
        else:
            self.positions = torch.from_numpy(compute_sinusoids(config)).to(device, dtype)

    def logits(self, ids: Tensor, cache: Cache | None = None, start: Position = 0) -> Tensor:
        """With a cache, `ids` is a prompt from position 0, or one token for each row at `start`.

        Only the last position's logits are then computed.
        """
        x = functional.embedding(ids, self.weights["wte.weight"])
        if self.config.positions != "rotary":
            x = x + self.select_positions(start, ids.shape[1])
        for layer in range(self.config.layers):
            x = self.apply_block(f"h.{layer}", x, cache, start)
        x = self.layernorm("ln_f", x if cache is None else x[:, -1:])
        logits = self.linear("wte" if self.config.tied else "lm_head", x)
        return logits[..., : self.config.vocab]

    def select_positions(self, start: Position, count: int) -> Tensor:
        return self.positions[start if isinstance(start, Tensor) else slice(start, start + count)]

    def allocate_cache(self, batch: int, length: int) -> Cache:
        shape = (batch, self.config.kv_head_count, length, self.config.head_dim)
        zeros = functools.partial(torch.zeros, shape, dtype=self.dtype, device=self.device)
        return {f"h.{layer}.attn": (zeros(), zeros()) for layer in range(self.config.layers)}

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(ids).flatten(0, 1), targets.flatten())

    def apply_block(self, name: str, x: Tensor, cache: Cache | None, start: Position) -> Tensor:
        x = self.add_branch(f"{name}.ln_1", x, lambda x: self.attention(f"{name}.attn", x, cache, start))
        return self.add_branch(f"{name}.ln_2", x, lambda x: self.mlp(f"{name}.mlp", x))

    def add_branch(self, norm: str, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return (
            x + branch(self.layernorm(norm, x))
            if self.config.norm == "pre"
            else self.layernorm(norm, x + branch(x))
        )

    def attention(self, name: str, x: Tensor, cache: Cache | None, start: Position) -> Tensor:
        config, seq = self.config, x.shape[1]
        kv_width = config.kv_head_count * config.head_dim
        parts = self.linear(f"{name}.c_attn", x).split([config.dim, kv_width, kv_width], -1)
        q, k, v = (part.unflatten(-1, (-1, config.head_dim)).transpose(1, 2) for part in parts)
        if config.positions == "rotary":
            q, k = (_rotate_heads(part, self.select_positions(start, seq)) for part in (q, k))
        mask = None
        if cache is not None:
            k, v, mask = _update_kv_cache(*cache[name], k, v, start)
        attention_output = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=seq > 1, enable_gqa=config.kv_head_count < config.heads
        )
        return self.linear(f"{name}.c_proj", attention_output.transpose(1, 2).flatten(2))

    def mlp(self, name: str, x: Tensor) -> Tensor:
        wide = self.linear(f"{name}.c_fc", x)
        if self.config.activation == "swiglu":
            gates, values = wide.chunk(2, -1)
            wide = functional.silu(gates) * values
        else:
            wide = functional.gelu(wide, approximate="tanh")
        return self.linear(f"{name}.c_proj", wide)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def layernorm(self, name: str, x: Tensor) -> Tensor:
        norm_weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        if self.config.normalization == "layer":
            return functional.layer_norm(x, norm_weight.shape, norm_weight, bias, self.config.norm_eps)
        y = functional.rms_norm(x, norm_weight.shape, norm_weight, self.config.norm_eps)
        return y if bias is None else y + bias

    def pad_vocabulary(self, name: str, array: np.ndarray) -> Tensor:
        """A copy of a weight, or of anything of its shape, with rows of zeros after the vocabulary."""
        tensor, extra = torch.tensor(array), -self.config.vocab % VOCAB_MULTIPLE[self.device]
        return functional.pad(tensor, (0, 0, 0, extra)) if name in _ROW_PER_TOKEN else tensor

    def read_unpadded(self, tensors: dict[str, Tensor]) -> Weights:
        """Return `tensors` as arrays, without the vocabulary padding."""
        return {
            name: read_tensor(tensor[: self.config.vocab] if name in _ROW_PER_TOKEN else tensor)
            for name, tensor in tensors.items()
        }


def read_tensor(tensor: Tensor) -> np.ndarray:
    dtype = torch.float if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


def _rotate_heads(x: Tensor, rotations: Tensor) -> Tensor:
    (cos, sin), (first, second) = rotations.chunk(2, -1), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _update_kv_cache(
    keys: Tensor, values: Tensor, k: Tensor, v: Tensor, position: Position
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Write `k` and `v` at `position`. Return the keys and values to attend to, and the mask."""
    if isinstance(position, Tensor):
        keys[:, :, position], values[:, :, position] = k, v
        return keys, values, torch.arange(keys.shape[2], device=keys.device) <= position[:, None]
    keys, values = keys[:, :, : position + k.shape[2]], values[:, :, : position + k.shape[2]]
    keys[:, :, position:], values[:, :, position:] = k, v
    return keys, values, None
