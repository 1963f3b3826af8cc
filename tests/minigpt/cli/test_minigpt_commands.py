"""The `minigpt` command's output streams and exit statuses."""

import json
import math
import signal
import sys

import pytest

import minigpt
from minigpt.cli import commands


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `minigpt` in this process. Returns its status, stdout and stderr."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["minigpt", *map(str, arguments)])
        monkeypatch.setattr(commands.log, "handlers", [])
        with pytest.raises(SystemExit) as exit_info:
            commands.main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


def test_commands_write_results_to_stdout_and_progress_to_stderr(command, checkpoint_directory, text_file):
    status, out, err = command(
        "train", "--out", checkpoint_directory, "--resume", "--steps", 152, "--tied", "--dtype", "FP32"
    )
    assert (status, out.split()[:3]) == (0, ["saved", "step", "152"])
    assert all(word in err for word in ("step 152/152", "loss", "tokens/s", "left"))
    status, out, err = command(
        "generate", "--model", checkpoint_directory, "--prompt", "the c", "--tokens", 6, "--top-k", 1
    )
    assert (status, out) == (0, "the cat sat\n")
    assert all(word in err for word in ("first token", "tokens/s"))
    result = json.loads(
        command("eval", "--model", checkpoint_directory, "--text", text_file, "--stride", 8, "--json")[1]
    )
    assert (result["tokens"], result["scored"], result["perplexity"]) == (
        1200,
        1199,
        math.exp(result["loss"]),
    )


def test_generate_escapes_control_characters_on_terminal(command, checkpoint_directory, monkeypatch):
    monkeypatch.setattr(minigpt, "generate", lambda *_: iter(["\x1b", "[2J", "\té"]))
    assert command("generate", "--model", checkpoint_directory)[1] == "\x1b[2J\té\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command("generate", "--model", checkpoint_directory)[1] == "\\x1b[2J\té\n"


def test_error_prints_one_line_and_sets_exit_status(command, checkpoint_directory, text_file):
    status, out, err = command("generate", "--model", checkpoint_directory, "--prompt", "the dog")
    assert (status, out, err.count("\n")) == (2, "", 1)
    status, out, err = command(
        "train", "--out", checkpoint_directory, "--resume", "--steps", 160, "--lr", 1e30
    )
    assert (status, out) == (1, "")
    assert "checkpoint of step 150 is kept" in err.splitlines()[-1]
