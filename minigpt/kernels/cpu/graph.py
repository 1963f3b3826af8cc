"""Replays a captured CPU step on the pool, through the hook that tinygrad has for device graphs."""

import contextlib
import functools
import math
import time

import numpy as np
from tinygrad import UOp

from minigpt.kernels.cpu import thread_pool
from minigpt.tinygrad_adapter.codegen import GraphRunner, Ops
from minigpt.tinygrad_adapter.jit import capture_graphs

# Rough rates of one core, and what each thread adds to a kernel by contending for the shared counters.
_FLOPS_PER_S, _BYTES_PER_S, _CONTENTION_S = 50e9, 25e9, 1e-6


def select_thread_count(programs: list[UOp], limit: int) -> int:
    """Return the count that minimizes work / threads + contention * threads, for the mean kernel."""
    estimates = [program.src[0].arg.estimates for program in programs]
    work_s = sum(x.ops / _FLOPS_PER_S + x.mem / _BYTES_PER_S for x in estimates if x) / len(programs)
    best = math.sqrt(work_s / _CONTENTION_S)
    best = min(best, max(program.arg.global_size[0] for program in programs))
    return min(limit, 2 ** round(math.log2(max(1, best))))  # powers of two, since each count has a pool


class ThreadedGraph(GraphRunner):
    def __init__(
        self, linear: UOp, input_uops: tuple[UOp, ...] = (), threads: int = 1, is_limit: bool = False
    ) -> None:
        super().__init__(linear, input_uops)
        # A profiler sets this to a list, and each call then adds every kernel's start and end.
        self.spans: list[list[tuple[float, float]]] | None = None
        counts = [program.arg.global_size[0] for _, program, _, _ in self.calls]
        self._first_task_indices = np.cumsum([0, *counts[:-1]])
        self._table = np.zeros((sum(counts), thread_pool.ROW_SIZE), np.int64)
        for (_, program, buffers, _), runtime, first, count in zip(
            self.calls, self.runtimes, self._first_task_indices, counts, strict=True
        ):
            assert runtime
            fields = [first, runtime.addr, *(buffers[slot]._buf.va_addr for slot in program.arg.globals)]
            self._table[first : first + count, : len(fields)] = fields
            self._table[first : first + count, len(fields)] = range(count)
        if is_limit:
            threads = select_thread_count([program for _, program, _, _ in self.calls], threads)
        self._run = functools.partial(
            thread_pool.get_pool(threads).run_tasks, self._table.ctypes.data, len(self._table)
        )

    def __call__(
        self, input_uops: tuple[UOp, ...], var_vals: dict[str, int], wait: bool = False
    ) -> float | None:
        started = time.perf_counter()
        if self.spans is None:
            self._run()
        else:
            timestamps = np.empty((len(self._table), 2), np.int64)
            self._run(timestamps.ctypes.data)
            starts, ends = (
                np.minimum.reduceat(timestamps[:, 0], self._first_task_indices),
                np.maximum.reduceat(timestamps[:, 1], self._first_task_indices),
            )
            self.spans.append(list(zip(starts / 1e9, ends / 1e9, strict=True)))
        return time.perf_counter() - started if wait else None


def _has_fixed_arguments(call: UOp) -> bool:
    program = call.src[0]
    return (
        program.op is Ops.PROGRAM
        and len(program.arg.globals) < thread_pool.MAX_ARGUMENTS
        and all(variable.expr == "core_id" for variable in program.arg.vars)
        and not any(buffer.op_in_backward_slice_with_self(Ops.PARAM) for buffer in call.src[1:])
    )


def capture_threaded_graphs(threads: int, is_limit: bool = False) -> contextlib.AbstractContextManager[None]:
    """Steps captured in this context replay on `threads` threads. If `is_limit`, small ones use fewer."""
    graph_class = functools.partial(ThreadedGraph, threads=threads, is_limit=is_limit)
    return capture_graphs("CPU", graph_class, _has_fixed_arguments)
