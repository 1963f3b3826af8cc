"""A small model's directory in the Hugging Face layout."""

import json

import pytest
from safetensors.numpy import save_file

from support.gpt2_files import STORED_CONFIG, WEIGHTS


@pytest.fixture
def model_directory(tmp_path):
    """A model in Hugging Face's layout."""
    from tokenizers import Tokenizer, models

    (tmp_path / "config.json").write_text(json.dumps(STORED_CONFIG))
    stored = {
        f"transformer.{name}": (w.T if name.startswith("h.") else w).copy() for name, w in WEIGHTS.items()
    }
    save_file(stored, tmp_path / "model.safetensors")
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "tokenizer.json"))
    return tmp_path
