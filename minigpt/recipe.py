"""How a model is trained. The defaults are nanoGPT's recipe for a CPU."""

import math
from dataclasses import dataclass

from minigpt.config import PRESETS, AdamWConfig
from minigpt.errors import UsageError
from minigpt.validation import validate_choice, validate_integer, validate_number

MAX_STEPS = 10**7
_INTEGER_RANGES = {
    "batch": (1, 2**20),
    "seq": (2, 2**20),
    "vocab": (256, 2**20),
    "steps": (1, MAX_STEPS),
    "accumulate": (1, 2**20),
    "warmup": (0, MAX_STEPS),
    "seed": (0, 2**64 - 1),
    "save_every": (1, MAX_STEPS),
    "lora_rank": (0, 1024),
}


@dataclass(frozen=True)
class Recipe:
    """`options.py` describes the fields."""

    batch: int
    seq: int
    size: str = "nano"
    start_from: str | None = None
    text: str | None = None
    encoding: str | None = None
    tokenizer: str = "char"
    vocab: int = 1024
    validation: float = 0.1
    steps: int = 2000
    accumulate: int = 1
    lr: float = 1e-3
    min_lr: float | None = None
    warmup: int = 100
    clip: float = 1.0
    weight_decay: float = AdamWConfig.weight_decay
    beta1: float = AdamWConfig.beta1
    beta2: float = AdamWConfig.beta2
    seed: int = 1337
    save_every: int = 250
    lora_rank: int = 0
    quantize: str = ""  # of the frozen weights under LoRA

    def __post_init__(self) -> None:
        validate_choice("size", self.size, PRESETS)
        validate_choice("tokenizer", self.tokenizer, ("char", "bpe", "gpt2"))
        for name, (minimum, maximum) in _INTEGER_RANGES.items():
            validate_integer(name, getattr(self, name), minimum, maximum)
        for name in ("lr", "clip", "weight_decay"):
            validate_number(name, getattr(self, name), math.inf)
        for name in ("validation", "beta1", "beta2"):
            validate_number(name, getattr(self, name), 1)
        if self.min_lr is not None and not 0 <= self.min_lr <= self.lr:
            raise UsageError(f"--min-lr takes a number from 0 to --lr, {self.lr:g}; not {self.min_lr!r}")
        if self.lora_rank and not self.start_from:
            raise UsageError("--lora-rank adapts a trained model, so it needs --from")
        if self.quantize and not self.lora_rank:
            raise UsageError(
                "quantized weights cannot be trained; add --lora-rank to train adapters over them"
            )
        if self.batch % self.accumulate:
            raise UsageError(f"batch {self.batch} does not split into {self.accumulate} equal parts")

    @property
    def adam(self) -> AdamWConfig:
        return AdamWConfig(self.beta1, self.beta2, weight_decay=self.weight_decay)

    def compute_learning_rate(self, step: int) -> float:
        """Return the rate for `step`, counted from 1: a linear warm-up to `lr`, then a cosine decay."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        floor = self.lr / 10 if self.min_lr is None else self.min_lr
        decayed = (step - self.warmup) / (self.steps - self.warmup)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * decayed)) / 2
