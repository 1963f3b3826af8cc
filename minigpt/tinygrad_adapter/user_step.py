"""Captures and observes a step that a user wrote, which may bind variables or have a TinyJit of its own."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
from tinygrad import Context, GlobalCounters, Tensor, UOp, dtypes
from tinygrad.device import Buffer
from tinygrad.engine import jit
from tinygrad.helpers import BEAM, ContextVar
from tinygrad.uop.ops import Ops

type ContextFactory = Callable[[], contextlib.AbstractContextManager[Any]]


class BindingJit(jit._TinyJit):
    """A TinyJit that captures on its first call, and keeps the values of the variables bound inside."""

    def __init__(self, step: Callable[..., Any]) -> None:
        super().__init__(step)
        self.cnt = 1
        self._bindings: dict[str, int] = {}

    def add_linear(self, linear: UOp, var_vals: dict[str, int]) -> None:
        for name, value in var_vals.items():
            if self._bindings.setdefault(name, value) != value:  # a replay has one value for each name
                alias = f"{name}_{len(self._bindings)}"
                self._bindings[alias] = value
                linear = linear.replace(src=tuple(_rename_variable(call, name, alias) for call in linear.src))
        super().add_linear(linear, var_vals)

    def run_step(self, *inputs: Any) -> Any:
        if self.captured:
            return self(*inputs) if inputs else self.captured([], {})
        bindings = self._bindings

        class BoundCapture(jit.CapturedJit):
            def __call__(self, input_uops: list[UOp], var_vals: dict[str, int]) -> Any:
                return super().__call__(input_uops, bindings | var_vals)

        with mock.patch.object(jit, "CapturedJit", BoundCapture):
            return self(*inputs)


def _rename_variable(call: UOp, name: str, alias: str) -> UOp:
    variables = [node for node in call.toposort() if node.op is Ops.PARAM and node.arg.name == name]
    aliases = {node: node.replace(arg=replace(node.arg, name=alias)) for node in variables}
    return call.replace(src=tuple(source.substitute(aliases) for source in call.src))


@dataclass
class JitUsage:
    jits: list[Any] = field(default_factory=list)  # one entry for each call
    op_count: int = 0  # executed inside those calls

    @property
    def launches(self) -> list[UOp]:
        return [launch for each in self.jits if each.captured for launch in each.captured.linear.src]


@contextlib.contextmanager
def observe_jits(tracing: ContextFactory) -> Iterator[JitUsage]:
    """Record the TinyJit calls inside. Each capture runs under `tracing` and the current BEAM width."""
    usage, call, beam_width = JitUsage(), jit._TinyJit.__call__, BEAM.value
    depth = 0

    def record_call(self: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal depth
        if depth:
            return call(self, *arguments, **options)
        usage.jits.append(self)
        initial_op_count, depth = GlobalCounters.global_ops, 1
        with contextlib.ExitStack() as stack:
            if self.cnt == 1:
                stack.enter_context(tracing())
                stack.enter_context(Context(BEAM=beam_width))
            try:
                return call(self, *arguments, **options)
            finally:
                depth = 0
                usage.op_count += GlobalCounters.global_ops - initial_op_count

    with mock.patch.object(jit._TinyJit, "__call__", record_call):
        yield usage


@contextlib.contextmanager
def collect_infinite_constants() -> Iterator[set[float]]:
    """Collect the infinities that the graphs realized inside have as constants."""
    constants: set[float] = set()
    schedule = Tensor.linear_with_vars

    def scan_and_schedule(*tensors: Tensor) -> Any:
        nodes = UOp.sink(*(tensor.uop for tensor in tensors)).toposort()
        values = (node.arg for node in nodes if node.op is Ops.CONST and isinstance(node.arg, float))
        constants.update(float(value) for value in values if math.isinf(value))
        return schedule(*tensors)

    with mock.patch.object(Tensor, "linear_with_vars", scan_and_schedule):
        yield constants


class _ReplaceableSettings(dict[str, Any]):
    def __contains__(self, key: object) -> bool:
        return False


def allow_redefined_settings() -> contextlib.AbstractContextManager[Any]:
    """Let a module that defines a ContextVar be imported again, which tinygrad forbids."""
    return mock.patch.object(ContextVar, "_cache", _ReplaceableSettings(ContextVar._cache))


def read_storage(tensor: Tensor) -> np.ndarray | None:
    """Return a flat copy of the buffer behind `tensor`, with no kernel, or None if it has none in memory."""
    buffer = tensor.uop.base.realized
    if not isinstance(buffer, Buffer) or buffer.device.startswith("DISK"):
        return None
    data = buffer.as_memoryview()
    if buffer.dtype == dtypes.bfloat16:
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, buffer.dtype.fmt or np.uint8)


def read_output(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as float64. A symbolic shape is evaluated at its bound values."""
    # Through a new Tensor: `numpy()` on a view would rebind it to a copy, which a replay does not update.
    copy = Tensor(tensor.uop)
    copy = copy.float() if dtypes.is_float(copy.dtype) else copy
    bindings = {variable.expr: value for variable, value in tensor.uop.unbind_all()[1].items()}
    shape = [
        size if isinstance(size, int) else size.unbind_all()[0].sym_infer(bindings) for size in copy.shape
    ]
    with Context(BEAM=0):
        array = copy.pad_to(copy.uop.max_shape).clone().numpy()
    return np.asarray(array[tuple(map(slice, shape))], np.float64)
