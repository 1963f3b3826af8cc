"""Turns a function that writes a kernel into one that launches it on tensors, through tinygrad."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinygrad import Tensor, UOp

from minigpt.errors import UsageError
from minigpt.kernels.builder import KernelBuilder
from minigpt.tinygrad_adapter.codegen import DType, Estimates, KernelInfo, Ops, ProgramInfo, Renderer

MAX_ELEMENTS = 2**31 - 2**16  # indices are 32-bit, and a tile may compute one just past the end
Layout = tuple[tuple[int, ...], DType] | None


@dataclass
class Launchable(KernelBuilder):
    """A kernel for one kind of device, which knows its renderer and its launch size."""

    flops: int = 0  # analytic, for the profiler
    global_size: tuple[int, ...] = (1, 1, 1)
    local_size: tuple[int, ...] = (1, 1, 1)
    variables: list[UOp] = field(default_factory=list)

    @property
    def renderer(self) -> Renderer:
        raise NotImplementedError

    @property
    def traffic(self) -> int:
        """Bytes read plus bytes written, each once."""
        return sum(
            self.accessed_element_counts.get(p, p.max_numel() * ((p in self.read) + (p in self.written)))
            * p.dtype.itemsize
            for p in self.parameters
        )

    def build_program(self, name: str) -> UOp:
        arguments, traffic = (*self.parameters, *self.variables), self.traffic
        sink = UOp.sink(*arguments, arg=KernelInfo(name, estimates=Estimates(self.flops, traffic, traffic)))
        source = self.renderer.render([*self.declarations, *self.uops, sink])
        slots = tuple(range(len(self.parameters)))
        outs, ins = (
            tuple(i for i in slots if self.parameters[i] in used) for used in (self.written, self.read)
        )
        info = ProgramInfo(
            name,
            self.global_size,
            self.local_size,
            tuple(self.variables),
            slots,
            outs,
            ins,
            self.renderer.target,
        )
        return UOp(
            Ops.PROGRAM, src=(sink, UOp(Ops.LINEAR, src=arguments), UOp(Ops.SOURCE, arg=source)), arg=info
        )


# From an output's gradient and the kernel's tensors as it left them, to a gradient or None for each of them.
Backward = Callable[..., Sequence[Tensor | None]]
# Writes a kernel. It gets the Launchable, a Memory or None for each tensor, and the options.
Writer = Callable[..., None]


def launch(
    target: Callable[[], Launchable],
    writer: Writer,
    *tensors: Tensor | None,
    backward: Backward | None = None,
    **options: Any,
) -> list[Any]:
    """The tensors as the kernel leaves them. `target` and the options must be hashable."""
    given = [tensor for tensor in tensors if tensor is not None]
    layouts = tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors)
    program = _program(target, writer, layouts, tuple(options.items()))

    def to_tensors(values: Sequence[UOp]) -> list[Any]:
        remaining = iter(values)
        return [None if layout is None else Tensor(next(remaining)) for layout in layouts]

    def compute_gradients(gradient: UOp, call: UOp) -> tuple[UOp | None, ...]:
        assert backward
        # An input must not wait for this kernel a second time: that would count as a write to it.
        left = [uop.after(call) if slot in program.arg.outs else uop for slot, uop in enumerate(call.src[1:])]
        results = backward(Tensor(gradient), *to_tensors(left))
        return tuple(
            None if d is None else d.uop for d, layout in zip(results, layouts, strict=True) if layout
        )

    call = program.call(*(tensor.uop for tensor in given), grad_fxn=compute_gradients if backward else None)
    return to_tensors([tensor.uop.after(call) for tensor in given])


@functools.cache
def _program(
    target: Callable[[], Launchable], writer: Writer, layouts: tuple[Layout, ...], options: tuple[Any, ...]
) -> UOp:
    shapes = [layout[0] for layout in layouts if layout]
    if (largest := max(map(math.prod, shapes))) > MAX_ELEMENTS:
        raise UsageError(
            f"tuned kernels take tensors of up to 2³¹ elements, not {largest}; use a smaller batch"
        )
    k = target()
    writer(k, *(layout and k.declare_buffer(*layout) for layout in layouts), **dict(options))
    flags = [name for name, value in options if value is True]
    return k.build_program("_".join([writer.__name__, *flags, *map(str, shapes[0])]))
