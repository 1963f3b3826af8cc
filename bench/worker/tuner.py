"""Compiles candidate schedules in parallel, then verifies and times them one at a time."""

import time
from collections.abc import Callable, Iterable, Sequence

from tinygrad import Device, UOp

from bench.schema.tuning import Candidate, CandidateResult, TunableKernel
from minigpt.schedules import parse_schedule
from minigpt.system import hardware
from minigpt.system.caching import compute_digest
from minigpt.tinygrad_adapter import kernel_trials
from minigpt.tinygrad_adapter.schedule_table import get_kernel_key
from minigpt.tinygrad_adapter.scheduled_lowering import describe_loop_nest


class Tuner:
    def __init__(self, step: Callable[[], object], sinks: Iterable[UOp]) -> None:
        self._renderer = Device.default.renderer
        self._process_count = hardware.count_usable_cores()
        self._pool = kernel_trials.create_compile_pool(self._process_count)
        self._trials = {get_kernel_key(x.sink): x for x in kernel_trials.capture_trials(step, sinks)}
        self._default_times: dict[str, float] = {}
        self._best_times: dict[str, float] = {}

    def list_kernels(self) -> list[TunableKernel]:
        return [
            TunableKernel(key, compute_digest(trial.source), describe_loop_nest(trial.sink, self._renderer))
            for key, trial in self._trials.items()
        ]

    def measure_candidates(self, candidates: Sequence[Candidate]) -> list[CandidateResult]:
        futures = [
            self._pool.submit(
                kernel_trials.compile_candidate,
                self._trials[candidate.key].sink,
                self._renderer,
                parse_schedule(candidate.schedule),
            )
            for candidate in candidates
        ]
        compiled = [
            future.result() for future in futures
        ]  # all of them, so that no compiler runs while timing
        return [
            self._measure_program(candidate.key, program, compile_s / self._process_count)
            for candidate, (program, compile_s) in zip(candidates, compiled, strict=True)
        ]

    def _measure_program(self, key: str, program: UOp | None, compile_s: float) -> CandidateResult:
        trial = self._trials[key]
        if key not in self._default_times:
            self._default_times[key] = self._best_times[key] = trial.measure_default()
        started = time.perf_counter()
        time_s = None if program is None else trial.measure_program(program, self._best_times[key])
        if time_s is not None:
            self._best_times[key] = min(self._best_times[key], time_s)
        return CandidateResult(time_s, self._default_times[key], compile_s + time.perf_counter() - started)
