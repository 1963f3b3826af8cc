"""Derives schedules from ones that were fast: by a random edit, or by fitting them to another kernel."""

import math
import random

from bench.tuning.register_tiles import list_divisors
from minigpt.schedules import VECTOR_WIDTHS, LoopNest, Operation, Schedule, Transform

_MAX_AMOUNTS = {
    Operation.UPCAST: 16,
    Operation.UNROLL: 16,
    Operation.GROUP: 256,
    Operation.GROUPTOP: 256,
    Operation.LOCAL: 256,
    Operation.TILE: 256,
}
_EXPANDING = (Operation.UPCAST, Operation.UNROLL)
_THREADING = (Operation.GROUP, Operation.GROUPTOP, Operation.LOCAL)
_MAX_EXPANDED_NODES = 12_000  # about a second of lowering
_MAX_VECTORIZED_COPIES = 48  # of the loop body; more would not fit in registers
_MAX_THREADS = 1024
# The operations to add, for an output axis and for a reduction axis.
_CPU_OPERATIONS = (
    (Operation.UPCAST, Operation.TILE, Operation.VECTORIZE),
    (Operation.UNROLL, Operation.TILE, Operation.VECTORIZE),
)
_GPU_OPERATIONS = (
    (Operation.UPCAST, Operation.LOCAL),
    (Operation.UNROLL, Operation.GROUP, Operation.GROUPTOP, Operation.TENSOR_CORES),
)


def is_feasible(nest: LoopNest, schedule: Schedule) -> bool:
    """Return whether the splits divide their axes, and the kernel is small enough to compile and launch."""
    splits = [transform for transform in schedule if transform.operation in _MAX_AMOUNTS]
    for axis, size in enumerate(nest.sizes):
        factor = math.prod(split.amount for split in splits if split.axis == axis)
        if factor > 1 and (not size or size % factor):
            return False
        if factor == size and Operation.VECTORIZE in (x.operation for x in schedule if x.axis == axis):
            return False
    expansion, thread_count = (
        math.prod(split.amount for split in splits if split.operation in operations)
        for operations in (_EXPANDING, _THREADING)
    )
    if expansion > _MAX_VECTORIZED_COPIES and any(x.operation is Operation.VECTORIZE for x in schedule):
        return False
    return (
        expansion * nest.node_count <= max(_MAX_EXPANDED_NODES, nest.node_count)
        and thread_count <= _MAX_THREADS
    )


def get_access_pattern(nest: LoopNest) -> tuple[object, ...]:
    """Return a key that similar kernels share: which accesses are constant or contiguous along each axis."""
    classes = sorted(tuple(min(stride, 2) for stride in strides) for strides in nest.strides)
    return nest.output_axis_count, len(nest.sizes), *classes


def fit_schedule(schedule: Schedule, nest: LoopNest) -> Schedule:
    """Return `schedule` with each split's amount changed to the nearest divisor of its axis in `nest`."""
    remaining = list(nest.sizes)
    fitted = []
    for operation, axis, amount in schedule:
        if operation not in _MAX_AMOUNTS:
            fitted.append(Transform(operation, axis, amount))
        elif divisors := list_divisors(remaining[axis], min(2 * amount - 1, _MAX_AMOUNTS[operation])):
            nearest = min(divisors, key=lambda divisor: abs(math.log(divisor / amount)))
            remaining[axis] //= nearest
            fitted.append(Transform(operation, axis, nearest))
    return tuple(fitted)


def mutate_schedule(schedule: Schedule, nest: LoopNest, rng: random.Random, *, is_gpu: bool) -> Schedule:
    """Return `schedule` after one or two random edits. The result may be infeasible."""
    transforms = list(schedule)
    for _ in range(rng.choice((1, 1, 2))):
        edit = rng.choices(("add", "resize", "remove", "reorder"), (3, 4, 2, 1))[0] if transforms else "add"
        if edit == "add":
            added = _draw_transform(nest, rng, is_gpu=is_gpu)
            transforms = [x for x in transforms if not _is_superseded(x, added)] + [added]
            continue
        index = rng.randrange(len(transforms))
        if edit == "resize":
            transforms[index] = _resize_transform(transforms[index], nest, rng)
        elif edit == "reorder":
            transforms.append(transforms.pop(index))
        elif (removed := transforms.pop(index)).operation is Operation.VECTORIZE:
            # Straight-line code can beat a vector loop whose loads are strided.
            splitter = Operation.UPCAST if removed.axis < nest.output_axis_count else Operation.UNROLL
            transforms += fit_schedule((removed._replace(operation=splitter),), nest)
    effective = [x for x in transforms if x.amount > 1 or x.operation not in _MAX_AMOUNTS]
    return tuple(sorted(effective, key=lambda transform: list(Operation).index(transform.operation)))


def _is_superseded(transform: Transform, added: Transform) -> bool:
    is_unique = added.operation not in _MAX_AMOUNTS
    return transform.operation is added.operation and (is_unique or transform.axis == added.axis)


def _draw_transform(nest: LoopNest, rng: random.Random, *, is_gpu: bool) -> Transform:
    axis = rng.randrange(len(nest.sizes))
    operation = rng.choice((_GPU_OPERATIONS if is_gpu else _CPU_OPERATIONS)[axis >= nest.output_axis_count])
    if operation is Operation.TENSOR_CORES:
        return (
            Transform(operation, rng.randrange(3), 1)
            if nest.has_tensor_cores
            else Transform(Operation.UNROLL, axis, 1)
        )
    if operation is Operation.VECTORIZE:
        return Transform(operation, axis, rng.choice((8, 16)))
    limit = 4 if operation in _EXPANDING else _MAX_AMOUNTS[operation]
    divisors = (
        list_divisors(nest.sizes[axis], limit) or list_divisors(nest.sizes[axis], _MAX_AMOUNTS[operation])[:1]
    )
    if operation is Operation.TILE and axis >= nest.output_axis_count:
        divisors = [nest.sizes[axis]]  # a loop interchange
    return Transform(operation, axis, rng.choice(divisors or [1]))


def _resize_transform(transform: Transform, nest: LoopNest, rng: random.Random) -> Transform:
    if transform.operation is Operation.TENSOR_CORES:
        return transform._replace(axis=rng.randrange(3))
    amounts = list(VECTOR_WIDTHS)
    if transform.operation in _MAX_AMOUNTS:
        amounts = [1, *list_divisors(nest.sizes[transform.axis], _MAX_AMOUNTS[transform.operation])]
    neighbors = [
        x for x in amounts if x != transform.amount and transform.amount / 2.5 < x < transform.amount * 2.5
    ]
    return transform._replace(amount=rng.choice(neighbors or amounts))
