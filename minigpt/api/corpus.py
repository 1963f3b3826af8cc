"""The text that a model is trained on: its tokens, its validation split and its batches."""

from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from minigpt.data import tokenizer
from minigpt.data.text import hash_text, read_text
from minigpt.errors import UsageError
from minigpt.recipe import Recipe
from minigpt.storage import model_files, pretrained


@dataclass(frozen=True)
class Corpus:
    name: str
    sha256: str
    tokenizer: Tokenizer
    training: np.ndarray
    validation: np.ndarray

    @classmethod
    def load(cls, recipe: Recipe, vocabulary: tuple[Tokenizer, int] | None = None) -> "Corpus":
        """`vocabulary` is an existing model's tokenizer and vocabulary size."""
        name = recipe.text or "Python's help topics"
        text = read_text(recipe.text, recipe.encoding) if recipe.text else _read_help_topics()
        split_index = int(len(text) * (1 - recipe.validation))
        if vocabulary is None:
            new_tokenizer = _create_tokenizer(recipe, text, split_index)
            vocabulary = new_tokenizer, new_tokenizer.get_vocab_size()
        text_tokenizer, vocab = vocabulary
        training = tokenizer.encode(text_tokenizer, text[:split_index], vocab, name)
        validation = tokenizer.encode(
            text_tokenizer, text[split_index:], vocab, f"the validation split of {name}"
        )
        if len(training) <= recipe.seq:
            raise UsageError(
                f"{name} is too short: it gives {len(training)} tokens to train on, and a context of "
                f"{recipe.seq} needs {recipe.seq + 1}; use a longer text or a smaller --seq"
            )
        if recipe.validation and len(validation) < 2:
            raise UsageError(f"{name} is too short to validate on; raise --validation, or set it to 0")
        return cls(name, hash_text(text), text_tokenizer, training, validation)

    def sample_batch(self, rng: np.random.Generator, batch: int, seq: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of `batch` windows at random offsets, and their next-token targets."""
        windows = self.training[rng.integers(len(self.training) - seq, size=(batch, 1)) + np.arange(seq + 1)]
        return windows[:, :-1], windows[:, 1:]


def _read_help_topics() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _create_tokenizer(recipe: Recipe, text: str, split_index: int) -> Tokenizer:
    if recipe.tokenizer == "char":
        return tokenizer.build_character_tokenizer(text)
    if recipe.tokenizer == "bpe":
        return tokenizer.learn_bpe(text[:split_index], recipe.vocab)
    # The short name "gpt2" could be a local checkpoint with another tokenizer.
    directory = pretrained.locate_model(model_files.GPT2_HUB_ID, [model_files.TOKENIZER])
    return pretrained.read_tokenizer(directory)
