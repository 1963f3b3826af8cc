"""Generation and sampling, against the float64 reference."""

import math

import numpy as np
import pytest

import minigpt
from minigpt.api.generation import create_sampler

from support.language_model import CONFIG, WEIGHTS, compute_reference_logits, decode_ids, draw_ids, load_model


@pytest.fixture(scope="module")
def model():
    return load_model("tuned")


@pytest.mark.parametrize("kernels", ["tuned", "fused"])
def test_prefill_of_any_length_matches_reference(kernels):
    with load_model(kernels).acquire_decoder() as decoder:
        for length in (41, 1, 17, 18, 21, 22, 40, 2):
            ids = draw_ids(length)
            decoder.fill(np.array([ids[:-1]]))
            np.testing.assert_allclose(
                decoder.logits_after(ids[-1]), compute_reference_logits(ids)[-1], atol=1e-4
            )


@pytest.mark.parametrize(("length", "keep"), [(3, None), (41, None), (100, None), (30, 41), (30, 1)])
def test_generation_past_context_keeps_last_tokens(length, keep, model):
    window, expected, sample_token = draw_ids(length)[-CONFIG.context :], [], create_sampler(1.0, 0, seed=5)
    for _ in range(70):
        if len(window) > CONFIG.context:
            window = window[-(keep or CONFIG.context // 2) :]
        expected.append(sample_token(compute_reference_logits(window)[-1]))
        window.append(expected[-1])
    result = minigpt.generate(
        model, decode_ids(draw_ids(length)), tokens=70, temperature=1.0, seed=5, keep=keep
    )
    assert "".join(result) == decode_ids(expected)


def test_interleaved_streams_are_independent(model):
    def start_stream(seed):
        return minigpt.generate(model, "abc", tokens=30, seed=seed)

    sequential = ["".join(start_stream(seed)) for seed in (1, 2)]
    assert sequential[0] != sequential[1]
    assert list(zip(start_stream(1), start_stream(2), strict=True)) == list(zip(*sequential, strict=True))


def test_empty_prompt_equals_newline(model):
    assert list(minigpt.generate(model, "", seed=1)) == list(minigpt.generate(model, "\r\n", seed=1))


@pytest.mark.parametrize(
    ("temperature", "top_k", "weights"),
    [
        (0, 0, [0, 0, 1, 0]),
        (1e-300, 0, [0, 0, 1, 0]),
        (1, 0, [2, 1, 4, 3]),
        (0.5, 0, [4, 1, 16, 9]),
        (1, 2, [0, 0, 4, 3]),
        (1, 1, [0, 0, 1, 0]),
        (1, 99, [2, 1, 4, 3]),
    ],
)
def test_sampler_frequencies_match_probabilities(temperature, top_k, weights):
    sample_token, logits = create_sampler(temperature, top_k, seed=0), np.log(np.float32([2, 1, 4, 3])) - 100
    frequencies = np.bincount([sample_token(logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(frequencies, np.divide(weights, sum(weights)), atol=0.025)
    assert not frequencies[np.equal(weights, 0)].any()


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_k": -1},
        {"tokens": -1},
        {"keep": 42},
        {"seed": -1},
    ],
    ids=str,
)
def test_invalid_option_is_rejected_before_iteration(bad, model):
    with pytest.raises(minigpt.UsageError, match=next(iter(bad)).replace("_", "-")):
        minigpt.generate(model, "a", **bad)


@pytest.mark.parametrize(
    ("prompt", "expected_message"), [("abz", "prompt has 'z'"), ("\udcff", "not valid Unicode")]
)
def test_unencodable_prompt_is_rejected(prompt, expected_message, model):
    with pytest.raises(minigpt.UsageError, match=expected_message):
        minigpt.generate(model, prompt)


def test_nan_weight_raises_diverged():
    broken = load_model("tuned", WEIGHTS | {"ln_f.weight": WEIGHTS["ln_f.weight"] * np.nan})
    with pytest.raises(minigpt.Diverged):
        list(minigpt.generate(broken, "a", tokens=1, temperature=0))
    with pytest.raises(minigpt.Diverged):
        minigpt.evaluate(broken, "abc")


@pytest.mark.parametrize(
    ("prompt_length", "token_count", "expected"),
    [(5, 37, []), (5, 38, ["past the context of 41"]), (50, 1, ["only the last 41"])],
)
def test_generate_logs_each_loss_of_context(prompt_length, token_count, expected, model, caplog):
    minigpt.generate(model, decode_ids(draw_ids(prompt_length)), tokens=token_count)
    assert len(caplog.messages) == len(expected)
    assert all(part in message for part, message in zip(expected, caplog.messages, strict=True))
