"""Reads minigpt checkpoints, and GPT-2 and Llama models in the Hugging Face layout."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from minigpt.config import Config
from minigpt.data.tokenizer import parse_tokenizer, read_bpe_files
from minigpt.errors import UsageError
from minigpt.storage import architectures, checkpoint, model_files, tensor_files
from minigpt.storage.model_files import CONFIG, FILES, TOKENIZER, WEIGHTS
from minigpt.weights import Weights, shapes

_TRANSPOSE_BLOCK_ROWS = 64
_EMBEDDING, _HEAD = "wte.weight", "lm_head.weight"


def locate_model(model: str | Path, files: Sequence[str] = FILES) -> Path:
    """Return the directory of `model`, after downloading it if it is a hub id that is not cached."""
    if checkpoint.has_checkpoint(directory := Path(model)):
        return directory
    if directory.is_file():
        raise UsageError(f"{model} is a file; specify the directory that contains the model's files")
    if not directory.is_dir():
        if model_files.is_local_path(model):
            raise UsageError(f"{model}: no such directory")
        if CONFIG in files:  # another kind of model is refused before its weights are downloaded
            directory = model_files.download_snapshot(str(model), [CONFIG])
            read_config(model_files.require_files(directory, [CONFIG], model))
        directory = model_files.download_snapshot(str(model), files)
    return model_files.require_files(directory, files, model)


def read_config(directory: Path) -> Config:
    """Return the model's config without dropout, which is an option of a training run."""
    if checkpoint.has_checkpoint(directory):
        return replace(checkpoint.Checkpoint(directory).state.config, dropout=0.0)
    return architectures.parse_config(tensor_files.read_json_object(directory / CONFIG), directory / CONFIG)


def read_weights(directory: Path) -> Weights:
    return dict(iterate_weights(directory))


def iterate_weights(directory: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each weight in FP32. LoRA's adapters are merged into their matrices."""
    if checkpoint.has_checkpoint(directory):
        yield from checkpoint.Checkpoint(directory).read_merged_weights()
        return
    config = read_config(directory)
    with contextlib.ExitStack() as stack:
        files = model_files.resolve_file(directory, WEIGHTS)
        reader = _WeightReader(
            config, {x: stack.enter_context(tensor_files.open_tensor_file(x)) for x in files}
        )
        for name in shapes(config):
            yield name, reader.read_weight(name)


class _WeightReader:
    def __init__(self, config: Config, tensors_by_file: dict[Path, Any]) -> None:
        self._file = next(iter(tensors_by_file))
        self._parts = {
            name: architectures.list_stored_parts(config, name, shape)
            for name, shape in shapes(replace(config, tied=False)).items()
        }
        self._locations = {
            architectures.strip_prefix(key): (tensors, key)
            for tensors in tensors_by_file.values()
            for key in tensors.keys()  # noqa: SIM118
        }
        expected_keys = {part.key for parts in self._parts.values() for part in parts}
        for file, tensors in tensors_by_file.items():
            used_keys = [
                key
                for name, (owner, key) in self._locations.items()
                if owner is tensors and (name in expected_keys or architectures.CONSTANT_KEY.fullmatch(name))
            ]
            tensor_files.reject_other_tensors(file, tensors, used_keys)
        if config.tied and self._has_weight(_HEAD):
            if not self._has_weight(_EMBEDDING):  # safetensors stores one of two tied tensors
                self._parts[_EMBEDDING] = self._parts[_HEAD]
            elif not np.array_equal(self.read_weight(_HEAD), self.read_weight(_EMBEDDING), equal_nan=True):
                raise UsageError(
                    f"{self._file} has an {_HEAD} that differs from the token embedding, but {CONFIG} ties "
                    'them; set "tie_word_embeddings": false to use it'
                )

    def _has_weight(self, name: str) -> bool:
        return self._parts[name][0].key in self._locations

    def read_weight(self, name: str) -> np.ndarray:
        arrays = []
        for part in self._parts[name]:
            if part.key not in self._locations:
                raise UsageError(f"{self._file} lacks {part.key}")
            array = tensor_files.read_tensor(*self._locations[part.key], part.shape)
            arrays.append(_transpose_matrix(array) if part.is_transposed else array)
        return (arrays[0] if len(arrays) == 1 else np.concatenate(arrays)).astype(np.float32, copy=False)


def _transpose_matrix(matrix: np.ndarray) -> np.ndarray:
    """Transpose in blocks that fit the CPU cache. NumPy's copy has a cache miss for every element."""
    result = np.empty(matrix.shape[::-1], np.float32)
    for first in range(0, len(matrix), _TRANSPOSE_BLOCK_ROWS):
        rows = slice(first, first + _TRANSPOSE_BLOCK_ROWS)
        result[:, rows] = matrix[rows].T
    return result


def read_tokenizer(directory: Path) -> Tokenizer:
    if checkpoint.has_checkpoint(directory):
        return checkpoint.Checkpoint(directory).read_tokenizer()
    file, *merges = model_files.resolve_file(directory, TOKENIZER)
    return read_bpe_files(file, *merges) if merges else parse_tokenizer(file.read_bytes(), file)
