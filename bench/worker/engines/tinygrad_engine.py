"""The Mini-GPT on tinygrad, through the very steps that `minigpt` trains and generates with."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Device, GlobalCounters, Tensor, UOp

from bench.schema.case import Case
from bench.worker.engines import TrainingState
from bench.workloads.inputs import Inputs
from bench.workloads.single_ops import OP_WORKLOADS
from minigpt import ops
from minigpt.config import PRECISIONS
from minigpt.decoder import Decoder
from minigpt.model import GPT
from minigpt.runtime.transfer import read, synchronize, upload, write
from minigpt.scopes import scope
from minigpt.system import caching
from minigpt.system.hardware import UnavailableError
from minigpt.tinygrad_adapter import capture_cache, kernel_cache
from minigpt.tinygrad_adapter.compatibility import IS_BEFORE_0_14, get_stock_thread_count
from minigpt.tinygrad_adapter.jit import CapturedStep, flatten_graph_launch
from minigpt.trainer import Trainer
from minigpt.weights import Weights


class Engine:
    def __init__(self, case: Case, weights: Weights) -> None:
        if IS_BEFORE_0_14 and case.kernels == "tuned":
            raise UnavailableError("tuned kernels need tinygrad 0.14")
        kernel_cache.install_cache()
        self.case = case
        stored_as = "fp32" if case.workload == "train" and not case.lora_rank else case.dtype
        self.model = GPT.load(
            case.config, weights, ops.for_kernels(case.kernels), stored_as, case.quantize, case.lora_rank > 0
        )
        self.replays: list[CapturedStep]  # those of one step, in order

    def cache_captures(self, key: str) -> contextlib.AbstractContextManager[None]:
        if IS_BEFORE_0_14:
            return contextlib.nullcontext()
        source_hash = caching.compute_digest(*map(caching.hash_package_source, ("bench", "minigpt")))
        # Tracing is what records a fallback.
        return capture_cache.use_cache(
            capture_cache.CaptureCache(key, source_hash, can_store=lambda: not self.model.ops.fallbacks)
        )

    def create_forward(self) -> "ForwardWorkload":
        function = ForwardWorkload(self.case, self.model)
        self.replays = [function.replay]
        return function

    def create_decode(self) -> "DecodeWorkload":
        decoder = Decoder(self.model, self.case.batch, self.case.seq)
        self.replays = [decoder.replay]
        return DecodeWorkload(decoder)

    def create_train(self) -> "TrainWorkload":
        trainer = Trainer(
            self.model, self.case.batch, self.case.seq, self.case.dtype, accumulate=self.case.accumulate
        )
        self.replays = trainer.replays
        return TrainWorkload(trainer)

    def collect_metrics(self, step: Callable[[], object]) -> dict[str, Any]:
        ops = self.model.ops
        threads = ops.threads if self.case.kernels == "tuned" else get_stock_thread_count()
        launches = [launch for replay in self.replays for launch in replay.launches]
        return {"threads": threads, "fallbacks": sorted(ops.fallbacks)} | collect_jit_metrics(launches)


def collect_jit_metrics(launches: list[UOp]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    if launches:
        gc.collect()
        # A replay allocates nothing: its intermediates share one arena, so current usage is the peak.
        metrics["peak_mb"] = GlobalCounters.mem_used_per_device[Device.DEFAULT] / 1e6
        metrics["launches"] = sum(len(flatten_graph_launch(launch)) for launch in launches)
    if kernel_cache.search_seconds:
        metrics["search_s"] = sum(kernel_cache.search_seconds.values())
    return metrics


class ForwardWorkload:
    def __init__(self, case: Case, model: GPT) -> None:
        self.case, self.model = case, model
        self.inputs: dict[str, Tensor] = {}
        self.replay = CapturedStep(self.compute_output, model.ops.create_tracing_context)
        if case.workload == "prefill":
            self.cache = model.allocate_cache(case.batch, case.seq)
            self.start = upload(np.zeros(1, np.int32)) if model.ops.position_on_device else 0

    def set_inputs(self, inputs: Inputs) -> None:
        for name, array in inputs.items():
            if name in self.inputs:
                write(self.inputs[name], array)
            else:
                self.inputs[name] = upload(
                    array.astype(PRECISIONS[self.case.dtype].array_dtype) if name == "x" else array
                )

    def compute_output(self) -> Tensor:
        if op := OP_WORKLOADS.get(self.case.workload):
            return op.compute(self.model, **self.inputs)
        if self.case.workload == "prefill":
            hidden_states = self.model.compute_hidden_states(self.inputs["ids"], self.cache, self.start)
            with scope("ln_f"):
                last = hidden_states[:, -1:].clone()
            return self.model.compute_logits(last)
        return self.model(self.inputs["ids"])

    def run_step(self) -> None:
        self.result = self.replay()
        synchronize()

    def get_output(self) -> np.ndarray:
        return read(self.result)


class DecodeWorkload:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    def decode_teacher_forced(self, tokens: np.ndarray, position: int) -> np.ndarray:
        self.decoder.set_position(position)
        self.decoder.set_tokens(tokens)
        return read(self.decoder.step())[:, 0]

    def generate_tokens(self, tokens: np.ndarray, position: int, count: int) -> np.ndarray:
        self.decoder.set_position(position)
        self.decoder.set_tokens(tokens)
        for _ in range(count):
            self.decoder.step()
        return self.decoder.read_generated_ids()[:, position:]


class TrainWorkload:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.model = trainer, trainer.model

    def set_inputs(self, inputs: Inputs) -> None:
        self.trainer.feed(**inputs)

    def run_step(self, learning_rate: float) -> None:
        self.loss = self.trainer.step(learning_rate)
        synchronize()

    def loss_and_gradients(self) -> tuple[float, Weights]:
        scaled = self.model.read_arrays(self.trainer.gradients)
        return float(read(self.loss)), {
            name: array / self.trainer.loss_scale for name, array in scaled.items()
        }

    def restore_state(self, state: TrainingState) -> None:
        self.model.write_arrays(self.model.weights, state.weights)
        self.model.write_arrays(self.trainer.means, state.first_moments)
        self.model.write_arrays(self.trainer.squares, state.second_moments)
        self.trainer.steps_taken = state.steps_taken

    def get_state(self) -> TrainingState:
        weights, first_moments, second_moments = map(
            self.model.read_arrays, (self.model.weights, self.trainer.means, self.trainer.squares)
        )
        return TrainingState(weights, first_moments, second_moments, self.trainer.steps_taken)
