"""Runs a kernel's lines as they go to CUDA or Metal, with NumPy, over many threads at once.

It is fast enough for the real tile sizes. It raises Fault for a race, a bad address, or a barrier or warp
operation that only some threads reach. It cannot check the intrinsics' own text: it models what they mean.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import UOp
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import Ops

from minigpt.kernels.gpu.kernel import VECTOR_BYTES, WARP, GpuKernel

from support.gpu_simulator.memory import Buffer, Shared, SimulationError

_THREADS_AT_ONCE = 1 << 14
_ARITHMETIC: dict[Ops, Callable[..., Any]] = {
    Ops.ADD: np.add,
    Ops.SUB: np.subtract,
    Ops.MUL: np.multiply,
    Ops.CDIV: lambda a, b: (a - np.fmod(a, b)) // b,
    Ops.CMOD: np.fmod,
    Ops.SHR: np.right_shift,
    Ops.AND: np.bitwise_and,
    Ops.XOR: np.bitwise_xor,
    Ops.CMPLT: np.less,
    Ops.CMPEQ: np.equal,
    Ops.WHERE: np.where,
    Ops.RECIPROCAL: np.reciprocal,
    Ops.SQRT: np.sqrt,
    Ops.EXP2: np.exp2,
    Ops.LOG2: np.log2,
}


def _get_fragment_layouts(device: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """The row and the column of each element and lane, in a matrix product's A, B and C."""
    lane, i = np.arange(WARP), np.arange(8)[:, None]
    if device == "METAL":
        return [
            ((lane >> 1 & 3) + (lane >> 2 & 4) + 0 * i[:2], (lane << 1 & 2) + (lane >> 1 & 4) + i[:2])
        ] * 3
    rows, pair = (lane >> 2) + (i & 2) * 4, (lane & 3) * 2 + (i & 1)
    return [(rows, pair + (i & 4) * 2), ((pair + (i & 2) * 4)[:4], rows[[0] * 4]), (rows[:4], pair[:4])]


def numpy_dtype(dtype: DType) -> np.dtype:
    return np.dtype(dtype.fmt)


def simulate(k: GpuKernel, arrays: Sequence[np.ndarray]) -> None:
    """Run a finished kernel on flat arrays, one for each parameter."""
    buffers = {uop: Buffer(array, array.size) for uop, array in zip(k.parameters, arrays, strict=True)}
    blocks, at_once = k.global_size[0], _THREADS_AT_ONCE // k.threads
    for first in range(0, blocks, at_once):
        with np.errstate(all="ignore"):
            _Blocks(k, buffers, first, min(at_once, blocks - first)).run_kernel()


