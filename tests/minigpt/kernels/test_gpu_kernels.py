"""The GPU kernels against NumPy in float64: the CPU kernels' property tests, and whole models.

They run on the simulator in their CUDA and Metal forms, and on tinygrad's emulator in their portable form.
With MINIGPT_CARD=cuda or metal they run on that device instead. KERNEL_SEEDS=200 makes it a long sweep.
"""

import contextlib
import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import test_cpu_kernels as properties
from tinygrad import Context, Tensor

from bench.schema.case import Case
from minigpt import quantization
from minigpt.config import Config
from minigpt.decoder import Decoder
from minigpt.kernels.gpu import GpuOps
from minigpt.kernels.gpu.target import CUDA, METAL, Gpu, Tiling
from minigpt.model import GPT
from minigpt.runtime.transfer import read, upload
from minigpt.weights import initial

from support.gpu_simulator import EmulatedOps
from support.llama_options import LLAMA_OPTIONS

GPU_DEVICE = os.environ.get("MINIGPT_CARD", "")
SEEDS = range(int(os.environ.get("KERNEL_SEEDS", 8 if GPU_DEVICE else 2)))
ONE_WARP = (Tiling(16, 16, 16, 1, 1),)
PORTABLE = {
    "portable": True,
    "threads": 32,
    "fp16_tilings": ONE_WARP,
    "fp32_tilings": ONE_WARP,
    "attention_tiles": ((16, 16),),
}
FORMS = [GPU_DEVICE] if GPU_DEVICE else ["cuda", "metal"]


@contextlib.contextmanager
def running(form, **changes):
    if GPU_DEVICE:
        with Context(DEV={"cuda": "CUDA", "metal": "METAL"}[GPU_DEVICE]):
            gpu = Gpu.detect()
            assert gpu, "the tuned kernels need sm_80 or Apple7"
            yield GpuOps(replace(gpu, **changes))
    else:
        with EmulatedOps(replace({"cuda": CUDA, "metal": METAL}[form], **changes)).running() as ops:
            yield ops


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


class KernelTestCase(properties.KernelTestCase):
    def __init__(self, ops, seed, fp16):
        super().__init__(seed)
        self.ops, self.is_large = ops, seed % 4 < 2
        self.dtype, self.tolerance = (np.float16, 3e-3) if fp16 else (np.float32, 3e-6)

    def draw_size(self, small, large):
        """Half of them are whole vectors, which take the fast paths."""
        size = super().draw_size(small, min(large, 10 * small))
        return size // 8 * 8 if size > 8 and self.rng.random() < 0.5 else size


@pytest.fixture(params=SEEDS)
def trial(request, form):
    seed = request.param
    with running(form, **({"busy_blocks": 2} if seed % 3 == 0 else {})) as ops:  # brings in the large tiles
        yield KernelTestCase(ops, seed, fp16=seed % 2 == 0)


test_linear = properties.test_linear
test_layernorm = properties.test_layernorm
test_attention = properties.test_attention
test_cached_attention = properties.test_cached_attention_in_pieces_equals_attention
test_cross_entropy = properties.test_cross_entropy
test_embedding = properties.test_embedding
test_adamw_and_norm = properties.test_adamw_and_norm
test_pick = properties.test_pick_takes_the_first_largest


@pytest.mark.parametrize("fp16", [True, False])
@pytest.mark.parametrize("rows", [40, 136])
def test_logits_of_an_odd_vocabulary_in_the_larger_tiles(form, rows, fp16):
    with running(form, busy_blocks=1) as ops:
        trial = KernelTestCase(ops, rows, fp16)
        x, weight, d = (
            trial.draw_normal(1, rows, 136),
            trial.draw_normal(131, 136),
            trial.draw_normal(1, rows, 131),
        )
        trial.check_op(ops.logits, [x, weight], x @ weight.T, d, [d @ weight, d[0].T @ x[0]])


