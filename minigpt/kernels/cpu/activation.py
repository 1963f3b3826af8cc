"""SwiGLU and its gradient. A row of the input is the gates, and then the values that they scale."""

from minigpt.kernels.builder import Memory
from minigpt.kernels.common import get_rows_and_width
from minigpt.kernels.cpu import simd
from minigpt.kernels.cpu.simd import iterate_task_rows, iterate_vectors
from minigpt.kernels.cpu.target import CpuKernel


def swiglu(k: CpuKernel, out: Memory, x: Memory) -> None:
    rows, width = get_rows_and_width(out)
    k.flops = 4 * rows * width
    for row in iterate_task_rows(k, rows, width):
        for index, lanes in iterate_vectors(k, width):
            gate, value = (x.load((2 * row + half) * width + index, lanes) for half in (0, 1))
            out.store(row * width + index, gate * value / (1 + simd.exp(0 - gate)))


def swiglu_gradient(k: CpuKernel, out: Memory, d: Memory, x: Memory) -> None:
    rows, width = get_rows_and_width(d)
    k.flops = 10 * rows * width
    for row in iterate_task_rows(k, rows, width):
        for index, lanes in iterate_vectors(k, width):
            offset = 2 * row * width + index
            gate, value = x.load(offset, lanes), x.load(offset + width, lanes)
            sigmoid = 1 / (1 + simd.exp(0 - gate))
            scaled = d.load(row * width + index, lanes) * sigmoid
            out.store(offset, scaled * value * (1 + gate * (1 - sigmoid)))
            out.store(offset + width, scaled * gate)
