"""The peer `llama.cpp`, through its C API, on a GGUF file of the case's own weights."""

import os
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from bench.schema.case import Case
from bench.worker.engines import SingleSequenceEngine
from minigpt import quantization
from minigpt.config import Config
from minigpt.weights import Weights

_LAYER_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


class Engine(SingleSequenceEngine):
    def __init__(self, case: Case, weights: Weights) -> None:
        super().__init__(case)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as directory:  # the mapping outlives the file
            _write_gguf(file := Path(directory, "model.gguf"), self.model_type, case, weights)
            model_options = llama_cpp.llama_model_default_params()
            model_options.n_gpu_layers = 0
            model = llama_cpp.llama_model_load_from_file(os.fsencode(file), model_options)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = case.seq
        options.n_threads = options.n_threads_batch = case.usable_threads
        if not (context := model and llama_cpp.llama_init_from_model(model, options)):
            raise RuntimeError("llama.cpp could not load the model")
        self._context, self._batch = context, llama_cpp.llama_batch_init(case.seq, 0, 1)

    def run_step(self) -> None:
        self._logits = self._decode(self._prompt, 0)

    def get_output(self) -> np.ndarray:
        return self._logits[None, None].copy()

    def decode_teacher_forced(self, tokens: np.ndarray, position: int) -> np.ndarray:
        return self._decode(tokens.tolist(), position)[None].copy()

    def generate_tokens(self, tokens: np.ndarray, position: int, count: int) -> np.ndarray:
        token_ids = tokens.tolist()
        for offset in range(count):
            token_ids.append(int(self._decode(token_ids[-1:], position + offset).argmax()))
        return np.array([token_ids[1:]])

    def _decode(self, token_ids: list[int], position: int) -> np.ndarray:
        """Return a view of the last token's logits. Cached positions from `position` on are replaced."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, position, -1)
        batch = self._batch
        batch.n_tokens = len(token_ids)
        for index, token in enumerate(token_ids):
            batch.token[index], batch.pos[index] = token, position + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = index == len(token_ids) - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self.case.config.vocab,))


def _write_gguf(file: Path, model_type: str, case: Case, weights: Weights) -> None:
    config, writer = case.config, gguf.GGUFWriter(file, model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.dim)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_head_count)
    writer.add_layer_norm_eps(config.norm_eps)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rotary_base)
    for name, weight in weights.items():
        for key, array in _split_weight(model_type, config, name, weight).items():
            if not quantization.is_quantized(name, array.shape):
                writer.add_tensor(key, array)
            elif case.quantize:
                values, scales = quantization.quantize_matrix(array)
                parts = scales[..., None], values.reshape(*scales.shape, -1)
                blocks = np.concatenate([part.view(np.uint8) for part in parts], -1)
                writer.add_tensor(
                    key, blocks.reshape(len(array), -1), raw_dtype=gguf.GGMLQuantizationType.Q8_0
                )
            else:
                writer.add_tensor(key, array.astype(np.float16) if case.dtype == "fp16" else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _split_weight(model_type: str, config: Config, name: str, array: np.ndarray) -> Weights:
    """Return the GGUF tensors that hold a weight."""
    prefix, (layer, _, kind) = "", name.rpartition(".")
    if layer.startswith("h."):
        _, index, layer = layer.split(".", 2)
        prefix = f"blk.{index}."
    parts = {_LAYER_NAMES[layer]: array}
    if model_type == "llama" and layer == "attn.c_attn":
        q, k, v = np.split(array, [config.dim, (config.dim + config.qkv_width) // 2])
        # llama.cpp rotates adjacent elements of a head, and this model its two halves.
        q, k = (
            x.reshape(-1, 2, config.head_dim // 2, config.dim).swapaxes(1, 2).reshape(x.shape) for x in (q, k)
        )
        parts = {"attn_q": q, "attn_k": k, "attn_v": v}
    elif model_type == "llama" and layer == "mlp.c_fc":
        parts = dict(zip(("ffn_gate", "ffn_up"), np.split(array, 2), strict=True))
    tensors = {f"{prefix}{part}.{kind}": x for part, x in parts.items()}
    if model_type == "gpt2" and not config.bias and layer not in ("wte", "wpe", "lm_head"):
        tensors[f"{prefix}{_LAYER_NAMES[layer]}.bias"] = np.zeros(len(array), np.float32)  # it requires them
    return tensors
