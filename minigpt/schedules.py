"""A kernel's loop nest, and schedules: the loop transformations that decide how it runs."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from minigpt.errors import UsageError

VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64)


class Operation(StrEnum):
    """A schedule lists its transforms in this order."""

    TENSOR_CORES = auto()  # its axis is an index into tinygrad's choices of matmul axes
    UPCAST = auto()  # computes `amount` outputs along the axis at once
    UNROLL = auto()  # adds `amount` terms of a reduction at once
    GROUP = auto()  # shares a reduction among `amount` GPU threads, with interleaved terms
    GROUPTOP = auto()  # the same, with a contiguous range for each thread
    LOCAL = auto()  # gives a GPU block `amount` threads along the axis
    TILE = auto()  # splits off a loop of `amount` iterations, and makes it the innermost of its kind
    VECTORIZE = auto()  # gives the axis the innermost loop, in SIMD vectors of `amount` elements, on a CPU


class Transform(NamedTuple):
    operation: Operation
    axis: int  # an index into `LoopNest.sizes`, which earlier transforms do not change
    amount: int


Schedule = tuple[Transform, ...]


@dataclass(frozen=True)
class LoopNest:
    sizes: tuple[int, ...]  # of the output axes, then the reduction axes; 0 if it is symbolic
    output_axis_count: int
    strides: tuple[tuple[int, ...], ...]  # of each access in the busiest loop, in elements; -1 if irregular
    node_count: int  # of the kernel's graph, which compile time grows with
    default_schedule: str  # tinygrad's own choice
    has_tensor_cores: bool


def format_schedule(schedule: Schedule) -> str:
    return ", ".join(f"{operation} {axis} {amount}" for operation, axis, amount in schedule)


def parse_schedule(text: str) -> Schedule:
    """Return the schedule in `text`, such as "upcast 0 4, vectorize 2 1"."""
    try:
        fields = [part.split() for part in text.split(",")] if text else []
        schedule = tuple(Transform(Operation(name), int(axis), int(amount)) for name, axis, amount in fields)
    except ValueError as error:
        raise UsageError(
            f"the schedule {text!r} is not a list of OPERATION AXIS AMOUNT, "
            f"with OPERATION one of {', '.join(Operation)}"
        ) from error
    if any(axis < 0 or amount < 1 for _, axis, amount in schedule):
        raise UsageError(f"the schedule {text!r} has a negative axis, or an amount below 1")
    for index, (operation, _, amount) in enumerate(schedule):
        if operation is Operation.VECTORIZE and (index < len(schedule) - 1 or amount not in VECTOR_WIDTHS):
            raise UsageError(
                f"in the schedule {text!r}, vectorize must be last, with a width in {VECTOR_WIDTHS}"
            )
    return schedule
