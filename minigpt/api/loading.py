"""A trained model on its device, with its tokenizer."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
from tokenizers import Tokenizer

from minigpt.api.first_use import Workload, verify_first_use
from minigpt.api.options import RuntimeOptions
from minigpt.api.runtime_config import Runtime
from minigpt.data import tokenizer
from minigpt.errors import UsageError
from minigpt.storage import pretrained
from minigpt.validation import parse_options

if TYPE_CHECKING:
    from minigpt.decoder import Decoder
    from minigpt.model import GPT


class LanguageModel:
    def __init__(self, gpt: "GPT", tokenizer: Tokenizer, runtime: Runtime | None = None) -> None:
        self.gpt, self.config, self.tokenizer = gpt, gpt.config, tokenizer
        self._runtime = runtime
        self._idle_decoders: list[Decoder] = []

    def verify_kernels(self, workload: Workload) -> None:
        """Run the first-use check for `workload`, unless it has passed before."""
        if self._runtime:
            verify_first_use(self._runtime, workload, self.config)

    def encode(self, text: str, description: str = "the text") -> np.ndarray:
        if not isinstance(text, str):
            raise UsageError(f"{description} must be a string, not {text!r}; read a file with read_text")
        try:
            return tokenizer.encode(self.tokenizer, text, self.config.vocab, description)
        except UnicodeError as error:
            raise UsageError(f"{description} is not valid Unicode: {error}") from error

    @contextlib.contextmanager
    def acquire_decoder(self) -> Iterator["Decoder"]:
        """Yield a decoder for exclusive use. Decoders are pooled, since a new one must trace its steps."""
        from minigpt.decoder import Decoder

        if not self._idle_decoders:
            self.verify_kernels(Workload.DECODE)
        decoder = (
            self._idle_decoders.pop() if self._idle_decoders else Decoder(self.gpt, 1, self.config.context)
        )
        try:
            yield decoder
        finally:
            self._idle_decoders.append(decoder)


def load(model: str | Path, **options: Unpack[RuntimeOptions]) -> LanguageModel:
    """Load a checkpoint directory, a Hugging Face directory or a hub id. A `Path` is never a hub id."""
    options = parse_options(options, RuntimeOptions)
    runtime, directory = Runtime.from_options(options), pretrained.locate_model(model)
    config, tokenizer = pretrained.read_config(directory), pretrained.read_tokenizer(directory)
    ops = runtime.create_ops()
    from minigpt.model import GPT

    gpt = GPT.load(config, pretrained.iterate_weights(directory), ops, runtime.dtype, runtime.quantize)
    return LanguageModel(gpt, tokenizer, runtime)


def ensure_loaded(model: str | Path | LanguageModel) -> LanguageModel:
    return model if isinstance(model, LanguageModel) else load(model)
