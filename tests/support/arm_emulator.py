"""Runs the tuned CPU kernels as AArch64 code under qemu-user. Tensors and stock kernels stay native."""

import contextlib
import itertools
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tinygrad.helpers import round_up, to_mv

from minigpt.kernels.cpu import CpuOps
from minigpt.kernels.cpu.target import CpuKernel
from minigpt.system.caching import find_package_directory

from support.kernel_emulation import EmulatedProgram, KernelEmulator
from support.timeouts import SUBPROCESS_TIMEOUT_S

# It maps the file on standard input, which holds the buffers, and runs every task.
LAUNCHER = """
static long call_system(long number, long a, long b, long c, long d) {{
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b,
    x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = 0, x5 __asm__("x5") = 0;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
  return x0;
}}
enum {{ EXIT = 93, MMAP = 222, READ_WRITE = 3, SHARED = 1 }};
void _start(void) {{
  char *data = (char *)call_system(MMAP, 0, {size}, READ_WRITE, SHARED);
  for (int task = 0; task < {task_count}; task++) {name}({arguments});
  call_system(EXIT, 0, 0, 0, 0);
}}
"""


def run_tool(*command, **options):
    subprocess.run(command, check=True, timeout=SUBPROCESS_TIMEOUT_S, **options)


@dataclass
class ArmKernel(EmulatedProgram, CpuKernel):
    def __call__(self, *buffers, **_):
        views = [to_mv(x.va_addr, uop.nbytes()) for x, uop in zip(buffers, self.parameters, strict=True)]
        offsets = [0, *itertools.accumulate(round_up(len(view), 64) for view in views)]
        arguments = [f"(void *)(data + {offset})" for offset in offsets[:-1]] + ["task"] * len(self.variables)
        launcher = LAUNCHER.format(
            size=offsets[-1], task_count=self.global_size[0], name=self.name, arguments=", ".join(arguments)
        )
        with tempfile.TemporaryDirectory() as directory, Path(directory, "data").open("w+b") as file:
            flags = "-c -O2 -ffreestanding -fno-math-errno -ffixed-x18 --target=arm64-none-unknown-elf"
            source = (self.source + launcher).encode()
            run_tool(
                os.environ["CC"], *flags.split(), "-xc", "-", "-o", "kernel.o", input=source, cwd=directory
            )
            zig = find_package_directory("ziglang") / "zig"
            run_tool(zig, "ld.lld", "kernel.o", "-o", "kernel", cwd=directory)
            file.truncate(offsets[-1])
            for view, offset in zip(views, offsets, strict=False):
                os.pwrite(file.fileno(), view, offset)
            run_tool("qemu-aarch64", "-cpu", "max", "./kernel", stdin=file, cwd=directory)
            for view, offset, uop in zip(views, offsets, self.parameters, strict=False):
                if uop in self.written:
                    os.preadv(file.fileno(), [view], offset)


class ArmOps(KernelEmulator, CpuOps):
    def create_kernel(self):
        return ArmKernel(cpu=self.cpu)

    def create_tracing_context(self):
        return contextlib.nullcontext()  # the thread pool calls native code
