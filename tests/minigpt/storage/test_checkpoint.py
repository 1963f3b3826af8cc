"""Checkpoints: corrupt files, interrupted saves and use by the benchmark suite."""

import itertools
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import minigpt
from bench.planning import axes
from bench.storage.case_files import resolve_case
from bench.workloads import inputs
from minigpt.storage import pretrained
from minigpt.storage.checkpoint import Checkpoint

from support.timeouts import SUBPROCESS_TIMEOUT_S
from support.training_helpers import LINE, SHAPE, SHORT_RUN, read_checkpoint_contents


def test_checkpoint_with_unused_tensor_is_rejected_by_name(text_file, tmp_path):
    minigpt.train(tmp_path, text=text_file, tied=False, **SHAPE, **SHORT_RUN)
    index_file = tmp_path / "checkpoint.json"
    index_file.write_text(index_file.read_text().replace('"tied": false', '"tied": true'))
    with pytest.raises(minigpt.UsageError, match=r"weights\.lm_head\.weight"):
        minigpt.load(tmp_path)


def test_benchmark_suite_accepts_checkpoint(trained, text_file, verify_case):
    (case,) = axes.expand_axes(
        {"model": [str(trained.folder)], "text": [str(text_file)], "kernels": ["tuned"]}
    )
    case = resolve_case(case)  # as the parent does for a worker
    assert pretrained.read_tokenizer(trained.folder).decode(inputs.tokenize_text(case)[:24].tolist()) == LINE
    assert verify_case(case)["status"] == "ok"


@pytest.mark.parametrize("pattern", ["checkpoint.json", "*.safetensors"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_truncated_checkpoint_error_names_file(pattern, fraction, checkpoint_directory):
    (file,) = checkpoint_directory.glob(pattern)
    file.write_bytes(file.read_bytes()[: int(fraction * file.stat().st_size)])
    with pytest.raises(minigpt.UsageError, match=f"{file.name} is truncated"):
        minigpt.load(checkpoint_directory)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [({"format_version": 2}, "version 2"), ({"tensors": "../other"}, "damaged"), ({"config": {}}, "damaged")],
)
def test_invalid_checkpoint_index_is_rejected(change, expected_message, checkpoint_directory):
    index = checkpoint_directory / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_bytes()) | change))
    with pytest.raises(minigpt.UsageError, match=expected_message):
        minigpt.load(checkpoint_directory)


SAVE_WITH_SIGKILL = """
import dataclasses, itertools, os, pathlib, signal, sys
from minigpt.storage import checkpoint

directory, call_index, calls = pathlib.Path(sys.argv[1]), int(sys.argv[2]), itertools.count()
old = checkpoint.Checkpoint(directory)
groups = {group: dict(old.read_tensors(group)) for group in ("weights", "means", "squares")}
arguments = dataclasses.replace(old.state, loss_scale=2.0), old.read_tokenizer(), old.read_history()

def kill_at_call(frame, event, function):
    changes_files = event == "c_return" and function.__name__ in ("open", "write", "replace", "unlink")
    if changes_files and next(calls) == call_index:
        os.kill(os.getpid(), signal.SIGKILL)

sys.setprofile(kill_at_call)
checkpoint.save_checkpoint(directory, *arguments, **groups)
"""


def test_sigkill_during_save_leaves_complete_checkpoint(checkpoint_directory):
    tensors, scales = read_checkpoint_contents(checkpoint_directory)[2:], []
    for call_index in itertools.count():
        status = subprocess.run(
            [sys.executable, "-c", SAVE_WITH_SIGKILL, checkpoint_directory, str(call_index)],
            timeout=SUBPROCESS_TIMEOUT_S,
        ).returncode
        np.testing.assert_equal(read_checkpoint_contents(checkpoint_directory)[2:], tensors)
        scales.append(Checkpoint(checkpoint_directory).state.loss_scale)
        if status != -signal.SIGKILL:
            break
        if scales[-1] == 2:
            subprocess.run(
                [sys.executable, "-c", SAVE_WITH_SIGKILL, checkpoint_directory, "-1"],
                check=True,
                timeout=SUBPROCESS_TIMEOUT_S,
            )
            break
    assert scales.count(1) >= 6
    assert scales[-1] == 2
    assert len(list(checkpoint_directory.iterdir())) == 5  # the next save removed the stale files
