"""Runs `minigpt-bench` in the test's process, and creates the files that its flags name."""

import json
import shlex
import sys
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy

from bench import cli
from minigpt.cli import exit_status


class CommandResult(NamedTuple):
    status: int
    output: str


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line in the empty directory `tmp_path / "project"`."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(exit_status.signal, "signal", lambda *arguments: None)

    def invoke_main(command_line):
        monkeypatch.setattr(sys, "argv", ["minigpt-bench", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CommandResult(exit_info.value.code or 0, "".join(capsys.readouterr()))

    return invoke_main


def create_model(directory, seed=0):
    """Create a GPT-2 directory whose weights depend on `seed`, and which only a fake worker can load."""
    directory.mkdir(parents=True, exist_ok=True)
    sizes = {"vocab_size": 9, "n_positions": 32, "n_embd": 8, "n_head": 2, "n_layer": 1}
    (directory / "config.json").write_text(json.dumps(sizes))
    safetensors.numpy.save_file(
        {"wte.weight": np.full((9, 8), seed, np.float32)}, directory / "model.safetensors"
    )
    (directory / "tokenizer.json").touch()
    return directory


def read_tree(directory):
    """Return the content of each file under `directory`, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}
