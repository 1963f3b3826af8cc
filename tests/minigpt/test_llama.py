"""Llama's options, int8 weights, BF16 and LoRA, on each set of kernels, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from bench.schema.case import MODEL_WORKLOADS, Case
from bench.workloads import inputs
from minigpt.config import Config
from minigpt.model import GPT
from minigpt.ops import for_kernels
from minigpt.reference.forward import Forward
from minigpt.runtime.transfer import read, upload
from minigpt.verification import cast_to_float64

from support.llama_options import LLAMA_OPTIONS

CONFIG = Config(vocab=37, context=6, dim=32, heads=4, layers=1, **LLAMA_OPTIONS)
CASE = Case(config=CONFIG, batch=2, seq=6)


@pytest.mark.parametrize("workload", MODEL_WORKLOADS)
@pytest.mark.parametrize(
    "options",
    [
        {"kernels": "fused"},
        {"kernels": "fused", "dtype": "bf16"},
        {"kernels": "tuned"},
        {"kernels": "tuned", "dtype": "bf16"},
        {"engine": "numpy", "kernels": ""},
    ],
    ids=str,
)
def test_llama_matches_reference(options, workload, verify_case):
    reply = verify_case(replace(CASE, workload=workload, **options))
    assert (reply["status"], reply["fallbacks"]) == ("ok", []), reply


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_unfused_llama_matches_reference(dtype, verify_case):
    assert verify_case(replace(CASE, workload="decode", kernels="unfused", dtype=dtype))["status"] == "ok"


@pytest.mark.parametrize("kernels", ["fused", "tuned"])
@pytest.mark.parametrize(("workload", "is_llama"), [("decode", True), ("prefill", False)])
def test_int8_matches_reference_on_rounded_weights(workload, is_llama, kernels, verify_case):
    config = CONFIG if is_llama else Config(vocab=37, context=6, dim=32, heads=4, layers=1, bias=True)
    reply = verify_case(replace(CASE, config=config, workload=workload, kernels=kernels, quantize="int8"))
    assert (reply["status"], reply["fallbacks"]) == ("ok", []), reply
    assert reply["rel_error"] < 2e-4
    assert 1e-6 < reply["kl_divergence"] < 1e-3  # rounding the weights is what costs quality


@pytest.mark.parametrize("quantize", ["", "int8"])
def test_lora_gradients_match_reference(quantize, verify_case):
    reply = verify_case(replace(CASE, workload="train", kernels="tuned", lora_rank=3, quantize=quantize))
    assert reply["status"] == "ok", reply


def test_int8_head_narrower_than_panel_falls_back_to_stock_kernels():
    case = replace(CASE, config=replace(CONFIG, vocab=5), quantize="int8")
    weights, ids = inputs.load_weights(case), next(inputs.generate_batches(case))["ids"]
    model = GPT.load(case.config, weights, for_kernels("tuned"), quantize="int8")
    expected = Forward(case.config, cast_to_float64(weights)).logits(ids)
    np.testing.assert_allclose(read(model(upload(ids)).realize()), expected, atol=1e-3)
    assert model.ops.fallbacks == {"quantized_embed", "quantized_linear"}
