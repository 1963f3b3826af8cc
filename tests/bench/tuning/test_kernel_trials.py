"""A trial rejects a candidate whose outputs differ."""

from unittest import mock

import numpy as np
import pytest
from tinygrad import Device, Tensor
from tinygrad.engine import realize

from minigpt.runtime.transfer import read
from minigpt.schedules import parse_schedule
from minigpt.tinygrad_adapter.jit import CapturedStep
from minigpt.tinygrad_adapter.kernel_trials import capture_trials, compile_candidate
from minigpt.tinygrad_adapter.schedule_table import ScheduleTable


def capture_trial(function):
    with mock.patch.object(realize, "lower_and_compile", realize.lower_and_compile):
        table = ScheduleTable({})
        step = CapturedStep(lambda: function().realize())
        step()
    (trial,) = capture_trials(step, table.seen_kernels.values())
    trial.measure_default()
    return trial


def compile_kernel(function, schedule=""):
    return compile_candidate(capture_trial(function).sink, Device.default.renderer, parse_schedule(schedule))[
        0
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
def test_trial_accepts_a_reordered_sum_and_rejects_a_dropped_term(dtype):
    x = Tensor(np.random.default_rng(0).integers(1, 9, (8, 16)).astype(np.float32)).cast(dtype).realize()
    trial = capture_trial(lambda: x.sum(1))
    assert trial.measure_program(compile_kernel(lambda: x.sum(1), "vectorize 1 8"), best_s=1) > 0
    assert trial.measure_program(compile_kernel(lambda: x[:, 1:].sum(1)), best_s=1) is None


def test_trial_on_constant_inputs_still_rejects_wrong_indexing():
    x = Tensor(np.zeros((8, 8), np.float32)).realize()
    assert capture_trial(lambda: x.sum(1)).measure_program(compile_kernel(lambda: x.sum(0)), best_s=1) is None


def test_trial_rejects_a_kernel_that_leaves_outputs_unwritten():
    x = Tensor(np.arange(16, dtype=np.float32)).realize()
    assert capture_trial(lambda: x + 1).measure_program(compile_kernel(lambda: x[:8] + 1), best_s=1) is None


def test_trial_of_a_mutating_kernel_leaves_the_state_of_the_step_alone():
    x = Tensor(np.arange(16, dtype=np.float32)).realize()
    trial = capture_trial(lambda: x.assign(x + 1))
    program = compile_candidate(trial.sink, Device.default.renderer, parse_schedule("vectorize 0 8"))[0]
    assert all(trial.measure_program(program, best_s=1) for _ in range(2))
    np.testing.assert_array_equal(read(x), np.arange(16) + 2)  # the capture and one replay
