"""Each tuned CPU kernel and its gradient against NumPy in float64, on seeded odd shapes.

KERNEL_SEEDS=200 makes it a long sweep.
"""

import gc
import os
import time
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Context, GlobalCounters, Tensor, dtypes

from minigpt import quantization
from minigpt.config import AdamWConfig, Config
from minigpt.errors import UsageError
from minigpt.kernels.cpu import CpuOps, graph, matmul, quantized, target, thread_pool
from minigpt.reference.backward import _Backward, adamw
from minigpt.reference.forward import Forward
from minigpt.runtime.transfer import read, upload, write
from minigpt.tinygrad_adapter.jit import CapturedStep

from support.kernel_assembly import build_program, list_instructions

SEEDS = range(int(os.environ.get("KERNEL_SEEDS", 4)))
TILES = [target.AVX2, target.AVX512, target.NEON, target.SSE]  # clang builds any width on any CPU


class KernelTestCase:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype, self.tolerance = (np.float16, 3e-3) if seed % 3 == 1 else (np.float32, 3e-6)
        self.ops = CpuOps(target.Cpu(*TILES[seed % 4], threads=1 + seed % 3))
        self.is_large = seed % 2 == 0

    def draw_size(self, small, large):
        return int(self.rng.integers(small, large) if self.is_large else self.rng.integers(1, small))

    def draw_normal(self, *shape, spread=1.0):
        return (self.rng.standard_normal(shape) * spread).astype(self.dtype).astype(np.float64)

    def upload_array(self, array):
        return upload(array.astype(self.dtype if array.dtype.kind == "f" else np.int32))

    def check_op(self, op, inputs, expected, d, expected_gradients):
        tensors, d = [self.upload_array(array) for array in inputs], self.upload_array(d)

        @Context(TRAINING=1)
        def run_step():
            out = op(*tensors)
            return [out, *out.gradient(*tensors[: len(expected_gradients)], gradient=d.cast(out.dtype))]

        results = CapturedStep(run_step, self.ops.create_tracing_context)()
        for actual, expected_array in zip(results, [expected, *expected_gradients], strict=True):
            self.assert_close(read(actual), expected_array)

    def assert_close(self, actual, expected_array):
        assert actual.shape == expected_array.shape
        # The floor is for gradients that are exactly 0, as those of a norm over one element are.
        assert np.linalg.norm(actual - expected_array) <= self.tolerance * max(
            np.linalg.norm(expected_array), expected_array.size**0.5 / 4
        )


@pytest.fixture(params=SEEDS)
def trial(request):
    return KernelTestCase(request.param)


def create_reference(weights, heads=1, dim=1):
    config = Config(vocab=1, context=1, dim=dim, heads=heads, layers=1)
    backward = _Backward(config, weights)
    return Forward(config, weights, saved=backward.saved), backward


def test_linear(trial):
    rows, depth, columns = trial.draw_size(49, 300), trial.draw_size(40, 2300), trial.draw_size(40, 1200)
    x, residual, d = (
        trial.draw_normal(1, rows, depth),
        trial.draw_normal(1, rows, columns),
        trial.draw_normal(1, rows, columns),
    )
    weights = {
        "l.weight": trial.draw_normal(columns, depth, spread=depth**-0.5),
        "l.bias": trial.draw_normal(columns),
    }
    forward, backward = create_reference(weights)
    y = forward.gelu("g", forward.linear("l", x)) + residual
    d_x = backward.linear("l", backward.gelu("g", d))
    trial.check_op(
        lambda x, weight, bias, residual: trial.ops.linear(x, weight, bias, True, residual),
        [x, *weights.values(), residual],
        y,
        d,
        [d_x, backward.gradients["l.weight"], backward.gradients["l.bias"], d],
    )


def test_layernorm(trial):
    shape = 2, trial.draw_size(9, 200), 2 + trial.draw_size(20, 300)
    x, d = trial.draw_normal(*shape), trial.draw_normal(*shape)
    weights = {"n.weight": trial.draw_normal(shape[-1]), "n.bias": trial.draw_normal(shape[-1])}
    forward, backward = create_reference(weights)
    y, d_x = forward.layernorm("n", x), backward.layernorm("n", d)
    trial.check_op(trial.ops.layernorm, [x, *weights.values()], y, d, [d_x, *backward.gradients.values()])


