"""Arithmetic that is the same on every device."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from minigpt.config import AdamWConfig
from minigpt.kernels.builder import Int, Memory, Value
from minigpt.tinygrad_adapter.codegen import Ops

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def sqrt(x: Value) -> Value:
    return x.k.stack([x.k.alu(Ops.SQRT, x[lane]) for lane in range(x.lanes)])


@dataclass
class Epilogue:
    """The elementwise operations applied to a matmul's accumulators before they are stored."""

    out: Memory
    gelu_derivative: Memory | None  # receives the GELU's derivative, for the backward pass
    bias: Memory | None
    residual: Memory | None
    gelu: bool
    exp: Callable[[Value], Value]

    def store(self, row: Int, column: Int, y: Value) -> None:
        index = row * self.out.shape[-1] + column
        if self.bias:
            y = y + self.bias.load(column, y.lanes)
        if self.gelu:
            square = y * y
            gate = 1 / (1 + self.exp(y * (square * -_GELU_CUBIC - _GELU_LINEAR)))  # (1 + tanh) / 2
            gated = y * gate
            if self.gelu_derivative:
                self.gelu_derivative.store(
                    index, gate + gated * (1 - gate) * (square * (3 * _GELU_CUBIC) + _GELU_LINEAR)
                )
            y = gated
        if self.residual:
            y = y + self.residual.load(index, y.lanes)
        self.out.store(index, y)


def adamw(
    adam: AdamWConfig,
    weight: Memory,
    gradient: Memory,
    mean: Memory,
    square: Memory,
    factors: Memory,
    index: Int,
    lanes: int,
) -> None:
    rate, gradient_scale, mean_correction, square_correction = (factors.load(i) for i in range(4))
    g = gradient.load(index, lanes) * gradient_scale
    new_mean = mean.load(index, lanes) * adam.beta1 + g * (1 - adam.beta1)
    new_square = square.load(index, lanes) * adam.beta2 + g * g * (1 - adam.beta2)
    mean.store(index, new_mean)
    square.store(index, new_square)
    old_weight = weight.load(index, lanes)
    update = new_mean * mean_correction / (sqrt(new_square * square_correction) + adam.eps)
    if len(weight.shape) > 1:
        update = update + old_weight * adam.weight_decay
    weight.store(index, old_weight - update * rate)
