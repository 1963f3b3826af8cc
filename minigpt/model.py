"""The GPT, written against the `Ops` interface, whose implementation selects the kernels."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from tinygrad import Tensor

from minigpt import quantization
from minigpt.config import PRECISIONS, Config
from minigpt.kernels.stock import Ops, Position, QuantizedMatrix
from minigpt.runtime.transfer import read, upload, write
from minigpt.scopes import scope
from minigpt.tinygrad_adapter.buffers import get_numpy_dtype
from minigpt.tinygrad_adapter.codegen import DType
from minigpt.weights import Weights, compute_rotations, compute_sinusoids, is_adapter

_VOCABULARY_WEIGHTS = ("wte.weight", "lm_head.weight")


@dataclass
class GPT:
    config: Config
    ops: Ops
    weights: dict[str, Tensor]  # those that training updates
    sinusoids: Tensor | None = None
    dropout: float = 0.0  # `config.dropout` during training
    rotations: Tensor | None = None
    frozen: dict[str, Tensor] = field(default_factory=dict)  # under LoRA
    quantized: dict[str, QuantizedMatrix] = field(default_factory=dict)

    @classmethod
    def load(
        cls,
        config: Config,
        weights: Weights | Iterable[tuple[str, np.ndarray]],
        ops: Ops,
        dtype: str = "fp32",
        quantize: str = "",
        has_adapters: bool = False,
    ) -> "GPT":
        """Upload `weights`. An iterable is streamed, so the host holds one array at a time."""
        if quantize:
            quantization.validate_quantizable(config)
        model, array_dtype = cls(config, ops, {}), PRECISIONS[dtype].array_dtype
        for name, array in weights.items() if isinstance(weights, dict) else weights:
            array = model.pad_vocabulary(name, array)
            if is_adapter(name):
                model.weights[name] = upload(array)
            elif quantize and quantization.is_quantized(name, array.shape):
                model.quantized[name] = ops.upload_quantized(*quantization.quantize_matrix(array))
            else:
                tensors = model.frozen if has_adapters else model.weights
                tensors[name] = upload(array.astype(array_dtype, copy=False))
        if config.positions == "sinusoidal":
            model.sinusoids = upload(compute_sinusoids(config).astype(array_dtype))
        elif config.positions == "rotary":
            model.rotations = upload(compute_rotations(config))
        return model

    @property
    def dtype(self) -> DType:
        """The dtype of the activations."""
        return self.weight_and_bias("ln_f")[0].dtype

    def __call__(self, ids: Tensor, cache: list[Tensor] | None = None, start: Position = 0) -> Tensor:
        """Token ids (batch, seq) to the next token's logits (batch, seq, vocab)."""
        return self.compute_logits(self.compute_hidden_states(ids, cache, start))

    def compute_hidden_states(
        self, ids: Tensor, cache: list[Tensor] | None = None, start: Position = 0
    ) -> Tensor:
        x = self.embed_tokens(ids, start)  # (batch, seq, dim)
        for layer in range(self.config.layers):
            x = self.apply_block(f"h.{layer}", x, cache[layer] if cache else None, start)
        return x

    def embed_tokens(self, ids: Tensor, start: Position) -> Tensor:
        positions = self.find_weight("wpe.weight") if self.sinusoids is None else self.sinusoids
        with scope("embed"):
            if table := self.quantized.get("wte.weight"):
                x = self.ops.quantized_embed(ids, table, positions, start, self.dtype)
            else:
                x = self.ops.embed(ids, self.weight_and_bias("wte")[0], positions, start)
            return x.dropout(self.dropout)

    def compute_logits(self, x: Tensor) -> Tensor:
        x = self.layernorm("ln_f", x)
        name = "wte" if self.config.tied else "lm_head"
        with scope("lm_head"):
            if matrix := self.quantized.get(f"{name}.weight"):
                logits = self.ops.quantized_logits(x, matrix)
            else:
                logits = self.ops.logits(x, self.weight_and_bias(name)[0])
            return logits[..., : self.config.vocab]

    def apply_block(self, name: str, x: Tensor, cache: Tensor | None, start: Position) -> Tensor:
        if self.config.norm == "pre":
            x = self.attention(f"{name}.attn", self.layernorm(f"{name}.ln_1", x), x, cache, start)
            return self.mlp(f"{name}.mlp", self.layernorm(f"{name}.ln_2", x), x)
        x = self.layernorm(f"{name}.ln_1", self.attention(f"{name}.attn", x, x, cache, start))
        return self.layernorm(f"{name}.ln_2", self.mlp(f"{name}.mlp", x, x))

    def attention(
        self, name: str, x: Tensor, residual: Tensor, cache: Tensor | None, start: Position
    ) -> Tensor:
        heads, kv_heads = self.config.heads, self.config.kv_head_count
        qkv = self.linear(f"{name}.c_attn", x)  # (batch, seq, (heads + 2·kv_heads)·head_dim)
        with scope(name):
            if self.rotations is not None:
                qkv = self.ops.rotate(qkv, self.rotations, start, heads + kv_heads)
            if kv_heads < heads and (cache is None or not self.ops.has_grouped_cache):
                qkv = self.ops.repeat_kv_heads(qkv, heads, kv_heads)
            if cache is None:
                attention_output = self.ops.attention(qkv, heads, self.dropout)
            else:
                attention_output = self.ops.cached_attention(qkv, cache, start)
        return self.add_projection(f"{name}.c_proj", attention_output, residual)

    def mlp(self, name: str, x: Tensor, residual: Tensor | None) -> Tensor:
        activations = self.linear(f"{name}.c_fc", x, gelu=self.config.activation == "gelu")
        if self.config.activation == "swiglu":
            with scope(name):
                activations = self.ops.swiglu(activations)  # (batch, seq, mlp_width)
        return self.add_projection(f"{name}.c_proj", activations, residual)

    def add_projection(self, name: str, x: Tensor, residual: Tensor | None) -> Tensor:
        """Add a branch's output to the residual stream."""
        if residual is None or not self.dropout:
            return self.linear(name, x, residual=residual)
        branch = self.linear(name, x)
        with scope(name):
            return residual + branch.dropout(self.dropout)

    def linear(self, name: str, x: Tensor, gelu: bool = False, residual: Tensor | None = None) -> Tensor:
        if f"{name}.lora_a.weight" in self.weights:  # never in front of a GELU
            residual = self.linear(f"{name}.lora_b", self.linear(f"{name}.lora_a", x), residual=residual)
        with scope(name):
            if matrix := self.quantized.get(f"{name}.weight"):
                return self.ops.quantized_linear(x, matrix, self.find_weight(f"{name}.bias"), gelu, residual)
            weight, bias = self.weight_and_bias(name)
            return self.ops.linear(x, self.ops.cast_weight(weight, x.dtype), bias, gelu, residual)

    def layernorm(self, name: str, x: Tensor) -> Tensor:
        with scope(name):
            return self.ops.layernorm(x, *self.weight_and_bias(name), self.config.norm_spec)

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        logits = self(ids)
        with scope("loss"):
            return self.ops.token_losses(logits, targets).mean()

    def weight_and_bias(self, name: str) -> tuple[Tensor, Tensor | None]:
        weight = self.find_weight(f"{name}.weight")
        assert weight is not None, name
        return weight, self.find_weight(f"{name}.bias")

    def find_weight(self, name: str) -> Tensor | None:
        return self.weights.get(name, self.frozen.get(name))

    def allocate_cache(self, batch: int, length: int) -> list[Tensor]:
        """Return each layer's keys and values, (2, batch, heads, length, head_dim)."""
        config = self.config
        heads = config.kv_head_count if self.ops.has_grouped_cache else config.heads
        shape = 2, batch, heads, length, config.head_dim
        if not self.ops.reads_unwritten_cache:  # the pages of a long context then take no memory until used
            return [Tensor.empty(*shape, dtype=self.dtype) for _ in range(config.layers)]
        zeros = np.zeros(shape, get_numpy_dtype(self.dtype))
        return [upload(zeros) for _ in range(config.layers)]

    def pad_vocabulary(self, name: str, array: np.ndarray) -> np.ndarray:
        """Pad an array that has the shape of weight `name` with zero rows, to the padded vocabulary."""
        padding_rows = self.ops.get_padded_vocab(self.config.vocab) - self.config.vocab
        return (
            np.pad(array, ((0, padding_rows), (0, 0)))
            if padding_rows and name in _VOCABULARY_WEIGHTS
            else array
        )

    def read_arrays(self, tensors: dict[str, Tensor]) -> Weights:
        """Copy tensors that have the weights' shapes to the host, without the vocabulary padding."""
        return {
            name: read(tensor)[: self.config.vocab if name in _VOCABULARY_WEIGHTS else None]
            for name, tensor in tensors.items()
        }

    def read_frozen_arrays(self) -> Weights:
        """Return the weights that training does not update, in FP32."""
        arrays = self.read_arrays(self.frozen)
        for name, matrix in self.quantized.items():
            arrays |= self.read_arrays({name: self.ops.dequantize(matrix).realize()})
        return {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}

    def write_arrays(self, tensors: dict[str, Tensor], arrays: Weights) -> None:
        """Pad `arrays` and copy them into `tensors`."""
        for name, tensor in tensors.items():
            write(tensor, self.pad_vocabulary(name, arrays[name]))
