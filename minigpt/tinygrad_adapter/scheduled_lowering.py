"""Compiles a kernel with a given schedule, in place of tinygrad's heuristics or BEAM."""

import contextlib
import math
from typing import Any, cast
from unittest import mock

from tinygrad import UOp, codegen
from tinygrad.codegen.opt import KernelOptError, Opt, OptOps
from tinygrad.codegen.opt.heuristic import hand_coded_optimizations
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop.ops import AxisType, Ops

from minigpt.schedules import LoopNest, Operation, Schedule, Transform, format_schedule
from minigpt.tinygrad_adapter.loop_vectorization import leave_vectorization_to_clang, vectorize_axis

_TENSOR_CORE_OPTIONS = (-1, 2, 1)  # the first core that fits, with padding allowed


class _LoweringStoppedError(Exception):
    pass


def _create_scheduler(sink: UOp, renderer: Renderer) -> Scheduler:
    """Run tinygrad's lowering up to the point where it would choose a schedule."""

    def stop_lowering(simplified: UOp, *_: Any, **__: Any) -> None:
        raise _LoweringStoppedError(simplified)

    try:
        with mock.patch.object(codegen, "apply_opts", stop_lowering):
            codegen.full_rewrite_to_sink(sink, renderer)
    except _LoweringStoppedError as stopped:
        scheduler = Scheduler(stopped.args[0], renderer)
    scheduler.convert_loop_to_global()
    return scheduler


def describe_loop_nest(sink: UOp, renderer: Renderer) -> LoopNest:
    scheduler = _create_scheduler(sink, renderer)
    ranges = scheduler.rngs
    reductions = scheduler.ranges_of(AxisType.REDUCE)
    indices = [access.src[1].get_idx() for access in scheduler.bufs if len(access.src) > 1]
    loops = max(map(_get_reduction_loops, scheduler.reduceops), key=_count_iterations, default=set())
    inner_indices = [index for index in indices if not loops or loops & set(index.ranges)]
    return LoopNest(
        sizes=tuple(size if isinstance(size, int) else 0 for size in scheduler.full_shape),
        output_axis_count=len(ranges) - len(reductions),
        strides=tuple(tuple(_get_stride(index, axis) for axis in ranges) for index in inner_indices),
        node_count=len(scheduler.ast.toposort()),
        default_schedule=format_schedule(_get_default_schedule(scheduler)),
        has_tensor_cores=bool(renderer.tensor_cores and reductions),
    )


def _get_reduction_loops(reduction: UOp) -> set[UOp]:
    return {axis for axis in reduction.src[0].ranges if axis.arg[-1] is AxisType.REDUCE}


def _count_iterations(loops: set[UOp]) -> int:
    return math.prod(int(axis.vmax) + 1 for axis in loops)


def _get_stride(index: UOp, axis: UOp) -> int:
    terms = [term for term in index.split_uop(Ops.ADD) if axis in term.ranges]
    if not terms:
        return 0
    if terms[0] is axis:
        return 1
    is_scaled = terms[0].op is Ops.MUL and terms[0].src[0] is axis and terms[0].src[1].op is Ops.CONST
    return abs(terms[0].src[1].val) if is_scaled else -1


def _get_default_schedule(scheduler: Scheduler) -> Schedule:
    """Return the heuristics' transforms of the kernel's own axes."""
    axis_ids = [axis.arg[:-1] for axis in scheduler.rngs]
    replayed = scheduler.copy()
    schedule = []
    for opt in hand_coded_optimizations(scheduler).applied_opts:
        if opt.op is OptOps.TC:
            schedule.append(Transform(Operation.TENSOR_CORES, cast(int, opt.axis), 1))
        elif opt.op.name in Operation.__members__:
            axis = replayed.rngs[replayed.real_axis(opt.op, opt.axis)]
            if axis.arg[:-1] in axis_ids:
                amount = cast(int, opt.arg or axis.vmax + 1)
                schedule.append(Transform(Operation[opt.op.name], axis_ids.index(axis.arg[:-1]), amount))
        replayed.apply_opt(opt)
    return tuple(schedule)


def compile_scheduled(sink: UOp, renderer: Renderer, schedule: Schedule) -> UOp:
    """Return the kernel's program. Raise KernelOptError if `schedule` does not fit the kernel."""
    scheduler = _create_scheduler(sink, renderer)
    axis_ids = [axis.arg[:-1] for axis in scheduler.rngs]
    uses_clang = isinstance(renderer, ClangRenderer)
    name = None
    vector_widths: dict[int, int] = {}
    for operation, axis_index, amount in schedule:
        if operation is Operation.TENSOR_CORES:
            scheduler.apply_opt(Opt(OptOps.TC, axis_index, _TENSOR_CORE_OPTIONS))
            continue
        axis = next((x for x in scheduler.rngs if x.arg[:-1] in axis_ids[axis_index : axis_index + 1]), None)
        if axis is None:
            raise KernelOptError(f"axis {axis_index} does not exist, or has no iterations left")
        if operation is Operation.VECTORIZE and uses_clang:
            name = scheduler.get_optimized_ast().arg.name  # while it still shows the kernel's own axes
            vector_widths |= dict.fromkeys(vectorize_axis(scheduler, axis, amount), amount)
        else:
            _split_axis(scheduler, operation, axis, amount)
    scheduler.applied_opts = [Opt(*transform) for transform in schedule]  # type: ignore[arg-type]
    with leave_vectorization_to_clang(renderer, vector_widths) if uses_clang else contextlib.nullcontext():
        return codegen.do_to_program(scheduler.get_optimized_ast(name), renderer)


def _split_axis(scheduler: Scheduler, operation: Operation, axis: UOp, amount: int) -> None:
    axis_type = axis.arg[-1]
    if operation is Operation.TILE and axis_type is not AxisType.GLOBAL:
        scheduler.shift_to(axis, amount, axis_type)
    elif operation.name in OptOps.__members__:
        is_reduction = operation in (Operation.UNROLL, Operation.GROUP, Operation.GROUPTOP)
        candidates = scheduler.ranges_of(AxisType.REDUCE) if is_reduction else scheduler.rngs
        if operation is Operation.UNROLL:
            candidates = [scheduler.rngs[index] for index in scheduler.unrollable_dims]
        if axis not in candidates:
            raise KernelOptError(f"{operation} needs a reduction axis of constant size")
        scheduler.apply_opt(Opt(OptOps[operation.name], candidates.index(axis), amount))
    else:
        raise KernelOptError(f"{operation} does not apply to {type(scheduler.ren).__name__}")
