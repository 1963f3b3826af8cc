"""Real GPT-2 weights, against the outputs of Hugging Face's transformers."""

import json

import numpy as np

from minigpt.config import PRESETS
from minigpt.decoder import Decoder
from minigpt.kernels.stock import Ops
from minigpt.model import GPT
from minigpt.reference.forward import Forward
from minigpt.runtime.transfer import read
from minigpt.storage import pretrained


def assert_top_logits(logits, reference):
    assert np.argsort(-logits)[:5].tolist() == reference["top5_ids"]
    np.testing.assert_allclose(logits[reference["top5_ids"]], reference["top5_logits"], atol=2e-3)


def test_gpt2_matches_known_ids_logits_and_greedy_text(shared_data, gpt2_directory):
    config, weights = pretrained.read_config(gpt2_directory), pretrained.read_weights(gpt2_directory)
    assert config == PRESETS["gpt2"]
    tokenizer = pretrained.read_tokenizer(gpt2_directory)
    decoder = Decoder(GPT.load(config, weights, Ops()), batch=1, length=32)
    for reference in json.loads((shared_data / "gpt2-reference.json").read_bytes())["cases"]:
        ids = tokenizer.encode(reference["prompt"]).ids
        assert ids == reference["ids"]
        assert_top_logits(Forward(config, weights).logits(np.array([ids]))[0, -1], reference)
        decoder.set_position(0)
        for token in ids:
            decoder.set_tokens(np.array([token]))
            logits = decoder.step()
        assert_top_logits(read(logits)[0, 0], reference)
        for _ in reference["greedy_ids"][1:]:
            decoder.step()
        picked = decoder.read_generated_ids()[0, len(ids) - 1 :].tolist()
        assert picked == reference["greedy_ids"]
        assert tokenizer.decode(picked) == reference["greedy_text"]


def test_distilgpt2_continues_number_sequence(hub_directory):
    model_directory = hub_directory("distilbert/distilgpt2")
    config, tokenizer = pretrained.read_config(model_directory), pretrained.read_tokenizer(model_directory)
    assert (config.layers, config.dim) == (6, 768)
    ids = np.array([tokenizer.encode("1, 2, 3, 4, 5, 6,").ids])
    logits = Forward(config, pretrained.read_weights(model_directory)).logits(ids)
    assert tokenizer.decode([int(logits[0, -1].argmax())]) == " 7"
