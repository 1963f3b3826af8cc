"""GPT-2 and Llama as Hugging Face stores them: their config fields, and the tensors behind each weight."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from minigpt.config import NORM_EPS, Config
from minigpt.errors import UsageError

# Constants that some files store: causal masks and rotary frequencies.
CONSTANT_KEY = re.compile(r"h\.\d+\.attn\.(masked_)?bias|(.*\.)?rotary_emb\.inv_freq")
_WRAPPER_PREFIX = re.compile(r"^(_orig_mod\.)?(transformer\.|model\.)?")  # torch.compile adds the first

# For each model type, the stored name of each field of Config.
_FIELD_NAMES = {
    "gpt2": {
        "vocab": "vocab_size",
        "context": "n_positions",
        "dim": "n_embd",
        "heads": "n_head",
        "layers": "n_layer",
        "mlp_dim": "n_inner",
        "norm_eps": "layer_norm_epsilon",
        "tied": "tie_word_embeddings",
    },
    "llama": {
        "vocab": "vocab_size",
        "context": "max_position_embeddings",
        "dim": "hidden_size",
        "heads": "num_attention_heads",
        "layers": "num_hidden_layers",
        "mlp_dim": "intermediate_size",
        "kv_heads": "num_key_value_heads",
        "norm_eps": "rms_norm_eps",
        "rotary_base": "rope_theta",
        "tied": "tie_word_embeddings",
    },
}
# The values of the fields that a model type fixes, and the defaults of those that a file may omit.
_FIXED_FIELDS: dict[str, dict[str, Any]] = {
    "gpt2": {"positions": "learned", "normalization": "layer", "activation": "gelu", "bias": True},
    "llama": {"positions": "rotary", "normalization": "rms", "activation": "swiglu", "bias": False},
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"mlp_dim": 0, "norm_eps": NORM_EPS, "tied": True},
    "llama": {"kv_heads": 0, "norm_eps": 1e-6, "rotary_base": 10000.0, "tied": False},
}
# Stored fields that affect the computation, each with the equivalent values that this model supports.
_SUPPORTED_VALUES: dict[str, dict[str, Sequence[object]]] = {
    "gpt2": {
        "activation_function": ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
    },
    "llama": {
        "hidden_act": ["silu", "swish"],
        "attention_bias": [False],
        "mlp_bias": [False],
        "rope_scaling": [None],
        "rope_type": ["default"],
        "partial_rotary_factor": [1],
    },
}
_LLAMA_LAYERS = {
    "wte": ["embed_tokens"],
    "ln_f": ["norm"],
    "lm_head": ["lm_head"],
    "ln_1": ["input_layernorm"],
    "ln_2": ["post_attention_layernorm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.o_proj"],
    "mlp.c_fc": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.c_proj": ["mlp.down_proj"],
}


class StoredPart(NamedTuple):
    """Consecutive rows of a weight."""

    key: str  # without a wrapper's prefix
    shape: tuple[int, ...]  # as stored
    is_transposed: bool = False


def strip_prefix(key: str) -> str:
    return _WRAPPER_PREFIX.sub("", key)


def get_model_type(config: Config) -> str:
    return "llama" if config.positions == "rotary" else "gpt2"


def parse_config(stored: Mapping[str, Any], file: Path) -> Config:
    if isinstance(rotary_fields := stored.get("rope_parameters"), dict):  # since transformers 5
        stored = {**stored, **rotary_fields}

    def require_value(name: str, values: Sequence[object]) -> None:
        if name in stored and stored[name] not in values:
            raise UsageError(
                f"{file} has {name} {stored[name]!r}; only {' or '.join(map(repr, values))} is supported, "
                "so use another model"
            )

    require_value("model_type", list(_FIELD_NAMES))
    if stored.get("quantization_config"):
        raise UsageError(f"{file} is of a quantized model; use the original one, with --quantize int8")
    model_type = stored.get("model_type", "gpt2")
    for name, values in _SUPPORTED_VALUES[model_type].items():
        require_value(name, values)
    fields = _DEFAULTS[model_type] | _FIXED_FIELDS[model_type]
    for name, stored_name in _FIELD_NAMES[model_type].items():
        if stored.get(stored_name) is not None:
            fields[name] = stored[stored_name]
        elif name not in fields:
            raise UsageError(f"{file} lacks {stored_name!r}")
    try:
        config = Config(**fields)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from error
    require_value("head_dim", [config.head_dim, None])
    return replace(config, mlp_dim=0) if config.mlp_dim == 4 * config.dim else config


def format_config(config: Config) -> dict[str, Any]:
    """Return the stored fields, or raise UsageError if neither model type can express `config`."""
    model_type = get_model_type(config)
    required = _FIXED_FIELDS[model_type] | {"norm": "pre"}
    if model_type == "gpt2":  # it can store absent biases as zeros, and sinusoids as a learned table
        required |= {"bias": config.bias, "positions": config.positions, "kv_head_count": config.heads}
    for name, value in required.items():
        if (actual := getattr(config, name)) != value:
            raise UsageError(
                f"transformers has no model with {config.positions} positions and {name} {actual!r}; "
                f"its {model_type} has {value!r}"
            )
    explicit = replace(config, mlp_dim=config.mlp_width, kv_heads=config.kv_head_count)
    return {
        "model_type": model_type,
        "architectures": ["LlamaForCausalLM" if model_type == "llama" else "GPT2LMHeadModel"],
        **{stored_name: getattr(explicit, name) for name, stored_name in _FIELD_NAMES[model_type].items()},
    }


def list_stored_parts(config: Config, name: str, shape: tuple[int, ...]) -> list[StoredPart]:
    if get_model_type(config) == "gpt2":
        is_transposed = name.startswith("h.") and len(shape) == 2  # its blocks store (in, out)
        return [StoredPart(name, shape[::-1] if is_transposed else shape, is_transposed)]
    prefix, layer = "", name.removesuffix(".weight")
    if layer.startswith("h."):
        _, index, layer = layer.split(".", 2)
        prefix = f"layers.{index}."
    kv_width = config.kv_head_count * config.head_dim
    row_counts = {"attn.c_attn": [config.dim, kv_width, kv_width], "mlp.c_fc": [config.mlp_width] * 2}
    return [
        StoredPart(f"{prefix}{stored_layer}.weight", (row_count, *shape[1:]))
        for stored_layer, row_count in zip(
            _LLAMA_LAYERS[layer], row_counts.get(layer, shape[:1]), strict=True
        )
    ]
