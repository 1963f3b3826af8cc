"""Mixins that make tinygrad's CPU device launch a tuned kernel by calling its builder."""

import contextlib
import ctypes
import uuid
from unittest import mock

from tinygrad import Device, UOp
from tinygrad.uop.ops import Ops


class EmulatedProgram:
    """For a `Launchable` that defines `__call__`."""

    def build_program(self, name):
        program = super().build_program(name)
        self.name, self.source = name, program.src[2].arg
        self.token = uuid.uuid4().bytes  # stands in for its machine code
        return program.replace(src=(*program.src, UOp(Ops.BINARY, arg=self.token)))


class KernelEmulator:
    """For a `TunedOps` that defines `create_kernel`."""

    def __init__(self, target):
        super().__init__(target)
        self.kernels = []  # all that were written, whether or not they ran
        self.target = self._record_kernel

    def _record_kernel(self):
        self.kernels.append(self.create_kernel())
        return self.kernels[-1]

    @contextlib.contextmanager
    def running(self):
        """Inside, new buffers are full of NaNs, so that an element that no kernel writes shows."""
        cpu = Device["CPU"]
        load, allocate = cpu.runtime, cpu.allocator.alloc

        def create_runtime(binary):
            return next((k for k in self.kernels if k.token == binary.lib), None) or load(binary)

        def allocate_poisoned(size, *options):
            ctypes.memset((buffer := allocate(size, *options)).va_addr, 0xFF, size)
            return buffer

        with (
            mock.patch.object(cpu, "runtime", create_runtime),
            mock.patch.object(cpu.allocator, "alloc", allocate_poisoned),
        ):
            yield self
