"""Writes a model in the layout that Hugging Face's transformers loads."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from minigpt.config import Config
from minigpt.data.tokenizer import END_OF_TEXT, find_token
from minigpt.errors import UsageError
from minigpt.files import create_writable_directory
from minigpt.storage import architectures, model_files, pretrained
from minigpt.weights import Weights, compute_sinusoids, shapes

# The names in GPT-2, Llama 2 and Llama 3. transformers' `generate` stops at `eos_token_id`.
_SPECIAL_TOKENS = {
    "bos_token_id": (END_OF_TEXT, "<s>", "<|begin_of_text|>"),
    "eos_token_id": (END_OF_TEXT, "</s>", "<|end_of_text|>"),
}


def export(model: str | Path, out: str | Path) -> Path:
    """Write `model` to the directory `out`, which must be absent or empty, and return that directory."""
    directory = Path(out)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"{directory} exists and is not an empty directory; use another --out")
    source = pretrained.locate_model(model)
    config, tokenizer = pretrained.read_config(source), pretrained.read_tokenizer(source)
    special_ids = {field: find_token(tokenizer, names) for field, names in _SPECIAL_TOKENS.items()}
    fields = architectures.format_config(config) | special_ids
    tensors = _convert_weights(config, pretrained.read_weights(source))
    create_writable_directory(directory)
    with tempfile.TemporaryDirectory(dir=directory) as temporary:  # a failed write leaves nothing
        _write_files(Path(temporary), fields, tensors, tokenizer)
        for file in list(Path(temporary).iterdir()):
            file.rename(directory / file.name)
    return directory


def _convert_weights(config: Config, weights: Weights) -> Weights:
    prefix = "model."
    if architectures.get_model_type(config) == "gpt2":
        if config.positions == "sinusoidal":
            weights["wpe.weight"] = compute_sinusoids(config)
        prefix, config = "transformer.", replace(config, bias=True, positions="learned")
    tensors = {}
    for name, shape in shapes(config).items():
        remaining = weights[name] if name in weights else np.zeros(shape, np.float32)
        for part in architectures.list_stored_parts(config, name, shape):
            rows, remaining = np.split(remaining, [part.shape[-1 if part.is_transposed else 0]])
            key = part.key if name == "lm_head.weight" else prefix + part.key
            tensors[key] = np.ascontiguousarray(rows.T if part.is_transposed else rows)
    return tensors


def _write_files(directory: Path, fields: dict[str, object], tensors: Weights, tokenizer: Tokenizer) -> None:
    (directory / model_files.WEIGHTS).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    (directory / model_files.TOKENIZER).write_bytes(tokenizer.to_str().encode())
    # Without it, transformers would build the model type's usual tokenizer.
    tokenizer_fields = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_fields, indent=2) + "\n")
    (directory / model_files.CONFIG).write_text(json.dumps(fields, indent=2) + "\n")