def test_attention(trial):
    batch, heads, seq, head_dim = 2, trial.draw_size(3, 4), trial.draw_size(66, 270), trial.draw_size(20, 90)
    qkv, d = (
        trial.draw_normal(batch, seq, 3 * heads * head_dim),
        trial.draw_normal(batch, seq, heads * head_dim),
    )
    forward, backward = create_reference({}, heads, heads * head_dim)
    y = forward.attention("a", qkv)
    trial.check_op(lambda qkv: trial.ops.attention(qkv, heads), [qkv], y, d, [backward.attention("a", d)])


def test_cached_attention_in_pieces_equals_attention(trial):
    heads, head_dim, piece = trial.draw_size(3, 4), trial.draw_size(20, 90), 1 + trial.draw_size(20, 90)
    seq = 2 * piece + 3
    qkv = trial.draw_normal(2, seq, 3 * heads * head_dim)
    cache, position = (
        trial.upload_array(np.full((2, 2, heads, seq, head_dim), np.nan)),
        upload(np.zeros(1, np.int32)),
    )
    outs, start = [], 0
    for length in (piece, 1, piece, 1, 1):
        write(position, np.array([start]))
        out = trial.ops.cached_attention(trial.upload_array(qkv[:, start : start + length]), cache, position)
        outs.append(out.numpy())
        start += length
    trial.assert_close(
        np.concatenate(outs, 1), create_reference({}, heads, heads * head_dim)[0].attention("a", qkv)
    )


def test_decoding_with_grouped_queries_equals_attention_on_repeated_heads(trial):
    kv_heads, group_size, head_dim = trial.draw_size(2, 3), 1 + trial.draw_size(3, 7), trial.draw_size(20, 90)
    heads, prompt_length = kv_heads * group_size, trial.draw_size(20, 200)
    lengths = (1, 1, prompt_length, 1, 1)  # the first two leave splits empty
    parts = trial.draw_normal(2, sum(lengths), heads + 2 * kv_heads, head_dim)
    repeated = np.concatenate([parts[:, :, :heads], parts[:, :, heads:].repeat(group_size, 2)], 2)
    cache = trial.upload_array(np.full((2, 2, kv_heads, sum(lengths), head_dim), np.nan))
    outs, start = [], 0
    for length in lengths:
        qkv = trial.upload_array(parts[:, start : start + length].reshape(2, length, -1))
        outs.append(trial.ops.cached_attention(qkv, cache, upload(np.array([start], np.int32))).numpy())
        start += length
    reference = create_reference({}, heads, heads * head_dim)[0]
    trial.assert_close(np.concatenate(outs, 1), reference.attention("a", repeated.reshape(2, start, -1)))


def test_cross_entropy(trial):
    rows, vocab = trial.draw_size(9, 60), trial.draw_size(20, 3000)
    logits, d = trial.draw_normal(1, rows, vocab, spread=4), trial.draw_normal(1, rows)
    targets = trial.rng.integers(0, vocab, (1, rows))
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    is_target = np.arange(vocab) == targets[..., None]
    losses = -np.log(probabilities[is_target])[None]
    trial.check_op(
        trial.ops.token_losses, [logits, targets], losses, d, [(probabilities - is_target) * d[..., None]]
    )


def test_embedding(trial):
    seq, vocab, dim = trial.draw_size(9, 60), trial.draw_size(9, 500), trial.draw_size(20, 200)
    ids, d = trial.rng.integers(0, vocab, (3, seq)), trial.draw_normal(3, seq, dim)
    tokens, positions = trial.draw_normal(vocab, dim), trial.draw_normal(seq + 2, dim)
    trial.check_op(
        lambda tokens, positions, ids: trial.ops.embed(ids, tokens, positions, 0),
        [tokens, positions, ids],
        tokens[ids] + positions[:seq],
        d,
        [np.einsum("bsv,bsd->vd", np.eye(vocab)[ids], d), np.pad(d.sum(0), ((0, 2), (0, 0)))],
    )


