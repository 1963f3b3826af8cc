"""Kernels on int8 weights.

A matrix is stored as panels of output columns: values (panel, depth / 2, column, 2) and scales (panel, block,
column). One instruction then multiplies a pair of inputs by a vector of columns, with no packing and no sum
across lanes. Activations are rounded to 16 bits, which x86 multiplies and accumulates as fast as 8 without
VNNI, and which keeps outliers from erasing the rest of their row.
"""

import math
from dataclasses import dataclass

import numpy as np
from tinygrad import dtypes

from minigpt.kernels.builder import Int, Memory, Value, maximum, minimum
from minigpt.kernels.common import get_position_row, get_rows_and_width, load_token_id
from minigpt.kernels.cpu import simd
from minigpt.kernels.cpu.simd import Reduction, get_tile_start, iterate_task_rows, iterate_tiles
from minigpt.kernels.cpu.target import Cpu, CpuKernel
from minigpt.kernels.formulas import Epilogue
from minigpt.quantization import BLOCK_SIZE
from minigpt.tinygrad_adapter.codegen import ceildiv, round_up

_MAX_ACTIVATION = 32767
_MAX_BLOCK_ACTIVATIONS = 96 * 1024  # a task's rounded rows stay in the second-level cache
_MIN_BLOCK_ROWS = 48  # with fewer, reading the weights again for each block would cost more than it saves
_STREAM_COUNT = 3  # for a single row: several runs of weights draw more bandwidth than one
_PMADDWD_FEATURES = {4: "sse2", 8: "avx2", 16: "avx512bw"}  # by 32-bit lanes


