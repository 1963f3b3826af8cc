"""Kernels on rows of logits: cross-entropy, its gradient, and the greedy token."""

from tinygrad import dtypes

from minigpt.kernels.builder import Memory, Value
from minigpt.kernels.common import get_rows_and_width, load_token_id
from minigpt.kernels.cpu import simd
from minigpt.kernels.cpu.simd import Reduction, iterate_task_rows, iterate_vectors
from minigpt.kernels.cpu.target import CpuKernel


def _find_row_max(k: CpuKernel, row: Memory, width: int) -> Value:
    row_max = Reduction(k, is_maximum=True)
    for index, lanes in iterate_vectors(k, width):
        row_max.add_value(row.load(index, lanes))
    return row_max.get_result()


def cross_entropy(k: CpuKernel, out: Memory, softmax: Memory, logits: Memory, targets: Memory) -> None:
    """`softmax` gets each row's largest logit and the reciprocal of its sum, for the backward pass."""
    rows, width = get_rows_and_width(logits)
    k.flops = 4 * rows * width
    for row in iterate_task_rows(k, rows, width):
        scores = logits + row * width
        row_max, exp_sum = _find_row_max(k, scores, width), Reduction(k)
        for index, lanes in iterate_vectors(k, width):
            exp_sum.add_value(simd.exp(scores.load(index, lanes) - row_max))
        total = exp_sum.get_result()
        softmax.store(2 * row, row_max)
        softmax.store(2 * row + 1, 1 / total)
        out.store(row, simd.log(total) + (row_max - scores.load(load_token_id(targets, row, width))))


def cross_entropy_gradient(
    k: CpuKernel, out: Memory, d: Memory, softmax: Memory, logits: Memory, targets: Memory
) -> None:
    rows, width = get_rows_and_width(logits)
    k.flops = 3 * rows * width
    for row in iterate_task_rows(k, rows, width):
        row_max, reciprocal, d_loss = softmax.load(2 * row), softmax.load(2 * row + 1), d.load(row)
        for index, lanes in iterate_vectors(k, width):
            out.store(
                row * width + index,
                simd.exp(logits.load(row * width + index, lanes) - row_max) * (reciprocal * d_loss),
            )
        target_index = row * width + load_token_id(targets, row, width)
        out.store(target_index, (simd.exp(logits.load(target_index) - row_max) * reciprocal - 1) * d_loss)


def pick(k: CpuKernel, picked: Memory, last: Memory, logits: Memory, position: Memory) -> None:
    """Put each row's first largest logit in `last`, and in `picked` at the position."""
    rows, width = get_rows_and_width(logits)
    k.flops = 2 * rows * width
    picked.declare_access_count(written=rows)
    for row in iterate_task_rows(k, rows, width):
        scores = logits + row * width
        row_max, earliest = _find_row_max(k, scores, width), Reduction(k, is_maximum=True)
        for index, lanes in iterate_vectors(k, width):
            minus_index = 0 - (simd.get_lane_indices(k, lanes) + simd.cast_index_to_float(k, index))
            earliest.add_value(scores.load(index, lanes).equals(row_max).where(minus_index, 1.0 - width))
        token = (0 - earliest.get_result()).cast(dtypes.int)
        last.store(row, token)
        picked.store(row * picked.shape[1] + position.load(), token)
