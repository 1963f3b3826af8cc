"""The peers `torch` and `torch-compile`. On CUDA, `torch-compile` replays each whole step as one graph.

On Metal they use PyTorch's MPS backend.
"""

import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.schema.case import Case
from bench.worker.engines import TrainingState
from bench.worker.engines.allocator import keep_freed_memory
from bench.worker.engines.torch_model import GPT, Position, read_tensor
from bench.workloads.inputs import Inputs
from minigpt.config import PRECISIONS, AdamWConfig
from minigpt.system import hardware
from minigpt.weights import Weights

TORCH_DEVICES = {"cpu": "cpu", "cuda": "cuda", "metal": "mps"}


class Engine:
    def __init__(self, case: Case, weights: Weights) -> None:
        self.case, self.compiles = case, case.engine == "torch-compile"
        self.device = TORCH_DEVICES[case.device]
        self._check_machine()
        torch.set_num_threads(case.usable_threads)
        torch.set_float32_matmul_precision("highest")  # no TF32
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        self.dtype = getattr(torch, PRECISIONS[case.dtype].array_dtype)
        self.model = GPT(
            case.config, weights, self.device, torch.float if case.workload == "train" else self.dtype
        )

    def create_forward(self) -> "ForwardWorkload":
        return ForwardWorkload(self)

    def create_decode(self) -> "DecodeWorkload":
        return CompiledDecodeWorkload(self) if self.compiles else DecodeWorkload(self)

    def create_train(self) -> "TrainWorkload":
        return TrainWorkload(self)

    def collect_metrics(self, step: Callable[[], object]) -> dict[str, Any]:
        keep_freed_memory(step)  # only now, so that the float64 check's memory has been given back
        if self.case.device == "cpu":  # where PyTorch keeps no count of its memory
            return {"threads": torch.get_num_threads()}
        if self.case.device == "metal":  # MPS records no peak
            return {}
        if not self.compiles:  # a graph allocates as it is captured, and the count starts there
            torch.cuda.reset_peak_memory_stats()
        step()
        return {"peak_mb": torch.cuda.max_memory_allocated() / 1e6}

    def compile_function(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if not self.compiles:
            return function
        from torch._inductor import config  # slow to import, and eager mode has no use for it

        # Frozen weights are packed once. That makes decode no faster, and training can't have it.
        config.freezing = self.case.workload in ("forward", "prefill")
        # With this, Inductor writes its own matrix-vector kernels, and fuses into them.
        tunes = self.case.device == "cuda" and self.case.workload == "decode"
        # On the CPU, no graph hides the Python between Inductor's kernels.
        options: dict[str, Any] = {
            "coordinate_descent_tuning": tunes,
            "cpp_wrapper": self.case.device == "cpu",
        }
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def wrap_in_graph(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return CudaGraph(step) if self.compiles and self.case.device == "cuda" else step

    def allocate_integers(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.long, device=self.device)

    def synchronize_device(self) -> None:
        if self.case.device == "cuda":
            torch.cuda.synchronize()
        elif self.case.device == "metal":
            torch.mps.synchronize()

    def _check_machine(self) -> None:
        if self.case.device == "cuda" and not torch.cuda.is_available():
            raise hardware.UnavailableError(
                f"torch {torch.__version__} cannot use CUDA here; "
                "install the build for your driver from pytorch.org/get-started"
            )
        if self.case.device == "metal" and not torch.backends.mps.is_available():
            raise hardware.UnavailableError(
                f"torch {torch.__version__} cannot use MPS here; "
                "install its arm64 build, on a macOS version that it supports"
            )
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if self.compiles and self.case.device == "cpu" and not shutil.which(compiler):
            raise hardware.UnavailableError(
                f"torch.compile needs {compiler}; install it, or name another in CXX"
            )


class CudaGraph:
    """A step on fixed tensors. Its first call compiles and tunes, which a capture can't hold."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self.step, self.stream = step, torch.cuda.Stream()
        self.warm = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Tensor:
        if not self.warm:
            self.warm = True
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                output = self.step()
            torch.cuda.synchronize()
            return output
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            torch.cuda.reset_peak_memory_stats()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.output = self.step()
        self.graph.replay()
        return self.output


class ForwardWorkload:
    def __init__(self, engine: Engine) -> None:
        self.synchronize_device, self.ids = (
            engine.synchronize_device,
            engine.allocate_integers(engine.case.batch, engine.case.seq),
        )
        logits = engine.compile_function(engine.model.logits)
        cache = engine.model.allocate_cache(*self.ids.shape) if engine.case.workload == "prefill" else None
        self.step = engine.wrap_in_graph(lambda: logits(self.ids, cache))

    def set_inputs(self, inputs: Inputs) -> None:
        self.ids.copy_(torch.from_numpy(inputs["ids"]))

    @torch.inference_mode()
    def run_step(self) -> None:
        self.result = self.step()
        self.synchronize_device()

    def get_output(self) -> np.ndarray:
        return read_tensor(self.result)


class DecodeWorkload:
    """Eager: the position is a Python number, so attention reads only the filled part of the cache."""

    def __init__(self, engine: Engine) -> None:
        case, self.model = engine.case, engine.model
        self.cache = self.model.allocate_cache(case.batch, case.decoded_length)
        self.last, self.generated_ids = (
            engine.allocate_integers(case.batch, 1),
            engine.allocate_integers(case.batch, case.seq),
        )

    def decode_teacher_forced(self, tokens: np.ndarray, position: int) -> np.ndarray:
        return read_tensor(self._run_steps(tokens, position, 1))

    def generate_tokens(self, tokens: np.ndarray, position: int, count: int) -> np.ndarray:
        self._run_steps(tokens, position, count)
        return read_tensor(self.generated_ids[:, position : position + count])

    @torch.inference_mode()
    def _run_steps(self, tokens: np.ndarray, position: int, count: int) -> Tensor:
        self.last.copy_(torch.tensor(tokens[:, None]))
        return self._run_loop(position, count)

    def _run_loop(self, start: int, count: int) -> Tensor:
        for position in range(start, start + count):
            logits = self._decode_token(position)
        return logits

    def _decode_token(self, position: Position) -> Tensor:
        logits = self.model.logits(self.last, self.cache, position)[:, 0]
        self.last.copy_(logits.argmax(-1, keepdim=True))
        self.generated_ids[:, position if isinstance(position, Tensor) else slice(position, position + 1)] = (
            self.last
        )
        return logits


class CompiledDecodeWorkload(DecodeWorkload):
    """The position is a tensor and the cache is masked, so one compiled step serves every position."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.position = engine.allocate_integers(1)
        self.step = engine.wrap_in_graph(engine.compile_function(self._decode_and_advance))

    def _run_loop(self, start: int, count: int) -> Tensor:
        self.position.fill_(start)
        for _ in range(count):
            logits = self.step()
        return logits

    def _decode_and_advance(self) -> Tensor:
        logits = self._decode_token(self.position)
        self.position.add_(1)
        return logits


class TrainWorkload:
    """Narrow dtypes are autocast over FP32 weights. The fused AdamW divides out FP16's fixed loss scale."""

    def __init__(self, engine: Engine) -> None:
        case, self.model, self.synchronize_device = engine.case, engine.model, engine.synchronize_device
        self.use_fp16, self.dtype = case.dtype == "fp16", engine.dtype
        self.inputs = {name: engine.allocate_integers(case.batch, case.seq) for name in ("ids", "targets")}
        self.learning_rate = torch.zeros((), device=engine.device)  # a graph would freeze a Python number
        adam, weights = AdamWConfig(), self.model.weights.values()
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [w for w in weights if w.ndim > 1], "weight_decay": adam.weight_decay},
                {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
            ],
            self.learning_rate,
            (adam.beta1, adam.beta2),
            adam.eps,
            fused=True,
            capturable=engine.compiles and case.device == "cuda",
        )
        # Not every release's fused AdamW for MPS applies grad_scale.
        self.unscales_gradients = self.use_fp16 and case.device == "metal"
        if self.use_fp16 and not self.unscales_gradients:
            # As GradScaler does, less its search for overflow, which no engine times
            vars(self.optimizer)["grad_scale"] = torch.tensor(
                PRECISIONS["fp16"].loss_scale, device=engine.device
            )
        self.find_loss, self.step = (
            engine.compile_function(self.model.loss),
            engine.wrap_in_graph(self._run_train_step),
        )

    def set_inputs(self, inputs: Inputs) -> None:
        for name, tensor in self.inputs.items():
            tensor.copy_(torch.from_numpy(inputs[name]))

    def run_step(self, learning_rate: float) -> None:
        self.learning_rate.fill_(learning_rate)
        self.loss = self.step()
        self.synchronize_device()

    def loss_and_gradients(self) -> tuple[float, Weights]:
        gradients = {name: w.grad for name, w in self.model.weights.items() if w.grad is not None}
        return float(self.loss), self.model.read_unpadded(gradients)

    @torch.no_grad()
    def restore_state(self, state: TrainingState) -> None:
        for tensors, arrays in zip(
            self._get_state_tensors(), (state.weights, state.first_moments, state.second_moments), strict=True
        ):
            for name, tensor in tensors.items():
                tensor.copy_(self.model.pad_vocabulary(name, arrays[name]))
        for steps in self._get_optimizer_state("step").values():
            steps.fill_(state.steps_taken)

    def get_state(self) -> TrainingState:
        weights, first_moments, second_moments = map(self.model.read_unpadded, self._get_state_tensors())
        return TrainingState(
            weights, first_moments, second_moments, int(self._get_optimizer_state("step")["wte.weight"])
        )

    def _run_train_step(self) -> Tensor:
        self.optimizer.zero_grad()
        is_narrow = self.dtype != torch.float
        with torch.autocast(
            self.model.device, self.dtype if is_narrow else None, enabled=is_narrow, cache_enabled=False
        ):
            loss = self.find_loss(**self.inputs)
        (loss * PRECISIONS["fp16"].loss_scale if self.use_fp16 else loss).backward()
        if self.unscales_gradients:
            gradients = [weight.grad for weight in self.model.weights.values() if weight.grad is not None]
            torch._foreach_div_(gradients, PRECISIONS["fp16"].loss_scale)
        self.optimizer.step()
        return loss.detach()

    def _get_state_tensors(self) -> list[dict[str, Tensor]]:
        return [
            self.model.weights,
            self._get_optimizer_state("exp_avg"),
            self._get_optimizer_state("exp_avg_sq"),
        ]

    def _get_optimizer_state(self, key: str) -> dict[str, Tensor]:
        """What the optimizer has kept for each weight since its first step."""
        return {name: self.optimizer.state[weight][key] for name, weight in self.model.weights.items()}
