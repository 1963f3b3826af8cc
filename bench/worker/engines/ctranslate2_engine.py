"""The peer `ctranslate2`. For int8 it quantizes the case's weights again, with one scale for each row."""

import tempfile
from typing import Any

import ctranslate2
import numpy as np
from ctranslate2 import specs

from bench.schema.case import Case
from bench.worker.engines import SingleSequenceEngine
from minigpt.config import Config
from minigpt.weights import Weights


class Engine(SingleSequenceEngine):
    def __init__(self, case: Case, weights: Weights) -> None:
        super().__init__(case)
        spec = _build_spec(self.model_type == "llama", case.config, weights)
        spec.validate()
        spec.optimize(quantization=case.quantize or None)
        with tempfile.TemporaryDirectory() as directory:
            spec.save(directory)
            self._generator = ctranslate2.Generator(directory, intra_threads=case.usable_threads)
        self._history: list[int] = []  # it keeps no cache between calls, except for a fixed prompt

    def run_step(self) -> None:
        self._result = self._generate(self._prompt, 1, return_logits_vocab=True)

    def get_output(self) -> np.ndarray:
        return np.array(self._result.logits[0][0]).reshape(1, 1, -1)

    def decode_sequence(self, tokens: np.ndarray, position: int) -> np.ndarray:
        self._history[position:] = tokens[0].tolist()
        return np.array(self._generator.forward_batch([self._history]))[:, position:]

    def decode_teacher_forced(self, tokens: np.ndarray, position: int) -> np.ndarray:
        return self.decode_sequence(tokens[:, None], position)[:, 0]

    def generate_tokens(self, tokens: np.ndarray, position: int, count: int) -> np.ndarray:
        prompt = list(map(str, self._history[:position]))
        return np.array(self._generate(tokens.tolist(), count, static_prompt=prompt).sequences_ids)

    def _generate(self, token_ids: list[int], count: int, **options: Any) -> Any:
        return self._generator.generate_batch(
            [list(map(str, token_ids))],
            max_length=count,
            end_token=[self.case.config.vocab],  # it is never predicted
            include_prompt_in_result=False,
            **options,
        )[0]


def _build_spec(is_llama: bool, config: Config, weights: Weights) -> Any:
    options: dict[str, Any] = {"activation": specs.Activation.GELUTanh}
    if is_llama:
        options = {
            "activation": specs.Activation.SWISH,
            "ffn_glu": True,
            "rms_norm": True,
            "rotary_dim": 0,
            "rotary_interleave": False,
            "rotary_base": config.rotary_base,
            "num_heads_kv": config.kv_head_count if config.kv_head_count < config.heads else None,
        }
    spec = specs.TransformerDecoderModelSpec.from_config(config.layers, config.heads, **options)
    spec.register_vocabulary(list(map(str, range(config.vocab))))
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = "0"
    spec.config.layer_norm_epsilon = config.norm_eps

    def set_linear(linear: Any, name: str) -> None:
        linear.weight = weights[f"{name}.weight"].copy()  # quantization scales it in place
        if config.bias and name.startswith("h."):
            linear.bias = weights[f"{name}.bias"]

    def set_norm(norm: Any, name: str) -> None:
        norm.gamma = weights[f"{name}.weight"]
        if not is_llama:
            norm.beta = weights.get(f"{name}.bias", np.zeros(config.dim, np.float32))

    decoder = spec.decoder
    decoder.scale_embeddings, decoder.embeddings.weight = False, weights["wte.weight"].copy()
    if not is_llama:
        decoder.position_encodings.encodings = weights["wpe.weight"]
    set_norm(decoder.layer_norm, "ln_f")
    set_linear(decoder.projection, "wte" if config.tied else "lm_head")
    for index, layer in enumerate(decoder.layer):
        set_norm(layer.self_attention.layer_norm, f"h.{index}.ln_1")
        set_linear(layer.self_attention.linear[0], f"h.{index}.attn.c_attn")
        set_linear(layer.self_attention.linear[1], f"h.{index}.attn.c_proj")
        set_norm(layer.ffn.layer_norm, f"h.{index}.ln_2")
        set_linear(layer.ffn.linear_0, f"h.{index}.mlp.c_fc")
        set_linear(layer.ffn.linear_1, f"h.{index}.mlp.c_proj")
        if is_llama:
            layer.ffn.linear_0.weight, layer.ffn.linear_0_noact.weight = np.split(
                layer.ffn.linear_0.weight, 2
            )
    return spec