def test_adamw_and_norm(trial):
    trial.dtype, trial.tolerance = np.float32, 1e-6
    shape = (trial.draw_size(9, 200), trial.draw_size(9, 300))[: 1 + trial.is_large]
    state = [trial.draw_normal(*shape) for _ in range(3)] + [np.abs(trial.draw_normal(*shape))]
    tensors, adam = [trial.upload_array(array) for array in state], AdamWConfig()
    assert trial.ops.squared_norms(tensors[:2]).numpy().sum() == pytest.approx(
        np.square(state[:2]).sum(), 1e-5
    )
    factors = trial.upload_array(np.array([0.1, 0.5, 1 / (1 - adam.beta1**3), 1 / (1 - adam.beta2**3)]))
    Tensor.realize(*trial.ops.adamw(adam, *tensors, factors))
    adamw(adam, 0.1, 3, state[0], 0.5 * state[1], *state[2:])
    for tensor, expected_array in zip(tensors, state, strict=True):
        trial.assert_close(read(tensor), expected_array)


def test_pick_takes_the_first_largest(trial):
    logits = trial.draw_normal(3, 1, trial.draw_size(20, 3000)).round().astype(np.float32)  # with many ties
    last, picked, position = (upload(np.ones(shape, np.int32)) for shape in ((3, 1), (3, 4), 1))
    Tensor.realize(*trial.ops.pick(upload(logits), last, picked, position))
    assert (read(last) == logits.argmax(-1)).all()
    assert (read(picked) == np.where(np.arange(4) == 1, logits.argmax(-1), 1)).all()
    assert read(position) == 2


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nonfinite_logit_propagates_to_loss(bad):
    logits = np.zeros((1, 2, 19), np.float32)
    logits[0, 0, 5] = bad
    losses = CpuOps().token_losses(upload(logits), upload(np.zeros((1, 2), np.int32))).numpy()
    assert np.isfinite(losses).tolist() == [[False, True]]


def build_kernel_chain(threads):
    """Kernels that each need all of the one before, so that a task run too early shows."""
    ops, rng = CpuOps(target.Cpu(*target.AVX2, threads)), np.random.default_rng(0)
    x, weight = (upload(rng.standard_normal(shape, np.float32) / 11) for shape in ((1, 130, 120), (120, 120)))

    def run_step():
        y = x
        for _ in range(8):
            y = ops.linear(y, weight, None, residual=y)
        return y

    return x, CapturedStep(run_step, ops.create_tracing_context)


def test_result_is_bitwise_independent_of_thread_count():
    (x, single_threaded), (same_x, oversubscribed) = (
        build_kernel_chain(1),
        build_kernel_chain(3 * os.cpu_count()),
    )
    for seed in range(100):
        values = np.random.default_rng(seed).standard_normal(x.shape)
        write(x, values)
        write(same_x, values)
        assert (read(single_threaded()) == read(oversubscribed())).all()
    assert len(oversubscribed.launches) == 1


def test_idle_worker_threads_block():
    """Each worker increments the pool's counter just before it blocks on the pipe."""
    pool = thread_pool.ThreadPool(3)
    deadline = time.monotonic() + 60
    while pool._shared[thread_pool._ASLEEP] < 2:
        assert time.monotonic() < deadline, "a worker thread is still spinning"
        time.sleep(0.01)
    time.sleep(0.05)
    assert pool._shared[thread_pool._ASLEEP] == 2  # a worker that did not block would count again


def test_kernel_exceeding_stack_limit_is_rejected():
    with pytest.raises(UsageError, match="stack"):
        CpuOps().attention(Tensor.empty(1, 2, 3 * 8192), heads=1)


def test_training_a_large_tied_table_needs_no_more_memory_than_fused(tiny_case, verify_case):
    case = replace(tiny_case, workload="train", config=replace(tiny_case.config, vocab=4096, dim=64))
    peaks = []
    for kernels in ("tuned", "fused"):
        gc.collect()
        other_tests_mb = GlobalCounters.mem_used_per_device["CPU"] / 1e6
        peaks.append(verify_case(replace(case, kernels=kernels))["peak_mb"] - other_tests_mb)
    table_mb = 4096 * 64 * 4 / 1e6
    assert peaks[0] < peaks[1] + 0.1 * table_mb


