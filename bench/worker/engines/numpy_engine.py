"""The NumPy baseline: the reference model in float32, on BLAS."""

import copy
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

from bench.schema.case import Case
from bench.worker.engines import TrainingState
from bench.worker.engines.allocator import keep_freed_memory
from bench.workloads.inputs import Inputs
from bench.workloads.single_ops import OP_WORKLOADS
from minigpt.config import AdamWConfig
from minigpt.reference import backward
from minigpt.reference.forward import Forward
from minigpt.weights import Weights


class Engine:
    def __init__(self, case: Case, weights: Weights) -> None:
        self.case, self.model = case, Forward(case.config, weights)
        self.workload: ForwardWorkload | DecodeWorkload | TrainWorkload

    def create_forward(self) -> "ForwardWorkload":
        self.workload = ForwardWorkload(self.case, self.model)
        return self.workload

    def create_decode(self) -> "DecodeWorkload":
        self.workload = DecodeWorkload(self.case, self.model)
        return self.workload

    def create_train(self) -> "TrainWorkload":
        self.workload = TrainWorkload(self.model)
        return self.workload

    def collect_metrics(self, step: Callable[[], object]) -> dict[str, Any]:
        keep_freed_memory(step)  # only now, so that the float64 check's memory has been given back
        persistent_bytes = sum(
            array.nbytes for array in (*self.model.weights.values(), *self.workload.get_persistent_arrays())
        )
        tracemalloc.start()
        step()
        transient_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # Apple's Accelerate has no pool to ask, and then the count is unknown.
        pools = [
            pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"
        ]
        uses_blas = self.case.workload not in OP_WORKLOADS or OP_WORKLOADS[self.case.workload].uses_blas
        return {
            "peak_mb": (persistent_bytes + transient_bytes) / 1e6,
            "threads": max(pools, default=None) if uses_blas else 1,
        }


class ForwardWorkload:
    def __init__(self, case: Case, model: Forward) -> None:
        self.workload, self.model = case.workload, model

    def set_inputs(self, inputs: Inputs) -> None:
        self.inputs = inputs

    def run_step(self) -> None:
        if self.workload == "forward":
            self.result = self.model.logits(self.inputs["ids"])
        elif self.workload == "prefill":
            self.result, self.cache = self.model.prefill(self.inputs["ids"])
        else:
            self.result = self.model.single_op(self.workload, self.inputs)

    def get_output(self) -> np.ndarray:
        return np.asarray(self.result)

    def get_persistent_arrays(self) -> list[np.ndarray]:
        return list(self.inputs.values())


class DecodeWorkload:
    def __init__(self, case: Case, model: Forward) -> None:
        config = case.config
        self.model = model
        shape = (2, case.batch, config.kv_head_count, case.seq, config.head_dim)
        self.cache = {f"h.{layer}.attn": np.zeros(shape, np.float32) for layer in range(config.layers)}

    def decode_teacher_forced(self, tokens: np.ndarray, position: int) -> np.ndarray:
        def update_kv_cache(name: str, k: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            keys, values = self.cache[name][:, :, :, : position + 1]
            keys[:, :, position:], values[:, :, position:] = k, v
            return keys, values

        return self.model.logits(tokens[:, None], update_kv_cache, position)[:, 0]

    def generate_tokens(self, tokens: np.ndarray, position: int, count: int) -> np.ndarray:
        generated_ids = np.empty((len(tokens), count), np.int32)
        for step in range(count):
            generated_ids[:, step] = tokens = self.decode_teacher_forced(tokens, position + step).argmax(-1)
        return generated_ids

    def get_persistent_arrays(self) -> list[np.ndarray]:
        return list(self.cache.values())


class TrainWorkload:
    def __init__(self, model: Forward) -> None:
        self.model = model
        first_moments, second_moments = (
            {name: np.zeros_like(w) for name, w in model.weights.items()} for _ in range(2)
        )
        self.training_state = TrainingState(model.weights, first_moments, second_moments, 0)

    def set_inputs(self, inputs: Inputs) -> None:
        self.inputs = inputs

    def run_step(self, learning_rate: float) -> None:
        state = self.training_state
        state.steps_taken += 1
        self.loss, self.gradients = backward.compute_loss_and_gradients(
            self.model.config, state.weights, **self.inputs
        )
        for name, weight in state.weights.items():
            moments = state.first_moments[name], state.second_moments[name]
            backward.adamw(
                AdamWConfig(), learning_rate, state.steps_taken, weight, self.gradients[name], *moments
            )

    def loss_and_gradients(self) -> tuple[float, Weights]:
        return float(self.loss), self.gradients

    def restore_state(self, state: TrainingState) -> None:
        self.training_state = copy.deepcopy(state)
        self.model.weights = self.training_state.weights

    def get_state(self) -> TrainingState:
        return copy.deepcopy(self.training_state)

    def get_persistent_arrays(self) -> list[np.ndarray]:
        return [
            *self.training_state.first_moments.values(),
            *self.training_state.second_moments.values(),
            *self.inputs.values(),
        ]
