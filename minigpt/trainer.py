"""One training step: forward, backward and AdamW, captured once and replayed."""

import math
from dataclasses import replace

import numpy as np
from tinygrad import Context, Tensor, dtypes

from minigpt.config import PRECISIONS, AdamWConfig
from minigpt.errors import UsageError
from minigpt.model import GPT
from minigpt.runtime.random_state import RandomState
from minigpt.runtime.transfer import read, upload, write
from minigpt.scopes import scope
from minigpt.tinygrad_adapter.jit import CapturedStep
from minigpt.tinygrad_adapter.rng import use_random_state


class Trainer:
    """The model's weights stay FP32. With a narrower `dtype`, each step computes on copies of them.

    A step is `backward`, then `update`. The batch is split into `accumulate` micro-batches.
    """

    def __init__(
        self,
        model: GPT,
        batch: int,
        seq: int,
        dtype: str = "fp32",
        adam: AdamWConfig | None = None,
        accumulate: int = 1,
    ) -> None:
        if batch % accumulate:
            raise UsageError(f"batch {batch} does not split into {accumulate} equal parts")
        self.model, self.adam, self.accumulate = model, adam or AdamWConfig(), accumulate
        self.dtype = getattr(dtypes, PRECISIONS[dtype].array_dtype)
        self.steps_taken = 0
        self.dropout_state = RandomState()
        self.means, self.squares = self._allocate_zeros(), self._allocate_zeros()
        # The last batch's gradients times `loss_scale`. Without accumulation, tracing allocates them.
        self.gradients = self._allocate_zeros() if accumulate > 1 else {}
        self._ids, self._targets = (upload(np.zeros((batch // accumulate, seq), np.int32)) for _ in range(2))
        # Values that change between steps are tensors, since capture makes Python numbers constants.
        self._factors, self._loss_factor, self._is_accumulating, self._loss = (
            upload(np.zeros(n, np.float32)) for n in (4, 1, 1, 1)
        )
        self.loss_scale = PRECISIONS[dtype].loss_scale
        self._backward = CapturedStep(self._trace_backward, model.ops.create_tracing_context)
        self._norm = CapturedStep(self._trace_norm, model.ops.create_tracing_context)
        self._update = CapturedStep(self._trace_update, model.ops.create_tracing_context)

    @property
    def replays(self) -> list[CapturedStep]:
        """The captured steps of one training step without `gradient_norm`, in order."""
        return [*[self._backward] * self.accumulate, self._update]

    @property
    def loss_scale(self) -> float:
        return self._loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self._loss_scale = scale
        write(self._loss_factor, np.array([scale / self.accumulate]))

    def feed(self, ids: np.ndarray, targets: np.ndarray) -> None:
        self._micro_batches = list(
            zip(np.split(ids, self.accumulate), np.split(targets, self.accumulate), strict=True)
        )
        self._load_micro_batch(0)

    def backward(self) -> Tensor:
        """Compute the current batch's gradients. Return its loss, which the next call overwrites."""
        for index in range(self.accumulate):
            if self.accumulate > 1:
                self._load_micro_batch(index)
            loss, self.gradients = self._backward()
        return loss

    def gradient_norm(self) -> float:
        """The L2 norm of all the gradients together. Not finite if any of them overflowed."""
        return math.sqrt(read(self._norm()).sum(dtype=np.float64)) / self.loss_scale

    def update(self, rate: float, shrink: float = 1.0) -> None:
        """Take an AdamW step on the gradients times `shrink`."""
        self._advance_step(rate, shrink)
        self._update()

    def step(self, rate: float) -> Tensor:
        """`backward` and `update`, with no write between them: on Metal, a write waits for the GPU."""
        self._advance_step(rate, 1.0)
        loss = self.backward()
        self._update()
        return loss

    def _advance_step(self, learning_rate: float, gradient_scale: float) -> None:
        self.steps_taken += 1
        corrections = [1 / (1 - beta**self.steps_taken) for beta in (self.adam.beta1, self.adam.beta2)]
        write(self._factors, np.array([learning_rate, gradient_scale / self.loss_scale, *corrections]))

    def _load_micro_batch(self, index: int) -> None:
        ids, targets = self._micro_batches[index]
        write(self._ids, ids)
        write(self._targets, targets)
        write(self._is_accumulating, np.array([index > 0]))

    def _allocate_zeros(self) -> dict[str, Tensor]:
        return {name: upload(np.zeros(w.shape, np.float32)) for name, w in self.model.weights.items()}

    def _create_working_copy(self) -> GPT:
        model, weights = self.model, {}
        for name, weight in model.weights.items():
            with scope(_get_layer(name)):
                weights[name] = model.ops.cast_weight(weight, self.dtype)
        with scope("embed"):
            sinusoids = (
                None if model.sinusoids is None else model.ops.cast_weight(model.sinusoids, self.dtype)
            )
        return replace(model, weights=weights, sinusoids=sinusoids, dropout=model.config.dropout)

    @Context(TRAINING=1)
    def _trace_backward(self) -> tuple[Tensor, dict[str, Tensor]]:
        weights = self.model.weights
        with use_random_state(self.dropout_state.key, self.dropout_state.counter):
            loss = self._create_working_copy().loss(self._ids, self._targets)
        with scope("loss"):
            scaled = loss * self._loss_factor[0]
        gradients = dict(zip(weights, scaled.gradient(*weights.values()), strict=True))
        if self.accumulate == 1:
            gradients = {name: gradient.contiguous() for name, gradient in gradients.items()}
            return loss.realize(*gradients.values()), gradients
        with scope("optimizer"), scope("accumulate"):
            totals = [
                self._accumulate_tensor(self.gradients[name], gradient)
                for name, gradient in gradients.items()
            ]
            total_loss = self._accumulate_tensor(self._loss, loss / self.accumulate).realize(*totals)
            return total_loss.reshape(()), self.gradients

    def _accumulate_tensor(self, total: Tensor, addend: Tensor) -> Tensor:
        # Multiplying by 0 would propagate an earlier batch's inf or NaN.
        return total.assign((self._is_accumulating[0] > 0).where(total, 0) + addend)

    def _trace_norm(self) -> Tensor:
        with scope("optimizer"), scope("norm"):
            return self.model.ops.squared_norms(list(self.gradients.values()))

    def _trace_update(self) -> None:
        updated = []
        for name, weight in self.model.weights.items():
            with scope("optimizer"), scope(_get_layer(name)):
                state = self.gradients[name], self.means[name], self.squares[name]
                updated += self.model.ops.adamw(self.adam, weight, *state, self._factors)
        Tensor.realize(*updated)


def _get_layer(weight_name: str) -> str:
    return weight_name.rpartition(".")[0]
