"""Kernels compiled with random schedules, against NumPy."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest
from scipy.signal import correlate
from tinygrad import Context, Device, Tensor, UOp
from tinygrad.engine import realize

from bench.tuning import mutations
from bench.tuning.register_tiles import Simd, rank_register_tiles
from minigpt.errors import UsageError
from minigpt.schedules import Operation, parse_schedule
from minigpt.tinygrad_adapter.schedule_table import ScheduleTable
from minigpt.tinygrad_adapter.scheduled_lowering import describe_loop_nest


def convolve(x, weight):
    padded = np.pad(x[0], ((0, 0), (1, 1), (1, 1)))
    return np.concatenate([correlate(padded, kernel, "valid") for kernel in weight])[None]


def multiply_prefix(x, y):
    length = UOp.variable("length", 1, 20).bind(7)
    return x[:, :length] @ y[:length]


# The shapes of the inputs, the function in tinygrad, and the function in NumPy.
KERNELS = {
    "linear": ([(12, 20), (13, 20)], lambda x, w: (x @ w.T).relu(), lambda x, w: np.maximum(x @ w.T, 0)),
    "convolution": ([(1, 3, 6, 10), (4, 3, 3, 3)], lambda x, w: x.conv2d(w, padding=1), convolve),
    "maximum": ([(6, 9, 11)], lambda x: (x - 9).max(1), lambda x: (x - 9).max(1)),
    "two reductions": ([(12, 8), (12, 6)], *[lambda x, y: x.sum(1) * y.max(1)] * 2),
    "nested": ([(10, 6, 4)], lambda x: x.sum(2).exp().sum(1), lambda x: np.exp(x.sum(2)).sum(1)),
    "transposed": ([(6, 20), (20, 6)], *[lambda x, y: x.T * y] * 2),
    "symbolic": ([(6, 20), (20, 10)], multiply_prefix, lambda x, y: x[:, :7] @ y[:7]),
}


@contextlib.contextmanager
def apply_schedules(schedules):
    with mock.patch.object(realize, "lower_and_compile", realize.lower_and_compile):
        yield ScheduleTable(schedules)


def find_kernel(compute):
    with apply_schedules({}) as table:
        compute()
    key, sink = list(table.seen_kernels.items())[-1]
    return key, describe_loop_nest(sink, Device.default.renderer)


def draw_schedules(nest, starts, count, *, is_gpu):
    rng = random.Random(0)
    schedules = list(starts)
    while len(schedules) < count:
        schedule = mutations.mutate_schedule(rng.choice(schedules), nest, rng, is_gpu=is_gpu)
        if schedule not in schedules and mutations.is_feasible(nest, schedule):
            schedules.append(schedule)
    return schedules


def prepare_kernel(name):
    shapes, function, reference = KERNELS[name]
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    tensors = [Tensor(array).realize() for array in arrays]
    return lambda: function(*tensors).numpy(), reference(*(array.astype(np.float64) for array in arrays))


@pytest.mark.parametrize("name", KERNELS)
def test_cpu_schedules_keep_the_result(name):
    compute, expected = prepare_kernel(name)
    key, nest = find_kernel(compute)
    # One tile for each vector axis, so that both kinds of vectorization and padding all occur.
    starts = [parse_schedule(f"vectorize {axis} 8") for axis in range(len(nest.sizes))]
    starts += rank_register_tiles(nest, Simd(8, 16))[:1]
    for schedule in draw_schedules(nest, starts, len(starts) + 4, is_gpu=False):
        with apply_schedules({key: schedule}) as table:
            np.testing.assert_allclose(compute(), expected, rtol=1e-4, atol=1e-5, err_msg=str(schedule))
        program = table._compile_cached(table.seen_kernels[key], "CPU")
        is_vectorized = any(transform.operation is Operation.VECTORIZE for transform in schedule)
        assert ("vectorize(enable)" in program.src[2].arg) == is_vectorized


def test_gpu_schedules_keep_the_result_on_the_emulator():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 16, 16)).astype(np.float16)
    applied = set()
    with Context(DEV="PYTHON::sm_80"):
        left, right = Tensor(x).realize(), Tensor(y).realize()

        def compute():
            return left.matmul(right, dtype="float").numpy()

        key, nest = find_kernel(compute)
        starts = map(parse_schedule, ["", "tensor_cores 0 1", "group 2 4", "grouptop 2 4, local 0 4"])
        for schedule in draw_schedules(nest, starts, 12, is_gpu=True):
            with contextlib.suppress(UsageError), apply_schedules({key: schedule}):
                np.testing.assert_allclose(compute(), x.astype(float) @ y, atol=2e-2, err_msg=str(schedule))
                applied |= {transform.operation for transform in schedule}
    assert applied >= {Operation.TENSOR_CORES, Operation.GROUP, Operation.GROUPTOP, Operation.LOCAL}


@pytest.mark.parametrize("text", ["upcast 0 5", "upcast 7 2", "unroll 0 2", "local 0 2", "upcast 2 2"])
def test_schedule_that_does_not_fit_names_the_kernel(text):
    compute, _ = prepare_kernel("linear")
    key, _ = find_kernel(compute)
    with (
        apply_schedules({key: parse_schedule(text)}),
        pytest.raises(UsageError, match=f"does not fit kernel {key[1]}"),
    ):
        compute()


def test_padding_is_refused_where_a_masked_lane_would_divide_by_zero():
    x = Tensor(np.arange(1, 16, dtype=np.int32).reshape(3, 5)).realize()

    def compute():
        return (100 // x).sum(0).numpy()

    key, _ = find_kernel(compute)
    with apply_schedules({key: parse_schedule("vectorize 0 8")}), pytest.raises(UsageError, match="by zero"):
        compute()


def test_loop_nest_of_a_linear_layer_has_its_sizes_and_strides():
    _, nest = find_kernel(prepare_kernel("linear")[0])
    assert (nest.sizes, nest.output_axis_count) == ((12, 13, 20), 2)
    assert sorted(nest.strides) == [(0, 20, 1), (20, 0, 1)]
