"""Measures a device's roofline with kernels that do nothing but multiply, or nothing but move data."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, dtypes

from bench.schema.roofline import Roofline
from minigpt.kernels.builder import Int, Memory, Value, Variable, minimum
from minigpt.kernels.cpu import bfloat16, graph, quantized
from minigpt.kernels.cpu.target import NEON, Cpu
from minigpt.kernels.launch import Launchable, launch
from minigpt.runtime.transfer import synchronize, upload, write
from minigpt.system import hardware
from minigpt.tinygrad_adapter.codegen import Ops, Renderer, TensorCore
from minigpt.tinygrad_adapter.jit import CapturedStep

ROUNDS = 5  # the best is kept; they are interleaved, so that a busy moment costs each probe one at most
FLOP_TRIALS = 20  # per round: this one peak bounds most kernels
GPU_FLOP_TRIALS = 2  # no other program shares a GPU's cores
TRIAL_SECONDS = 0.002  # at least; long beside a launch, and short beside a time slice
GPU_TRIAL_SECONDS = 0.01  # a trial's time includes starting the GPU and hearing that it has finished
CHUNK_BYTES = 2**20  # large compared with the cost of claiming a chunk, and small compared with a trial
MIN_CORE_FRACTION = 0.75  # of a core for each thread; with less, the machine was busy
UNROLL = 8
GPU_BLOCK, GPU_BLOCKS, GPU_SWEEP_BLOCKS = 256, 2**12, 2**17
CHAINED_KERNELS = 64
# Whether to update in place instead of reading, and in how many streams. Each wins on some memory system.
PATTERNS = ((False, 1), (False, UNROLL), (True, 1), (True, UNROLL))


@dataclass
class GpuKernel(Launchable):
    @property
    def renderer(self) -> Renderer:
        return Device.default.renderer

    def declare_tasks(self, count: int) -> Int:
        self.global_size, self.local_size = (count, 1, 1), (GPU_BLOCK, 1, 1)
        return self._emit_special("gidx0", count)

    def get_thread_index(self) -> Int:
        return self._emit_special("lidx0", GPU_BLOCK)

    def _emit_special(self, name: str, count: int) -> Value:
        return self.emit_uop(Ops.SPECIAL, dtypes.int, [self.const(count)], name)


def _get_thread_index(k: Any) -> Int:
    return k.get_thread_index() if isinstance(k, GpuKernel) else 0


def _keep_alive(k: Any, out: Memory, values: list[Value]) -> None:
    """A store that never happens, so that the compiler cannot drop the work."""
    scalars = [value[lane].cast(dtypes.float) for value in values for lane in range(value.lanes)]
    with k.when((total := sum(scalars[1:], scalars[0])) < -1.0):
        out.store(0, total)


def multiply_add(
    k: Any, ones: Memory, counts: Memory, tasks: int, lanes: int, chains: int, accumulates: bool = False
) -> None:
    """NEON's multiply-add overwrites its addend, so unless it `accumulates`, each needs a move as well."""
    k.declare_tasks(tasks)
    ones += _get_thread_index(k)  # or a GPU might compute once for a whole block
    scale, shift = (ones.load(i * lanes, lanes) * 0.5 for i in range(2))
    sums = [k.create_variable(ones.load((2 + i) * lanes, lanes)) for i in range(chains)]
    for _ in k.emit_loop(counts.load(0)):
        for chain in sums * UNROLL:
            chain.set(chain.get() + scale * shift if accumulates else chain.get() * scale + shift)
    _keep_alive(k, ones, [chain.get() for chain in sums])


def multiply_bfloat16(k: Any, ones: Memory, counts: Memory, tasks: int, chains: int) -> None:
    k.declare_tasks(tasks)
    a, b, *initial = (ones.load(i * k.cpu.lanes, k.cpu.lanes) for i in range(2 + chains))
    sums = [k.create_variable(value) for value in initial]
    for _ in k.emit_loop(counts.load(0)):
        for chain in sums:
            chain.set(bfloat16.add_pair_products(k.cpu, chain.get(), a, b))
    _keep_alive(k, ones, [chain.get() for chain in sums])


