"""Kernels on the heads of a row of Q, K and V: rotary positions, and grouped keys and values."""

from collections.abc import Iterator

from minigpt.kernels.builder import Int, Memory
from minigpt.kernels.common import get_position_row, get_rows_and_width
from minigpt.kernels.cpu.simd import iterate_task_rows, iterate_vectors
from minigpt.kernels.cpu.target import CpuKernel


def _copy_elements(k: CpuKernel, out: Memory, source: Memory, count: int) -> None:
    for index, lanes in iterate_vectors(k, count):
        out.store(index, source.load(index, lanes))


def rotate(
    k: CpuKernel, out: Memory, qkv: Memory, rotations: Memory, start: Memory | None, heads: int, inverse: bool
) -> None:
    """Rotate the first `heads` heads of each row. The inverse rotation is the gradient."""
    (rows, width), head_dim = get_rows_and_width(qkv), rotations.shape[1]
    half, rotated_width = head_dim // 2, heads * head_dim
    k.flops = 3 * rows * rotated_width
    for row in iterate_task_rows(k, rows, width):
        rotation = get_position_row(row, qkv.shape[1], rotations, start)
        out_row, qkv_row = out + row * width, qkv + row * width
        for head in k.emit_loop(heads):
            for index, lanes in iterate_vectors(k, half):
                cos, sin = rotation.load(index, lanes), rotation.load(half + index, lanes)
                sin = 0 - sin if inverse else sin
                offset = head * head_dim + index
                first, second = qkv_row.load(offset, lanes), qkv_row.load(offset + half, lanes)
                out_row.store(offset, first * cos - second * sin)
                out_row.store(offset + half, second * cos + first * sin)
        _copy_elements(k, out_row + rotated_width, qkv_row + rotated_width, width - rotated_width)


def _iterate_groups(
    k: CpuKernel, out: Memory, source: Memory, kv_heads: int
) -> Iterator[tuple[Memory, Memory]]:
    """Copy each row's queries. Yield the start of each of its K and V groups in `out` and in `source`."""
    (rows, out_width), source_width = get_rows_and_width(out), source.shape[-1]
    dim = max(out_width, source_width) // 3

    def get_group(row: Memory, width: int, group: Int) -> Memory:
        return row + (dim + group * ((width - dim) // (2 * kv_heads)))

    for row in iterate_task_rows(k, rows, 3 * dim):
        out_row, source_row = out + row * out_width, source + row * source_width
        _copy_elements(k, out_row, source_row, dim)
        for group in k.emit_loop(2 * kv_heads):
            yield get_group(out_row, out_width, group), get_group(source_row, source_width, group)


def repeat_kv_heads(k: CpuKernel, out: Memory, qkv: Memory, heads: int, kv_heads: int) -> None:
    head_dim = out.shape[-1] // (3 * heads)
    for copies, source in _iterate_groups(k, out, qkv, kv_heads):
        for copy in k.emit_loop(heads // kv_heads):
            _copy_elements(k, copies + copy * head_dim, source, head_dim)


def repeat_kv_heads_gradient(k: CpuKernel, out: Memory, d: Memory, heads: int, kv_heads: int) -> None:
    rows, width = get_rows_and_width(d)
    k.flops, head_dim = rows * (width - out.shape[-1]), width // (3 * heads)
    for target, copies in _iterate_groups(k, out, d, kv_heads):
        for index, lanes in iterate_vectors(k, head_dim):
            total = k.create_variable(0.0, lanes)
            for copy in k.emit_loop(heads // kv_heads):
                total.add(copies.load(copy * head_dim + index, lanes))
            target.store(index, total.get())
