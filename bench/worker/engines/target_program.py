"""Loads and calls a user's target, and reports its errors at the user's file and line."""

import contextlib
import functools
import importlib.util
import inspect
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tinygrad import Tensor
from tinygrad.nn.state import get_parameters

from bench.schema.case import Case
from bench.workloads import user_target
from minigpt.errors import UsageError
from minigpt.tinygrad_adapter import host_time
from minigpt.tinygrad_adapter.launches import is_empty_capture_error
from minigpt.tinygrad_adapter.module_paths import ModulePaths

SEED = 0
PYTHON_TIME_SAMPLE_COUNT = 3


class TargetProgram:
    """One instance of a target. Each starts from the same seed, and so from the same state."""

    def __init__(self, case: Case) -> None:
        self.file, name = user_target.split_target(case.target)
        self.source_location = self.file
        with self.report_at_user_location(), _seed_generators(), _forbid_fork():
            if case.is_test:
                from bench.worker.pytest_step import load_test_step

                returned = load_test_step(case.target)
            else:
                function = getattr(self._import_module(), name)
                self.source_location = self._locate_definition(function)
                returned = function(**user_target.get_target_arguments(case))
        functions = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, tuple)
        if not all(map(callable, functions)):
            raise UsageError(
                f"{self.source_location}: {name} must return the step to measure, a function of no "
                f"arguments, or the pair (step, create_inputs); it returned {type(returned).__name__}"
            )
        self.step: Callable[..., Any] = functions[0]
        self._create_inputs: Callable[[], Any] = functions[1]
        self.source_location = self._locate_definition(self.step)

    def create_inputs(self) -> tuple[Any, ...]:
        """Return the arguments of the next step. Each Tensor gets a buffer, which the JIT requires."""
        inputs = self._create_inputs()
        return tuple(
            value.contiguous() if isinstance(value, Tensor) else value
            for value in (inputs if isinstance(inputs, tuple) else (inputs,))
        )

    def call_step(self, *inputs: Any) -> list[Tensor]:
        return self._realize_outputs(self.step(*inputs))

    def measure_python_time(self) -> float:
        """Return the minimum of several eager steps, since a pause of the process inflates only one."""
        samples: list[float] = []
        while len(samples) < PYTHON_TIME_SAMPLE_COUNT and all(samples):
            # The inputs are created outside the measurement, since a timed step creates them too.
            step = functools.partial(self.step, *self.create_inputs())
            returned, seconds = host_time.measure_python_time(step, user_target.is_user_file)
            self._realize_outputs(returned)
            samples.append(seconds)
        return min(samples)

    def _realize_outputs(self, returned: Any) -> list[Tensor]:
        outputs = [returned] if isinstance(returned, Tensor) else get_parameters(returned)
        if returned is not None and not outputs:
            raise UsageError(
                f"{self.source_location}: the step must return a Tensor or several, "
                f"not {type(returned).__name__}"
            )
        if outputs:
            Tensor.realize(*outputs)
        return outputs

    def run_step(self) -> list[Tensor]:
        return self.call_step(*self.create_inputs())

    def find_paths(self) -> ModulePaths:
        return ModulePaths(self.step, user_target.is_user_file)

    @contextlib.contextmanager
    def hide_user_modules(self) -> Iterator[None]:
        """Make the modules beside the target import anew, so that another instance shares no state."""
        modules = {
            name: module
            for name, module in list(sys.modules.items())
            if (file := getattr(module, "__dict__", {}).get("__file__"))
            and self._format_user_location(file, 0)
        }
        for name in modules:
            del sys.modules[name]
        try:
            yield
        finally:
            sys.modules.update(modules)

    def _import_module(self) -> Any:
        path = Path(self.file).absolute()
        sys.path.insert(0, str(path.parent))  # as `python FILE` does, for the modules beside it
        sys.argv = [self.file]
        sys.dont_write_bytecode = True  # bytecode goes stale when a file is edited twice in a second
        spec = importlib.util.spec_from_file_location("_target", path)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _locate_definition(self, function: Any) -> str:
        code = getattr(inspect.unwrap(getattr(function, "fxn", function)), "__code__", None)
        return (
            code and self._format_user_location(code.co_filename, code.co_firstlineno)
        ) or self.source_location

    def _format_user_location(self, file: str, line: int | None) -> str:
        """Return FILE:LINE for the user's own code, or "" for a library's."""
        target_directory, path = Path(self.file).absolute().parent, Path(file)
        if not path.is_relative_to(target_directory) or not user_target.is_user_file(file):
            return ""
        return f"{Path(self.file).parent / path.relative_to(target_directory)}:{line}"

    @contextlib.contextmanager
    def report_at_user_location(self) -> Iterator[None]:
        """Re-raise any error as a UsageError that names the user's file and line."""
        try:
            yield
        except (Exception, SystemExit) as error:
            locations = [
                self._format_user_location(frame.filename, frame.lineno)
                for frame in traceback.extract_tb(error.__traceback__)
            ]
            location = next(filter(None, reversed(locations)), "")
            if isinstance(error, UsageError) and not location:
                raise
            if is_empty_capture_error(error):
                raise self.create_no_kernel_error() from error
            message = str(error).strip().partition("\n")[0][:300]
            raise UsageError(
                f"{location or self.source_location}: {type(error).__name__}: {message}"
            ) from error

    def create_no_kernel_error(self) -> UsageError:
        return UsageError(
            f"{self.source_location}: the step runs no kernel; it must compute its Tensors anew on each call"
        )


@contextlib.contextmanager
def _seed_generators() -> Iterator[None]:
    """Seed tinygrad, `random` and NumPy, including each `default_rng()` that is created inside."""
    Tensor.manual_seed(SEED)
    random.seed(SEED)
    np.random.seed(SEED)
    with mock.patch("numpy.random.bit_generator.randbits", random.Random(SEED).getrandbits):
        yield


@contextlib.contextmanager
def _forbid_fork() -> Iterator[None]:
    """Fail a fork in the user's code, whose child would also reply to requests. Libraries may fork."""
    fork, worker_pid = os.fork, os.getpid()

    def fork_unless_user() -> int:
        if user_target.is_user_file(sys._getframe(1).f_code.co_filename):
            raise RuntimeError("the set-up calls os.fork(), which would duplicate the worker process")
        return fork()

    try:
        with mock.patch.object(os, "fork", fork_unless_user):
            yield
    finally:
        if os.getpid() != worker_pid:
            os._exit(1)