def test_a_few_rows_through_a_norm_and_a_linear_layer(trial):
    rows, depth, columns = (
        int(trial.rng.integers(1, 9)),
        2 + trial.draw_size(400, 4000),
        trial.draw_size(40, 400),
    )
    x, residual = trial.draw_normal(rows, 1, depth) + 1, trial.draw_normal(rows, 1, columns)
    x = x.astype(trial.dtype).astype(np.float64)
    weights = {"n.weight": trial.draw_normal(depth), "n.bias": trial.draw_normal(depth)}
    weights |= {
        "l.weight": trial.draw_normal(columns, depth, spread=depth**-0.5),
        "l.bias": trial.draw_normal(columns),
    }
    gain, shift, weight, bias = map(trial.upload_array, weights.values())
    normalised = trial.ops.layernorm(trial.upload_array(x), gain, shift)
    actual = trial.ops.linear(normalised, weight, bias, True, trial.upload_array(residual))
    forward, _ = properties.create_reference(weights)
    trial.assert_close(
        actual.numpy(), forward.gelu("g", forward.linear("l", forward.layernorm("n", x))) + residual
    )


def test_quantized_matvec(trial):
    rows, depth = int(trial.rng.integers(1, 9)), 32 * trial.draw_size(20, 150)
    x = trial.draw_normal(rows, 1, depth)
    matrix = quantization.round_matrix(trial.draw_normal(trial.draw_size(40, 400), depth))
    weight = trial.ops.upload_quantized(*quantization.quantize_matrix(matrix))
    actual = trial.ops.quantized_linear(trial.upload_array(x), weight, None, False, None)
    trial.assert_close(actual.numpy(), x @ matrix.T)
    assert not trial.ops.fallbacks


def test_quantized_decode_leaves_only_the_embedding_to_stock_kernels(form, verify_case):
    config = Config(vocab=37, context=4, dim=64, heads=2, layers=1, bias=True)
    case = Case("decode", config=config, batch=1, seq=4, kernels="tuned", dtype="fp16", quantize="int8")
    with running(form) as ops, mock.patch("minigpt.ops.for_kernels", lambda _: ops):
        reply = verify_case(case)
    assert (reply["status"], reply["fallbacks"]) == ("ok", ["quantized_embed"])


@pytest.mark.parametrize("position", [0, 1, 128, 700, 1099])
def test_a_long_context_is_split_and_merged(form, position):
    with running(form) as ops:
        trial = KernelTestCase(ops, position, fp16=True)
        qkv = trial.draw_normal(1, position + 1, 3 * 2 * 64)
        known = np.full((2, 1, 2, 1100, 64), np.nan)
        known[..., : position + 1, :] = qkv.reshape(1, -1, 3, 2, 64).transpose(2, 0, 3, 1, 4)[1:]
        cache = trial.upload_array(np.where(np.arange(1100)[:, None] < position, known, np.nan))
        actual = ops.cached_attention(
            trial.upload_array(qkv[:, -1:]), cache, trial.upload_array(np.array([position]))
        )
        trial.assert_close(
            actual.numpy(), properties.create_reference({}, 2, 128)[0].attention("a", qkv)[:, -1:]
        )
        np.testing.assert_array_equal(read(cache), known)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_overflow_reaches_the_loss_and_picks_a_real_token(form, bad):
    logits = np.zeros((2, 1, 19), np.float32)
    logits[0, 0, 5:] = bad
    with running(form) as ops:
        last, picked, position = (upload(np.zeros(shape, np.int32)) for shape in ((2, 1), (2, 4), 1))
        assert np.isfinite(ops.token_losses(upload(logits), last).numpy()).tolist() == [[False], [True]]
        Tensor.realize(*ops.pick(upload(logits), last, picked, position))
        assert set(read(last).ravel()) <= set(range(19))


