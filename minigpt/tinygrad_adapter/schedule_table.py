"""Makes this process's tinygrad compile some kernels with stored schedules."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from tinygrad import Device, UOp
from tinygrad.codegen.opt import KernelOptError
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops

from minigpt.errors import UsageError
from minigpt.schedules import Schedule, format_schedule
from minigpt.tinygrad_adapter.scheduled_lowering import compile_scheduled

_KEY_LENGTH = 16


def get_kernel_key(sink: UOp) -> str:
    """Return a digest of what the kernel computes, which is the same in every process."""
    return sink.replace(arg=dataclasses.replace(sink.arg, beam=0)).key.hex()[:_KEY_LENGTH]


def _is_unscheduled(body: UOp) -> bool:
    """Return whether `body` is a kernel whose author left its schedule to tinygrad."""
    return body.op is Ops.SINK and body.tag is None and body.arg.opts_to_apply is None


class ScheduleTable:
    """Wraps tinygrad's `lower_and_compile`. A later table takes precedence over an earlier one."""

    def __init__(self, schedules: Mapping[tuple[str, str], Schedule]) -> None:
        """`schedules` has keys such as ("cpu", kernel key)."""
        self._schedules = schedules
        self.seen_kernels: dict[tuple[str, str], UOp] = {}  # all that were compiled since, by such keys
        self._lower_and_compile: Callable[[UOp], UOp] = realize.lower_and_compile
        self._compile_cached = functools.cache(self._compile_kernel)
        realize.lower_and_compile = self

    def __call__(self, linear: UOp) -> UOp:
        calls = [node for node in linear.toposort(enter_calls=False) if node.op is Ops.CALL]
        replacements = {
            call: call.replace(src=(self._compile_cached(call.src[0], call.device), *call.src[1:]))
            for call in calls
            if _is_unscheduled(call.src[0]) and isinstance(call.device, str)
        }
        return self._lower_and_compile(linear.substitute(replacements))

    def _compile_kernel(self, sink: UOp, device: str) -> UOp:
        """Return the kernel's program if it has a schedule, or else `sink`."""
        key = device.partition(":")[0].lower(), get_kernel_key(sink)
        self.seen_kernels[key] = sink
        if key not in self._schedules:
            return sink
        try:
            return compile_scheduled(sink, Device[device].renderer, self._schedules[key])
        except KernelOptError as error:
            text = format_schedule(self._schedules[key])
            raise UsageError(f"the schedule {text!r} does not fit kernel {key[1]}: {error}") from error
