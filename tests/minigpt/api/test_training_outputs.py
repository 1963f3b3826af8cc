"""What `train` writes to its output directory, and what it must leave alone."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from safetensors.numpy import save_file

import minigpt
from minigpt.api import training
from minigpt.storage.checkpoint import Checkpoint

from support.training_helpers import LINE, SHAPE

TEXT = LINE * 50
SHORT_RUN = SHAPE | {"steps": 4, "warmup": 1, "save_every": 2}
OVERFITTING_RUN = SHAPE | {"steps": 200, "warmup": 10, "lr": 0.02, "save_every": 20, "validation": 0.5}


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """The working directory, with `data/cat.txt` and `data/overfit.txt`."""
    directory = tmp_path / "project"
    (directory / "data").mkdir(parents=True)
    (directory / "data/cat.txt").write_text(TEXT)
    (directory / "data/overfit.txt").write_text("".join(random.Random(0).choices(sorted(set(TEXT)), k=320)))
    monkeypatch.chdir(directory)
    return directory


def read_recipe(directory):
    return json.loads(Path(directory, "checkpoint.json").read_bytes())["recipe"]


def read_files(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


def read_validation_losses(directory):
    return pd.read_csv(Path(directory, "loss.csv"), index_col="step")["validation_loss"].dropna()


def test_train_stores_no_absolute_path(project_directory):
    minigpt.train("runs/base", text="data/cat.txt", **SHORT_RUN)
    options = {"start_from": project_directory / "runs/base", "text": project_directory / "data/cat.txt"}
    minigpt.train("runs/tuned", steps=2, batch=4, **options)
    assert minigpt.train("runs/tuned", resume=True, steps=3, **options).steps == 3
    assert [file for file, data in read_files("runs").items() if bytes(project_directory) in data] == []
    recipe = read_recipe("runs/tuned")
    assert (recipe["text"], recipe["start_from"]) == ("../../data/cat.txt", "base")


def test_train_outside_home_directory_stores_only_text_name(project_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(project_directory))
    minigpt.train(tmp_path / "run", text="data/cat.txt", **SHORT_RUN)
    assert read_recipe(tmp_path / "run")["text"] == "cat.txt"
    assert minigpt.train(tmp_path / "run", resume=True, steps=5).steps == 5


def test_resume_finds_text_after_project_moves(project_directory, tmp_path, monkeypatch):
    minigpt.train("runs/a", text="data/cat.txt", **SHORT_RUN)
    monkeypatch.chdir(tmp_path)
    project_directory.rename("moved")
    assert minigpt.train("moved/runs/a", resume=True, steps=5).steps == 5


def test_resume_finds_text_after_checkpoint_moves(tmp_path):
    minigpt.train("a", text="data/cat.txt", **SHORT_RUN)
    moved_directory = shutil.move("a", tmp_path / "a")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/cat.txt").write_text("another text at the same relative path")
    assert minigpt.train(moved_directory, resume=True, steps=5).steps == 5


def test_resume_without_text_file_names_text_option():
    minigpt.train("a", text="data/cat.txt", **SHORT_RUN)
    Path("data/cat.txt").unlink()
    with pytest.raises(minigpt.UsageError, match=r"cannot find .*cat\.txt.*--text"):
        minigpt.train("a", resume=True, steps=5)


def test_train_keeps_best_checkpoint_when_overfitting():
    result = minigpt.train("a", text="data/overfit.txt", **OVERFITTING_RUN)
    losses = read_validation_losses("a")
    assert losses.min() < losses.iloc[-1]
    text = minigpt.read_text("data/overfit.txt")
    assert minigpt.evaluate("a/best", text[len(text) // 2 :]).loss == pytest.approx(losses.min(), rel=1e-4)
    assert result.best_step == losses.idxmin()

    best_files = read_files("a/best")
    assert minigpt.train("a", resume=True, steps=220).best_step == losses.idxmin()
    assert read_files("a/best") == best_files


def test_best_checkpoint_is_ranked_on_same_windows_at_last_step(monkeypatch):
    """The last validation takes more windows. With a learning rate of 0, that must not make it the best."""
    monkeypatch.setattr(training, "_PERIODIC_VALIDATION_BATCHES", 1)
    for seed in range(4):
        options = SHORT_RUN | {"text": "data/overfit.txt", "validation": 0.5, "lr": 0, "seed": seed}
        assert minigpt.train("a", overwrite=True, **options).best_step == 2


def test_resume_without_best_checkpoint_keeps_resumed_model_if_better():
    minigpt.train("a", text="data/cat.txt", **SHORT_RUN)
    shutil.rmtree("a/best")
    minigpt.train("a", resume=True, steps=6, lr=5.0)
    assert (Checkpoint(Path("a")).state.step, Checkpoint(Path("a/best")).state.step) == (6, 4)


def test_resume_refuses_best_checkpoint_of_another_run():
    minigpt.train("a", text="data/cat.txt", **SHORT_RUN)
    minigpt.train("a/best", text="data/overfit.txt", overwrite=True, **SHORT_RUN)
    with pytest.raises(minigpt.UsageError, match="another run"):
        minigpt.train("a", resume=True, steps=6)


def test_overwrite_without_validation_removes_previous_best_checkpoint():
    minigpt.train("a", text="data/cat.txt", **SHORT_RUN)
    result = minigpt.train("a", text="data/cat.txt", overwrite=True, validation=0, **SHORT_RUN)
    assert (result.best_step, Path("a/best").exists()) == (None, False)


@pytest.mark.parametrize("name", ["loss.csv", "loss.png", "checkpoint.json", "best", "best/checkpoint.json"])
@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_train_never_replaces_foreign_file(option, name):
    minigpt.train("a", text="data/cat.txt", **SHORT_RUN)
    shutil.rmtree("a/best", ignore_errors=True)
    file = Path("a", name)
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".png":
        Figure().savefig(file)
    else:
        file.write_text('{"epoch": 3}\n')
    original_files = read_files("a")
    with pytest.raises(minigpt.UsageError, match=f"{name} was not written by minigpt"):
        minigpt.train("a", text="data/cat.txt", **SHORT_RUN | {"steps": 6, option: True})
    assert read_files("a") == original_files


def test_train_never_removes_foreign_tensor_file():
    Path("a").mkdir()
    save_file({"weight": np.ones(1)}, file := Path("a/step-100-0123abcd.safetensors"))
    minigpt.train("a", text="data/cat.txt", **SHORT_RUN)
    assert file.exists()


@pytest.mark.parametrize("byte_count", [0, 10, 100])
def test_overwrite_replaces_truncated_checkpoint(byte_count):
    minigpt.train("a", text="data/cat.txt", **SHORT_RUN)
    index_file = Path("a/checkpoint.json")
    index_file.write_bytes(index_file.read_bytes()[:byte_count])
    minigpt.train("a", text="data/cat.txt", overwrite=True, **SHORT_RUN)
    assert Checkpoint(Path("a")).state.step == 4
