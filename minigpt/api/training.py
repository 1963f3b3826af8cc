"""The training loop: steps, validation and checkpoints."""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from minigpt.api import training_setup
from minigpt.api.evaluation import Evaluation, get_window_starts, score_windows
from minigpt.api.first_use import Workload, verify_first_use
from minigpt.api.options import TrainOptions
from minigpt.api.runtime_config import Runtime
from minigpt.errors import Diverged, UsageError
from minigpt.files import create_writable_directory
from minigpt.progress import ProgressReporter, log
from minigpt.storage import checkpoint, loss_history, pretrained, stored_paths
from minigpt.storage.output_directory import validate_output_directory
from minigpt.validation import parse_options
from minigpt.weights import count_parameters

# A validation takes at most this many batches, spread evenly over its split.
_PERIODIC_VALIDATION_BATCHES, _FINAL_VALIDATION_BATCHES = 20, 512
_LOSS_SCALE_GROWTH_INTERVAL, _MAX_LOSS_SCALE = 200, 2.0**24
_DUPLICATE_SIGNAL_S = 1.0  # `timeout` sends SIGTERM twice: to the process, and then to its group


@dataclass(frozen=True)
class Trained:
    folder: Path
    steps: int
    loss: float  # of the last batch
    validation: Evaluation | None
    whole_split: bool  # whether that validation scored every window
    setup_seconds: float  # reading the text, loading, compiling and the first step
    seconds: float  # the remaining time
    best_step: int | None = None  # of the checkpoint in `folder / "best"`; None without a validation split


def train(
    out: str | Path, *, resume: bool = False, overwrite: bool = False, **options: Unpack[TrainOptions]
) -> Trained:
    """Train a model, and save its checkpoint, loss table and plot in the directory `out`."""
    start_time, directory = time.perf_counter(), Path(out)
    options = parse_options(options, TrainOptions)
    runtime = Runtime.from_options(options)
    validate_output_directory(directory, resume=resume, overwrite=overwrite)
    provided_options: dict[str, Any] = dict(options)
    if "quantize" in options:
        provided_options["quantize"] = runtime.quantize
    if "text" in options:
        provided_options["text"] = str(Path(options["text"]).absolute())
    if "start_from" in options:
        if isinstance(options["start_from"], Path) and not resume:
            # Converted to a string, a missing directory would be treated as a hub id.
            pretrained.locate_model(options["start_from"])
        provided_options["start_from"] = str(options["start_from"])
    if resume:
        resumed = checkpoint.Checkpoint(directory)
        options.setdefault("dtype", resumed.state.dtype)
        plan = training_setup.plan_resume(resumed, provided_options)
    else:
        plan = (
            training_setup.plan_fine_tuning(provided_options)
            if "start_from" in options
            else training_setup.plan_new_model(provided_options)
        )
    if runtime.device != "cuda":  # a CUDA GPU has its own memory
        plan.require_memory()
    create_writable_directory(directory)
    with checkpoint.lock_directory(directory):
        # Another run may have finished while the text was read.
        validate_output_directory(directory, resume=resume, overwrite=overwrite)
        runtime = replace(Runtime.from_options(options), quantize=plan.recipe.quantize)
        return TrainingLoop(directory, plan, runtime).run_to_completion(start_time)


