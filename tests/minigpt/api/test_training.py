"""The training loop: results, resuming, interrupts and failures."""

import errno
import json
import math
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt import files
from minigpt.api import training, training_setup
from minigpt.cli.exit_status import format_user_error
from minigpt.config import PRECISIONS
from minigpt.reference.backward import adamw, compute_loss_and_gradients
from minigpt.storage import checkpoint, loss_history, pretrained
from minigpt.storage.checkpoint import Checkpoint
from minigpt.trainer import Trainer

from support.training_helpers import LINE, SHAPE, SHORT_RUN, read_checkpoint_contents, read_loss_table


@pytest.fixture(autouse=True)
def disabled_plots(monkeypatch):
    """A plot takes longer than one of these runs."""
    monkeypatch.setattr(loss_history, "write_plot", lambda *_: None)


@pytest.fixture(scope="module", autouse=True)
def verified_kernels(text_file, tmp_path_factory):
    """Pass the first-use checks before any test patches the trainer that they run."""
    for dtype in ("fp32", "fp16"):
        minigpt.train(tmp_path_factory.mktemp(dtype), text=text_file, dtype=dtype, **SHAPE, **SHORT_RUN)


def run_after_update(monkeypatch, step, action):
    update = Trainer.update

    def update_and_act(trainer, *arguments):
        update(trainer, *arguments)
        if trainer.steps_taken == step:
            action(trainer)

    monkeypatch.setattr(Trainer, "update", update_and_act)


def test_trained_model_reproduces_its_text(trained):
    assert "".join(minigpt.generate(trained.folder, "the cat", tokens=41, temperature=0)) == (LINE * 2)[7:]
    assert trained.whole_split
    assert trained.validation.loss < 0.3
    assert minigpt.evaluate(trained.folder, LINE * 5).loss == pytest.approx(trained.validation.loss, rel=1e-4)


