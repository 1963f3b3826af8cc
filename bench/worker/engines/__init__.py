"""The small protocol behind which each engine runs the workloads. Only workers import an engine."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from bench.schema.case import Case
from bench.schema.engines import ENGINES
from bench.schema.profile import HostTimes
from bench.workloads.inputs import Inputs
from minigpt.errors import UsageError
from minigpt.storage import architectures
from minigpt.system.hardware import UnavailableError
from minigpt.weights import Weights


class ForwardWorkload(Protocol):
    """`forward`, a single op, or `prefill`, which fills a KV cache and gives the last position's logits."""

    def set_inputs(self, inputs: Inputs) -> None: ...

    def run_step(self) -> None:
        """Compute, and wait for the device."""

    def get_output(self) -> np.ndarray: ...


class DecodeWorkload(Protocol):
    """`decode`, with a cache of at least the case's `decoded_length` positions.

    An engine that cannot be stepped also has `decode_sequence`, which forces (batch, count) tokens at once.
    """

    def decode_teacher_forced(self, tokens: np.ndarray, position: int) -> np.ndarray:
        """Consume one token per row at `position`, and return the logits: (batch, vocab)."""

    def generate_tokens(self, tokens: np.ndarray, position: int, count: int) -> np.ndarray:
        """Decode `count` tokens greedily from `tokens` at `position`, and return them: (batch, count)."""


@dataclass
class TrainingState:
    weights: Weights
    first_moments: Weights
    second_moments: Weights
    steps_taken: int


class TrainWorkload(Protocol):
    """`train`, with the settings of `Adam()`."""

    def set_inputs(self, inputs: Inputs) -> None: ...

    def run_step(self, learning_rate: float) -> None:
        """Take one step, and wait for the device."""

    def loss_and_gradients(self) -> tuple[float, Weights]:
        """Those of the last step."""

    def restore_state(self, state: TrainingState) -> None: ...

    def get_state(self) -> TrainingState: ...


class Engine(Protocol):
    """Built from a case and its weights. That raises `UnavailableError` if the case cannot run here."""

    def create_forward(self) -> ForwardWorkload: ...

    def create_decode(self) -> DecodeWorkload: ...

    def create_train(self) -> TrainWorkload:
        """An engine omits the workloads that its row of ENGINES does not list."""

    def collect_metrics(self, step: Callable[[], object]) -> dict[str, Any]:
        """Return the engine's metrics, as fields of `Reply`. It may call `step` to measure them."""


@dataclass
class TargetRun:
    """The first three steps of one instance of a target. A JIT runs, captures and replays them."""

    outputs: list[list[np.ndarray]]  # for each step
    state_paths: set[str] = field(default_factory=set)  # the tensors that were read before and after step 2
    state_changes: dict[str, np.ndarray] = field(default_factory=dict)  # for those that it changed
    has_positive_infinity: bool = False  # as a constant or in the state, so that an output may have it too


class Target(Protocol):
    """The engine of a user's own step, which has none of the workloads."""

    has_state: bool
    dtype: str
    host_times: HostTimes

    def set_up(self) -> TargetRun: ...

    def add_python_time(self) -> None:
        """Make each replay also last as long as the user's Python, which the capture removed."""

    def run_reference(self) -> TargetRun:
        """Run a new instance without BEAM, JIT or unfusing, and complete `host_times` from it."""

    def run_step(self) -> None: ...

    def get_output(self) -> list[np.ndarray]: ...


class SingleSequenceEngine:
    """The base of a peer that runs only GPT-2 and Llama, with batch 1, and is its own workload."""

    def __init__(self, case: Case) -> None:
        if case.batch > 1 or case.config.positions == "sinusoidal":
            raise UnavailableError(
                f"{case.engine} runs here only with --batch 1, and learned or rotary positions"
            )
        try:
            self.model_type = architectures.format_config(case.config)["model_type"]  # "gpt2" or "llama"
        except UsageError as error:
            raise UnavailableError(f"{case.engine} runs only GPT-2 and Llama: {error}") from error
        self.case = case

    def create_forward(self) -> Self:
        return self

    create_decode = create_forward

    def collect_metrics(self, step: Callable[[], object]) -> dict[str, Any]:
        return {"threads": self.case.usable_threads}

    def set_inputs(self, inputs: Inputs) -> None:
        self._prompt = inputs["ids"][0].tolist()


def import_engine(case: Case) -> Callable[[Case, Weights], Engine]:
    name = "target_engine" if case.target else ENGINES[case.engine].module
    return importlib.import_module(f"{__name__}.{name}").Engine
