"""Matrix products: packed and tiled for many rows, and streaming the weights for few."""

import itertools
import math
from dataclasses import dataclass

from tinygrad import dtypes

from minigpt.kernels.builder import Int, Memory, Value, minimum
from minigpt.kernels.common import get_rows_and_width
from minigpt.kernels.cpu import bfloat16, simd
from minigpt.kernels.cpu.simd import get_tile_start, get_vector_length, iterate_tiles, partition_range
from minigpt.kernels.cpu.target import CpuKernel
from minigpt.kernels.formulas import Epilogue
from minigpt.tinygrad_adapter.codegen import ceildiv, round_up

MAX_STREAMED_ROWS = 48  # with fewer, packing the weights would cost more than it saves
BLOCK_FLOATS = 48 * 1024  # packed weights stay in the second-level cache
STRIP_TILES = 8  # a transposed left side is packed this many tiles at once, to use whole cache lines


def linear(
    k: CpuKernel,
    out: Memory,
    gelu_derivative: Memory | None,
    x: Memory,
    weight: Memory,
    bias: Memory | None,
    residual: Memory | None,
    gelu: bool,
) -> None:
    """out = x · weightᵀ, and the epilogue."""
    epilogue = Epilogue(out, gelu_derivative, bias, residual, gelu, simd.exp)
    columns, depth = weight.shape
    rows = math.prod(x.shape[:-1])
    if rows <= MAX_STREAMED_ROWS:
        _emit_streaming_matmul(k, epilogue, x, weight, rows, columns, depth)
    else:
        _PackedMatmul(k, epilogue, x, weight, rows, columns, depth, right_transposed=True).emit_kernel()


def linear_input_gradient(k: CpuKernel, out: Memory, d: Memory, weight: Memory) -> None:
    """out = d · weight."""
    depth, columns = weight.shape
    _PackedMatmul(
        k, _create_identity_epilogue(out), d, weight, math.prod(d.shape[:-1]), columns, depth
    ).emit_kernel()


def linear_weight_gradient(k: CpuKernel, out: Memory, d: Memory, x: Memory) -> None:
    """out = dᵀ · x."""
    rows, columns = out.shape
    _PackedMatmul(
        k, _create_identity_epilogue(out), d, x, rows, columns, math.prod(x.shape[:-1]), left_transposed=True
    ).emit_kernel()


