"""Reads a model's JSON and safetensors files, and raises UsageError for a corrupt one."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy the bfloat16 that safetensors asks for)
import numpy as np
from safetensors import SafetensorError, safe_open

from minigpt.errors import UsageError

# FP8 and integers are quantized weights, which are invalid without their scales.
_FLOATS = ("BF16", "F16", "F32", "F64")
_MAX_LISTED_NAMES = 5


def read_json_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (RecursionError, TypeError, ValueError) as error:
        raise UsageError(f"{file} is truncated or damaged: {error}") from error


@contextlib.contextmanager
def open_tensor_file(file: Path) -> Iterator[Any]:
    if not file.is_file():
        raise UsageError(f"{file} is missing")
    try:
        with safe_open(file, "numpy") as tensors:
            yield tensors
    except (SafetensorError, TypeError) as error:
        raise UsageError(f"{file} is truncated, damaged or not for this model: {error}") from error


def read_tensor(tensors: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if (dtype := tensors.get_slice(name).get_dtype()) not in _FLOATS:
        raise UsageError(f"the model stores {name} as {dtype}; only {', '.join(_FLOATS)} are supported")
    array = tensors.get_tensor(name)
    if array.shape != shape:
        raise SafetensorError(f"{name} has shape {array.shape}, but the config needs {shape}")
    return array


def reject_other_tensors(file: Path, tensors: Any, used_keys: Iterable[str]) -> None:
    """Raise UsageError for tensors outside `used_keys`: without them, the model's output would be wrong."""
    if unused_keys := sorted(set(tensors.keys()).difference(used_keys)):
        names = ", ".join(map(repr, unused_keys[:_MAX_LISTED_NAMES]))
        raise UsageError(
            f"{file} has tensors that its config does not use ({len(unused_keys)} in all): {names}"
        )