def test_quantized_linear(trial):
    rows, depth = trial.draw_size(3, 300), 32 * trial.draw_size(4, 40)
    columns = 32 + trial.draw_size(40, 400)
    x, residual, d = (trial.draw_normal(1, rows, width) for width in (depth, columns, columns))
    matrix = quantization.round_matrix(trial.draw_normal(columns, depth, spread=depth**-0.5))
    forward, backward = create_reference({"l.weight": matrix.astype(np.float64)})
    y = forward.gelu("g", forward.linear("l", x)) + residual
    weight = trial.ops.upload_quantized(*quantization.quantize_matrix(matrix))
    np.testing.assert_array_equal(read(trial.ops.dequantize(weight).realize()), matrix)
    trial.tolerance = max(trial.tolerance, 1e-4)  # activations are rounded to 16 bits
    trial.check_op(
        lambda x, residual: trial.ops.quantized_linear(x, weight, None, True, residual),
        [x, residual],
        y,
        d,
        [backward.linear("l", backward.gelu("g", d)), d],
    )


def test_quantized_linear_propagates_nan_and_infinity_only_to_their_rows():
    ops = CpuOps()
    x = np.ones((4, 64), np.float32)
    x[0, 5], x[1, 60], x[2] = np.nan, np.inf, 0
    weight = ops.upload_quantized(*quantization.quantize_matrix(np.full((32, 64), 127.0)))
    y = read(ops.quantized_linear(upload(x), weight, None, False, None).realize())
    np.testing.assert_allclose(y[:, 0], [np.nan, np.nan, 0, 127 * 64], rtol=1e-6)


def build_linear(cpu, rows, width, dtype=dtypes.float):
    x, weight = ((rows, width), dtype), ((width, width), dtype)
    return build_program(cpu, matmul.linear, x, None, x, weight, None, None, gelu=False)


@pytest.mark.parametrize(
    ("features", "expected"), [({"avx512_bf16"}, True), ({"avx512_bf16", "amx_bf16"}, False)]
)
def test_bf16_matmul_compiles_to_the_x86_dot_product_where_it_is_faster(features, expected):
    program = build_linear(target.Cpu(*target.AVX512, features=frozenset(features)), 96, 256, dtypes.bfloat16)
    instructions = list_instructions(program, "--target=x86_64-none-unknown-elf", "-march=znver4")
    assert ("vdpbf16ps" in instructions) == expected


@pytest.mark.parametrize(
    ("tile", "features", "flags", "instruction"),
    [
        (target.AVX512, {"avx512bw"}, ["--target=x86_64-none-unknown-elf", "-march=znver4"], "vpdpwssd"),
        (target.NEON, set(), ["--target=arm64-none-unknown-elf"], "smlal"),
    ],
    ids=["vnni", "neon"],
)
def test_quantized_linear_compiles_to_integer_multiply_adds(tile, features, flags, instruction):
    cpu = target.Cpu(*tile, features=frozenset(features))
    x, width = ((55, 256), dtypes.float), cpu.lanes * cpu.vectors
    matrix = ((256 // width, 128, width, 2), dtypes.int8), ((256 // width, 8, width), dtypes.half)
    program = build_program(cpu, quantized.quantized_linear, x, None, x, *matrix, None, None, gelu=False)
    assert list_instructions(program, *flags).count(instruction) >= (cpu.rows - 1) * cpu.vectors


def test_thread_count_grows_with_the_step_and_not_with_surplus_cores():
    def select_count(rows, width, cores):
        return graph.select_thread_count([build_linear(target.Cpu(*target.AVX2, cores), rows, width)], cores)

    assert select_count(1, 32, 64) == 1
    assert 1 < select_count(1, 256, 64) == select_count(1, 256, 16) < 16
    assert select_count(1024, 1024, 48) == 48


def test_heterogeneous_cores_finish_a_matmul_close_together():
    """Eight cores and sixteen of a third of their speed claim equal tasks as they become free."""

    def compute_efficiency(is_heterogeneous, rows, width):
        cpu = target.Cpu(*target.AVX2, threads=24, is_heterogeneous=is_heterogeneous)
        task_count = build_linear(cpu, rows, width).arg.global_size[0]
        durations, finish_times = np.repeat([1, 3], [8, 16]), np.zeros(24)
        for _ in range(task_count):
            core = finish_times.argmin()
            finish_times[core] += durations[core]
        return task_count / (1 / durations).sum() / finish_times.max()

    shapes = [(256, 256), (512, 128), (256, 768), (1024, 256), (1024, 768)]
    equal_split, finer_split = ([compute_efficiency(x, *shape) for shape in shapes] for x in (False, True))
    assert min(finer_split) >= 0.75 > min(equal_split)
