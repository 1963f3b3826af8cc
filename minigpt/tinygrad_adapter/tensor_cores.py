"""Finds the matmul in a kernel, and says why tinygrad would not give it tensor cores."""

import math
from dataclasses import dataclass

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import ALLOW_TF32, NOOPT, USE_TC
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops


@dataclass(frozen=True)
class Matmul:
    rows: int
    columns: int
    depth: int
    operands: DType
    widened: bool  # from a narrower dtype, before the product
    sums: DType
    summed_axes: int  # of all the sums in its kernel
    is_direct: bool  # nothing but a cast comes between the product and the sum

    @property
    def has_vector(self) -> bool:
        return 1 in (self.rows, self.columns)


def find_matmul(sums: list[UOp]) -> Matmul | None:
    """The first of a kernel's reductions, if it sums the products of two tensors and reuses one of them."""
    largest = sums[0]
    summed, term = set(largest.src[1:]), largest.src[0]
    factors = term.toposort(gate=lambda node: node.op in (Ops.CAST, Ops.MUL, Ops.WHERE))
    products = [node for node in factors if node.op is Ops.MUL and _reuses_operand(node, summed)]
    if largest.arg[0] is not Ops.ADD or not products:
        return None
    product = max(products, key=lambda node: min(len(operand.ranges) for operand in node.src))
    left, right = (set(operand.ranges) for operand in product.src)
    is_direct = product is (term.src[0] if term.op is Ops.CAST else term)
    rows, columns, depth = (
        math.prod(int(loop.vmax) + 1 for loop in loops)
        for loops in (left - right - summed, right - left - summed, summed)
    )
    widened = any(x.op is Ops.CAST and x.src[0].dtype.itemsize < x.dtype.itemsize for x in product.src)
    axes = sum(len(node.src) - 1 for node in sums)
    return Matmul(rows, columns, depth, product.dtype, widened, largest.dtype, axes, is_direct)


def _reuses_operand(product: UOp, summed: set[UOp]) -> bool:
    left, right = (set(operand.ranges) for operand in product.src)
    return bool(left & right & summed and (left ^ right) - summed)


def explain_missed_tensor_cores(matmul: Matmul | None, renderer: Renderer) -> str:
    """Return why `matmul` uses no tensor cores, or "" if it could not benefit from them."""
    if matmul is None or matmul.has_vector or not renderer.tensor_cores:
        return ""
    if not USE_TC or NOOPT:
        return "TC=0 or NOOPT=1 turns them off"
    needs_tf32 = renderer.target.device == "CUDA" and matmul.operands == dtypes.float and not ALLOW_TF32
    fitting = [
        core
        for core in renderer.tensor_cores
        if (core.dtype_in, core.dtype_out) == (matmul.operands, matmul.sums) and not needs_tf32
    ]
    if not fitting and matmul.widened:
        return "an operand is widened before the product; give both one 16-bit dtype"
    if needs_tf32:
        return "its operands are FP32; use FP16, or ALLOW_TF32=1 if ten bits of mantissa will do"
    if not fitting:
        return f"none multiplies {matmul.operands.name} into {matmul.sums.name}"
    if not matmul.is_direct:
        return "a mask or scale is fused between its product and its sum; make its inputs contiguous"
    sizes = matmul.rows, matmul.columns, matmul.depth
    tiles = [(core.dims[1], core.dims[0], core.dims[2]) for core in fitting]
    if all(any(size % side for size, side in zip(sizes, tile, strict=True)) for tile in tiles):
        shape, tile = ("×".join(map(str, sides)) for sides in (sizes, min(tiles)))
        return f"its shape, {shape}, is no multiple of their {tile} tile; pad it, or set TC_OPT=2"
    if matmul.summed_axes > 1:
        return f"its kernel sums over {matmul.summed_axes} axes; make its inputs contiguous, or set TC_OPT=1"
    return "tinygrad found no schedule with them; try a BEAM search"
