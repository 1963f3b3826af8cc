"""A small GPT in tinygrad: train it, generate with it, evaluate it."""

import importlib
from typing import TYPE_CHECKING, Any

from minigpt.errors import Diverged, UsageError
from minigpt.scopes import scope

if TYPE_CHECKING:
    from minigpt.api.evaluation import Evaluation, evaluate
    from minigpt.api.exporting import export
    from minigpt.api.generation import generate
    from minigpt.api.loading import LanguageModel, load
    from minigpt.api.training import Trained, train
    from minigpt.data.text import read_text

__all__ = [
    "Diverged",
    "Evaluation",
    "LanguageModel",
    "Trained",
    "UsageError",
    "evaluate",
    "export",
    "generate",
    "load",
    "read_text",
    "scope",
    "train",
]

# Imported on first use, so that `--help` and the suite's parent process don't wait for them.
_EXPORT_MODULES = {
    "Evaluation": "api.evaluation",
    "LanguageModel": "api.loading",
    "Trained": "api.training",
    "evaluate": "api.evaluation",
    "export": "api.exporting",
    "generate": "api.generation",
    "load": "api.loading",
    "read_text": "data.text",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'minigpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"minigpt.{_EXPORT_MODULES[name]}"), name)
