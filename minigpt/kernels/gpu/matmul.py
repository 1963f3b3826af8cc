"""A linear layer and its two gradients, as one tiled matmul."""

from collections.abc import Callable
from dataclasses import dataclass

from tinygrad import dtypes

from minigpt.kernels.builder import Int, Memory, Value
from minigpt.kernels.common import get_rows_and_width
from minigpt.kernels.formulas import Epilogue
from minigpt.kernels.gpu import teams, tiles
from minigpt.kernels.gpu.kernel import WARP, GpuKernel
from minigpt.kernels.gpu.target import Tiling
from minigpt.kernels.gpu.tiles import Matrix, Panel
from minigpt.tinygrad_adapter.codegen import ceildiv


@dataclass
class _Operand:
    """Its rows are the result's rows or columns, and the sum runs along them. Transposed, it runs down."""

    memory: Memory
    transposed: bool = False

    def panel(self, k: GpuKernel, size: int, depth: int, slots: int) -> Panel:
        if self.transposed:
            return Panel.make(k, depth, size, self.memory.dtype, slots).T
        return Panel.make(k, size, depth, self.memory.dtype, slots)

    def fetch(self, panel: Panel, first: Int, depth: Int) -> None:
        rows, width = get_rows_and_width(self.memory)
        panel.copy_tile(
            Matrix(self.memory, rows, width, width), *((depth, first) if self.transposed else (first, depth))
        )


def _tiling(k: GpuKernel, rows: int, columns: int, depth: int, operand: Memory) -> Tiling:
    """The largest that keeps the whole card busy and is not mostly empty."""
    choices = k.gpu.fp16_tilings if operand.dtype == dtypes.half else k.gpu.fp32_tilings
    for tiling in choices:
        blocks = ceildiv(rows, tiling.rows) * ceildiv(columns, tiling.columns)
        if blocks >= k.gpu.busy_blocks and 2 * rows > tiling.rows and 2 * columns > tiling.columns:
            break
    return tiling._replace(depth=min(tiling.depth, max(16, teams.power_of_two(depth))))


def _matmul(
    k: GpuKernel, out: Memory, a: _Operand, b: _Operand, depth: int, store: Callable[[Int, Int, Value], None]
) -> None:
    assert a.memory.dtype == b.memory.dtype
    rows, columns = get_rows_and_width(out)
    k.flops, tiling = 2 * rows * columns * depth, _tiling(k, rows, columns, depth, a.memory)
    down, across = ceildiv(rows, tiling.rows), ceildiv(columns, tiling.columns)
    block = k.declare_grid(down * across, WARP * tiling.warps_down * tiling.warps_across)
    # The shorter side changes fastest, so that the larger operand passes through the cache once.
    i, j = (block % down, block // down) if down < across else (block // across, block % across)
    first_row, first_column = i * tiling.rows, j * tiling.columns

    steps = ceildiv(depth, tiling.depth)
    slot_bytes = (tiling.rows + tiling.columns) * tiling.depth * a.memory.dtype.itemsize
    slots = min(k.gpu.slots, steps + 1, k.gpu.shared_bytes // slot_bytes)
    left, right = (
        a.panel(k, tiling.rows, tiling.depth, slots),
        b.panel(k, tiling.columns, tiling.depth, slots),
    )

    def fetch(step: Int, slot: Int) -> None:
        a.fetch(left.slot(slot), first_row, step * tiling.depth)
        b.fetch(right.slot(slot), first_column, step * tiling.depth)

    height, width = tiling.rows // tiling.warps_down, tiling.columns // tiling.warps_across
    warp_row, warp_column = k.warp // tiling.warps_across * height, k.warp % tiling.warps_across * width
    sums = tiles.Sums(k, tiles.zeros(k, height, width))
    for _, slot in tiles.pipeline(k, steps, slots, fetch):
        sums.add_product(left.slot(slot).slice_from(warp_row), right.slot(slot).slice_from(warp_column))
    first = first_row + warp_row, first_column + warp_column
    for piece in tiles.elements(k, sums.get(), first, (rows, columns), (tiling.rows, tiling.columns)):
        store(*piece)


def linear(
    k: GpuKernel,
    out: Memory,
    gelu_derivative: Memory | None,
    x: Memory,
    weight: Memory,
    bias: Memory | None,
    residual: Memory | None,
    gelu: bool,
) -> None:
    epilogue = Epilogue(out, gelu_derivative, bias, residual, gelu, teams.exp)
    _matmul(k, out, _Operand(x), _Operand(weight), weight.shape[1], epilogue.store)


def _plain(out: Memory) -> Callable[[Int, Int, Value], None]:
    return Epilogue(out, None, None, None, False, teams.exp).store


def linear_input_gradient(k: GpuKernel, out: Memory, d: Memory, weight: Memory) -> None:
    """The rows of `d` may end in extra zeros, here and below."""
    _matmul(k, out, _Operand(d), _Operand(weight, True), weight.shape[0], _plain(out))


def linear_weight_gradient(k: GpuKernel, out: Memory, d: Memory, x: Memory) -> None:
    _matmul(k, out, _Operand(d, True), _Operand(x, True), get_rows_and_width(x)[0], _plain(out))
