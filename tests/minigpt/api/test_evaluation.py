"""Loss and perplexity, against the float64 reference and GPT-2's known values."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import minigpt

from support.language_model import (
    CONFIG,
    compute_reference_logits,
    decode_ids,
    draw_ids,
    load_model,
)


@pytest.fixture(scope="module")
def model():
    return load_model("tuned")


def compute_reference_losses(ids, stride):
    """Each token's loss in the first window that holds it, unless it opens that window."""
    losses = {}
    for begin in range(0, len(ids), stride):
        window = ids[begin : begin + CONFIG.context]
        logits = compute_reference_logits(window)
        negative_log_probabilities = np.log(np.exp(logits).sum(-1, keepdims=True)) - logits
        for position in range(1, len(window)):
            losses.setdefault(begin + position, negative_log_probabilities[position - 1, window[position]])
    return list(losses.values())


@pytest.mark.parametrize(
    ("length", "stride"), [(2, None), (41, None), (42, None), (1100, None), (100, 40), (100, 7), (90, 1)]
)
def test_loss_is_mean_over_scored_tokens(length, stride, model):
    ids = draw_ids(length)
    expected = compute_reference_losses(ids, stride or CONFIG.context)
    result = minigpt.evaluate(model, decode_ids(ids), stride=stride)
    assert (result.tokens, result.scored) == (length, len(expected))
    assert [result.loss, math.log(result.perplexity)] == pytest.approx([np.mean(expected)] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("a", {}, "too short"),
        (Path("ab"), {}, "must be a string"),
        ("ab", {"stride": 0}, "--stride"),
        ("ab", {"stride": 42}, "1 to 41"),
        ("ab", {"window": 1}, "--window takes an integer from 2 to 41"),
    ],
)
def test_invalid_text_or_option_is_rejected(text, options, expected_message, model):
    with pytest.raises(minigpt.UsageError, match=expected_message):
        minigpt.evaluate(model, text, **options)


def test_gpt2_matches_known_greedy_text_and_perplexity(shared_data, gpt2_directory):
    reference, gpt2 = (
        json.loads((shared_data / "gpt2-reference.json").read_bytes()),
        minigpt.load(gpt2_directory),
    )
    for case in reference["cases"]:
        text_chunks = minigpt.generate(gpt2, case["prompt"], tokens=len(case["greedy_ids"]), temperature=0)
        assert "".join(text_chunks) == case["greedy_text"]
    result = minigpt.evaluate(gpt2, minigpt.read_text(shared_data / "wikitext2-test.txt")[:20_000])
    expected = reference["wikitext2_first_20000_characters"]
    assert (result.tokens, result.scored) == (expected["tokens"], expected["scored"])
    assert result.perplexity == pytest.approx(expected["perplexity"], abs=1e-3)
