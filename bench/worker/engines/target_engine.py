"""A user's own tinygrad step, given by `--target`."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tinygrad import Context, GlobalCounters, Tensor, UOp

from bench.schema.case import Case
from bench.schema.profile import HostTimes
from bench.worker.engines import TargetRun
from bench.worker.engines.target_program import TargetProgram
from bench.worker.engines.tinygrad_engine import collect_jit_metrics
from minigpt.errors import UsageError
from minigpt.runtime.transfer import synchronize
from minigpt.tinygrad_adapter import host_time, kernel_cache, module_paths, user_step
from minigpt.tinygrad_adapter.compatibility import get_stock_thread_count
from minigpt.tinygrad_adapter.jit import flatten_graph_launch
from minigpt.tinygrad_adapter.launches import is_kernel_launch, overwrites_inputs, uses_narrow_floats
from minigpt.tinygrad_adapter.process_state import prepare_for_timing
from minigpt.tinygrad_adapter.rng import preserve_random_state
from minigpt.tinygrad_adapter.scheduler import unfused
from minigpt.weights import Weights

# The user's own call is timed if its TinyJits execute this fraction of its operations.
MIN_JIT_OP_FRACTION = 0.9


class Engine:
    def __init__(self, case: Case, weights: Weights) -> None:
        kernel_cache.install_cache()
        self.case = case
        self.host_times = HostTimes()
        self.outputs: list[Tensor] = []
        self._tracing: user_step.ContextFactory = (
            unfused if case.kernels == "unfused" else contextlib.nullcontext
        )
        self._launches: list[UOp] = []
        self._frozen_python_s = 0.0

    def set_up(self) -> TargetRun:
        with host_time.measure_stages() as seconds:
            with user_step.observe_jits(self._tracing):
                self.program = TargetProgram(self.case)
            self._replay = user_step.BindingJit(self._call_without_jit)
            with self.program.report_at_user_location():
                run = _record_run(self.program, [self._run_first_step, self._trace_step, self._trace_step])
        module_paths.activate_paths(module_paths.ModulePaths())
        self.host_times.compile_s = seconds["compile"]
        if (calls := self._get_calls()) and not any(map(is_kernel_launch, calls)):
            raise self.program.create_no_kernel_error()
        return run

    def run_reference(self) -> TargetRun:
        with (
            preserve_random_state(),
            user_step.allow_redefined_settings(),
            self.program.hide_user_modules(),
            Context(JIT=0, BEAM=0),
        ):
            with user_step.collect_infinite_constants() as constants:
                try:
                    program = TargetProgram(self.case)
                except UsageError as error:
                    raise UsageError(f"{error} (in the second set-up, which verification needs)") from error
                with program.report_at_user_location():
                    run = _record_run(program, [program.run_step] * 3)
            run.has_positive_infinity |= np.inf in constants
            with program.report_at_user_location():
                self._measure_eager_call(program)
        del program
        prepare_for_timing(self.run_step)  # compiling the reference may have restarted the compile workers
        return run

    def add_python_time(self) -> None:
        if self._replay.captured:
            with self.program.report_at_user_location(), Context(JIT=0, BEAM=0):
                python_s = self.program.measure_python_time()
            self.host_times.python_s = self._frozen_python_s = python_s

    def run_step(self) -> None:
        try:
            if self.host_times.has_own_jit:
                self.outputs = self.program.run_step()
            else:
                self.outputs = self._replay.run_step(*self.program.create_inputs())
            synchronize()
        except (Exception, SystemExit):
            with self.program.report_at_user_location():
                raise
        if self._frozen_python_s:  # a busy wait, since `sleep` overshoots
            deadline = time.perf_counter() + self._frozen_python_s
            while time.perf_counter() < deadline:
                pass

    def get_output(self) -> list[np.ndarray]:
        return list(map(user_step.read_output, self.outputs))

    @property
    def has_state(self) -> bool:
        """Whether the step overwrites a buffer whose earlier contents it reads."""
        return overwrites_inputs(self._get_calls())

    @property
    def dtype(self) -> str:
        """The narrowest floats that the step stores."""
        return "fp16" if any(map(uses_narrow_floats, self._get_calls())) else "fp32"

    def collect_metrics(self, step: Callable[[], object]) -> dict[str, Any]:
        return {"threads": get_stock_thread_count()} | collect_jit_metrics(self._launches)

    def _get_calls(self) -> list[UOp]:
        return [call for launch in self._launches for call in flatten_graph_launch(launch)]

    def _call_without_jit(self, *inputs: Any) -> list[Tensor]:
        with Context(JIT=0):  # TinyJit cannot be nested
            return self.program.call_step(*inputs)

    def _run_first_step(self) -> list[Tensor]:
        """Run the step eagerly, which realizes what the set-up left lazy, and detect its own TinyJit."""
        module_paths.activate_paths(self.program.find_paths())
        inputs = self.program.create_inputs()
        if tensors := [value for value in inputs if isinstance(value, Tensor)]:
            with Context(BEAM=0):
                Tensor.realize(*tensors)
        initial_op_count = GlobalCounters.global_ops
        with user_step.observe_jits(self._tracing) as usage, Context(BEAM=0):
            outputs = self.program.call_step(*inputs)
        op_count = GlobalCounters.global_ops - initial_op_count
        self.host_times.has_own_jit = bool(usage.jits) and usage.op_count >= MIN_JIT_OP_FRACTION * op_count
        module_paths.activate_paths(self.program.find_paths())  # the step may have created layers
        return outputs

    def _trace_step(self) -> list[Tensor]:
        with user_step.observe_jits(self._tracing) as usage:
            self.run_step()
        if self.host_times.has_own_jit:
            self._launches = usage.launches
        elif self._replay.captured:
            self._launches = list(self._replay.captured.linear.src)
        return self.outputs

    def _measure_eager_call(self, program: TargetProgram) -> None:
        """Fill in `host_times` from further eager steps of `program`, whose kernels are compiled."""
        gc.collect()
        times = self.host_times
        with host_time.measure_stages() as seconds:
            program.run_step()
            started = time.perf_counter()
            synchronize()
            wait_s = time.perf_counter() - started
        times.eager_s, times.schedule_s = sum(seconds.values()), seconds["schedule"]
        if not self._replay.captured:
            times.python_s = program.measure_python_time()
        times.trace_s = max(0.0, seconds["other"] - wait_s - times.python_s)


def _record_run(program: TargetProgram, steps: list[Callable[[], list[Tensor]]]) -> TargetRun:
    """Run `steps`, and record the outputs of each and the state change of the second."""
    run = TargetRun([list(map(user_step.read_output, steps[0]()))])
    previous_state = dict(_read_state(program))
    run.has_positive_infinity = any(np.isposinf(array).any() for array in previous_state.values())
    run.outputs.append(list(map(user_step.read_output, steps[1]())))
    for path, array in _read_state(program):
        previous = previous_state.pop(path, None)
        if previous is not None and previous.shape == array.shape:
            run.state_paths.add(path)
            if not np.array_equal(previous, array, equal_nan=True):
                with np.errstate(invalid="ignore"):
                    change = np.where(array == previous, 0, array.astype(np.float64) - previous)
                run.state_changes[path] = change.astype(np.float32)
    run.outputs += [list(map(user_step.read_output, step())) for step in steps[2:]]
    return run


def _read_state(program: TargetProgram) -> Iterator[tuple[str, np.ndarray]]:
    for path, tensor in program.find_paths().tensors.items():
        if (array := user_step.read_storage(tensor)) is not None:
            yield path, array