def multiply_integers(k: Any, ones: Memory, counts: Memory, pairs: Memory, tasks: int, rows: int) -> None:
    """The inner loop of the quantized matmul, on operands in the first-level cache."""
    k.declare_tasks(tasks)
    lanes = k.cpu.lanes
    sums = [[k.create_variable(0, lanes) for _ in range(k.cpu.vectors)] for _ in range(rows)]
    for step in k.emit_loop(counts.load(0)):
        operands = pairs + (step & 7) * (2 * lanes)
        weights = [operands.load(2 * lanes * i, 2 * lanes) for i in range(k.cpu.vectors)]
        for row, cells in enumerate(sums):
            inputs = quantized.load_repeated_pair(operands + 2 * row, lanes)
            for cell, weight in zip(cells, weights, strict=True):
                cell.set(quantized.add_pair_products(k.cpu, cell.get(), weight, inputs))
    _keep_alive(k, ones, [cell.get() for cells in sums for cell in cells])


def tensor_multiply(k: Any, ones: Memory, counts: Memory, tasks: int, core: TensorCore) -> None:
    k.declare_tasks(tasks)
    ones += k.get_thread_index()
    offsets = itertools.count()

    def load_fragment(count: int, dtype: Any) -> Value:
        return k.stack([ones.load(next(offsets)).cast(dtype) for _ in range(count)])

    a, b = (load_fragment(count, core.dtype_in) for count in core.elements_per_thread[:2])
    lanes = core.elements_per_thread[2]
    sums = [[k.create_variable(ones.load(next(offsets))) for _ in range(lanes)] for _ in range(UNROLL)]
    shape = core.dims, core.dtype_in, k.renderer.target.device, core.threads, None
    for _ in k.emit_loop(counts.load(0)):
        for chain in sums:
            tile = k.emit_uop(Ops.WMMA, dtypes.float, [a, b, k.stack([x.get() for x in chain])], shape, lanes)
            for lane, element in enumerate(chain):
                element.set(tile[lane])
    _keep_alive(k, ones, [element.get() for chain in sums for element in chain])


def sweep_slices(
    k: Any, data: Memory, counts: Memory, tasks: int, lanes: int, updates: bool, streams: int
) -> None:
    """Each task passes over one slice of `data`. Slices are assigned round-robin."""
    on_gpu = isinstance(k, GpuKernel)
    passes, slices, steps = (counts.load(i) for i in range(3))
    row = lanes * (GPU_BLOCK if on_gpu else 1)
    (task,) = k.coerce_operands([k.declare_tasks(tasks)])
    task_slice = data + task % slices * steps * (row * UNROLL) + _get_thread_index(k) * lanes
    stride, apart = (row * UNROLL, row) if streams == 1 else (row, steps * row)
    width = 1 if on_gpu else lanes  # a GPU loads vectors, but computes on scalars
    sums = [k.create_variable(0.0, width) for _ in range(UNROLL)]
    for _ in k.emit_loop(passes):
        for step in k.emit_loop(steps):
            _access_vectors(
                k, task_slice, [step * stride + apart * i for i in range(UNROLL)], lanes, updates, sums
            )
    _keep_alive(k, data, [chain.get() for chain in sums])


