"""Prepares a CPU kernel's loops for clang's loop vectorizer.

tinygrad itself unrolls a vector axis in Python, which is slow to lower, and merges at most four lanes.
"""

import contextlib
import re
from collections.abc import Iterator
from unittest import mock

from tinygrad import UOp, codegen
from tinygrad.codegen.opt import KernelOptError
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.codegen.simplify import pm_flatten_range
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import round_up
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import AxisType, Ops, graph_rewrite, identity_element

_FIRST_ACCUMULATOR_SLOT = 100  # above those that tinygrad numbers
_INTEGER_DIVISIONS = (Ops.CDIV, Ops.CMOD, Ops.FLOORDIV, Ops.FLOORMOD)
_QUIET_PRAGMA = '#pragma clang diagnostic ignored "-Wpass-failed"\n'
# It also permits clang to reorder a floating-point sum.
_LOOP_PRAGMA = (
    '_Pragma("clang loop vectorize(enable) vectorize_width({}) interleave_count(1) unroll(disable)") '
)


def vectorize_axis(scheduler: Scheduler, axis: UOp, width: int) -> list[int]:
    """Give `axis` the innermost loops, and return their ids."""
    scheduler.ast = graph_rewrite(scheduler.ast, pm_flatten_range)
    if axis.arg[-1] is AxisType.REDUCE or not scheduler.ranges_of(AxisType.REDUCE):
        innermost = axis.replace(arg=(next(scheduler.opt_range), axis.arg[-1]))
        scheduler.ast = scheduler.ast.substitute({axis: innermost})
        return [innermost.arg[0]]
    if axis.src[0].op is not Ops.CONST:
        raise KernelOptError("an output axis of symbolic size cannot be vectorized")
    if (axis.vmax + 1) % width:
        axis = _pad_axis(scheduler, axis, width)
    _, lane = scheduler.shift_to(axis, width, AxisType.WEAK)
    scheduler.ast = graph_rewrite(scheduler.ast, pm_flatten_range)
    lane_ids = [lane.arg[0]]
    while reductions := [x for x in scheduler.reduceops if lane in x.ranges and _get_loops(x)]:
        inner_lanes = [UOp.range(width, next(scheduler.opt_range), AxisType.WEAK) for _ in range(2)]
        accumulated = _move_lanes_into_reduction(reductions[-1], lane, *inner_lanes)
        scheduler.ast = scheduler.ast.substitute({reductions[-1]: accumulated})
        lane_ids += [x.arg[0] for x in inner_lanes]
    return lane_ids


def _pad_axis(scheduler: Scheduler, axis: UOp, multiple: int) -> UOp:
    """Extend an output axis, and mask its accesses. tinygrad's PADTO would mask the accumulators too."""
    divisions = (x for x in scheduler.ast.toposort() if x.op in _INTEGER_DIVISIONS)
    if any(axis in division.src[1].ranges for division in divisions):
        raise KernelOptError("a masked lane could divide an integer by zero")
    size = int(axis.vmax + 1)
    padded = UOp.range(round_up(size, multiple), *axis.arg, dtype=axis.dtype)
    replacements = {axis: padded}
    for access in scheduler.bufs:
        buffer, index = access.src
        if axis in index.ranges:
            masked_index = index.get_idx().valid(index.get_valid() & (padded < size))
            replacements[access] = access.replace(src=(buffer, masked_index))
    scheduler.ast = scheduler.ast.substitute(replacements)
    return padded


def _get_loops(reduction: UOp) -> list[UOp]:
    return [axis for axis in reduction.src[1:] if axis.arg[-1] is AxisType.REDUCE]


def _move_lanes_into_reduction(reduction: UOp, lane: UOp, initial_lane: UOp, inner_lane: UOp) -> UOp:
    """Return `reduction` as a load from an array with an accumulator for each lane.

    The loop over the lanes is then inside the reduction's loops, and clang vectorizes only innermost loops.
    """
    loops = _get_loops(reduction)
    upcasts = [axis for axis in reduction.ranges if axis.arg[-1] is AxisType.UPCAST]
    outer_loops = [axis for axis in reduction.ranges if axis is not lane and axis not in upcasts]
    offset, size = UOp.const(0), int(lane.vmax + 1)
    for axis in upcasts:
        offset, size = offset + axis * size, size * int(axis.vmax + 1)
    sums = UOp.placeholder(
        (size,), reduction.dtype, _FIRST_ACCUMULATOR_SLOT + inner_lane.arg[0], AddrSpace.REG
    )
    identity = UOp.const(identity_element(reduction.arg[0], reduction.dtype))
    initialization = sums.after(*outer_loops).index(offset + initial_lane).store(identity).end(initial_lane)
    term = reduction.src[0].substitute({lane: inner_lane})
    if unrolled := [axis for axis in reduction.src[1:] if axis not in loops]:
        term = reduction.replace(src=(term, *unrolled))
    accumulator = sums.after(initialization, *loops).index(offset + inner_lane)
    update = accumulator.store(accumulator.alu(reduction.arg[0], term)).end(*loops, inner_lane)
    return sums.after(update).index(offset + lane)


@contextlib.contextmanager
def leave_vectorization_to_clang(renderer: Renderer, widths: dict[int, int]) -> Iterator[None]:
    """Render scalar loads, and a pragma before each loop whose id is in `widths`."""
    render = renderer.render

    def render_with_pragmas(lines: list[UOp]) -> str:
        source = _QUIET_PRAGMA + render(lines)
        for axis_id, width in widths.items():
            loop_start = rf"(?=for \(\w+ [A-Z]idx{axis_id} )"
            source = re.sub(loop_start, _LOOP_PRAGMA.format(width), source)
        return source

    with (
        mock.patch.object(codegen, "memory_coalescing", lambda sink, _: sink),
        mock.patch.object(renderer, "render", render_with_pragmas),
    ):
        yield
