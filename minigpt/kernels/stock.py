"""The model's operations, implemented on stock tinygrad.

Tensors are FP32, FP16 or BF16. Sums, norms, softmaxes and logits are always FP32.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from tinygrad import Tensor, dtypes

from minigpt.config import LAYERNORM, AdamWConfig, NormSpec
from minigpt.quantization import BLOCK_SIZE
from minigpt.runtime.transfer import upload
from minigpt.tinygrad_adapter.codegen import round_up
from minigpt.tinygrad_adapter.scheduler import unfused

# The first position of a run of tokens: fixed, a bound variable, or a tensor on the device.
Position = Any


class QuantizedMatrix(NamedTuple):
    """An int8 matrix of `shape`, in the layout that the ops which uploaded it chose."""

    values: Tensor
    scales: Tensor
    shape: tuple[int, ...]


class Ops:
    """`fused`: tinygrad's scheduler sets the kernel boundaries, in addition to those from `boundary`."""

    position_on_device = False
    has_grouped_cache = True  # whether `cached_attention` takes fewer heads of keys than of queries
    reads_unwritten_cache = True  # whether it reads unwritten positions, which must then be finite
    threads = 1  # stock tinygrad runs a CPU kernel's threads one after another

    def __init__(self) -> None:
        self.fallbacks: set[str] = set()  # ops that ran on stock kernels because no tuned kernel applies

    def create_tracing_context(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which a step is traced."""
        return contextlib.nullcontext()

    def boundary(self, x: Tensor) -> Tensor:
        """Materialize x and its gradient.

        A matmul reads each input hundreds of times. Whatever the scheduler fuses into an input, such as a
        GELU's derivative, is computed again on every read.
        """
        return self.materialize_gradient(x.contiguous())

    def materialize_gradient(self, x: Tensor) -> Tensor:
        return x.contiguous_backward()

    def get_padded_vocab(self, vocab: int) -> int:
        """tinygrad tiles only sizes that divide evenly, and GPT-2's 50257 is 29 × 1733."""
        return round_up(vocab, 64 if vocab > 1024 else 16)

    def cast_weight(self, weight: Tensor, dtype: Any) -> Tensor:
        return weight if weight.dtype == dtype else self.boundary(weight.cast(dtype))

    def upload_quantized(self, values: np.ndarray, scales: np.ndarray) -> QuantizedMatrix:
        return QuantizedMatrix(upload(values), upload(scales), values.shape)

    def dequantize(self, matrix: QuantizedMatrix) -> Tensor:
        return _apply_scales(matrix.values, matrix.scales)

    def embed(self, ids: Tensor, tokens: Tensor, positions: Tensor | None, start: Position) -> Tensor:
        return self._add_positions(tokens[ids], positions, start)

    def quantized_embed(
        self, ids: Tensor, tokens: QuantizedMatrix, positions: Tensor | None, start: Position, dtype: Any
    ) -> Tensor:
        rows = _apply_scales(tokens.values[ids], tokens.scales[ids])
        return self._add_positions(rows.cast(dtype), positions, start)

    def _add_positions(self, x: Tensor, positions: Tensor | None, start: Position) -> Tensor:
        return self.boundary(x if positions is None else x + _select_positions(positions, start, x.shape[1]))

    def layernorm(self, x: Tensor, weight: Tensor, bias: Tensor | None, norm: NormSpec = LAYERNORM) -> Tensor:
        y = x.float()
        if norm.subtracts_mean:
            y = y.layernorm(eps=norm.eps)
        else:
            y = y * (y.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        y = y * weight.float()
        return self.boundary((y if bias is None else y + bias.float()).cast(x.dtype))

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gelu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = x.linear(weight.T, bias)
        if gelu:
            y = self.boundary(y).float().gelu().cast(x.dtype)
        return self.boundary(y if residual is None else y + residual)

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.boundary(x.dot(weight.T, dtype=dtypes.float))

    def quantized_linear(
        self, x: Tensor, weight: QuantizedMatrix, bias: Tensor | None, gelu: bool, residual: Tensor | None
    ) -> Tensor:
        return Ops.linear(self, x, _apply_scales(*weight[:2]).cast(x.dtype), bias, gelu, residual)

    def quantized_logits(self, x: Tensor, weight: QuantizedMatrix) -> Tensor:
        return Ops.logits(self, x, _apply_scales(*weight[:2]).cast(x.dtype))

    def swiglu(self, x: Tensor) -> Tensor:
        gates, values = x.float().chunk(2, -1)
        return self.boundary((gates.silu() * values).cast(x.dtype))

    def rotate(self, qkv: Tensor, rotations: Tensor, start: Position, heads: int) -> Tensor:
        """Rotate the first `heads` heads, which are the queries and keys, by their positions."""
        batch, seq, _ = qkv.shape
        cos, sin = _select_positions(rotations, start, seq).unsqueeze(1).chunk(2, -1)
        parts = qkv.reshape(batch, seq, -1, rotations.shape[1])
        first, second = parts[:, :, :heads].float().chunk(2, -1)
        rotated = (first * cos - second * sin).cat(second * cos + first * sin, dim=-1).cast(qkv.dtype)
        return self.boundary(rotated.cat(parts[:, :, heads:], dim=2).reshape(qkv.shape))

    def repeat_kv_heads(self, qkv: Tensor, heads: int, kv_heads: int) -> Tensor:
        """Give each query head its own copy of the keys and values that its group shares."""
        parts = qkv.reshape(*qkv.shape[:2], heads + 2 * kv_heads, -1)
        copies = parts[:, :, heads:].repeat_interleave(heads // kv_heads, dim=2)
        return self.boundary(parts[:, :, :heads].cat(copies, dim=2).flatten(2))

    def attention(self, qkv: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
        """(batch, seq, 3·dim) to (batch, seq, dim). The mask is causal."""
        # Left to the scheduler, the three gradients' matmuls share one kernel, and each runs over all 3·dim.
        q, k, v = (self.materialize_gradient(part) for part in split_heads(qkv, heads))
        return self.compute_attention(q, k, v, 0, dropout)

    def cached_attention(self, qkv: Tensor, cache: Tensor, start: Position) -> Tensor:
        """Append the new positions to `cache`, (2, batch, kv_heads, context, head_dim), and attend."""
        _, batch, kv_heads, _, head_dim = map(int, cache.shape)
        parts = qkv.reshape(batch, qkv.shape[1], -1, head_dim).transpose(1, 2)
        q, k, v = parts.split([heads := int(parts.shape[1]) - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        end = start + qkv.shape[1]
        written = cache[:, :, :, start:end].uop.store(Tensor.stack(k, v).uop)
        history = Tensor(cache.uop.after(written))[:, :, :, :end]
        if heads != kv_heads:
            history = history.repeat_interleave(heads // kv_heads, dim=2)
        return self.compute_attention(q, history[0], history[1], start)

    def compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, start: Position, dropout: float = 0.0
    ) -> Tensor:
        batch, _, seq, head_dim = q.shape
        scores = q.dot(k.transpose(-1, -2), dtype=dtypes.float) / math.sqrt(head_dim)
        if seq > 1:
            visible = Tensor.ones(seq, k.shape[2], dtype=dtypes.bool, buffer=False).tril(start)
            scores = visible.where(scores, -math.inf)
        weights = self.boundary(self.boundary(scores).softmax().dropout(dropout).cast(v.dtype))
        output = self.boundary(weights @ v) if seq > 1 else weights @ v  # a fused transpose prevents tiling
        return self.boundary(output.transpose(1, 2).reshape(batch, seq, -1))

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy at each position."""
        return logits.float().sparse_categorical_crossentropy(targets, reduction="none")

    def pick(self, logits: Tensor, last: Tensor, picked: Tensor, position: Position) -> list[Tensor]:
        """Store each row's most probable token in `last` and in column `position` of `picked`."""
        last.assign(logits.argmax(-1).cast(last.dtype))
        return [last, picked[:, position : position + 1].assign(last)]

    def squared_norms(self, tensors: list[Tensor]) -> Tensor:
        """Return partial sums whose total is the squared L2 norm of all `tensors`."""
        return Tensor.stack(*(x.square().sum().contiguous() for x in tensors)).contiguous()

    def adamw(
        self,
        adam: AdamWConfig,
        weight: Tensor,
        gradient: Tensor,
        mean: Tensor,
        square: Tensor,
        factors: Tensor,
    ) -> list[Tensor]:
        """Update a weight and its moments in place. `factors` are the four that `Trainer.update` writes."""
        rate, gradient_scale, mean_correction, square_correction = (factors[i] for i in range(4))
        g = gradient * gradient_scale
        mean.assign(adam.beta1 * mean + (1 - adam.beta1) * g)
        square.assign(adam.beta2 * square + (1 - adam.beta2) * g * g)
        update = mean * mean_correction / ((square * square_correction).sqrt() + adam.eps)
        if weight.ndim > 1:
            update = update + adam.weight_decay * weight
        return [weight.assign(weight - rate * update), mean, square]


class UnfusedOps(Ops):
    """`unfused`: a kernel for each primitive operation."""

    def create_tracing_context(self) -> contextlib.AbstractContextManager[Any]:
        return unfused()

    def boundary(self, x: Tensor) -> Tensor:
        return x  # every op is already materialized, so a boundary would only add a copy

    materialize_gradient = boundary


def _apply_scales(values: Tensor, scales: Tensor) -> Tensor:
    blocks = values.reshape(*scales.shape, BLOCK_SIZE).float()
    return (blocks * scales.unsqueeze(-1).float()).reshape(values.shape)


def _select_positions(table: Tensor, start: Position, count: Any) -> Tensor:
    if isinstance(start, Tensor):
        return table[start + Tensor.arange(count)]
    return table[start : start + count]


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V, each (batch, heads, seq, head_dim)."""
    batch, seq, _ = qkv.shape
    parts = qkv.reshape(batch, seq, 3, heads, -1).permute(2, 0, 3, 1, 4)
    return parts[0], parts[1], parts[2]
