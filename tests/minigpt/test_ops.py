"""The stock ops: attention against its definition, and unfused against fused."""

import math
from dataclasses import replace

import numpy as np
import pytest

from bench.workloads import inputs
from minigpt.kernels.stock import Ops, split_heads
from minigpt.runtime.transfer import upload


def compute_reference_attention(qkv, heads):
    q, k, v = np.split(qkv.astype(np.float64), 3, -1)
    output, width = np.zeros_like(q), q.shape[-1] // heads
    for row, position, head in np.ndindex(*q.shape[:2], heads):
        columns = slice(head * width, (head + 1) * width)
        exp_scores = np.exp(k[row, : position + 1, columns] @ q[row, position, columns] / math.sqrt(width))
        output[row, position, columns] = exp_scores / exp_scores.sum() @ v[row, : position + 1, columns]
    return output


def heads_not_moved_ahead_of_positions(qkv, heads):
    batch, seq, _ = qkv.shape
    return Ops().compute_attention(*(part.reshape(batch, heads, seq, -1) for part in qkv.chunk(3, -1)), 0)


def no_causal_mask(qkv, heads):
    return Ops().compute_attention(
        *split_heads(qkv, heads), start=qkv.shape[1]
    )  # every key is then in the past


def scale_from_the_models_width(qkv, heads):
    q, k, v = split_heads(qkv, heads)
    return Ops().compute_attention(q / math.sqrt(heads), k, v, 0)


def compute_attention_error(attention, case):
    qkv, heads = next(inputs.generate_batches(replace(case, workload="attention")))["x"], case.config.heads
    return np.abs(attention(upload(qkv), heads).numpy() - compute_reference_attention(qkv, heads)).max()


def test_attention_follows_its_definition(tiny_case):
    assert compute_attention_error(Ops().attention, tiny_case) < 1e-5


@pytest.mark.parametrize(
    "mistake", [heads_not_moved_ahead_of_positions, no_causal_mask, scale_from_the_models_width]
)
def test_incorrect_attention_differs_from_definition(mistake, tiny_case):
    assert compute_attention_error(mistake, tiny_case) > 0.1


@pytest.mark.parametrize("workload", ["forward", "layernorm"])
def test_unfused_launches_more_kernels_for_the_same_values(workload, tiny_case, verify_case):
    fused, unfused = (
        verify_case(replace(tiny_case, workload=workload, kernels=kind)) for kind in ("fused", "unfused")
    )
    assert fused["rel_error"] < 1e-6
    assert unfused["rel_error"] < 1e-6
    assert unfused["launches"] > 2 * fused["launches"]
