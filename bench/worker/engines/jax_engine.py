"""The peer `jax`: the reference model under `jit` and `grad`, each step one XLA program."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.schema.case import Case
from bench.worker.engines import TrainingState
from bench.worker.engines.allocator import keep_freed_memory
from bench.workloads.inputs import Inputs
from minigpt.config import PRECISIONS, AdamWConfig
from minigpt.reference.backward import adamw
from minigpt.reference.forward import Forward
from minigpt.system import hardware
from minigpt.weights import Weights

Arrays = dict[str, Array]
Cache = dict[str, tuple[Array, Array]]  # each layer's keys and values: (batch, heads, seq, head_dim)


class Model(Forward):
    """The reference, in the forms that XLA runs fastest, and with FP32 where FP16 would overflow."""

    def multiply_weight(self, rows: Array, weight: Array) -> Array:
        """Given `weight.T`, XLA copies a large weight again for each token that it decodes."""
        return jnp.einsum("ri,oi->ro", rows, weight)

    def layernorm(self, name: str, x: Array) -> Array:
        return super().layernorm(name, x.astype(jnp.float32)).astype(x.dtype)

    def gelu(self, name: str, x: Array) -> Array:
        return super().gelu(name, x.astype(jnp.float32)).astype(x.dtype)

    def swiglu(self, name: str, x: Array) -> Array:
        return super().swiglu(name, x.astype(jnp.float32)).astype(x.dtype)

    def compute_row_max(self, scores: Array) -> Array:
        """A softmax does not depend on it, so its gradient would be wasted work."""
        return jax.lax.stop_gradient(super().compute_row_max(scores))

    def loss(self, logits: Array, targets: Array) -> Array:
        return -jnp.take_along_axis(
            jax.nn.log_softmax(logits.astype(jnp.float32)), targets[..., None], -1
        ).mean()

    def compute_attention(self, name: str, q: Array, k: Array, v: Array, start: Any) -> Array:
        dtype, cached = q.dtype, q.shape[2] < k.shape[2]
        on_cpu = jax.default_backend() == "cpu"
        if on_cpu or cached:  # XLA has no FP16 product with FP32 sums on the CPU, or for a single query
            q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        if on_cpu and not cached:  # JAX's own is not fused there, and its transposes cost 5% of a step
            return super().compute_attention(name, q, k, v, start).astype(dtype)
        attention_output = jax.nn.dot_product_attention(
            q.swapaxes(1, 2),
            k.swapaxes(1, 2),
            v.swapaxes(1, 2),
            mask=jnp.arange(k.shape[2]) <= start if cached else None,
            is_causal=not cached,
            implementation="cudnn" if not cached and _supports_flash_attention(q) else "xla",
        )
        return attention_output.swapaxes(1, 2).astype(dtype)


def _supports_flash_attention(q: Array) -> bool:
    """Return whether cuDNN supports the dtype and shape of `q` on this GPU."""
    *_, seq, head_dim = q.shape
    fits = q.dtype.itemsize == 2 and seq % 2 == 0 and head_dim % 8 == 0 and head_dim <= 128
    return fits and float(jax.devices()[0].compute_capability) >= 8


class Engine:
    def __init__(self, case: Case, weights: Weights) -> None:
        self.case = case
        self.threads = _start_backend(case)
        self.dtype = jnp.dtype(PRECISIONS[case.dtype].array_dtype)
        self.weights = _upload_arrays(weights, jnp.float32 if case.workload == "train" else self.dtype)

    def create_forward(self) -> "ForwardWorkload":
        return ForwardWorkload(self)

    def create_decode(self) -> "DecodeWorkload":
        return DecodeWorkload(self)

    def create_train(self) -> "TrainWorkload":
        return TrainWorkload(self)

    def collect_metrics(self, step: Callable[[], object]) -> dict[str, Any]:
        keep_freed_memory(step)  # only now, so that the float64 check's memory has been given back
        # No peak: XLA keeps none on the CPU, and the GPU's includes the scratch space of its tuning.
        return {"threads": self.threads} if self.case.device == "cpu" else {}

    def build_model(self, weights: Arrays) -> Model:
        return Model(self.case.config, {name: w.astype(self.dtype) for name, w in weights.items()}, jnp)


def _start_backend(case: Case) -> int:
    """XLA reads all this once, as it starts. Returns the number of CPU threads that it may use."""
    threads = case.usable_threads
    os.environ["PJRT_NPROC"] = str(threads)
    if case.device == "cpu" and hasattr(os, "sched_setaffinity"):  # its callers work beside its pool
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # a timing group shares the GPU
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32
    if case.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() != "gpu":
        raise hardware.UnavailableError('this jax cannot use CUDA; run: pip install "jax[cuda12]"')
    return threads


def _upload_arrays(arrays: Weights, dtype: Any = jnp.float32) -> Arrays:
    # Copies: on the CPU, an array may otherwise share its memory, which a donating step overwrites.
    return {name: jax.device_put(array.astype(dtype)) for name, array in arrays.items()}


def _download_arrays(arrays: Arrays) -> Weights:
    return {name: np.array(array) for name, array in arrays.items()}


class ForwardWorkload:
    def __init__(self, engine: Engine) -> None:
        self.weights = engine.weights

        def compute_outputs(weights: Arrays, ids: Array) -> tuple[Array, Cache]:
            model = engine.build_model(weights)
            return model.prefill(ids) if engine.case.workload == "prefill" else (model.logits(ids), {})

        self.compute_outputs = jax.jit(compute_outputs)

    def set_inputs(self, inputs: Inputs) -> None:
        self.ids = jax.device_put(inputs["ids"])

    def run_step(self) -> None:
        self.result, self.cache = self.compute_outputs(self.weights, self.ids)
        self.result.block_until_ready()

    def get_output(self) -> np.ndarray:
        return np.asarray(self.result, np.float32)


class DecodeWorkload:
    def __init__(self, engine: Engine) -> None:
        case, config = engine.case, engine.case.config
        shape = (case.batch, config.kv_head_count, case.decoded_length, config.head_dim)
        self.weights = engine.weights
        self.cache = {
            f"h.{layer}.attn": (jnp.zeros(shape, engine.dtype), jnp.zeros(shape, engine.dtype))
            for layer in range(config.layers)
        }
        self.decode = jax.jit(
            functools.partial(_decode_greedily, engine.build_model),
            static_argnames="count",
            donate_argnames="cache",
        )
        self.generate_tokens(np.zeros(case.batch, np.int32), 0, case.decoded_tokens)  # compiling is set-up

    def decode_teacher_forced(self, tokens: np.ndarray, position: int) -> np.ndarray:
        return np.asarray(self._run_steps(tokens, position, 1)[0], np.float32)

    def generate_tokens(self, tokens: np.ndarray, position: int, count: int) -> np.ndarray:
        return np.asarray(self._run_steps(tokens, position, count)[1]).T

    def _run_steps(self, tokens: np.ndarray, position: int, count: int) -> tuple[Array, Array]:
        self.cache, logits, generated_ids = self.decode(self.weights, self.cache, tokens, position, count)
        return logits, generated_ids


def _decode_greedily(
    model: Callable[[Arrays], Model], weights: Arrays, cache: Cache, tokens: Array, start: Array, count: int
) -> tuple[Cache, Array, Array]:
    """`count` greedy steps in one loop on the device: the cache, the last logits, and each step's picks."""
    gpt = model(weights)

    def decode_token(carried: tuple[Cache, Array, Array], position: Array) -> tuple[Any, Array]:
        cache, tokens, _ = carried

        def update_kv_cache(name: str, k: Array, v: Array) -> tuple[Array, Array]:
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=position, axis=2)
            cache[name] = put(cache[name][0], k), put(cache[name][1], v)
            return cache[name]

        logits = gpt.logits(tokens[:, None], update_kv_cache, position)[:, 0]
        generated_ids = logits.argmax(-1)
        return (cache, generated_ids, logits), generated_ids

    no_logits = jnp.zeros((len(tokens), gpt.config.vocab), weights["wte.weight"].dtype)
    (cache, _, logits), generated_ids = jax.lax.scan(
        decode_token, (cache, tokens, no_logits), start + jnp.arange(count)
    )
    return cache, logits, generated_ids