class _Blocks:
    """A scalar is an array over the threads, or one number for all. A vector is (lanes, threads)."""

    def __init__(self, k: GpuKernel, buffers: dict[UOp, Buffer], first: int, count: int) -> None:
        self.k, self.first, self.count = k, first, count * k.threads
        self.block, self.local = np.divmod(np.arange(self.count, dtype=np.int32), k.threads)
        self.thread = (self.block + first) * k.threads + self.local
        self.masks = [np.ones(self.count, bool)]
        self.groups = np.zeros(count, np.int32)  # of copies, that each block has committed
        self.values: dict[UOp, Any] = dict(buffers)
        for uop in k.declarations:
            if uop.op is Ops.CAST:
                self.values[uop] = numpy_dtype(uop.dtype).type(uop.src[0].val)
            elif uop.op is Ops.BUFFER and uop.addrspace is AddrSpace.LOCAL:
                self.values[uop] = Shared(count, uop.max_numel(), numpy_dtype(uop.dtype))
            elif uop.op is Ops.BUFFER:
                self.values[uop] = np.zeros((uop.max_numel(), self.count), numpy_dtype(uop.dtype))
        self.shared = [value for value in self.values.values() if isinstance(value, Shared)]

    def run_kernel(self) -> None:
        lines, values, at = self.k.uops, self.values, 0
        ends = {u.src[-1]: i for i, u in enumerate(lines) if u.op in (Ops.END, Ops.ENDIF)}
        starts = {end: lines.index(start) for start, end in ends.items() if start.op is Ops.RANGE}
        while at < len(lines):
            line = lines[at]
            if line.op in (Ops.IF, Ops.RANGE):
                if line.op is Ops.RANGE:
                    values[line] = values.get(line, np.int32(-1)) + 1
                given = values[line.src[0]]
                mask = self.masks[-1] & (given if line.op is Ops.IF else values[line] < given)
                if mask.any():
                    self.masks.append(mask)
                else:
                    values.pop(line, None)
                    at = ends[line]
            elif line.op in (Ops.END, Ops.ENDIF):
                self.masks.pop()
                at = starts.get(at, at + 1) - 1
            elif line.op is not Ops.NOOP:
                values[line] = self.evaluate_uop(line, [values[source] for source in line.src])
            at += 1
        if any(memory.busy for memory in self.shared):
            raise SimulationError("a block ends with a copy under way")

    def evaluate_uop(self, line: UOp, operands: list[Any]) -> Any:
        if line.op in _ARITHMETIC:
            return _ARITHMETIC[line.op](*operands)
        match line.op:
            case Ops.CAST:
                return operands[0].astype(numpy_dtype(line.dtype))
            case Ops.SPECIAL:
                return self.local if line.arg == "lidx0" else self.block + self.first
            case Ops.STACK:
                return np.stack([self.broadcast_to_threads(operand) for operand in operands])
            case Ops.INDEX if line.addrspace is AddrSpace.ALU:
                return operands[0][operands[1]]
            case Ops.INDEX | Ops.SHRINK:
                return operands[:2]
            case Ops.LOAD:
                loaded = self.load(operands[0], line.max_numel())
                return loaded if line.max_numel() > 1 else loaded[0]
            case Ops.STORE:
                return self.store(operands[0], np.broadcast_to(operands[1], (line.max_numel(), self.count)))
            case Ops.BARRIER:
                reached = self.get_active_groups(self.k.threads, "a barrier")
                for memory in self.shared:
                    memory.synchronize_blocks(reached)
                return None
            case Ops.WMMA:
                return self.matrix_product(*operands)
        return self.execute_intrinsic(line.arg, *operands)

    def broadcast_to_threads(self, value: Any) -> np.ndarray:
        return value if value.ndim else np.full(self.count, value)

    def get_active_groups(self, size: int, operation: str) -> np.ndarray:
        """Which warps or blocks are running."""
        mask = self.masks[-1].reshape(-1, size)
        if (mask != mask[:, :1]).any():
            raise SimulationError(f"only some threads reach {operation}")
        return mask[:, 0]

    def load(self, address: Any, lanes: int, reader: Any = None) -> np.ndarray:
        (memory, index), mask = address, self.masks[-1]
        if not isinstance(memory, Buffer):
            return memory[index][None].copy()
        at = memory.locate_elements(self.broadcast_to_threads(index)[mask], lanes, self.block[mask])
        loaded = np.zeros((lanes, self.count), memory.values.dtype)
        loaded[:, mask] = memory.read(at, (self.thread if reader is None else reader)[mask])
        return loaded

    def store(self, address: Any, values: np.ndarray) -> Any:
        (memory, index), mask = address, self.masks[-1]
        if not isinstance(memory, Buffer):
            return np.copyto(memory[index], values[0], where=mask)
        at = memory.locate_elements(self.broadcast_to_threads(index)[mask], len(values), self.block[mask])
        memory.write(at, self.thread[mask], values[:, mask])
        return at

    def matrix_product(self, *operands: np.ndarray) -> np.ndarray:
        self.get_active_groups(WARP, "a matrix product")
        layouts, matrices = _get_fragment_layouts(self.k.gpu.target.device), []
        for (rows, columns), held in zip(layouts, operands, strict=True):
            matrices.append(
                matrix := np.empty((self.count // WARP, rows.max() + 1, columns.max() + 1), np.float32)
            )
            matrix[:, rows, columns] = held.reshape(len(held), -1, WARP).swapaxes(0, 1)
        result = matrices[0] @ matrices[1] + matrices[2]
        return result[:, *layouts[2]].swapaxes(0, 1).reshape(-1, self.count)

    def execute_intrinsic(self, text: str, *operands: Any) -> Any:
        mask = self.masks[-1]
        match re.split(r"[<(]", text)[0]:
            case "simd_shuffle" | "__shfl_sync":
                self.get_active_groups(WARP, "a shuffle")
                value, lane = map(self.broadcast_to_threads, operands)
                if ((lane < 0) | (lane >= WARP))[mask].any():
                    raise SimulationError("a shuffle names no lane")
                return value[np.arange(self.count) // WARP * WARP + lane % WARP]
            case "copy_async":
                target, source, size = operands
                shared = target[0]
                values = self.load(source, VECTOR_BYTES // shared.values.itemsize)
                at = self.store(target, np.where(size == VECTOR_BYTES, values, 0))
                shared.group[at] = self.groups[self.block[mask]]
            case "commit_copies":
                self.groups += self.get_active_groups(self.k.threads, "a commit")
            case "await_copies":
                waiting = self.get_active_groups(self.k.threads, "a wait")
                for memory in self.shared:
                    memory.complete_async_copies((self.groups - operands[0]) * waiting)
            case "load_matrices":
                self.get_active_groups(WARP, "a matrix load")
                # A row goes to other threads than the one that names it, so it counts as nobody's own read.
                rows = self.load(operands[0], 8, reader=-3 - self.thread)
                matrices = rows.T.reshape(-1, 4, 8, 8)  # warp, matrix, row, column
                matrices = matrices.swapaxes(2, 3) if "true" in text else matrices
                return matrices.reshape(-1, 4, WARP, 2).transpose(1, 3, 0, 2).reshape(8, -1)
            case _:
                raise NotImplementedError(text)
        return None
