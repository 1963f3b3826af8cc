"""A linear layer for a few rows, with the layernorm before it. It reads the weights once."""

import operator

from minigpt.kernels.builder import Memory, minimum
from minigpt.kernels.common import get_rows_and_width
from minigpt.kernels.formulas import Epilogue
from minigpt.kernels.gpu import teams
from minigpt.kernels.gpu.kernel import WARP, GpuKernel, scalars
from minigpt.kernels.gpu.rows import normalised
from minigpt.tinygrad_adapter.codegen import DType, ceildiv

MAX_ROWS = 8  # more are better served by the tensor cores
WARPS = 4
LOADS = 12  # of weights, that a thread has in flight


def _spans(depth: int, dtype: DType) -> int:
    return ceildiv(depth, WARP * teams.lanes_for(depth, dtype))


def can_normalise(depth: int, dtype: DType) -> bool:
    """Whether a row fits in a warp's registers."""
    return _spans(depth, dtype) <= LOADS


def matvec(
    k: GpuKernel,
    out: Memory,
    x: Memory,
    gain: Memory | None,
    shift: Memory | None,
    weight: Memory,
    bias: Memory | None,
    residual: Memory | None,
    gelu: bool,
) -> None:
    """With a `gain`, x goes through a layernorm first. A warp computes a few columns of every row."""
    (rows, depth), columns = get_rows_and_width(x), weight.shape[0]
    k.flops = 2 * rows * depth * columns + (7 * rows * depth if gain else 0)
    # More columns for a warp save work on x, but leave fewer warps to keep the memory busy.
    affordable = columns * min(rows, 2) // (4 * WARPS * k.gpu.busy_blocks)
    each = max(1, min(WARP // MAX_ROWS, affordable, LOADS // _spans(depth, x.dtype)))
    first = (k.declare_grid(ceildiv(columns, each * WARPS), WARP * WARPS) * WARPS + k.warp) * each
    lines = [weight + minimum(first + j, columns - 1) * depth for j in range(each)]

    sums = [k.create_variable(0.0, each) for _ in range(rows)]
    for spans in teams.sweep(k.lane, WARP, depth, teams.lanes_for(depth, x.dtype), LOADS):
        weights = [[span.load(line) for span in spans] for line in lines]  # under way during the norm
        for row, total in enumerate(sums):
            if gain:
                values = normalised(spans, x + row * depth, gain, shift, lambda y: teams.across_warp(k, y))
            else:
                values = [span.load(x + row * depth) for span in spans]
            total.add(k.stack([teams.fold(map(operator.mul, values, line)) for line in weights]))

    # Every lane gets all the results, and finishes the one with its own number.
    mine, *others = scalars(teams.across_warp(k, k.concatenate_lanes([total.get() for total in sums])))
    for lane, result in enumerate(others, 1):
        mine = k.lane.equals(lane).where(result, mine)
    column = first + k.lane % each
    with k.when((k.lane < rows * each) & (column < columns)):
        Epilogue(out, None, bias, residual, gelu, teams.exp).store(k.lane // each, column, mine)
