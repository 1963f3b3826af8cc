"""Reads the program, buffers and cost estimates of a kernel launch, which is a CALL node."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.engine.jit import JitError
from tinygrad.engine.realize import estimate_uop, get_call_arg_uops, get_call_outs_ins
from tinygrad.helpers import ansistrip
from tinygrad.uop.ops import Ops, sym_infer

from minigpt.tinygrad_adapter.compatibility import PROGRAM_SOURCE_INDEX


class LaunchCosts(NamedTuple):
    op_count: float
    byte_count: float
    max_op_count: float  # over every value of the kernel's variables


def is_kernel_launch(call: UOp) -> bool:
    return call.src[0].op is Ops.PROGRAM


def get_kernel_name(call: UOp) -> str:
    return ansistrip(call.src[0].arg.name)


def get_kernel_source(call: UOp) -> str:
    return call.src[0].src[PROGRAM_SOURCE_INDEX].arg


def get_applied_opts(call: UOp) -> list[str]:
    return [f"{opt.op.name}({opt.axis}, {opt.arg})" for opt in call.src[0].src[0].arg.applied_opts]


def get_launch_sizes(call: UOp, variables: dict[str, int]) -> tuple[list[int | float], list[int | float]]:
    """Return the global and local sizes."""
    global_size, local_size = call.src[0].arg.launch_dims(variables)
    return list(global_size), list(local_size or ())


def estimate_launch_costs(call: UOp, bindings: Sequence[dict[str, int]]) -> LaunchCosts:
    """Return tinygrad's estimates, averaged over `bindings` of the kernel's variables."""
    estimates = estimate_uop(call)
    op_count, byte_count = (
        sum(sym_infer(amount, variables) for variables in bindings) / len(bindings)
        for amount in (estimates.ops, estimates.mem)
    )
    max_op_count = estimates.ops.vmax if isinstance(estimates.ops, UOp) else estimates.ops
    return LaunchCosts(op_count, byte_count, max_op_count)


def uses_narrow_floats(call: UOp) -> bool:
    """Return whether any buffer of `call` holds floats of fewer than 32 bits."""
    buffers = get_call_arg_uops(call)
    return any(dtypes.is_float(buffer.dtype) and buffer.dtype.itemsize < 4 for buffer in buffers)


def overwrites_inputs(calls: Iterable[UOp]) -> bool:
    """Return whether `calls` overwrite a buffer whose earlier contents they read."""
    written: set[UOp] = set()
    read_first: set[UOp] = set()
    for call in calls:
        buffers = get_call_arg_uops(call)
        output_indices, input_indices = get_call_outs_ins(call)
        read_first |= {buffers[index] for index in input_indices} - written
        written |= {buffers[index] for index in output_indices}
    return bool(read_first & written)


def is_empty_capture_error(error: BaseException) -> bool:
    """Return whether `error` says that the JIT captured no launch."""
    return isinstance(error, JitError) and "didn't JIT anything" in str(error)
