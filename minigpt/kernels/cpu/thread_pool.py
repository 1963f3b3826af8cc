"""The native loop that runs a step's tasks on several threads, with no Python between them.

A step is a table of tasks in order. A thread claims the next one, waits until all the tasks of earlier
kernels are done, and calls it. No thread waits for any particular other, so late, sleeping or surplus threads
cost only speed.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable

import numpy as np
from tinygrad import Device, dtypes

from minigpt.kernels.builder import Memory, Value
from minigpt.kernels.cpu.target import CpuKernel
from minigpt.tinygrad_adapter.codegen import DType, Ops, get_runtime, to_program

MAX_ARGUMENTS = 14
# A task's row in the table: how many must be done before it, its function, and that function's arguments.
AFTER, FUNCTION, ROW_SIZE = 0, 1, 2 + MAX_ARGUMENTS
# The shared int64 fields. The counters only grow, from step to step, and each has a cache line of its own.
_CLAIMED, _DONE, _PUBLISHED, _FIRST, _TABLE, _TIMESTAMPS, _ASLEEP = 0, 16, 32, 33, 34, 35, 48
_YIELD, _READ, _WRITE, _CLOCK, _READ_END, _WRITE_END, _FIELD_COUNT = range(64, 71)
_SPIN_TIMEOUT_NS = 500_000  # bridges the Python between two steps; after that a worker thread sleeps
_CLOCK_ID = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)  # perf_counter's, on macOS and on Linux


class _LoopBuilder:
    """Writes the main thread's function or a worker thread's."""

    def __init__(self) -> None:
        self.k = CpuKernel()
        self.shared, self.job = (self.k.declare_buffer((size,), dtypes.long) for size in (_FIELD_COUNT, 3))

    def emit_atomic(self, text: str, field: int, *operands: Value, dtype: DType = dtypes.long) -> Value:
        return self.k.emit_intrinsic(text, self.shared.get_address(field), *operands, dtype=dtype)

    def load_field(self, field: int) -> Value:
        return self.emit_atomic("__atomic_load_n({0}, __ATOMIC_ACQUIRE)", field)

    def store_field(self, field: int, value: Value) -> None:
        self.emit_atomic("__atomic_store_n({0}, {1}, __ATOMIC_RELEASE)", field, value, dtype=dtypes.void)

    def increment_field(self, field: int) -> None:
        self.emit_atomic("__atomic_fetch_add({0}, 1, __ATOMIC_ACQ_REL)", field)

    def emit_call(self, function: Value, *arguments: Value) -> None:
        self.k.emit_uop(Ops.CALL, dtypes.void, [function, *arguments])

    def get_address(self, memory: Memory) -> Value:
        return self.k.emit_intrinsic("(long){0}", memory.get_address(), dtype=dtypes.long)

    def read_clock(self) -> Value:
        parts = self.k.allocate_scratch(2, dtypes.long)
        self.emit_call(self.load_field(_CLOCK), self.k.const(_CLOCK_ID), self.get_address(parts))
        return parts.load(0) * 10**9 + parts.load(1)

    def wait_until_done(self, count: Value) -> None:
        spins = self.k.create_variable(0)
        with self.k.repeat() as conditions:
            spins.add(1)
            with self.k.when((spins.get() % 4096).equals(0)):  # the awaited thread may need this core
                self.emit_call(self.load_field(_YIELD))
            conditions.append(self.load_field(_DONE) < count)

    def record_timestamp(self, task: Value, end: int) -> None:
        with self.k.when((timestamps := self.load_field(_TIMESTAMPS)) > 0):
            self.k.emit_intrinsic("((long*){0})[{1}] = {2}", timestamps, task * 2 + end, self.read_clock())

    def run_tasks(self, is_main: bool) -> None:
        k = self.k
        with k.repeat() as conditions:
            if is_main:
                self.wake_workers()
            next_task = self.load_field(_CLAIMED)
            with k.when(has_tasks := next_task < self.load_field(_PUBLISHED)):
                is_claimed = self.emit_atomic(
                    "__sync_bool_compare_and_swap({0}, {1}, {1} + 1)", _CLAIMED, next_task
                )
                # The step can't end while this task is open, so its table remains valid.
                with k.when(is_claimed > 0):
                    task = next_task - (first := self.load_field(_FIRST))
                    row = self.load_field(_TABLE) + task * (ROW_SIZE * 8)
                    fields = [
                        k.emit_intrinsic(f"((long*){{0}})[{i}]", row, dtype=dtypes.long)
                        for i in range(ROW_SIZE)
                    ]
                    self.wait_until_done(first + fields[AFTER])
                    self.record_timestamp(task, 0)
                    self.emit_call(*fields[FUNCTION:])
                    self.record_timestamp(task, 1)
                    self.increment_field(_DONE)
            conditions.append(has_tasks)

    def wake_workers(self) -> None:
        with self.k.when(self.load_field(_ASLEEP) > 0):
            for _ in self.k.emit_loop(
                self.emit_atomic("__atomic_exchange_n({0}, 0, __ATOMIC_ACQ_REL)", _ASLEEP).cast(dtypes.int)
            ):
                self.use_pipe(_WRITE, _WRITE_END)

    def use_pipe(self, function: int, end: int) -> None:
        byte = self.k.create_variable(0).memory
        self.emit_call(
            self.load_field(function),
            self.load_field(end),
            self.get_address(byte),
            self.k.const(1, dtypes.long),
        )

    def emit_main_loop(self) -> None:
        table, tasks, timestamps = (self.job.load(i) for i in range(3))
        first = self.load_field(_PUBLISHED)
        for field, value in (
            (_FIRST, first),
            (_TABLE, table),
            (_TIMESTAMPS, timestamps),
            (_PUBLISHED, first + tasks),
        ):
            self.store_field(field, value)
        self.run_tasks(is_main=True)
        self.wait_until_done(first + tasks)

    def emit_worker_loop(self) -> None:
        k = self.k
        with k.repeat() as forever:
            self.run_tasks(is_main=False)
            deadline = self.read_clock() + _SPIN_TIMEOUT_NS
            with k.repeat() as conditions:
                self.emit_call(self.load_field(_YIELD))
                idle = self.load_field(_CLAIMED).equals(self.load_field(_PUBLISHED))
                conditions.append(idle & (self.read_clock() < deadline))
            with k.when(self.load_field(_CLAIMED).equals(self.load_field(_PUBLISHED))):
                self.increment_field(_ASLEEP)
                self.use_pipe(_READ, _READ_END)
            forever.append(k.const(0) < 1)


def _compile_loop(emit_loop: Callable[[_LoopBuilder], None]) -> Callable[..., None]:
    loop = _LoopBuilder()
    emit_loop(loop)
    program = get_runtime("CPU", to_program(loop.k.build_program("thread_pool_loop"), Device["CPU"].renderer))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(program.addr)


class ThreadPool:
    """The calling thread and `threads` − 1 workers, which last as long as the process."""

    def __init__(self, threads: int) -> None:
        self._shared, self._job, self._lock = (
            np.zeros(_FIELD_COUNT, np.int64),
            (ctypes.c_int64 * 3)(),
            threading.Lock(),
        )
        libc = ctypes.CDLL(None)
        for field, name in {
            _YIELD: "sched_yield",
            _READ: "read",
            _WRITE: "write",
            _CLOCK: "clock_gettime",
        }.items():
            self._shared[field] = ctypes.cast(libc[name], ctypes.c_void_p).value or 0
        self._shared[[_READ_END, _WRITE_END]] = os.pipe()
        self._address, self._main_loop, self._worker_loop = (
            self._shared.ctypes.data,
            _compile_loop(_LoopBuilder.emit_main_loop),
            _compile_loop(_LoopBuilder.emit_worker_loop),
        )
        for _ in range(threads - 1):
            threading.Thread(target=self._run_worker, daemon=True, name="minigpt-kernels").start()

    def _run_worker(self) -> None:
        self._worker_loop(self._address, self._job)

    def run_tasks(self, table: int, tasks: int, timestamps: int = 0) -> None:
        """Run the table at that address. `timestamps`, if given, gets each task's start and end in ns."""
        with self._lock:
            self._job[:] = [table, tasks, timestamps]
            self._main_loop(self._address, self._job)


get_pool = functools.cache(ThreadPool)
