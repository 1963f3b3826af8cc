"""Reading model directories in the Hugging Face layout, valid and invalid."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minigpt
from bench.planning import axes
from minigpt.api import loading
from minigpt.data.tokenizer import learn_bpe
from minigpt.errors import UsageError
from minigpt.storage import model_files, pretrained

from support.gpt2_files import CONFIG, STORED_CONFIG, WEIGHTS


def load_model(path):
    result = pretrained.locate_model(str(path))
    return pretrained.read_config(result), pretrained.read_weights(result), pretrained.read_tokenizer(result)


def test_model_directory_loads(model_directory):
    config, weights, _ = load_model(model_directory)
    assert config == CONFIG
    np.testing.assert_equal(weights, WEIGHTS)


@pytest.mark.parametrize("name", model_files.FILES)
@pytest.mark.parametrize("corruption", ["missing", "truncated", "a list"])
def test_corrupt_file_is_rejected_by_name(name, corruption, model_directory):
    file = model_directory / name
    if corruption == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-9] if corruption == "truncated" else b"[1]")
    with pytest.raises(UsageError, match=name):
        load_model(model_directory)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"model_type": "bert"}, "only 'gpt2' or 'llama'"),
        ({"quantization_config": {"bits": 4}}, "use the original"),
        ({"activation_function": "relu"}, "only 'gelu_new'"),
        ({"activation_function": "gelu"}, "only 'gelu_new'"),
        ({"n_inner": 16}, "has shape"),
        ({"n_layer": 2}, "lacks h.1."),
        ({"n_embd": 16}, "has shape"),
        ({"n_head": 3}, "not divisible"),
        ({"n_head": "2"}, "config.json: heads must be a positive integer"),
        ({"tie_word_embeddings": False}, "lacks lm_head"),
    ],
    ids=str,
)
def test_unsupported_config_is_rejected(change, expected_message, model_directory):
    (model_directory / "config.json").write_text(json.dumps(STORED_CONFIG | change))
    with pytest.raises(UsageError, match=expected_message):
        load_model(model_directory)


@pytest.mark.parametrize(
    "change", [{"activation_function": "gelu_pytorch_tanh"}, {"n_inner": None}, {"n_inner": 32}], ids=str
)
def test_equivalent_config_loads(change, model_directory):
    (model_directory / "config.json").write_text(json.dumps(STORED_CONFIG | change))
    assert load_model(model_directory)[0] == CONFIG


def convert_tensors(dtype, file):
    save_file({name: array.astype(dtype) for name, array in load_file(file).items()}, file)


def test_fp16_weights_load_as_fp32(model_directory):
    convert_tensors(np.float16, model_directory / "model.safetensors")
    for name, array in load_model(model_directory)[1].items():
        np.testing.assert_array_equal(array, WEIGHTS[name].astype(np.float16).astype(np.float32), strict=True)


@pytest.mark.parametrize(("dtype", "label"), [(np.int8, "I8"), (np.int8, "F8_E4M3")])
def test_unsupported_dtype_is_rejected(dtype, label, model_directory):
    convert_tensors(dtype, file := model_directory / "model.safetensors")
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps({name: entry | {"dtype": label} for name, entry in json.loads(data[8:end]).items()})
    file.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data[end:])
    with pytest.raises(UsageError, match=f"as {label}; only"):
        load_model(model_directory)


def test_path_object_is_not_requested_from_hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model_files, "download_snapshot", lambda *arguments: pytest.fail("asked the hub"))
    with pytest.raises(UsageError, match="nano: no such directory"):
        loading.load(Path("./nano"))


@pytest.mark.parametrize("model", ["models/typo", "runs/typo", "dangling", "../typo", "a/b/c", "~/typo"])
@pytest.mark.parametrize(
    "use_model",
    [
        loading.load,
        lambda model: minigpt.train("out", start_from=model),
        lambda model: axes.expand_axes({"model": [model]}),
    ],
    ids=["load", "train", "bench"],
)
def test_missing_model_directory_is_not_requested_from_hub(use_model, model, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("dangling").symlink_to("missing")
    monkeypatch.setattr(
        model_files, "download_snapshot", lambda *arguments: pytest.fail("requested from the hub")
    )
    with pytest.raises(UsageError, match=f"{model}: no such directory"):
        use_model(model)


def add_tensors(model_directory, tensors):
    file = model_directory / "model.safetensors"
    save_file(load_file(file) | tensors, file)


@pytest.mark.parametrize("name", ["transformer.h.1.ln_1.weight", "lm_head.bias", "ln_f.weight"])
@pytest.mark.parametrize("read_model", [loading.load, pretrained.read_weights])
def test_model_with_unused_tensor_is_rejected_by_name(read_model, name, model_directory):
    add_tensors(model_directory, {name: np.ones(8, np.float32)})
    with pytest.raises(UsageError, match=f"does not use .*'{name}'"):
        read_model(model_directory)


def test_model_with_distinct_head_is_rejected_if_tied_and_loaded_if_untied(model_directory):
    head = WEIGHTS["wte.weight"] + 1
    add_tensors(model_directory, {"lm_head.weight": head})
    with pytest.raises(UsageError, match=r"lm_head\.weight .*tie_word_embeddings"):
        load_model(model_directory)
    (model_directory / "config.json").write_text(json.dumps(STORED_CONFIG | {"tie_word_embeddings": False}))
    np.testing.assert_equal(load_model(model_directory)[1], WEIGHTS | {"lm_head.weight": head})


def test_model_with_causal_masks_and_copy_of_tied_head_loads(model_directory):
    masks = dict.fromkeys(["h.0.attn.bias", "transformer.h.0.attn.masked_bias"], np.ones(1, np.float32))
    add_tensors(model_directory, masks | {"lm_head.weight": WEIGHTS["wte.weight"]})
    np.testing.assert_equal(load_model(model_directory)[1], WEIGHTS)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_git_lfs_pointer_is_rejected_with_fix(name, model_directory):
    (model_directory / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(UsageError, match="git lfs pull"):
        load_model(model_directory)


def test_pickle_checkpoint_is_rejected_with_fix(model_directory):
    (model_directory / "model.safetensors").rename(model_directory / "pytorch_model.bin")
    with pytest.raises(UsageError, match=r"pickle.*save_pretrained"):
        load_model(model_directory)


def test_shard_outside_model_directory_is_rejected(model_directory):
    (model_directory / "model.safetensors").unlink()
    (model_directory / model_files.SHARD_INDEX).write_text(
        '{"weight_map": {"wte.weight": "../x.safetensors"}}'
    )
    with pytest.raises(UsageError, match="no weight_map of file names"):
        load_model(model_directory)


def save_bpe_files(directory, edit_merges):
    tokenizer = learn_bpe("the cat sat on the mat. " * 9, 300)
    tokenizer.model.save(str(directory))
    (directory / "tokenizer.json").unlink()
    merges_file = directory / "merges.txt"
    merges_file.write_bytes(edit_merges(merges_file.read_bytes()))
    return tokenizer


@pytest.mark.parametrize("line_count", [0, 1, 4, -1])
def test_truncated_merges_file_is_rejected(line_count, model_directory):
    save_bpe_files(model_directory, lambda data: b"".join(data.splitlines(keepends=True)[:line_count]))
    with pytest.raises(UsageError, match=r"merges\.txt is (empty|truncated)"):
        load_model(model_directory)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r", b" \n", b"\n\n"])
def test_vocabulary_and_merges_tokenize_like_tokenizer_json(line_end, model_directory):
    expected = save_bpe_files(model_directory, lambda data: data.replace(b"\n", line_end))
    actual, text = load_model(model_directory)[2], "the  café sat\n"
    assert actual.encode(text).ids == expected.encode(text).ids
    assert actual.decode(actual.encode(text).ids) == text
