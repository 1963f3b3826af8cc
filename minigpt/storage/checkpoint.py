"""A training run's state on disk.

`checkpoint.json` names one safetensors file, which contains the remaining state. A save writes a new tensor
file, replaces the JSON, and then removes the old file, so a complete checkpoint exists at all times.
"""

import contextlib
import fcntl
import json
import re
import secrets
from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from minigpt.config import Config
from minigpt.data import tokenizer
from minigpt.errors import UsageError
from minigpt.files import open_directory, read_prefix, write_atomically
from minigpt.recipe import Recipe
from minigpt.storage import tensor_files
from minigpt.storage.loss_history import COLUMNS
from minigpt.weights import Weights, get_adapter_shapes, shapes

FORMAT_VERSION = 1
INDEX = "checkpoint.json"
BEST = "best"  # the subdirectory with a run's checkpoint of the lowest validation loss
_INDEX_PREFIX = b'{\n  "format_version": %d,\n  "tensors": "step-' % FORMAT_VERSION
_GROUPS = ("weights", "means", "squares")
_TENSORS = r"step-\d+-[0-9a-f]{8}\.safetensors"
_PARTIAL_FILE = re.compile(rf"\.({_TENSORS}|checkpoint\.json|loss\.csv|loss\.png)\.\d+\.partial")


@dataclass(frozen=True)
class State:
    """The contents of `checkpoint.json`. The random state is derived from the recipe's seed and the step."""

    step: int
    config: Config
    recipe: Recipe
    text_sha256: str
    dtype: str
    loss_scale: float


class Checkpoint:
    def __init__(self, directory: Path) -> None:
        index = directory / INDEX
        fields = tensor_files.read_json_object(index)
        if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
            raise UsageError(f"{index} has format version {version!r}; this minigpt reads {FORMAT_VERSION}")
        try:
            name = fields.pop("tensors")
            if not re.fullmatch(_TENSORS, name):
                raise ValueError(f"{name!r} is not the name of a checkpoint's tensors")
            config, recipe = Config(**fields.pop("config")), Recipe(**fields.pop("recipe"))
            self.state = State(config=config, recipe=recipe, **fields)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{index} is damaged: {type(error).__name__}: {error}") from error
        self.directory = directory
        self.file = directory / name
        with tensor_files.open_tensor_file(self.file) as tensors:
            self._metadata = tensors.metadata() or {}
            used_keys = [f"{group}.{name}" for group in _GROUPS for name in self._get_shapes(group)]
            tensor_files.reject_other_tensors(self.file, tensors, [*used_keys, "history"])

    def _get_shapes(self, group: str) -> dict[str, tuple[int, ...]]:
        """Under LoRA, only the adapters have moments."""
        config = self.state.config
        adapters = get_adapter_shapes(config, self.state.recipe.lora_rank)
        return shapes(config) | adapters if group == "weights" else adapters or shapes(config)

    def read_tokenizer(self) -> Tokenizer:
        return tokenizer.parse_tokenizer(self._metadata.get("tokenizer", "").encode(), self.file)

    def read_tensors(
        self, group: str, names: Container[str] | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the tensors of `group`: `weights`, or AdamW's `means` or `squares`."""
        with tensor_files.open_tensor_file(self.file) as tensors:
            for name, shape in self._get_shapes(group).items():
                if names is None or name in names:
                    yield name, tensor_files.read_tensor(tensors, f"{group}.{name}", shape)

    def read_merged_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the weights of the plain model that computes the same as this one with its adapters."""
        adapters = dict(
            self.read_tensors("weights", get_adapter_shapes(self.state.config, self.state.recipe.lora_rank))
        )
        for name, array in self.read_tensors("weights", shapes(self.state.config)):
            down, up = (adapters.get(name.replace(".weight", f".lora_{part}.weight")) for part in "ab")
            yield name, array if down is None or up is None else array + up @ down

    def read_history(self) -> np.ndarray:
        with tensor_files.open_tensor_file(self.file) as tensors:
            return tensor_files.read_tensor(tensors, "history", (self.state.step, len(COLUMNS)))


def has_checkpoint(directory: Path) -> bool:
    return (directory / INDEX).is_file()


def save_checkpoint(
    directory: Path, state: State, tokenizer: Tokenizer, history: np.ndarray, **groups: Weights
) -> None:
    arrays = {f"{group}.{name}": array for group, named in groups.items() for name, array in named.items()}
    name = f"step-{state.step}-{secrets.token_hex(4)}.safetensors"
    data = safetensors.numpy.save(arrays | {"history": history}, {"tokenizer": tokenizer.to_str()})
    write_atomically(directory / name, data)
    index = {"format_version": FORMAT_VERSION, "tensors": name} | asdict(state)
    write_atomically(directory / INDEX, json.dumps(index, indent=2).encode() + b"\n")
    _remove_stale_files(directory, current_name=name)


def remove_checkpoint(directory: Path) -> None:
    """Remove the checkpoint in `directory`, and the directory if nothing else is in it."""
    if has_checkpoint(directory):
        (directory / INDEX).unlink()
        _remove_stale_files(directory, current_name=None)
        with contextlib.suppress(OSError):
            directory.rmdir()


def is_index_file(file: Path) -> bool:
    """Return True if `save_checkpoint` wrote the file, even if it has since been truncated."""
    prefix = read_prefix(file)
    return _INDEX_PREFIX.startswith(prefix) or bool(re.search(rb'"tensors":\s*"step-', prefix))


def _remove_stale_files(directory: Path, current_name: str | None) -> None:
    for file in directory.iterdir():
        if file.name != current_name and (_PARTIAL_FILE.fullmatch(file.name) or _is_tensor_file(file)):
            file.unlink()


def _is_tensor_file(file: Path) -> bool:
    if re.fullmatch(_TENSORS, file.name):
        with contextlib.suppress(UsageError), tensor_files.open_tensor_file(file) as tensors:
            return {"history", "weights.wte.weight"} <= set(tensors.keys())
    return False


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against a second run, since each would remove the other's tensor file."""
    with open_directory(directory) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another run is training in {directory}") from None
        yield