class TrainingLoop:
    def __init__(self, directory: Path, plan: training_setup.TrainingPlan, runtime: Runtime) -> None:
        ops = runtime.create_ops()
        from minigpt.model import GPT
        from minigpt.scorer import Scorer
        from minigpt.trainer import Trainer

        self.directory, self.corpus, self.dtype = directory, plan.corpus, runtime.dtype
        self.recipe = recipe = plan.recipe
        log.info(
            f"{self.corpus.name}: {len(self.corpus.training):,} tokens to train on, "
            f"{len(self.corpus.validation):,} to validate on, a vocabulary of {plan.config.vocab:,}"
        )
        log.info(f"{count_parameters(plan.config):,} parameters; {runtime}")
        stored_dtype = self.dtype if recipe.lora_rank else "fp32"  # only trained weights need FP32
        verify_first_use(runtime, Workload.TRAIN, plan.config)
        validation_runtime = replace(runtime, dtype=stored_dtype)
        verify_first_use(validation_runtime, Workload.FORWARD, plan.config)
        self.model = GPT.load(
            plan.config, plan.weights, ops, stored_dtype, recipe.quantize, has_adapters=recipe.lora_rank > 0
        )
        self.trainer = Trainer(
            self.model, recipe.batch, recipe.seq, self.dtype, recipe.adam, recipe.accumulate
        )
        self.scorer = Scorer(self.model, recipe.batch // recipe.accumulate, recipe.seq)
        self.history = np.zeros((recipe.steps, len(loss_history.COLUMNS)))
        self.saved_step = 0
        self.validation: Evaluation | None = None
        self.whole_split = False
        self.best_step: int | None = None
        self.best_loss = math.inf
        if recipe.text:
            stored_paths.record_text_location(recipe.text, self.corpus.sha256)
        if plan.resumed:
            self._restore_checkpoint(plan.resumed)

    @property
    def step(self) -> int:
        return self.trainer.steps_taken

    def run_to_completion(self, start_time: float) -> Trained:
        try:
            if self.step == self.recipe.steps:
                self._run_validation()
                setup_seconds = time.perf_counter() - start_time
            else:
                setup_seconds = self._run_steps() - start_time
        except Diverged as error:
            fix = "a lower --lr" + (" or --dtype fp32" if self.dtype == "fp16" else "")
            raise Diverged(
                f"training stopped after step {self.step}: {error}; {self._describe_saved_state()}; try {fix}"
            ) from None
        except OSError as error:
            error.add_note(self._describe_saved_state())
            raise
        finally:
            # After an OSError such as ENOSPC, writing the plot would fail too and mask that error.
            if self.saved_step and not isinstance(sys.exception(), OSError):
                loss_history.write_plot(self.directory, self.history[: self.saved_step])
        loss, seconds = (
            float(self.history[-1, loss_history.LOSS]),
            time.perf_counter() - start_time - setup_seconds,
        )
        return Trained(
            self.directory,
            self.step,
            loss,
            self.validation,
            self.whole_split,
            setup_seconds,
            seconds,
            self.best_step,
        )

    def _describe_saved_state(self) -> str:
        return f"the checkpoint of step {self.saved_step} is kept" if self.saved_step else "nothing was saved"

    def _run_steps(self) -> float:
        """Return the time at which the first step ended. It compiles, so the token rate excludes it."""
        recipe, tokens = self.recipe, self.recipe.batch * self.recipe.seq
        self._run_validation()
        log.info(self._format_progress())
        self._run_step()
        first_step_end, reporter, is_report_due = (
            time.perf_counter(),
            ProgressReporter((recipe.steps - self.step) * tokens),
            False,
        )
        with _defer_interrupts() as interrupted:
            while True:
                is_last_step = self.step == recipe.steps
                if is_last_step or self.step % recipe.save_every == 0:
                    self.history[self.step - 1, loss_history.VALIDATION_LOSS] = self._run_validation()
                    self._save_checkpoint()
                    is_report_due = True
                if is_report_due:
                    reporter.log_progress(self._format_progress())
                if is_last_step:
                    return first_step_end
                if interrupted.is_set():
                    self._save_checkpoint()
                    log.info(f"stopped and saved at step {self.step}; use --resume to continue")
                    raise KeyboardInterrupt
                self._run_step()
                is_report_due = reporter.record_tokens(tokens)

    def _run_step(self) -> None:
        from minigpt.runtime.transfer import read

        recipe, trainer, step = self.recipe, self.trainer, self.step + 1
        while True:
            rng = np.random.default_rng([recipe.seed, step])
            trainer.feed(*self.corpus.sample_batch(rng, recipe.batch, recipe.seq))
            trainer.dropout_state.seed(rng)
            loss, norm = float(read(trainer.backward())), trainer.gradient_norm()
            if not math.isfinite(loss):
                raise Diverged(f"the loss is {'NaN' if math.isnan(loss) else loss}")
            if math.isfinite(norm):
                break
            if trainer.loss_scale <= 1:
                raise Diverged("the gradients are NaN or infinite")
            trainer.loss_scale /= 2  # FP16 overflowed, so retry the batch
        trainer.update(
            rate := recipe.compute_learning_rate(step), recipe.clip / norm if 0 < recipe.clip < norm else 1.0
        )
        self.history[step - 1] = step, loss, math.nan, rate, norm, trainer.loss_scale
        self.validation = None
        if self.dtype == "fp16" and step % _LOSS_SCALE_GROWTH_INTERVAL == 0:
            trainer.loss_scale = min(2 * trainer.loss_scale, _MAX_LOSS_SCALE)

    def _run_validation(self) -> float:
        if not len(self.corpus.validation):
            return math.nan
        batches = (
            _FINAL_VALIDATION_BATCHES if self.step == self.recipe.steps else _PERIODIC_VALIDATION_BATCHES
        )
        self.validation, self.whole_split = self._score_validation_sample(batches)
        return self.validation.loss

    def _score_validation_sample(self, max_batch_count: int) -> tuple[Evaluation, bool]:
        """Return the score of evenly spaced windows of the split, and whether those were all its windows."""
        tokens, seq = self.corpus.validation, self.recipe.seq
        starts = get_window_starts(len(tokens), seq, seq)
        stride = math.ceil(len(starts) / (max_batch_count * self.recipe.batch))
        return score_windows(self.scorer, tokens, starts[::stride], seq), stride == 1

    def _compute_ranking_loss(self) -> float:
        """Return the loss that selects the best checkpoint: always on the same windows, to be comparable."""
        if self.validation and self.step < self.recipe.steps:
            return self.validation.loss
        return self._score_validation_sample(_PERIODIC_VALIDATION_BATCHES)[0].loss

    def _format_progress(self) -> str:
        state = f"step {self.step}/{self.recipe.steps}"
        if self.step:
            state += f"  loss {self.history[self.step - 1, loss_history.LOSS]:.4f}"
        return state + (f"  validation {self.validation.loss:.4f}" if self.validation else "")

    def _save_checkpoint(self) -> None:
        if not self.validation:  # finite weights can still overflow, which only a forward pass detects
            score_windows(self.scorer, self.corpus.training, range(1), self.recipe.seq)
        self._write_checkpoint(self.directory)
        previous_saved_step, self.saved_step = self.saved_step, self.step
        loss_history.write_table(self.directory, self.history[: self.step], previous_saved_step)
        if not previous_saved_step:  # under --overwrite, the best checkpoint so far is the replaced run's
            checkpoint.remove_checkpoint(self.directory / checkpoint.BEST)
        if self.validation:
            self._save_if_best()

    def _save_if_best(self) -> None:
        if (loss := self._compute_ranking_loss()) < self.best_loss:
            (self.directory / checkpoint.BEST).mkdir(exist_ok=True)
            self._write_checkpoint(self.directory / checkpoint.BEST)
            self.best_step = self.step
            self.best_loss = loss

    def _write_checkpoint(self, directory: Path) -> None:
        trainer, rows = self.trainer, self.history[: self.step]
        weights, means, squares = map(
            self.model.read_arrays, (self.model.weights, trainer.means, trainer.squares)
        )
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise Diverged("a weight is NaN or infinite")
        weights |= self.model.read_frozen_arrays()
        recipe = stored_paths.remove_absolute_paths(self.recipe, directory)
        state = checkpoint.State(
            self.step, self.model.config, recipe, self.corpus.sha256, self.dtype, trainer.loss_scale
        )
        checkpoint.save_checkpoint(
            directory, state, self.corpus.tokenizer, rows, weights=weights, means=means, squares=squares
        )

    def _restore_checkpoint(self, resumed: checkpoint.Checkpoint) -> None:
        trainer, state = self.trainer, resumed.state
        self.model.write_arrays(trainer.means, dict(resumed.read_tensors("means")))
        self.model.write_arrays(trainer.squares, dict(resumed.read_tensors("squares")))
        self.history[: state.step] = resumed.read_history()
        trainer.steps_taken = self.saved_step = state.step
        if state.dtype == self.dtype:
            trainer.loss_scale = state.loss_scale
        # SIGKILL may have truncated the table.
        loss_history.write_table(self.directory, self.history[: state.step], 0)
        if len(self.corpus.validation):
            self._restore_best(resumed)

    def _restore_best(self, resumed: checkpoint.Checkpoint) -> None:
        """Score the best checkpoint again, since a new --batch changes the validation sample."""
        if checkpoint.has_checkpoint(best_directory := self.directory / checkpoint.BEST):
            best = checkpoint.Checkpoint(best_directory)
            best_config = replace(best.state.config, dropout=resumed.state.config.dropout)
            if (best_config, best.state.text_sha256) != (resumed.state.config, resumed.state.text_sha256):
                raise UsageError(f"{best_directory} holds a checkpoint of another run; move it")
            self.model.write_arrays(
                self.model.weights, dict(best.read_tensors("weights", self.model.weights))
            )
            self.best_step = best.state.step
            self.best_loss = self._compute_ranking_loss()
            self.model.write_arrays(
                self.model.weights, dict(resumed.read_tensors("weights", self.model.weights))
            )
        self._save_if_best()


@contextlib.contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """Defer the first SIGINT or SIGTERM until the step is complete. A second one interrupts at once."""
    interrupted = threading.Event()
    first_signal_time = math.inf

    def record_interrupt(number: int, _: object) -> None:
        nonlocal first_signal_time
        first_signal_time = min(first_signal_time, time.monotonic())
        is_duplicate = number == signal.SIGTERM and time.monotonic() - first_signal_time < _DUPLICATE_SIGNAL_S
        if interrupted.is_set() and not is_duplicate:
            raise KeyboardInterrupt
        interrupted.set()

    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            in_main_thread = threading.current_thread() is threading.main_thread()
            if in_main_thread and signal.getsignal(number) is signal.default_int_handler:
                handlers.callback(signal.signal, number, signal.signal(number, record_interrupt))
        yield interrupted