def column_sums(k: CpuKernel, out: Memory, x: Memory) -> None:
    rows, width = get_rows_and_width(x)
    k.flops, lanes = rows * width, get_vector_length(k, width)
    count = min(8, width // lanes)
    column = get_tile_start(k.declare_tasks(ceildiv(width, count * lanes)), width, count * lanes)
    sums = [k.create_variable(0.0, lanes) for _ in range(count)]
    for row in k.emit_loop(rows):
        for i, total in enumerate(sums):
            total.add(x.load(row * width + column + i * lanes, lanes))
    for i, total in enumerate(sums):
        out.store(column + i * lanes, total.get())


def _create_identity_epilogue(out: Memory) -> Epilogue:
    return Epilogue(out, None, None, None, False, simd.exp)


def _emit_streaming_matmul(
    k: CpuKernel, epilogue: Epilogue, x: Memory, weight: Memory, rows: int, columns: int, depth: int
) -> None:
    """Read each weight once, as dot products with every row.

    A task reads its weights as several long runs side by side, which draws more bandwidth than one run.
    """
    k.flops = 2 * rows * columns * depth
    height = ceildiv(rows, ceildiv(rows, 3))
    runs = min(get_vector_length(k, columns, depth), 4)
    # Several tasks for each thread even out a slow one.
    tasks_per_thread = min(4, ceildiv(rows * columns * depth, k.cpu.threads * 2**17))
    tasks = min(k.cpu.threads * tasks_per_thread, ceildiv(rows * columns * depth, simd.ELEMENTS_PER_TASK))
    length = min(ceildiv(columns, tasks * runs), columns // runs, BLOCK_FLOATS // (rows * runs))
    width = runs * length
    first = get_tile_start(k.declare_tasks(ceildiv(columns, width)), columns, width)
    sums = k.allocate_scratch(rows * width)
    for step in k.emit_loop(length):
        weights = [weight + (first + run * length + step) * depth for run in range(runs)]
        for row in iterate_tiles(k, rows, height):
            xs = [x + (row + i) * depth for i in range(height)]
            for i, y in enumerate(simd.compute_dot_products(k, xs, weights, depth)):
                for run in range(runs):
                    sums.store((row + i) * width + run * length + step, y[run])
    lanes = get_vector_length(k, width)
    for row in k.emit_loop(rows):
        for column in iterate_tiles(k, width, lanes):
            epilogue.store(row, first + column, sums.load(row * width + column, lanes))


@dataclass
class _PackedMatmul:
    """A task packs a block of the right side into panels, then runs tiles of the left side across them.

    A tile or panel that would overhang is moved back to overlap its neighbour, so no shape needs a mask.
    """

    k: CpuKernel
    epilogue: Epilogue
    left: Memory
    right: Memory
    rows: int
    columns: int
    depth: int
    left_transposed: bool = False
    right_transposed: bool = False

    def __post_init__(self) -> None:
        cpu = self.k.cpu
        self.k.flops = 2 * self.rows * self.columns * self.depth
        self.uses_pairs = (
            self.left.is_bfloat16
            and self.right.is_bfloat16
            and self.depth % 2 == 0
            and min(self.columns, self.depth // 2) >= cpu.lanes
            and bfloat16.find_dot_instruction(cpu) is not None
        )
        self.depth //= 1 + self.uses_pairs  # a step of depth is then a pair
        self.lanes = get_vector_length(self.k, self.columns, self.depth)
        self.height = min(cpu.rows, self.rows)
        self.width = min(cpu.vectors, self.columns // self.lanes) * self.lanes
        self.tiles, self.panels = ceildiv(self.rows, self.height), ceildiv(self.columns, self.width)
        # Whole vectors to a chunk, so that packing stays aligned. The last chunk takes the odd end.
        self.chunks = ceildiv(self.depth, 128 if self.left_transposed else 1024)
        self.longest_chunk = (ceildiv(self.depth // self.lanes, self.chunks) + 1) * self.lanes
        self.packs_left = self.left_transposed or self.left.dtype != dtypes.float
        self.strip = min(STRIP_TILES if self.left_transposed else 1, self.tiles)
        self.row_blocks, self.column_blocks = self.plan_tasks()

    def plan_tasks(self) -> tuple[int, int]:
        """The split into tasks that should finish first, by a count of cycles for each step of depth."""
        max_panels = max(1, BLOCK_FLOATS // ((self.longest_chunk - self.lanes) * self.width))
        min_column_blocks, threads = ceildiv(self.panels, max_panels), self.k.cpu.threads
        # In tasks. Threads never finish together, least of all on efficiency cores.
        imbalance = (threads > 1) * (0.5 if self.k.cpu.is_heterogeneous else 0.1)

        def estimate_cycles(blocks: tuple[int, int]) -> float:
            tiles, panels = ceildiv(self.tiles, blocks[0]), ceildiv(self.panels, blocks[1])
            task = self.height * tiles * panels + 6 * panels + (3 if self.packs_left else 1) * tiles
            return (ceildiv(math.prod(blocks), threads) + imbalance) * task

        partial_floats = self.tiles * self.height * max_panels * self.width * (self.chunks > 1)
        min_row_blocks = min(self.tiles, max(1, partial_floats // BLOCK_FLOATS))
        row_blocks = range(min_row_blocks, min(self.tiles, min_row_blocks + 4 * threads) + 1)
        column_blocks = range(min_column_blocks, min(self.panels, min_column_blocks + 4 * threads) + 1)
        return min(itertools.product(row_blocks, column_blocks), key=estimate_cycles)

    def emit_kernel(self) -> None:
        k = self.k
        task = k.declare_tasks(self.row_blocks * self.column_blocks)
        self.first_tile, tiles = partition_range(task // self.column_blocks, self.row_blocks, self.tiles)
        self.first_panel, panels = partition_range(task % self.column_blocks, self.column_blocks, self.panels)
        max_tiles, self.max_panels = (
            ceildiv(self.tiles, self.row_blocks),
            ceildiv(self.panels, self.column_blocks),
        )
        self.packed = k.allocate_scratch(self.max_panels * self.longest_chunk * self.width)
        self.partial = k.allocate_scratch(
            max_tiles * self.max_panels * self.height * self.width if self.chunks > 1 else 1
        )
        for chunk in k.emit_loop(self.chunks):
            start, length = self.get_chunk_range(chunk)
            self.pack_right(panels, start, length)
            for strip in k.emit_loop((tiles + (self.strip - 1)) // self.strip):
                left, row_stride, step_stride = self.pack_left_strip(
                    self.first_tile + strip * self.strip, start, length
                )
                for strip_offset in k.emit_loop(
                    1 if self.strip == 1 else minimum(tiles - strip * self.strip, self.strip)
                ):
                    tile = strip * self.strip + strip_offset
                    left_tile = left + self.get_first_row(self.first_tile + tile) * row_stride
                    for panel in k.emit_loop(panels):
                        self.emit_tile(tile, panel, chunk, length, left_tile, row_stride, step_stride)

    def get_chunk_range(self, index: Int) -> tuple[Int, Int]:
        start, length = (
            part * self.lanes for part in partition_range(index, self.chunks, self.depth // self.lanes)
        )
        if not (remainder := self.depth % self.lanes):
            return start, length
        return start, length + (
            remainder if self.chunks == 1 else (index < self.chunks - 1).where(0, remainder)
        )

    def get_first_row(self, tile: Int) -> Int:
        return get_tile_start(tile, self.rows, self.height)

    def get_first_column(self, panel: Int) -> Int:
        return get_tile_start(self.first_panel + panel, self.columns, self.width)

    def get_panel(self, index: Int) -> Memory:
        return self.packed + index * (self.longest_chunk * self.width)

    def load_steps(self, source: Memory, row: Int, step: Int) -> Value:
        """Load a vector of consecutive steps from a matrix whose rows run along the depth."""
        index = row * self.depth + step
        if self.uses_pairs:
            return bfloat16.load_adjacent_pairs(source, index * 2, self.lanes)
        return source.load(index, self.lanes)

    def load_columns(self, source: Memory, width: int, step: Int, column: Int, lanes: int) -> Value:
        """Load one step of consecutive columns from a matrix whose columns run along the depth."""
        if self.uses_pairs:
            return bfloat16.load_strided_pairs(source, step * (2 * width) + column, width, lanes)
        return source.load(step * width + column, lanes)

    def add_product(self, total: Value, a: Value, b: Value) -> Value:
        return bfloat16.add_pair_products(self.k.cpu, total, a, b) if self.uses_pairs else total + a * b

    def pack_right(self, panels: Int, start: Int, length: Int) -> None:
        k, lanes, width = self.k, self.lanes, self.width
        if not self.right_transposed:
            for step in k.emit_loop(length):
                for panel in k.emit_loop(panels):
                    first = self.get_first_column(panel)
                    for column in range(0, width, lanes):
                        value = self.load_columns(
                            self.right, self.columns, start + step, first + column, lanes
                        )
                        self.get_panel(panel).store(step * width + column, value)
            return
        for panel in k.emit_loop(panels):
            for vector in k.emit_loop(width // lanes):
                first = self.get_first_column(panel) + vector * lanes
                for step in iterate_tiles(k, length, lanes):
                    square = [self.load_steps(self.right, first + j, start + step) for j in range(lanes)]
                    for i, row_vector in enumerate(simd.transpose_square(square)):
                        self.get_panel(panel).store((step + i) * width + vector * lanes, row_vector)

    def pack_left_strip(self, tile: Int, start: Int, length: Int) -> tuple[Memory, int, int]:
        """Where row 0 of this chunk of the left side would be, and the strides of its rows and steps."""
        k = self.k
        if not self.packs_left:
            return self.left + start, self.depth, 1
        count = min(self.strip * self.height, self.rows)
        first = minimum(tile * self.height, self.rows - count)
        if self.left_transposed:
            lanes, stride = get_vector_length(k, count), round_up(count, self.lanes)
            strip = k.allocate_scratch(stride * self.longest_chunk)
            for step in k.emit_loop(length):
                for row in iterate_tiles(k, count, lanes):
                    value = self.load_columns(self.left, self.rows, start + step, first + row, lanes)
                    strip.store(step * stride + row, value)
            return strip + (0 - first), 1, stride
        stride = self.longest_chunk
        strip = k.allocate_scratch(count * stride)
        for step in iterate_tiles(k, length, self.lanes):
            for row in range(count):
                strip.store(row * stride + step, self.load_steps(self.left, first + row, start + step))
        return strip + (0 - first * stride), stride, 1

    def emit_tile(
        self, tile: Int, panel: Int, chunk: Int, length: Int, left: Memory, row_stride: int, step_stride: int
    ) -> None:
        k, lanes, width = self.k, self.lanes, self.width
        packed = self.get_panel(panel)
        sums = simd.add_outer_products(
            k,
            [[0.0] * (width // lanes)] * self.height,
            lanes,
            length,
            lambda row, step: left.load(row * row_stride + step * step_stride),
            lambda step: packed + step * width,
            self.add_product,
        )
        cells = [(i, j * lanes, y) for i, row_vector in enumerate(sums) for j, y in enumerate(row_vector)]
        row, column = self.get_first_row(self.first_tile + tile), self.get_first_column(panel)
        if self.chunks == 1:
            for i, j, y in cells:
                self.epilogue.store(row + i, column + j, y)
            return
        partial = self.partial + (tile * self.max_panels + panel) * (self.height * width)
        with k.when(chunk < 1):
            for i, j, y in cells:
                partial.store(i * width + j, y)
        with k.when(chunk > 0):
            for i, j, y in cells:
                partial.store(i * width + j, y + partial.load(i * width + j, lanes))
        with k.when(chunk.equals(self.chunks - 1)):
            for i, j, _ in cells:
                self.epilogue.store(row + i, column + j, partial.load(i * width + j, lanes))
