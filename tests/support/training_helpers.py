"""The text, model shape and readers that the training tests share. One shape shares its compiled kernels."""

import csv

from minigpt.storage.checkpoint import Checkpoint

LINE = "the cat sat on the mat.\n"
SHAPE = {"dim": 16, "heads": 2, "layers": 1, "seq": 16, "batch": 4}
SHORT_RUN = {"steps": 6, "warmup": 2, "lr": 0.01, "save_every": 2}


def read_loss_table(checkpoint_directory):
    with (checkpoint_directory / "loss.csv").open() as file:
        return list(csv.DictReader(file))


def read_checkpoint_contents(checkpoint_directory):
    saved = Checkpoint(checkpoint_directory)
    groups = [dict(saved.read_tensors(group)) for group in ("weights", "means", "squares")]
    return [saved.state.step, saved.state.loss_scale, saved.read_history(), *groups]
