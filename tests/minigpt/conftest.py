"""A text file, a model trained on it, and a copy of that model's directory."""

import shutil
from pathlib import Path

import pytest

import minigpt

from support.training_helpers import LINE, SHAPE


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("text") / "cat.txt").write_text(LINE * 50)
    return file


@pytest.fixture(scope="session")
def trained(text_file, tmp_path_factory):
    return minigpt.train(
        tmp_path_factory.mktemp("cat"), text=text_file, steps=150, warmup=10, lr=0.02, **SHAPE
    )


@pytest.fixture
def checkpoint_directory(trained, tmp_path):
    return Path(shutil.copytree(trained.folder, tmp_path / "copy"))
