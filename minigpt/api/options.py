"""The keywords of the Python API, which are also the commands' flags."""

from pathlib import Path
from typing import Annotated, TypedDict


class RuntimeOptions(TypedDict, total=False):
    """Runtime"""

    device: Annotated[str, "cpu, cuda or metal. Default: DEV, or the best one available."]
    kernels: Annotated[str, "tuned (default), fused or unfused."]
    dtype: Annotated[str, "fp32 (default), fp16 or bf16."]
    quantize: Annotated[str, "none (default), or int8 for the weight matrices. Training needs --lora-rank."]
    beam: Annotated[int, "BEAM width, for tinygrad's own kernels. Default: BEAM, or 0."]


class DataOptions(TypedDict, total=False):
    """Data"""

    text: Annotated[str | Path, "A text file. Default: the English of Python's own help topics."]
    encoding: Annotated[str, "The file's encoding, if it is not UTF-8 or UTF-16."]
    tokenizer: Annotated[str, "char (default), bpe (learnt from the text) or gpt2."]
    vocab: Annotated[int, "The maximum vocabulary size for bpe. Default: 1024."]
    validation: Annotated[float, "The fraction of the text, from its end, that is held out. Default: 0.1."]


class ModelOptions(TypedDict, total=False):
    """Model"""

    start_from: Annotated[str | Path, "A checkpoint, Hugging Face directory or hub id to fine-tune."]
    lora_rank: Annotated[int, "With --from: freeze the model, and train adapters of this rank (LoRA)."]
    size: Annotated[str, "nano (default), mini or gpt2."]
    dim: Annotated[int, "Overrides the size's width."]
    heads: Annotated[int, "Overrides the size's attention heads."]
    layers: Annotated[int, "Overrides the size's layers."]
    seq: Annotated[int, "Tokens in a training window, and a new model's context. Default: the size's."]
    positions: Annotated[str, "learned (default), sinusoidal or rotary."]
    kv_heads: Annotated[int, "Heads of keys and values, each shared by a group of queries. Default: --heads."]
    mlp_dim: Annotated[int, "The MLP's width. Default: 4 × dim."]
    activation: Annotated[str, "gelu (default) or swiglu."]
    normalization: Annotated[str, "layer (default) or rms."]
    norm: Annotated[str, "Layer norm before each branch (pre, default) or after it (post)."]
    bias: Annotated[bool, "Biases in linear layers and norms. Default: only for gpt2."]
    tied: Annotated[bool, "One matrix for the token embedding and the head. Default: tied."]
    dropout: Annotated[float, "Default: 0."]
    init: Annotated[str, "Weight initialization: normal (default) or glorot."]


class OptimizerOptions(TypedDict, total=False):
    """Optimizer"""

    steps: Annotated[int, "Default: 2000."]
    batch: Annotated[int, "Windows in a step. Default: the size's."]
    accumulate: Annotated[int, "Micro-batches per step, to save memory. Default: 1."]
    lr: Annotated[float, "The peak learning rate. Default: 1e-3, or 1e-4 with --from and no --lora-rank."]
    min_lr: Annotated[float, "Where the cosine decay ends. Default: a tenth of the peak."]
    warmup: Annotated[int, "Steps to the peak rate. Default: 100, or a tenth of --steps below 100."]
    clip: Annotated[float, "The maximum gradient norm; 0 for no clipping. Default: 1."]
    weight_decay: Annotated[float, "On matrices only. Default: 0.1."]
    beta1: Annotated[float, "Default: 0.9."]
    beta2: Annotated[float, "Default: 0.99."]
    seed: Annotated[int, "For initialization, batches and dropout. Default: 1337."]
    save_every: Annotated[int, "Steps between validations, each with a checkpoint. Default: 250."]


class TrainOptions(DataOptions, ModelOptions, OptimizerOptions, RuntimeOptions, total=False):
    pass
