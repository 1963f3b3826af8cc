"""Layernorm or RMSNorm, and its gradient."""

from typing import Any

from minigpt.config import LAYERNORM, NormSpec
from minigpt.kernels.builder import Memory, Value
from minigpt.kernels.common import get_rows_and_width
from minigpt.kernels.cpu import simd
from minigpt.kernels.cpu.simd import Reduction, iterate_task_rows, iterate_vectors
from minigpt.kernels.cpu.target import CpuKernel
from minigpt.kernels.formulas import sqrt


def _compute_mean_and_scale(k: CpuKernel, row: Memory, width: int, norm: NormSpec) -> tuple[Any, Value]:
    mean: Any = 0
    if norm.subtracts_mean:
        total = Reduction(k)
        for index, lanes in iterate_vectors(k, width):
            total.add_value(row.load(index, lanes))
        mean = total.get_result() * (1 / width)
    squares = Reduction(k)
    for index, lanes in iterate_vectors(k, width):
        centered = row.load(index, lanes) - mean
        squares.add_value(centered * centered)
    return mean, 1 / sqrt(squares.get_result() * (1 / width) + norm.eps)


def layernorm(
    k: CpuKernel, out: Memory, x: Memory, norm_weight: Memory, bias: Memory | None, norm: NormSpec = LAYERNORM
) -> None:
    rows, width = get_rows_and_width(x)
    k.flops = (7 if norm.subtracts_mean else 4) * rows * width
    for row in iterate_task_rows(k, rows, width):
        mean, scale = _compute_mean_and_scale(k, x + row * width, width, norm)
        for index, lanes in iterate_vectors(k, width):
            y = (x.load(row * width + index, lanes) - mean) * scale * norm_weight.load(index, lanes)
            out.store(row * width + index, y + bias.load(index, lanes) if bias else y)


def layernorm_gradient(
    k: CpuKernel,
    out: Memory,
    weight_partials: Memory,
    d: Memory,
    x: Memory,
    norm_weight: Memory,
    norm: NormSpec = LAYERNORM,
) -> None:
    """Each task leaves its part of the weight's gradient in a row of `weight_partials`."""
    rows, width = get_rows_and_width(x)
    k.flops = 17 * rows * width
    task = k.declare_tasks(tasks := weight_partials.shape[0])
    part = simd.fill_zeros(k, weight_partials + task * width, width)
    first, count = simd.partition_range(task, tasks, rows)
    for row in k.emit_loop(count):
        out_row, d_row, x_row = (memory + (first + row) * width for memory in (out, d, x))
        mean, scale = _compute_mean_and_scale(k, x_row, width, norm)
        total, grad_dot_normalized = Reduction(k), Reduction(k)
        for index, lanes in iterate_vectors(k, width):
            normalized, d_out = (x_row.load(index, lanes) - mean) * scale, d_row.load(index, lanes)
            part.store(index, part.load(index, lanes) + d_out * normalized)
            total.add_value(d_normalized := d_out * norm_weight.load(index, lanes))
            grad_dot_normalized.add_value(d_normalized * normalized)
        shift, projection_scale = (
            total.get_result() * (1 / width) if norm.subtracts_mean else 0,
            grad_dot_normalized.get_result() * (scale * (1 / width)),
        )
        for index, lanes in iterate_vectors(k, width):
            d_normalized = d_row.load(index, lanes) * norm_weight.load(index, lanes)
            out_row.store(
                index, (d_normalized - shift - (x_row.load(index, lanes) - mean) * projection_scale) * scale
            )
