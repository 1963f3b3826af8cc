"""The tuned ops on the CPU."""

import contextlib
import math
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from minigpt.kernels import common
from minigpt.kernels.cpu import (
    activation,
    attention,
    embedding,
    graph,
    heads,
    kv_cache_attention,
    logits,
    matmul,
    normalization,
    optimizer,
    quantized,
)
from minigpt.kernels.cpu.simd import count_tasks
from minigpt.kernels.cpu.target import Cpu
from minigpt.kernels.stock import Position, QuantizedMatrix
from minigpt.kernels.tuned import Gradients, TunedOps
from minigpt.tinygrad_adapter.codegen import TRAINING, round_up


class CpuOps(TunedOps):
    has_grouped_cache = True
    reads_unwritten_cache = False

    def __init__(self, cpu: Cpu | None = None) -> None:
        self.cpu = cpu or Cpu.detect()
        modules = [attention, common, embedding, kv_cache_attention, logits, matmul, normalization, optimizer]
        super().__init__(self.cpu, [*modules, activation, heads, quantized])
        self.threads = self.cpu.threads

    def create_tracing_context(self) -> contextlib.AbstractContextManager[Any]:
        return graph.capture_threaded_graphs(self.threads, is_limit=True)

    def count_partial_sums(self, x: Tensor) -> int:
        return count_tasks(math.prod(map(int, x.shape[:-1])), int(x.shape[-1]))

    def upload_quantized(self, values: np.ndarray, scales: np.ndarray) -> QuantizedMatrix:
        if len(values) < (width := self.cpu.lanes * self.cpu.vectors):
            return super().upload_quantized(values, scales)
        packed = super().upload_quantized(*quantized.pack_panels(values, scales, width))
        return packed._replace(shape=values.shape)

    def attention(self, qkv: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
        if dropout:
            self.fallbacks.add("attention")
            return super().attention(qkv, heads, dropout)
        batch, seq, dim = int(qkv.shape[0]), int(qkv.shape[1]), int(qkv.shape[2]) // 3

        def allocate_per_query(floats: int) -> Tensor:
            return Tensor.empty(batch * heads, round_up(seq, attention.BLOCK), floats, dtype=dtypes.float)

        def backward(d: Tensor, out: Tensor, softmax: Tensor, qkv: Tensor) -> Gradients:
            d_qkv = Tensor.empty(*qkv.shape, dtype=qkv.dtype)
            sums = allocate_per_query(round_up(dim // heads, self.cpu.lanes * self.cpu.vectors))
            return (
                None,
                None,
                self.launch_kernel("attention_gradient", d_qkv, sums, d, out, softmax, qkv, heads=heads)[0],
            )

        out, softmax = (
            Tensor.empty(batch, seq, dim, dtype=qkv.dtype),
            allocate_per_query(2) if TRAINING else None,
        )
        return self.launch_kernel("attention", out, softmax, qkv, heads=heads, backward=backward)[0]

    def cached_attention(self, qkv: Tensor, cache: Tensor, start: Position) -> Tensor:
        _, batch, kv_heads, _, head_dim = map(int, cache.shape)
        heads = int(qkv.shape[2]) // head_dim - 2 * kv_heads
        out = Tensor.empty(*qkv.shape[:2], heads * head_dim, dtype=qkv.dtype)
        if qkv.shape[1] > 1 or heads == kv_heads:
            return self.launch_kernel("cached_attention", out, cache, qkv, start)[0]
        split_count = round_up(heads // kv_heads, 2)  # at least a task for each query head, and an even count
        partials = Tensor.empty(batch * heads, split_count, head_dim + 2, dtype=dtypes.float)
        partials = self.launch_kernel("grouped_attention", partials, cache, qkv, start)[0]
        return self.launch_kernel("merge_splits", out, partials)[0]
