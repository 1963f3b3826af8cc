"""The model's ops on tuned kernels: which kernels each launches, forward and backward, on any device."""

import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from tinygrad import Tensor, dtypes

from minigpt.config import LAYERNORM, AdamWConfig, NormSpec
from minigpt.kernels.launch import Backward, Launchable, launch
from minigpt.kernels.stock import Ops, Position, QuantizedMatrix
from minigpt.tinygrad_adapter.codegen import TRAINING

Gradients = Sequence[Tensor | None]


def _allocate_like(x: Tensor) -> Tensor:
    return Tensor.empty(*x.shape, dtype=x.dtype)


def _allocate_fp32(*shape: Any) -> Tensor:
    """Gradients of weights are FP32 from the start, whatever the dtype of the weights' working copies."""
    return Tensor.empty(*shape, dtype=dtypes.float)


class TunedOps(Ops):
    """A device's subclass supplies the modules that define its kernels, under the names used here.

    The subclass implements attention, since its scratch buffers depend on the device.
    """

    position_on_device = True
    has_grouped_cache = False

    def __init__(self, target: Callable[[], Launchable], modules: Sequence[ModuleType]) -> None:
        super().__init__()
        self.target, self.modules = target, modules
        # The embedding's gradient is accumulated in place into a tied head's. Autograd's sum would
        # allocate two more tables.
        self._token_table: weakref.ref[Tensor] | None = None
        self._head_gradient: Tensor | None = None

    def count_partial_sums(self, x: Tensor) -> int:
        """Return the number of partial sums in a reduction over the rows of x."""
        raise NotImplementedError

    def launch_kernel(
        self, kernel: str, *tensors: Tensor | None, backward: Backward | None = None, **options: Any
    ) -> list[Any]:
        writer = next(getattr(module, kernel) for module in self.modules if hasattr(module, kernel))
        return launch(self.target, writer, *tensors, backward=backward if TRAINING else None, **options)

    def uses_fallback(self, op: str, is_supported: bool = True) -> bool:
        """Return whether `op` must run on stock kernels, and record it if so."""
        if is_supported and any(hasattr(module, op) for module in self.modules):
            return False
        self.fallbacks.add(op)
        return True

    def get_padded_vocab(self, vocab: int) -> int:
        return vocab

    def cast_weight(self, weight: Tensor, dtype: Any) -> Tensor:
        return weight if weight.dtype == dtype else weight.cast(dtype).contiguous()

    def embed(self, ids: Tensor, tokens: Tensor, positions: Tensor | None, start: Position) -> Tensor:
        def backward(
            d: Tensor, _: Tensor, ids: Tensor, tokens: Tensor, positions: Tensor | None, __: None
        ) -> Gradients:
            head, self._head_gradient = self._head_gradient, None
            table = _allocate_fp32(*tokens.shape) if head is None else head
            d_tokens = self.launch_kernel("embed_gradient", table, d, ids, onto=head is not None)[0]
            if positions is None:
                return None, None, d_tokens, None, None
            d_positions = self.launch_kernel(
                "embed_gradient", _allocate_fp32(*positions.shape), d, None, onto=False
            )[0]
            return None, None, d_tokens, d_positions, None

        self._token_table = weakref.ref(tokens)
        out = Tensor.empty(*ids.shape, tokens.shape[1], dtype=tokens.dtype)
        return self.launch_kernel(
            "embed", out, ids, tokens, positions, _get_position_tensor(start), backward=backward
        )[0]

    def quantized_embed(
        self, ids: Tensor, tokens: QuantizedMatrix, positions: Tensor | None, start: Position, dtype: Any
    ) -> Tensor:
        if self.uses_fallback("quantized_embed", _is_packed(tokens)):
            return super().quantized_embed(ids, tokens, positions, start, dtype)
        vocab, dim = tokens.shape
        out = Tensor.empty(*ids.shape, dim, dtype=dtype)
        operands = tokens.values, tokens.scales, positions, _get_position_tensor(start)
        return self.launch_kernel("quantized_embed", out, ids, *operands, vocab=vocab)[0]

    def layernorm(self, x: Tensor, weight: Tensor, bias: Tensor | None, norm: NormSpec = LAYERNORM) -> Tensor:
        options: dict[str, Any] = {} if norm == LAYERNORM else {"norm": norm}

        def backward(d: Tensor, _: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Gradients:
            partials = _allocate_fp32(self.count_partial_sums(x), *weight.shape)
            d_x, partials, *__ = self.launch_kernel(
                "layernorm_gradient", _allocate_like(x), partials, d, x, weight, **options
            )
            return None, d_x, self.column_sums(partials), None if bias is None else self.column_sums(d)

        out = _allocate_like(x)
        return self.launch_kernel("layernorm", out, x, weight, bias, backward=backward, **options)[0]

    def swiglu(self, x: Tensor) -> Tensor:
        if self.uses_fallback("swiglu"):
            return super().swiglu(x)

        def backward(d: Tensor, _: Tensor, x: Tensor) -> Gradients:
            return None, self.launch_kernel("swiglu_gradient", _allocate_like(x), d, x)[0]

        out = Tensor.empty(*x.shape[:-1], x.shape[-1] // 2, dtype=x.dtype)
        return self.launch_kernel("swiglu", out, x, backward=backward)[0]

    def rotate(self, qkv: Tensor, rotations: Tensor, start: Position, heads: int) -> Tensor:
        if self.uses_fallback("rotate"):
            return super().rotate(qkv, rotations, start, heads)

        def launch_rotation(x: Tensor, **options: Any) -> Tensor:
            operands = x, rotations, _get_position_tensor(start)
            return self.launch_kernel("rotate", _allocate_like(x), *operands, heads=heads, **options)[0]

        return launch_rotation(
            qkv, inverse=False, backward=lambda d, *_: (None, launch_rotation(d, inverse=True), None, None)
        )

    def repeat_kv_heads(self, qkv: Tensor, heads: int, kv_heads: int) -> Tensor:
        if self.uses_fallback("repeat_kv_heads"):
            return super().repeat_kv_heads(qkv, heads, kv_heads)
        counts: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads}

        def backward(d: Tensor, _: Tensor, qkv: Tensor) -> Gradients:
            return None, self.launch_kernel("repeat_kv_heads_gradient", _allocate_like(qkv), d, **counts)[0]

        width = qkv.shape[2] // (heads + 2 * kv_heads) * 3 * heads
        out = Tensor.empty(*qkv.shape[:2], width, dtype=qkv.dtype)
        return self.launch_kernel("repeat_kv_heads", out, qkv, backward=backward, **counts)[0]

    def column_sums(self, x: Tensor) -> Tensor:
        return self.launch_kernel("column_sums", _allocate_fp32(x.shape[-1]), x)[0]

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gelu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = Tensor.empty(*x.shape[:-1], weight.shape[0], dtype=x.dtype)
        gelu_derivative = _allocate_like(out) if gelu and TRAINING else None
        return self.launch_kernel(
            "linear",
            out,
            gelu_derivative,
            x,
            weight,
            bias,
            residual,
            gelu=gelu,
            backward=self._linear_backward,
        )[0]

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        is_tied = self._token_table is not None and self._token_table() is weight

        def backward(*tensors: Any) -> Gradients:
            *other_gradients, d_weight, _, __ = gradients = self._linear_backward(*tensors)
            if not is_tied or d_weight is None:
                return gradients
            self._head_gradient = d_weight
            return *other_gradients, None, None, None

        out = _allocate_fp32(*x.shape[:-1], weight.shape[0])
        return self.launch_kernel("linear", out, None, x, weight, None, None, gelu=False, backward=backward)[
            0
        ]

    def quantized_linear(
        self, x: Tensor, weight: QuantizedMatrix, bias: Tensor | None, gelu: bool, residual: Tensor | None
    ) -> Tensor:
        if self.uses_fallback("quantized_linear", _is_packed(weight)):
            return super().quantized_linear(x, weight, bias, gelu, residual)
        return self._launch_quantized_linear(x.dtype, x, weight, bias, gelu, residual)

    def quantized_logits(self, x: Tensor, weight: QuantizedMatrix) -> Tensor:
        if self.uses_fallback("quantized_linear", _is_packed(weight)):
            return super().quantized_logits(x, weight)
        return self._launch_quantized_linear(dtypes.float, x, weight, None, False, None)

    def dequantize(self, matrix: QuantizedMatrix, after: Tensor | None = None) -> Tensor:
        if not _is_packed(matrix):
            return super().dequantize(matrix)
        out = _allocate_fp32(*matrix.shape)
        return self.launch_kernel("dequantize", out, matrix.values, matrix.scales, after)[0]

    def _launch_quantized_linear(
        self,
        dtype: Any,
        x: Tensor,
        weight: QuantizedMatrix,
        bias: Tensor | None,
        gelu: bool,
        residual: Tensor | None,
    ) -> Tensor:
        def backward(d: Tensor, out: Tensor, gelu_derivative: Tensor | None, x: Tensor, *_: Any) -> Gradients:
            matrix = self.dequantize(weight, after=d)
            d_x = self._linear_backward(d, out, gelu_derivative, x, matrix, None, None)[2]
            return None, None, d_x, None, None, None, d

        out = Tensor.empty(*x.shape[:-1], weight.shape[0], dtype=dtype)
        gelu_derivative = _allocate_like(out) if gelu and TRAINING else None
        operands = x, weight.values, weight.scales, bias, residual
        return self.launch_kernel(
            "quantized_linear", out, gelu_derivative, *operands, gelu=gelu, backward=backward
        )[0]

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
        d = d_out if gelu_derivative is None else (d_out * gelu_derivative).contiguous()
        d_x = self.launch_kernel("linear_input_gradient", _allocate_like(x), d, weight)[0]
        d_weight = self.launch_kernel("linear_weight_gradient", _allocate_fp32(*weight.shape), d, x)[0]
        return None, None, d_x, d_weight, None if bias is None else self.column_sums(d), d_out

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        def backward(d: Tensor, _: Tensor, softmax: Tensor, logits: Tensor, targets: Tensor) -> Gradients:
            return (
                None,
                None,
                self.launch_kernel(
                    "cross_entropy_gradient", _allocate_like(logits), d, softmax, logits, targets
                )[0],
                None,
            )

        outputs = _allocate_fp32(*targets.shape), _allocate_fp32(*targets.shape, 2)
        return self.launch_kernel("cross_entropy", *outputs, logits, targets, backward=backward)[0]

    def pick(self, logits: Tensor, last: Tensor, picked: Tensor, position: Position) -> list[Tensor]:
        picked, _, _, position = self.launch_kernel("pick", picked, last, logits, position)
        return [picked, self.launch_kernel("advance", position)[0]]

    def squared_norms(self, tensors: list[Tensor]) -> Tensor:
        counts = [self.count_partial_sums(x.reshape(-1, 1)) for x in tensors]
        partials, first = _allocate_fp32(sum(counts)), 0
        for x, count in zip(tensors, counts, strict=True):
            partials = self.launch_kernel("squared_norm", partials, x, first=first, count=count)[0]
            first += count
        return partials

    def adamw(
        self,
        adam: AdamWConfig,
        weight: Tensor,
        gradient: Tensor,
        mean: Tensor,
        square: Tensor,
        factors: Tensor,
    ) -> list[Tensor]:
        return self.launch_kernel("adamw", weight, gradient, mean, square, factors, adam=adam)[:1]


def _is_packed(matrix: QuantizedMatrix) -> bool:
    """Return whether it has a tuned kernel's layout, and not the stock one."""
    return matrix.values.shape != matrix.shape


def _get_position_tensor(start: Position) -> Tensor | None:
    if isinstance(start, Tensor):
        return start
    if start != 0:
        raise ValueError("tuned kernels take a position other than 0 as a tensor")
    return None
