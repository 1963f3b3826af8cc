"""Loading and exporting models, against Hugging Face's transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

import minigpt
from minigpt.errors import UsageError
from minigpt.reference.forward import Forward
from minigpt.storage import pretrained

from support.llama_options import LLAMA_OPTIONS

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
IDS = np.array([[3, 1, 4, 1, 5, 9, 2]])
TEXT = "the cat sat on the mat.\n" * 20


def compute_logits(directory, ids=IDS):
    return Forward(pretrained.read_config(directory), pretrained.read_weights(directory)).logits(ids)


def compute_expected_logits(directory, ids=IDS):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    return model(torch.tensor(ids)).logits.detach().numpy()


def save_llama(directory, tied, **options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=24,
        intermediate_size=20,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        rms_norm_eps=0.01,
        rope_parameters={"rope_type": "default", "rope_theta": 50.0},
        tie_word_embeddings=tied,
        initializer_range=0.3,
    )
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.save_pretrained(directory, **options)
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(directory / "tokenizer.json"))
    return model


@pytest.mark.parametrize("tied", [True, False])
def test_sharded_bf16_llama_gives_the_same_logits(tied, tmp_path):
    save_llama(tmp_path, tied, max_shard_size=4000)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    directory = pretrained.locate_model(tmp_path)
    np.testing.assert_allclose(compute_logits(directory), compute_expected_logits(directory), atol=1e-4)


def test_exported_llama_keeps_its_start_and_end_tokens(tmp_path):
    save_llama(tmp_path, tied=True)
    Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "</s>": 2}, "a")).save(str(tmp_path / "tokenizer.json"))
    config = transformers.AutoConfig.from_pretrained(minigpt.export(tmp_path, tmp_path / "exported"))
    assert (config.bos_token_id, config.eos_token_id) == (1, 2)


def test_state_of_compiled_llama_with_sole_head_gives_the_same_logits(tmp_path):
    state = save_llama(tmp_path, tied=True).state_dict()
    expected = compute_expected_logits(tmp_path)
    del state["model.embed_tokens.weight"]
    save_file(
        {f"_orig_mod.{key}": x.float().numpy() for key, x in state.items()}, tmp_path / "model.safetensors"
    )
    np.testing.assert_allclose(compute_logits(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"rope_type": "llama3"}},
        {"attention_bias": True},
        {"head_dim": 8},
        {"hidden_act": "relu"},
    ],
    ids=str,
)
def test_unsupported_llama_field_is_rejected(change, tmp_path):
    save_llama(tmp_path, tied=True)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | change)
    )
    with pytest.raises(UsageError, match="is supported"):
        pretrained.read_config(tmp_path)


LLAMA_FLAGS = {name: LLAMA_OPTIONS[name] for name in ("positions", "normalization", "activation", "kv_heads")}


@pytest.mark.parametrize(
    "options", [{"positions": "sinusoidal", "tied": False}, LLAMA_FLAGS], ids=["gpt2", "llama"]
)
def test_exported_lora_checkpoint_gives_the_same_logits_and_tokens(options, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    recipe = {"text": text, "batch": 2, "seq": 8, "steps": 20, "lr": 0.01}
    base = minigpt.train(tmp_path / "base", dim=32, heads=4, layers=1, **recipe, **options)
    adapted = minigpt.train(tmp_path / "lora", start_from=base.folder, lora_rank=4, quantize="int8", **recipe)
    assert adapted.validation.loss < base.validation.loss
    # The merged model computes what training did with separate adapters.
    merged_loss = minigpt.evaluate(adapted.folder, TEXT[len(TEXT) * 9 // 10 :]).loss
    assert merged_loss == pytest.approx(adapted.validation.loss, rel=1e-3)
    directory = minigpt.export(adapted.folder, tmp_path / "exported")
    np.testing.assert_allclose(compute_logits(adapted.folder), compute_expected_logits(directory), atol=1e-4)
    np.testing.assert_allclose(compute_logits(adapted.folder), compute_logits(directory), atol=1e-5)
    expected_ids = pretrained.read_tokenizer(adapted.folder).encode("the cat").ids
    assert transformers.AutoTokenizer.from_pretrained(directory)("the cat").input_ids == expected_ids
    with pytest.raises(UsageError, match="not an empty directory"):
        minigpt.export(adapted.folder, directory)
    resumed = minigpt.train(adapted.folder, resume=True, steps=21)
    assert resumed.validation.loss == pytest.approx(adapted.validation.loss, rel=0.1)


def test_smollm2_gives_the_same_greedy_text_and_perplexity(hub_directory):
    directory = hub_directory("HuggingFaceTB/SmolLM2-135M")
    expected_model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    model, prompt = minigpt.load(directory), "In 1905, Einstein showed that"
    ids = torch.tensor([model.encode(prompt).tolist()])
    expected_ids = expected_model.generate(ids, max_new_tokens=24, do_sample=False)
    text = prompt + "".join(minigpt.generate(model, prompt, tokens=24, temperature=0))
    assert text == model.tokenizer.decode(expected_ids[0].tolist())
    expected_loss = expected_model(expected_ids, labels=expected_ids).loss.item()
    assert minigpt.evaluate(model, text, window=64).loss == pytest.approx(expected_loss, abs=1e-4)
