"""AdamW, and the squared norms for gradient clipping."""

import math
from collections.abc import Iterator

from minigpt.config import AdamWConfig
from minigpt.kernels import formulas
from minigpt.kernels.builder import Int, Memory, minimum
from minigpt.kernels.cpu.simd import (
    Reduction,
    count_tasks,
    iterate_vectors,
)
from minigpt.kernels.cpu.target import CpuKernel
from minigpt.tinygrad_adapter.codegen import ceildiv


def _iterate_task_elements(k: CpuKernel, task: Int, tasks: int, size: int) -> Iterator[tuple[Int, int]]:
    task_size = ceildiv(size, 16 * tasks) * 16  # whole cache lines, so that tasks share none
    first = minimum(task * task_size, size)
    for index, lanes in iterate_vectors(
        k, task_size if task_size * tasks == size else minimum(size - first, task_size)
    ):
        yield first + index, lanes


def adamw(
    k: CpuKernel,
    weight: Memory,
    gradient: Memory,
    mean: Memory,
    square: Memory,
    factors: Memory,
    adam: AdamWConfig,
) -> None:
    size = math.prod(weight.shape)
    k.flops, tasks = 16 * size, count_tasks(size, 1)
    for index, lanes in _iterate_task_elements(k, k.declare_tasks(tasks), tasks, size):
        formulas.adamw(adam, weight, gradient, mean, square, factors, index, lanes)


def squared_norm(k: CpuKernel, parts: Memory, x: Memory, first: int, count: int) -> None:
    """Fill `count` of `parts`, from `first`, with numbers that add up to the sum of x's squares."""
    size = math.prod(x.shape)
    k.flops, task, squares = 2 * size, k.declare_tasks(count), Reduction(k)
    parts.declare_access_count(written=count)
    for index, lanes in _iterate_task_elements(k, task, count, size):
        value = x.load(index, lanes)
        squares.add_value(value * value)
    parts.store(first + task, squares.get_result())