class TrainWorkload:
    def __init__(self, engine: Engine) -> None:
        self.build_model, self.steps_taken = engine.build_model, 0
        self.loss_scale = PRECISIONS[engine.case.dtype].loss_scale
        first_moments, second_moments = (jax.tree.map(jnp.zeros_like, engine.weights) for _ in range(2))
        self.state_arrays = [engine.weights, first_moments, second_moments]
        self.step = jax.jit(self._run_train_step, donate_argnames="state_arrays")

    def set_inputs(self, inputs: Inputs) -> None:
        self.inputs = jax.device_put(inputs)

    def run_step(self, learning_rate: float) -> None:
        self.steps_taken += 1
        self.state_arrays, self.loss, self.gradients = self.step(
            self.state_arrays, self.inputs, learning_rate, self.steps_taken
        )
        self.loss.block_until_ready()  # a program's outputs are all ready together

    def loss_and_gradients(self) -> tuple[float, Weights]:
        return float(self.loss), {
            name: g / self.loss_scale for name, g in _download_arrays(self.gradients).items()
        }

    def restore_state(self, state: TrainingState) -> None:
        self.state_arrays = [
            _upload_arrays(arrays) for arrays in (state.weights, state.first_moments, state.second_moments)
        ]
        self.steps_taken = state.steps_taken

    def get_state(self) -> TrainingState:
        weights, first_moments, second_moments = map(_download_arrays, self.state_arrays)
        return TrainingState(weights, first_moments, second_moments, self.steps_taken)

    def _run_train_step(
        self, state_arrays: list[Arrays], inputs: Arrays, learning_rate: Any, step: Any
    ) -> tuple[Any, Array, Arrays]:
        def scaled_loss(weights: Arrays) -> Array:
            model = self.build_model(weights)
            return model.loss(model.logits(inputs["ids"]), inputs["targets"]) * self.loss_scale

        weights, first_moments, second_moments = state_arrays
        loss, gradients = jax.value_and_grad(scaled_loss)(weights)
        for name, scaled in gradients.items():
            weights[name], first_moments[name], second_moments[name] = adamw(
                AdamWConfig(),
                learning_rate,
                step,
                weights[name],
                scaled / self.loss_scale,
                first_moments[name],
                second_moments[name],
                jnp,
            )
        return state_arrays, loss / self.loss_scale, gradients