def pack_panels(values: np.ndarray, scales: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The last panel overlaps the one before it, so that no store needs a mask."""
    starts = np.minimum(np.arange(0, len(values), width), len(values) - width)
    columns = starts[:, None] + np.arange(width)
    pairs = np.ascontiguousarray(values.view(np.int16)[columns].transpose(0, 2, 1))
    return pairs[..., None].view(np.int8), scales[columns].transpose(0, 2, 1)


def add_pair_products(cpu: Cpu, total: Value, a: Value, b: Value) -> Value:
    """Add the dot product of each pair of adjacent int16 lanes to `total`."""
    lanes = total.lanes
    if _PMADDWD_FEATURES[lanes] in cpu.features:  # with VNNI, clang fuses the addition
        text = f"__builtin_ia32_pmaddwd{32 * lanes}({{0}}, {{1}})"
        return total + a.k.emit_intrinsic(text, a, b, dtype=dtypes.int, lanes=lanes)
    for first in (0, 1):  # on NEON, each is one widening multiply-add
        x, y = (simd.shuffle_lanes(v, v, range(first, 2 * lanes, 2)).cast(dtypes.int) for v in (a, b))
        total = total + x * y
    return total


def load_repeated_pair(source: Memory, lanes: int) -> Value:
    pair = source.load(0, 2)
    return simd.shuffle_lanes(pair, pair, [0, 1] * lanes)


def quantized_linear(
    k: CpuKernel,
    out: Memory,
    gelu_derivative: Memory | None,
    x: Memory,
    values: Memory,
    scales: Memory,
    bias: Memory | None,
    residual: Memory | None,
    gelu: bool,
) -> None:
    epilogue = Epilogue(out, gelu_derivative, bias, residual, gelu, simd.exp)
    _QuantizedMatmul(k, epilogue, x, values, scales).emit_kernel()


@dataclass
class _QuantizedMatmul:
    """A task rounds a block of rows, and multiplies it by a range of panels."""

    k: CpuKernel
    epilogue: Epilogue
    x: Memory
    values: Memory
    scales: Memory

    def __post_init__(self) -> None:
        self.rows, self.depth = get_rows_and_width(self.x)
        self.panel_count, _, self.width, _ = self.values.shape
        self.columns = self.epilogue.out.shape[-1]
        self.height = ceildiv(self.rows, ceildiv(self.rows, self.k.cpu.rows - 1))
        self.tile_count = ceildiv(self.rows, self.height)
        self.stream_count = min(_STREAM_COUNT, self.panel_count) if self.rows == 1 else 1

    def plan_tasks(self) -> tuple[int, int]:
        """Return the number of row blocks, and a task's panel count in each stream."""
        work, threads = self.rows * self.columns * self.depth, self.k.cpu.threads
        tasks_per_thread = min(4 if self.k.cpu.is_heterogeneous else 2, ceildiv(work, threads * 2**19))
        task_count = min(threads * tasks_per_thread, ceildiv(work, 2**15))
        row_blocks = max(
            ceildiv(self.rows * self.depth, _MAX_BLOCK_ACTIVATIONS),
            min(task_count, self.rows // _MIN_BLOCK_ROWS),
        )
        row_blocks = round_up(row_blocks, threads) if row_blocks > threads else row_blocks
        row_blocks = min(row_blocks, self.tile_count)
        length = ceildiv(self.panel_count, ceildiv(task_count, row_blocks) * self.stream_count)
        return row_blocks, min(length, self.panel_count // self.stream_count)

    def emit_kernel(self) -> None:
        k = self.k
        k.flops = 2 * self.rows * self.columns * self.depth
        row_blocks, length = self.plan_tasks()
        task_panels = length * self.stream_count
        column_blocks = ceildiv(self.panel_count, task_panels)
        task = k.declare_tasks(row_blocks * column_blocks)
        first_tile, tile_count = simd.partition_range(task // column_blocks, row_blocks, self.tile_count)
        block_rows = minimum(tile_count * self.height, self.rows)
        max_rows = ceildiv(self.tile_count, row_blocks) * self.height
        self.first_row = minimum(first_tile * self.height, self.rows - block_rows) if row_blocks > 1 else 0
        first_panel = get_tile_start(task % column_blocks, self.panel_count, task_panels)
        self.activations = k.allocate_scratch(max_rows * self.depth, dtypes.short)
        self.row_scales = k.allocate_scratch(max_rows)
        for row in k.emit_loop(block_rows):
            self.round_row(row)
        for step in k.emit_loop(length):
            panels = [first_panel + stream * length + step for stream in range(self.stream_count)]
            for row in iterate_tiles(k, block_rows, self.height):
                self.emit_tile(row, panels)

    def round_row(self, row: Int) -> None:
        k, lanes = self.k, self.k.cpu.lanes
        source = self.x + (self.first_row + row) * self.depth
        magnitude, nan_or_zero = Reduction(k, is_maximum=True), Reduction(k)
        for index in iterate_tiles(k, self.depth, lanes):
            value = source.load(index, lanes)
            magnitude.add_value(maximum(value, 0 - value))
            nan_or_zero.add_value(value * 0.0)  # integers would lose a NaN or an infinity
        scale = maximum(magnitude.get_result(), 1e-30) * (1 / _MAX_ACTIVATION)
        self.row_scales.store(row, scale + nan_or_zero.get_result())
        reciprocal = 1 / scale
        for index in iterate_tiles(k, self.depth, lanes):
            shifted = source.load(index, lanes) * reciprocal + 1.5 * 2**23  # its low bits are the integer
            self.activations.store(row * self.depth + index, shifted.bitcast(dtypes.int))

    def emit_tile(self, row: Int, panels: list[Int]) -> None:
        k, lanes, width = self.k, self.k.cpu.lanes, self.width
        vectors = [(panel, column) for panel in panels for column in range(0, width, lanes)]
        totals = [[k.create_variable(0.0, lanes) for _ in vectors] for _ in range(self.height)]
        for block in k.emit_loop(block_count := self.depth // BLOCK_SIZE):
            sums = [[k.create_variable(0, lanes) for _ in vectors] for _ in range(self.height)]
            for pair in k.emit_loop(BLOCK_SIZE // 2):
                step = block * BLOCK_SIZE + pair * 2
                weights = [
                    self.values.load((panel * self.depth + step) * width + 2 * column, 2 * lanes).cast(
                        dtypes.short
                    )
                    for panel, column in vectors
                ]
                for i, cells in enumerate(sums):
                    inputs = load_repeated_pair(self.activations + ((row + i) * self.depth + step), lanes)
                    for cell, weight in zip(cells, weights, strict=True):
                        cell.set(add_pair_products(k.cpu, cell.get(), weight, inputs))
            for j, (panel, column) in enumerate(vectors):
                scale = self.scales.load((panel * block_count + block) * width + column, lanes)
                for i in range(self.height):
                    totals[i][j].add(sums[i][j].get().cast(dtypes.float) * scale)
        for i, cells in enumerate(totals):
            row_scale = self.row_scales.load(row + i)
            for (panel, column), total in zip(vectors, cells, strict=True):
                first_column = get_tile_start(panel, self.columns, width)
                self.epilogue.store(self.first_row + row + i, first_column + column, total.get() * row_scale)


def _dequantize_row(k: CpuKernel, out: Memory, values: Memory, scales: Memory, row: Int, count: int) -> None:
    """Write row `row` of a matrix of `count` rows to `out`."""
    _, block_count, width = scales.shape
    panel = row // width
    column = row - minimum(panel * width, count - width)
    for block in k.emit_loop(block_count):
        scale = scales.load((panel * block_count + block) * width + column)
        for pair in k.emit_loop(BLOCK_SIZE // 2):
            index = block * BLOCK_SIZE + pair * 2
            source = values + ((panel * (block_count * BLOCK_SIZE) + index) * width + column * 2)
            out.store(index, source.load(0, 2).cast(dtypes.float) * scale)


def dequantize(k: CpuKernel, out: Memory, values: Memory, scales: Memory, after: Memory | None) -> None:
    """`after` only delays the launch, so that the copies of all matrices are not live at once."""
    rows, depth = out.shape
    k.flops = rows * depth
    for row in iterate_task_rows(k, rows, depth):
        _dequantize_row(k, out + row * depth, values, scales, row, rows)


def quantized_embed(
    k: CpuKernel,
    out: Memory,
    ids: Memory,
    values: Memory,
    scales: Memory,
    positions: Memory | None,
    start: Memory | None,
    vocab: int,
) -> None:
    rows, dim = get_rows_and_width(out)
    k.flops = 2 * rows * dim
    read_count = min(math.prod(ids.shape), vocab) * dim
    values.declare_access_count(read=read_count)
    scales.declare_access_count(read=read_count // BLOCK_SIZE)
    token = k.allocate_scratch(dim)
    for row in iterate_task_rows(k, rows, dim):
        _dequantize_row(k, token, values, scales, load_token_id(ids, row, vocab), vocab)
        position = positions and get_position_row(row, ids.shape[1], positions, start)
        for index, lanes in simd.iterate_vectors(k, dim):
            value = token.load(index, lanes)
            out.store(row * dim + index, value + position.load(index, lanes) if position else value)
