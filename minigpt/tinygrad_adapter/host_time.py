"""Splits the host's time in a call of tinygrad code into its stages."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import tinygrad
from tinygrad import Tensor
from tinygrad.engine import jit, realize

# A shorter interval between two calls into tinygrad builds the graph, so it counts as tracing.
MIN_PYTHON_INTERVAL_S = 5e-4
_TINYGRAD_DIRECTORY = str(Path(tinygrad.__file__).parent)
_STAGES = [
    (Tensor, "linear_with_vars", "schedule"),
    (realize, "compile_linear", "compile"),
    (jit, "compile_linear", "compile"),
    (tinygrad.tensor, "run_linear", "execute"),
    (jit, "run_linear", "execute"),
]


@contextlib.contextmanager
def measure_stages() -> Iterator[dict[str, float]]:
    """Yield the seconds in `schedule`, `compile`, `execute` and `other`, each without its nested stages."""
    seconds: dict[str, float] = defaultdict(float)
    stages, last_time = ["other"], time.perf_counter()

    def charge_stage() -> None:
        nonlocal last_time
        now = time.perf_counter()
        seconds[stages[-1]] += now - last_time
        last_time = now

    def wrap_stage(function: Callable[..., Any], stage: str) -> Callable[..., Any]:
        def run_stage(*arguments: Any, **options: Any) -> Any:
            charge_stage()
            stages.append(stage)
            try:
                return function(*arguments, **options)
            finally:
                charge_stage()
                stages.pop()

        return run_stage

    with contextlib.ExitStack() as stack:
        for owner, name, stage in _STAGES:
            stack.enter_context(mock.patch.object(owner, name, wrap_stage(getattr(owner, name), stage)))
        last_time = time.perf_counter()
        yield seconds
        charge_stage()


def measure_python_time(step: Callable[[], Any], is_user_file: Callable[[str], bool]) -> tuple[Any, float]:
    """Return the value of `step`, and its seconds in the user's code and in other libraries that it calls."""
    total_s, interval_start = 0.0, 0.0
    in_user_code = False

    def switch_owner(is_user: bool) -> None:
        nonlocal total_s, interval_start, in_user_code
        now = time.perf_counter()
        if in_user_code and now - interval_start >= MIN_PYTHON_INTERVAL_S:
            total_s += now - interval_start
        in_user_code, interval_start = is_user, now

    def trace_return(frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            switch_owner(not in_user_code)
        return trace_return

    def trace_call(frame: FrameType, *_: Any) -> Any:
        file = frame.f_code.co_filename
        if not (file.startswith(_TINYGRAD_DIRECTORY) if in_user_code else is_user_file(file)):
            return None
        frame.f_trace_lines = False
        switch_owner(not in_user_code)
        return trace_return

    previous_tracer = sys.gettrace()
    sys.settrace(trace_call)
    try:
        returned = step()
    finally:
        sys.settrace(previous_tracer)
    return returned, total_s
