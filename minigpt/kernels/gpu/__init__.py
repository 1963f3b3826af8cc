"""The tuned ops on CUDA and Metal."""

import contextlib
import math
from typing import Any, NamedTuple

from tinygrad import Context, Tensor, dtypes

from minigpt.config import LAYERNORM, NormSpec
from minigpt.kernels import common
from minigpt.kernels.gpu import attention, cached, matmul, matvec, quantized, rows, tables
from minigpt.kernels.gpu.kernel import VECTOR_BYTES
from minigpt.kernels.gpu.target import Gpu
from minigpt.kernels.stock import Ops, Position, QuantizedMatrix
from minigpt.kernels.tuned import Gradients, TunedOps
from minigpt.tinygrad_adapter.codegen import TRAINING, DType, ceildiv, round_up


class _Norm(NamedTuple):
    out: Tensor
    operands: tuple[Tensor, Tensor, Tensor | None]


def _rows(x: Tensor) -> int:
    return math.prod(map(int, x.shape[:-1]))


def _decoding(x: Tensor) -> bool:
    return not TRAINING and _rows(x) <= matvec.MAX_ROWS


def _empty(dtype: DType, *shape: Any) -> Tensor:
    return Tensor.empty(*shape, dtype=dtype)


class GpuOps(TunedOps):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, [attention, cached, common, matmul, matvec, quantized, rows, tables])
        self.gpu = gpu
        self._norm: _Norm | None = None

    def create_tracing_context(self) -> contextlib.AbstractContextManager[Any]:
        if self.gpu.metal:  # a Metal graph waits for its own last run, so a single one would idle the GPU
            return contextlib.nullcontext()
        return Context(JIT_BATCH_SIZE=0)  # one graph a step, however many kernels it has

    def count_partial_sums(self, x: Tensor) -> int:
        return min(_rows(x), ceildiv(int(x.numel()), 256), 8 * self.gpu.busy_blocks)

    def embed(self, ids: Tensor, tokens: Tensor, positions: Tensor | None, start: Position) -> Tensor:
        if self.uses_fallback("embed", positions is not None):
            return Ops.embed(self, ids, tokens, positions, start)
        return super().embed(ids, tokens, positions, start)

    def layernorm(self, x: Tensor, gain: Tensor, bias: Tensor | None, norm: NormSpec = LAYERNORM) -> Tensor:
        """The next `matvec` may normalise x itself. Then this kernel runs only if something else needs it."""
        if self.uses_fallback("layernorm", norm == LAYERNORM):
            return Ops.layernorm(self, x, gain, bias, norm)
        out = super().layernorm(x, gain, bias)
        fits = _decoding(x) and matvec.can_normalise(int(x.shape[-1]), x.dtype)
        self._norm = _Norm(out, (x, gain, bias)) if fits else None
        return out

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gelu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        if _decoding(x):
            return self._matvec(x.dtype, x, weight, bias, residual, gelu)
        return super().linear(x, weight, bias, gelu, residual)

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        if _decoding(x):
            return self._matvec(dtypes.float, x, weight, None, None, False)
        return super().logits(x, weight)

    def quantized_linear(
        self, x: Tensor, weight: QuantizedMatrix, bias: Tensor | None, gelu: bool, residual: Tensor | None
    ) -> Tensor:
        if _decoding(x):
            return self._matvec(x.dtype, x, weight, bias, residual, gelu)
        return super().quantized_linear(x, weight, bias, gelu, residual)

    def quantized_logits(self, x: Tensor, weight: QuantizedMatrix) -> Tensor:
        if _decoding(x):
            return self._matvec(dtypes.float, x, weight, None, None, False)
        return super().quantized_logits(x, weight)

    def _matvec(
        self,
        dtype: DType,
        x: Tensor,
        weight: Tensor | QuantizedMatrix,
        bias: Tensor | None,
        residual: Tensor | None,
        gelu: bool,
    ) -> Tensor:
        norm, self._norm = self._norm, None
        operands = norm.operands if norm and norm.out is x else (x, None, None)
        out = _empty(dtype, *x.shape[:-1], weight.shape[0])
        kernel, matrix = (
            ("quantized_matvec", [weight.values, weight.scales])
            if isinstance(weight, QuantizedMatrix)
            else ("matvec", [weight])
        )
        return self.launch_kernel(kernel, out, *operands, *matrix, bias, residual, gelu=gelu)[0]

    def _linear_backward(
        self,
        d_out: Tensor,
        _: Tensor,
        gelu_derivative: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        __: Any,
    ) -> Gradients:
        # The matmuls take operands of one dtype, and copy rows of whole vectors fastest.
        d, columns = d_out, int(d_out.shape[-1])
        padded = columns if bias is not None else round_up(columns, VECTOR_BYTES // x.dtype.itemsize)
        if gelu_derivative is not None or d.dtype != x.dtype or padded != columns:
            d = self.launch_kernel(
                "gradient_operand", _empty(x.dtype, *d.shape[:-1], padded), d, gelu_derivative
            )[0]
        return *super()._linear_backward(d, _, None, x, weight, bias, None)[:-1], d_out

    def attention(self, qkv: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
        batch, seq, dim = int(qkv.shape[0]), int(qkv.shape[1]), int(qkv.shape[2]) // 3
        tile = attention.tile_for(self.gpu, dim // heads, qkv.dtype)
        if dropout or tile is None:
            self.fallbacks.add("attention")
            return Ops.attention(self, qkv, heads, dropout)

        def backward(d: Tensor, out: Tensor, logs: Tensor, qkv: Tensor) -> Gradients:
            results = _empty(qkv.dtype, *qkv.shape), _empty(dtypes.float, *logs.shape)
            d_qkv, means, *_ = self.launch_kernel(
                "attention_query_gradient", *results, d, out, logs, qkv, heads=heads
            )
            return (
                None,
                None,
                self.launch_kernel("attention_key_gradient", d_qkv, means, d, logs, qkv, heads=heads)[0],
            )

        out = _empty(qkv.dtype, batch, seq, dim)
        logs = _empty(dtypes.float, batch * heads, round_up(seq, tile[0])) if TRAINING else None
        return self.launch_kernel("attention", out, logs, qkv, heads=heads, backward=backward)[0]

    def cached_attention(self, qkv: Tensor, cache: Tensor, start: Position) -> Tensor:
        _, _, heads, context, head_dim = map(int, cache.shape)
        out, queries = _empty(qkv.dtype, *qkv.shape[:2], heads * head_dim), _rows(qkv) * heads
        if (splits := cached.splits_for(self.gpu, queries, context)) == 1:
            return self.launch_kernel("cached_attention", out, None, cache, qkv, start)[0]
        parts = _empty(dtypes.float, queries, splits, head_dim), _empty(dtypes.float, queries, splits)
        mixes, logs, *_ = self.launch_kernel("cached_attention", *parts, cache, qkv, start)
        return self.launch_kernel("merge_splits", out, mixes, logs)[0]


def create_gpu_ops() -> Ops:
    """Stock ops, which say so, on a GPU that the kernels are not written for."""
    if gpu := Gpu.detect():
        return GpuOps(gpu)
    stock = Ops()
    stock.fallbacks |= {"embed", "layernorm", "linear", "logits", "attention", "cached_attention"}
    stock.fallbacks |= {"token_losses", "pick", "squared_norms", "adamw"}
    return stock