def test_a_head_too_wide_for_the_tiles_runs_on_stock_kernels_and_says_so(form):
    with running(form) as ops:
        trial = KernelTestCase(ops, 0, fp16=False)
        qkv = trial.draw_normal(1, 3, 3 * 130)
        expected = properties.create_reference({}, 1, 130)[0].attention("a", qkv)
        trial.assert_close(ops.attention(trial.upload_array(qkv), 1).numpy(), expected)
        assert ops.fallbacks == {"attention"}


@pytest.fixture
def model_reply(verify_case):
    def verify_on_gpu(form, case, **changes):
        with running(form, **changes) as ops, mock.patch("minigpt.ops.for_kernels", lambda _: ops):
            reply = verify_case(replace(case, kernels="tuned"))
        assert reply["status"] == "ok", reply
        assert not reply["fallbacks"]
        return reply

    return verify_on_gpu


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("workload", ["forward", "decode", "train"])
def test_a_whole_model(form, workload, dtype, model_reply):
    options = (
        {"bias": True} if dtype == "fp16" else {"norm": "post", "positions": "sinusoidal", "tied": False}
    )
    seq = 4 if workload == "decode" else 70
    config = Config(vocab=37, context=seq, dim=48, heads=2, layers=1, **options)
    model_reply(form, Case(workload, config=config, batch=2, seq=seq, dtype=dtype))


@pytest.mark.parametrize(("workload", "quantize"), [("decode", ""), ("train", ""), ("prefill", "int8")])
def test_llama_ops_fall_back_to_stock_kernels(workload, quantize, verify_case):
    config = Config(vocab=37, context=4, dim=64, heads=4, layers=1, **LLAMA_OPTIONS)
    case = Case(workload, config=config, batch=2, seq=4, kernels="tuned", dtype="fp16", quantize=quantize)
    with running(FORMS[0]) as ops, mock.patch("minigpt.ops.for_kernels", lambda _: ops):
        reply = verify_case(case)
    assert reply["status"] == "ok", reply
    assert {"layernorm", "rotate", "swiglu"} <= set(reply["fallbacks"])


@pytest.mark.parametrize(("batch", "per_layer"), [(1, 5), (8, 5), (64, 7)])
def test_decode_takes_few_kernels(batch, per_layer, model_reply):
    config = Config(vocab=11, context=2, dim=16, heads=1, layers=2)
    reply = model_reply(FORMS[0], Case("decode", config=config, batch=batch, seq=2, dtype="fp16"))
    assert reply["launches"] == 2 * per_layer + (4 if per_layer == 5 else 5)


def test_a_prompt_taken_in_chunks_leaves_the_same_cache_as_steps():
    config, rng = Config(vocab=11, context=20, dim=16, heads=2, layers=2), np.random.default_rng(0)
    ids = rng.integers(0, 11, (1, 18))
    with running(FORMS[0]) as ops:
        model = GPT.load(config, initial(config, rng), ops)
        chunked = Decoder(model, 1, 20)
        chunked.fill(ids[:, :-1])
        chunked.set_tokens(ids[:, -1])
        whole = model(upload(ids.astype(np.int32))).numpy()
        np.testing.assert_allclose(read(chunked.step())[:, 0], whole[:, -1], atol=1e-5)


@pytest.mark.skipif(bool(GPU_DEVICE), reason="needs no GPU")
@pytest.mark.parametrize(
    ("form", "workload", "dtype"),
    [
        ("cuda", "train", "fp16"),
        ("cuda", "decode", "fp16"),
        ("cuda", "forward", "fp32"),
        ("metal", "train", "fp32"),
    ],
)
def test_the_portable_form_on_tinygrads_emulator(form, workload, dtype, model_reply):
    """Its model of the tensor cores is independent of the simulator's."""
    seq = 2 if workload == "decode" else 10
    config = Config(vocab=5, context=seq, dim=8, heads=1, layers=1)
    model_reply(form, Case(workload, config=config, batch=1, seq=seq, dtype=dtype), **PORTABLE)