def test_train_writes_loss_table_and_plot(trained):
    rows = read_loss_table(trained.folder)
    assert [int(row["step"]) for row in rows] == list(range(1, 151))
    assert float(rows[0]["loss"]) == pytest.approx(math.log(len(set(LINE))), abs=0.1)
    assert rows[0]["validation_loss"] == ""
    assert float(rows[-1]["validation_loss"]) == pytest.approx(trained.validation.loss, rel=1e-5)
    assert (trained.folder / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_train_shorter_than_default_warmup_reaches_peak_learning_rate(text_file, tmp_path):
    minigpt.train(tmp_path, text=text_file, steps=20, lr=0.01, **SHAPE)
    learning_rates = [float(row["lr"]) for row in read_loss_table(tmp_path)]
    assert (learning_rates[1], learning_rates[-1]) == (0.01, 0.001)


def test_checkpoint_with_warmup_above_steps_still_resumes(text_file, tmp_path):
    """Releases up to 0.2.0 could store one."""
    minigpt.train(tmp_path, text=text_file, **SHAPE, **SHORT_RUN)
    index_file = tmp_path / "checkpoint.json"
    index = json.loads(index_file.read_bytes())
    index["recipe"] |= {"steps": 8, "warmup": 100}
    index_file.write_text(json.dumps(index))
    minigpt.train(tmp_path, resume=True)
    assert float(read_loss_table(tmp_path)[-1]["lr"]) == pytest.approx(SHORT_RUN["lr"] * 8 / 100)


def test_train_matches_reference_with_clipping_and_weight_decay(text_file, tmp_path):
    options = (
        SHAPE
        | SHORT_RUN
        | {"text": str(text_file), "clip": 0.5, "weight_decay": 0.3, "beta2": 0.9, "seed": 7}
    )
    minigpt.train(tmp_path, **options)
    start = training_setup.plan_new_model(options)
    weights = {name: array.astype(np.float64) for name, array in start.weights}
    moments = {name: np.zeros((2, *array.shape)) for name, array in weights.items()}
    for step, row in enumerate(read_loss_table(tmp_path), 1):
        batch = start.corpus.sample_batch(np.random.default_rng([7, step]), SHAPE["batch"], SHAPE["seq"])
        loss, gradients = compute_loss_and_gradients(start.config, weights, *batch)
        norm = math.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        assert [float(row["loss"]), float(row["gradient_norm"])] == pytest.approx([loss, norm], rel=1e-3)
        assert norm > 0.5
        for name, gradient in gradients.items():
            rate = start.recipe.compute_learning_rate(step)
            adamw(start.recipe.adam, rate, step, weights[name], gradient * 0.5 / norm, *moments[name])
    for name, mean in Checkpoint(tmp_path).read_tensors("means"):
        assert np.linalg.norm(mean - moments[name][0]) < 1e-2 * np.linalg.norm(mean), name


def test_resumed_run_equals_uninterrupted_run(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_LOSS_SCALE_GROWTH_INTERVAL", 2)
    options = (
        SHAPE | SHORT_RUN | {"text": text_file, "dropout": 0.2, "dtype": "fp16", "batch": 8, "accumulate": 2}
    )
    minigpt.train(uninterrupted := tmp_path / "whole", **options)
    run_after_update(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        minigpt.train(resumed := tmp_path / "parts", **options)
    assert Checkpoint(resumed).state.step == 3
    minigpt.train(resumed, resume=True)
    np.testing.assert_equal(read_checkpoint_contents(resumed), read_checkpoint_contents(uninterrupted))
    assert read_loss_table(resumed) == read_loss_table(uninterrupted)
    assert pretrained.read_config(uninterrupted).dropout == 0


def test_train_saves_on_duplicate_sigterm(text_file, tmp_path, monkeypatch, request):
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, previous_handler))
    run_after_update(monkeypatch, 3, lambda _: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        minigpt.train(tmp_path, text=text_file, **SHAPE, **SHORT_RUN)
    assert Checkpoint(tmp_path).state.step == 3


def test_fp16_overflow_halves_loss_scale_and_retries_batch(text_file, tmp_path, monkeypatch):
    monkeypatch.setitem(PRECISIONS, "fp16", replace(PRECISIONS["fp16"], loss_scale=2.0**30))
    for dtype in ("fp16", "fp32"):
        minigpt.train(tmp_path / dtype, text=text_file, dtype=dtype, **SHAPE, **SHORT_RUN)
    for fp16_row, fp32_row in zip(
        read_loss_table(tmp_path / "fp16"), read_loss_table(tmp_path / "fp32"), strict=True
    ):
        assert 1 < float(fp16_row["loss_scale"]) < 2**30
        assert float(fp16_row["loss"]) == pytest.approx(float(fp32_row["loss"]), abs=0.01)


@pytest.mark.parametrize(("step", "validation"), [(3, 0.1), (4, 0.1), (4, 0)])
def test_nan_stops_run_and_keeps_last_checkpoint(step, validation, text_file, tmp_path, monkeypatch):
    def corrupt_weight(trainer):
        norm_weight = {"ln_f.weight": trainer.model.weights["ln_f.weight"]}
        trainer.model.write_arrays(norm_weight, {"ln_f.weight": np.full(SHAPE["dim"], np.nan)})

    run_after_update(monkeypatch, step, corrupt_weight)
    with pytest.raises(minigpt.Diverged, match="checkpoint of step 2 is kept"):
        minigpt.train(tmp_path, text=text_file, validation=validation, **SHAPE, **SHORT_RUN)
    assert len(read_loss_table(tmp_path)) == Checkpoint(tmp_path).state.step == 2
    assert all(np.isfinite(array).all() for array in pretrained.read_weights(tmp_path).values())


def test_full_disk_error_names_file_and_saved_step(text_file, tmp_path, monkeypatch):
    def raise_enospc(descriptor):
        raise OSError(errno.ENOSPC, "No space left")

    run_after_update(monkeypatch, 3, lambda trainer: monkeypatch.setattr(files.os, "fsync", raise_enospc))
    with pytest.raises(OSError, match="No space") as caught:
        minigpt.train(tmp_path, text=text_file, **SHAPE, **SHORT_RUN)
    assert format_user_error(caught.value).endswith(
        ".safetensors: No space left; the checkpoint of step 2 is kept"
    )
    assert len(read_loss_table(tmp_path)) == Checkpoint(tmp_path).state.step == 2


def test_train_treats_none_as_omitted_option(checkpoint_directory):
    options = dict.fromkeys(["text", "start_from", "beam", "dtype", "lr"])
    assert minigpt.train(checkpoint_directory, resume=True, steps=151, **options).loss < 0.3


def test_resumed_lora_run_equals_uninterrupted_run(trained, text_file, tmp_path, monkeypatch):
    options = SHORT_RUN | {"start_from": trained.folder, "text": text_file, "batch": 8, "accumulate": 2}
    options |= {"lora_rank": 2, "dtype": "fp16"}
    minigpt.train(tmp_path / "uninterrupted", **options)
    run_after_update(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        minigpt.train(tmp_path / "resumed", **options)
    minigpt.train(tmp_path / "resumed", resume=True)
    np.testing.assert_equal(
        read_checkpoint_contents(tmp_path / "resumed"), read_checkpoint_contents(tmp_path / "uninterrupted")
    )


def test_fine_tuning_starts_from_the_models_weights(trained, text_file, tmp_path):
    assert minigpt.train(tmp_path, start_from=trained.folder, text=text_file, steps=1, batch=4).loss < 0.3


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "holds a checkpoint"),
        ({"resume": True, "overwrite": True}, "exclude"),
        ({"resume": True, "dim": 32}, "cannot change --dim from 16 to 32"),
        ({"resume": True, "steps": 10}, "at step 150"),
        ({"resume": True, "text": LINE * 51}, "not the text"),
        ({"overwrite": True, "text": "short"}, "too short"),
        ({"overwrite": True, "start_from": Path("gpt2")}, "gpt2: no such directory$"),
        ({"overwrite": True, "steps": 0}, "--steps"),
        ({"overwrite": True, "steps": 5, "warmup": 6}, "--warmup 6 exceeds --steps 5"),
        ({"resume": True, "warmup": 151}, "--warmup 151 exceeds --steps 150"),
        ({"overwrite": True, "lr": math.nan}, "--lr"),
        ({"overwrite": True, "stpes": 5}, "no option"),
        ({"overwrite": True, "bias": "no"}, "--bias takes a value of type bool; not 'no'"),
        ({"overwrite": True, "min_lr": np.float32(0)}, "--min-lr takes a value of type float"),
        ({"overwrite": True, "start_from": 2}, "--from takes a value of type str or Path"),
        ({"overwrite": True, "vocab": 300}, "needs --tokenizer bpe"),
        ({"overwrite": True, "accumulate": 5}, "equal parts"),
        ({"overwrite": True, "dim": 2**20}, "GB"),
        ({"overwrite": True, "batch": 2**20, "seq": 1024}, "GB"),
        ({"overwrite": True, "start_from": "gpt2", "layers": 2}, "--layers cannot be set"),
        ({"overwrite": True, "kernels": "fast"}, "--kernels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_options_leave_output_directory_unchanged(
    options, expected_message, checkpoint_directory, tmp_path
):
    if "text" in options:
        (file := tmp_path / "other.txt").write_text(options["text"])
        options = options | {"text": file}
    before = {file: file.is_dir() or file.read_bytes() for file in checkpoint_directory.rglob("*")}
    with pytest.raises(minigpt.UsageError, match=expected_message):
        minigpt.train(checkpoint_directory, **options)
    assert {file: file.is_dir() or file.read_bytes() for file in checkpoint_directory.rglob("*")} == before


def test_concurrent_run_in_same_directory_is_rejected(checkpoint_directory):
    with (
        checkpoint.lock_directory(checkpoint_directory),
        pytest.raises(minigpt.UsageError, match="another run"),
    ):
        minigpt.train(checkpoint_directory, resume=True)


def test_train_rejects_unwritable_output_directory_before_first_step(text_file, tmp_path, monkeypatch):
    create_temporary_file = files.tempfile.TemporaryFile

    def deny_output_directory(dir):  # a file mode would not stop root
        if dir == tmp_path:
            raise PermissionError(errno.EACCES, "Permission denied")
        return create_temporary_file(dir=dir)

    monkeypatch.setattr(files.tempfile, "TemporaryFile", deny_output_directory)
    monkeypatch.setattr(Trainer, "backward", lambda _: pytest.fail("training started"))
    with pytest.raises(PermissionError) as caught:
        minigpt.train(tmp_path, text=text_file, **SHAPE, **SHORT_RUN)
    assert format_user_error(caught.value) == f"{tmp_path}: Permission denied"
