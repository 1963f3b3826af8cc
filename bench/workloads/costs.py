"""What a case costs, worked out from its shapes."""

import math
from typing import NamedTuple

from bench.schema.case import ITEM_SIZE_BY_DTYPE, MODEL_WORKLOADS, Case
from bench.schema.engines import ENGINES
from bench.workloads.single_ops import OP_WORKLOADS, OpSpec
from minigpt.quantization import BYTES_PER_WEIGHT, is_quantized
from minigpt.weights import count_parameters, get_adapter_shapes, shapes

_IDLE_WORKER_BYTES = 300e6
_CUDA_LIBRARY_BYTES = 2e9  # host memory of the driver, and of a peer's cuBLAS, cuDNN and compiler
_CUDA_CONTEXT_BYTES = 500e6


def count_flops(case: Case) -> float:
    """A step's useful work: its matmuls, less attention's masked half. For an op with none, its formula."""
    config, tokens = case.config, case.tokens_per_step
    if op := OP_WORKLOADS.get(case.workload):
        return tokens * op.count_flops(config, _get_mean_context(case))
    block_weights = sum(
        math.prod(shape)
        for name, shape in shapes(config).items()
        if name.startswith("h.") and len(shape) == 2
    )
    products = 2 * tokens * block_weights + 2 * _count_logit_rows(case) * config.dim * config.vocab
    attention = config.layers * 4 * tokens * config.dim * _get_mean_context(case)
    if case.workload != "train":
        return products + attention
    if case.lora_rank:  # frozen matrices have no gradient of their own
        return 2 * products + 3 * (attention + 2 * tokens * _count_trained_parameters(case))
    return 3 * (products + attention)


def _count_logit_rows(case: Case) -> int:
    return case.batch if case.workload == "prefill" else case.tokens_per_step


def _count_trained_parameters(case: Case) -> int:
    return sum(
        map(math.prod, (get_adapter_shapes(case.config, case.lora_rank) or shapes(case.config)).values())
    )


def count_min_bytes(case: Case) -> float:
    """What a step must move even if every intermediate stays in cache: weights, state, inputs and outputs."""
    config, tokens = case.config, case.tokens_per_step
    width = ITEM_SIZE_BY_DTYPE[case.dtype]
    # Each trained weight and its two moments are read and written in FP32.
    optimizer_bytes = 6 * 4 * _count_trained_parameters(case) * (case.workload == "train")
    if optimizer_bytes and not case.lora_rank:
        return optimizer_bytes
    if case.workload in MODEL_WORKLOADS:
        looked_up = ("wpe.weight", *["wte.weight"] * (not config.tied))
        weight_bytes = sum(
            math.prod(shape) * (BYTES_PER_WEIGHT if case.quantize and is_quantized(name, shape) else width)
            for name, shape in shapes(config).items()
            if name not in looked_up
        )
        position_bytes = width * config.layers * (config.qkv_width - config.dim)
        cache_bytes = tokens * position_bytes * _get_mean_context(case) * (case.workload == "decode")
        return optimizer_bytes + weight_bytes + cache_bytes + 4 * _count_logit_rows(case) * config.vocab
    op = OP_WORKLOADS[case.workload]
    return width * (tokens * op.count_moved_elements(config) + op.weight_matrix_count * config.dim**2)


def _get_mean_context(case: Case) -> float:
    """How many positions a token attends to, itself included."""
    if case.workload == "decode":
        return case.prompt_tokens + (case.decoded_tokens + 1) / 2
    return (case.seq + 1) / 2


def estimate_worker_bytes(case: Case) -> float:
    """Roughly the memory of a case's worker: enough to plan how many stay alive, and to refuse the absurd."""
    counts = _count_elements(case)
    activations = counts.activations + counts.scores
    if case.workload == "train":
        floats = 8 * counts.weights + 3 * (case.config.layers * activations + counts.logits)
    else:
        floats = 2 * (counts.weights + activations + counts.logits)
    return _IDLE_WORKER_BYTES + 4 * floats


def estimate_resident_bytes(case: Case) -> float:
    """Return the host memory that a worker keeps after its set-up."""
    if case.device != "cuda":  # Metal's buffers are host memory too
        return estimate_worker_bytes(case)
    return _IDLE_WORKER_BYTES + _CUDA_LIBRARY_BYTES + 4 * _count_elements(case).weights


def estimate_transient_bytes(case: Case) -> float:
    """Return the additional host memory of a worker's set-up: for CUDA, that of the float64 reference."""
    return max(0, estimate_worker_bytes(case) - estimate_resident_bytes(case))


def estimate_gpu_bytes(case: Case) -> float:
    """Return the CUDA device memory that a worker keeps, or 0 for a case on another device."""
    if case.device != "cuda":
        return 0
    counts = _count_elements(case)
    item_size = ITEM_SIZE_BY_DTYPE[case.dtype]
    has_fused_attention = case.kernels == "tuned" or ENGINES[case.engine].has_fused_attention
    # Twice the activations: one copy for their gradients, or for the allocator's slack.
    layer_bytes = 2 * item_size * counts.activations + (0 if has_fused_attention else 4 * counts.scores)
    if case.workload == "train":
        # FP32 weights, gradients and two moments, and a copy of the weights in the step's dtype.
        weight_bytes = (16 + item_size) * counts.weights
        tensor_bytes = weight_bytes + case.config.layers * layer_bytes + (8 + item_size) * counts.logits
    else:
        tensor_bytes = item_size * (counts.weights + counts.kv_cache) + layer_bytes + 8 * counts.logits
    return _CUDA_CONTEXT_BYTES + tensor_bytes


class _ElementCounts(NamedTuple):
    weights: int
    activations: int  # of one layer
    scores: int  # of one layer, before and after the softmax
    logits: int
    kv_cache: int


def _count_elements(case: Case) -> _ElementCounts:
    if case.target:  # its shapes are unknown: `config` is only a placeholder
        return _ElementCounts(0, 0, 0, 0, 0)
    config = case.config
    token_count = case.tokens_per_step
    is_model = case.workload in MODEL_WORKLOADS
    op = OP_WORKLOADS.get(case.workload)
    return _ElementCounts(
        weights=count_parameters(config) if is_model else 0,
        activations=token_count * (op.activation_count if op else OpSpec.activation_count) * config.dim,
        scores=2 * token_count * config.heads * case.seq if is_model or (op and op.has_scores) else 0,
        logits=token_count * config.vocab if is_model or (op and op.has_targets) else 0,
        kv_cache=2 * config.layers * case.batch * case.seq * config.dim
        if case.workload in ("decode", "prefill")
        else 0,
    )