def sweep_shared_chunks(
    k: Any, data: Memory, counts: Memory, tasks: int, lanes: int, updates: bool, streams: int
) -> None:
    """For heterogeneous cores. Each task cycles over its own slice until a shared chunk counter runs out.

    With equal shares, the fast cores would stand idle until the slowest had finished.
    """
    chunk_count, steps = counts.load(0), counts.load(2)
    task_slice = data + k.declare_tasks(tasks) * steps * (lanes * UNROLL)
    stride, apart = (lanes * UNROLL, lanes) if streams == 1 else (lanes, steps * lanes)
    chunk_steps = CHUNK_BYTES // (4 * lanes * UNROLL)
    run, first = minimum(steps, chunk_steps), k.create_variable(0)
    sums = [k.create_variable(0.0, lanes) for _ in range(UNROLL)]
    with k.repeat() as again:
        taken = k.emit_intrinsic("__sync_fetch_and_add({0}, 1)", counts.get_address(1), dtype=dtypes.int)
        with k.when(some_left := taken < chunk_count):
            rest = task_slice + first.get() * stride
            for _ in k.emit_loop(k.const(chunk_steps) // run):
                for step in k.emit_loop(run):
                    _access_vectors(
                        k, rest, [step * stride + apart * i for i in range(UNROLL)], lanes, updates, sums
                    )
            first.set((first.get() + run) % steps)
        again.append(some_left)
    _keep_alive(k, data, [chain.get() for chain in sums])


def _access_vectors(
    k: Any, data: Memory, offsets: list[Int], lanes: int, updates: bool, sums: list[Variable]
) -> None:
    for offset, chain, value in zip(
        offsets, sums, [data.load(offset, lanes) for offset in offsets], strict=True
    ):
        parts = [value[lane] for lane in range(lanes)] if isinstance(k, GpuKernel) else [value]
        if updates:
            data.store(offset, k.stack([part + 1.0 for part in parts]))
        else:
            chain.add(sum(parts[1:], parts[0]))


@functools.lru_cache(maxsize=1)  # touching its pages for the first time takes a second
def _allocate_ones(count: int) -> Tensor:
    return Tensor.ones(count).contiguous().realize()  # an upload would need as much host memory again


class _Bench:
    def __init__(self, threads: int) -> None:
        self.threads, self.on_cpu = threads, Device.DEFAULT == "CPU"
        self.target: Any = Cpu.detect() if self.on_cpu else GpuKernel
        self.counts = upload(np.ones(3, np.int32))

    def compile_kernel(
        self, writer: Callable[..., None], data: Tensor, *others: Tensor, **options: Any
    ) -> CapturedStep:
        def launch_kernel() -> Tensor:
            return launch(self.target, writer, data, self.counts, *others, **options)[0]

        replay = CapturedStep(
            launch_kernel,
            lambda: graph.capture_threaded_graphs(self.threads) if self.on_cpu else contextlib.nullcontext(),
        )
        self.measure_seconds(replay, (0, 1, 1))
        return replay

    def measure_seconds(self, replay: CapturedStep, counts: tuple[int, int, int], launches: int = 1) -> float:
        write(self.counts, np.array(counts))
        return _time_launches(replay, launches)

    def create_rate_trial(
        self,
        replay: CapturedStep,
        amount: float,
        counts: tuple[int, int, int] = (1, 1, 1),
        relaunches: bool = False,
    ) -> Callable[[], float]:
        """A trial that does `amount` often enough to hide its launch: by the first count, or by launches."""

        def measure_duration(times: int) -> float:
            if relaunches:
                return self.measure_seconds(replay, counts, times)
            return self.measure_seconds(replay, (times * counts[0], *counts[1:]))

        times, min_seconds = 1, TRIAL_SECONDS if self.on_cpu else GPU_TRIAL_SECONDS
        while (seconds := measure_duration(times)) < min_seconds or (
            seconds < 4 * min_seconds and (seconds := measure_duration(times)) < min_seconds
        ):
            times = math.ceil(times * 1.2 * min_seconds / seconds)
        return lambda: amount * times / measure_duration(times)

    def flop_trials(self) -> dict[str, Callable[[], float]]:
        ones = upload(np.ones(1024, np.float32))
        tasks, block, lanes, chains = GPU_BLOCKS, GPU_BLOCK, 1, UNROLL
        if self.on_cpu:  # as many chains as a matmul's tile has registers
            tasks, block, lanes = 16 * self.threads, 1, self.target.lanes  # cores may differ in speed
            chains = self.target.rows * self.target.vectors
        on_neon = self.on_cpu and astuple(self.target)[:3] == NEON
        replay = self.compile_kernel(
            multiply_add, ones, tasks=tasks, lanes=lanes, chains=chains, accumulates=on_neon
        )
        trials = {"fp32": self.create_rate_trial(replay, 2 * tasks * block * lanes * chains * UNROLL)}
        if self.on_cpu:
            rows, zeros = self.target.rows - 1, upload(np.zeros(1024, np.int16))
            replay = self.compile_kernel(multiply_integers, ones, zeros, tasks=tasks, rows=rows)
            trials["int8"] = self.create_rate_trial(replay, 4 * tasks * lanes * rows * self.target.vectors)
            if bfloat16.find_dot_instruction(self.target):
                replay = self.compile_kernel(multiply_bfloat16, ones, tasks=tasks, chains=chains)
                trials["bf16"] = self.create_rate_trial(replay, 4 * tasks * lanes * chains)
        for name, core in tensor_cores(Device.default.renderer).items():
            replay = self.compile_kernel(tensor_multiply, ones, tasks=tasks, core=core)
            trials[name] = self.create_rate_trial(
                replay, 2 * np.prod(core.dims) * tasks * block / core.threads * UNROLL
            )
        return trials

    def bandwidth_trials(self) -> dict[tuple[int, bool, int], Callable[[], float]]:
        lanes, tasks = (self.target.lanes, self.threads) if self.on_cpu else (4, GPU_SWEEP_BLOCKS)
        step_bytes = 4 * lanes * UNROLL * (1 if self.on_cpu else GPU_BLOCK)
        sizes = [2**14 * self.threads if self.on_cpu else 2**20]
        while sizes[-1] < (min(2**30, max(2**29, 2**25 * self.threads)) if self.on_cpu else 2**30):
            sizes.append(2 * sizes[-1])
        data = _allocate_ones(sizes[-1] // 4)
        shares_chunks = self.on_cpu and self.threads > 1 and hardware.has_heterogeneous_cores()
        trials, writer = {}, sweep_shared_chunks if shares_chunks else sweep_slices
        for updates, streams in PATTERNS if self.on_cpu else PATTERNS[::2]:
            replay = self.compile_kernel(
                writer, data, tasks=tasks, lanes=lanes, updates=updates, streams=streams
            )
            for size in sizes:
                if shares_chunks:
                    chunk_count = max(tasks, size // CHUNK_BYTES)
                    covered, counts = chunk_count * CHUNK_BYTES, (chunk_count, 0, size // step_bytes // tasks)
                elif self.on_cpu:
                    covered, counts = size, (1, tasks, size // step_bytes // tasks)
                else:  # a block that passed over its slice again would find it in its own cache
                    covered, counts = tasks * step_bytes, (1, size // step_bytes, 1)
                moved = covered * (1 + updates)
                trials[size, updates, streams] = self.create_rate_trial(
                    replay, moved, counts, relaunches=not self.on_cpu
                )
        return trials


def tensor_cores(renderer: Renderer) -> dict[str, TensorCore]:
    """The largest of the device's tiles that sum in FP32, for each dtype."""
    cores_by_dtype = {}
    for core in sorted(renderer.tensor_cores, key=lambda core: core.dims[2]):
        name = {dtypes.half: "fp16", dtypes.float: "fp32 tensor"}.get(core.dtype_in)
        if name and core.dtype_out == dtypes.float:
            cores_by_dtype[name] = core
    return cores_by_dtype


def _time_launches(replay: CapturedStep, launches: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(launches):
        replay()
    synchronize()
    return time.perf_counter() - started


def _measure_launch_time() -> float:
    start = upload(np.ones(1, np.float32))

    def run_kernel_chain() -> Tensor:
        x = start
        for _ in range(CHAINED_KERNELS):
            x = (x + 1).contiguous()
        return x

    replay = CapturedStep(run_kernel_chain)
    return min(_time_launches(replay) for _ in range(10 * ROUNDS)) / CHAINED_KERNELS


def measure_roofline(threads: int) -> Roofline:
    """`threads` matters only on the CPU."""
    bench = _Bench(threads)
    trials: dict[Any, Callable[[], float]] = {}
    trials.update(flop_trials := bench.flop_trials())
    trials.update(bandwidth_trials := bench.bandwidth_trials())
    best = dict.fromkeys(trials, 0.0)
    flop_trial_count = FLOP_TRIALS if bench.on_cpu else GPU_FLOP_TRIALS
    started, cpu_started = time.perf_counter(), time.process_time()
    for _, (key, trial) in itertools.product(range(ROUNDS), trials.items()):
        for _ in range(flop_trial_count if key in flop_trials else 1):
            best[key] = max(best[key], float(trial()))
    cores_had = (time.process_time() - cpu_started) / (time.perf_counter() - started)
    flops = {name: best[name] for name in flop_trials}
    flops["fp16"] = max(flops.get("fp16", 0), flops["fp32"])  # without tensor cores, it is computed in FP32
    sizes = sorted({size for size, _, _ in bandwidth_trials})
    both, reading = (
        [(size, max(best[key] for key in keys if key[0] >= size)) for size in sizes]
        for keys in (list(bandwidth_trials), [key for key in bandwidth_trials if not key[1]])
    )
    return Roofline(
        flops, both, reading, _measure_launch_time(), bench.on_cpu and cores_had < MIN_CORE_FRACTION * threads
    )
