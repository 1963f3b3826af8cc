"""Text to tokens and back. Every kind is a Hugging Face `Tokenizer`, and is stored as its JSON."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from minigpt.data.text import read_text
from minigpt.errors import UsageError

# The library uses hundreds of bytes per input character, so texts are encoded in batches of chunks.
CHUNK_LENGTH = 2**16
END_OF_TEXT = "<|endoftext|>"
_CHUNKS_PER_BATCH = 16
_MAX_TRAINING_CHUNKS = 256
_WORD_BEFORE_SPACE = re.compile(r"\S(?= )")
_WORD_BEFORE_NEWLINE = re.compile(r"\S(?=\n)")


def build_character_tokenizer(text: str) -> Tokenizer:
    """A token for each distinct character, in the order of their code points."""
    seen = np.zeros(sys.maxunicode + 1, bool)
    for chunk in _split_chunks(text):
        seen[_get_code_points(chunk)] = True
    vocabulary = {chr(point): token for token, point in enumerate(np.flatnonzero(seen))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def learn_bpe(text: str, vocab: int) -> Tokenizer:
    """Byte-level, as GPT-2's is, so that it can encode any text."""
    tokenizer = _create_byte_level_tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab, min_frequency=2, initial_alphabet=alphabet, max_token_length=64, show_progress=False
    )
    stride = 1 + len(text) // (CHUNK_LENGTH * _MAX_TRAINING_CHUNKS)
    tokenizer.train_from_iterator(itertools.islice(_split_chunks(text), 0, None, stride), trainer)
    return tokenizer


def parse_tokenizer(data: bytes, source: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_buffer(data)
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"cannot read the tokenizer in {source}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_bpe_files(vocabulary_file: Path, merges_file: Path) -> Tokenizer:
    """Return the byte-level tokenizer that GPT-2's original pair of files describes."""
    lines = read_text(merges_file).splitlines()
    rows = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    try:
        merges = [(left, right) for left, right in rows]
        vocabulary = json.loads(vocabulary_file.read_bytes())
        tokenizer = _create_byte_level_tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(
            f"cannot read the tokenizer in {vocabulary_file} and {merges_file}: {error}"
        ) from error
    # The format has no end marker, and a truncated file would give other ids for the same text.
    for token in sorted(vocabulary.keys() - set(map("".join, merges))):
        if any(token[:index] in vocabulary and token[index:] in vocabulary for index in range(len(token))):
            raise UsageError(f"{merges_file} is truncated, or is another model's: no merge gives {token!r}")
    if tokenizer.token_to_id(END_OF_TEXT) is not None:
        tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def find_token(tokenizer: Tokenizer, names: Iterable[str]) -> int | None:
    """Return the id of the first of `names` that is in the vocabulary."""
    return next((token for token in map(tokenizer.token_to_id, names) if token is not None), None)


def encode(tokenizer: Tokenizer, text: str, vocab: int, description: str = "the text") -> np.ndarray:
    """Return ids below `vocab`, in the smallest integer dtype. `description` names the text in errors."""
    by_character = isinstance(tokenizer.model, models.WordLevel) and isinstance(
        tokenizer.decoder, decoders.Fuse
    )
    parts = [np.zeros(0, dtype := np.min_scalar_type(vocab))]
    for ids in (
        _encode_characters(tokenizer, text, description) if by_character else _encode_chunks(tokenizer, text)
    ):
        if (max_id := ids.max(initial=0)) >= vocab:
            raise UsageError(f"{description} has token {max_id}, but the model's vocabulary is only {vocab}")
        parts.append(ids.astype(dtype))
    return np.concatenate(parts)


def decode(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """Yield, for each token, the characters that it completes. Invalid or incomplete UTF-8 becomes U+FFFD."""
    # `tokens` continue a text. Without a token before them, a SentencePiece decoder strips a leading space.
    prefix_token = tokenizer.token_to_id("a")
    prefix_ids = [] if prefix_token is None else [prefix_token]
    prefix_length = len(tokenizer.decode(prefix_ids, skip_special_tokens=False))
    pending: list[int] = []
    for token in tokens:
        if pending:
            yield ""  # for the previous token, which is now known not to be the last
        pending.append(token)
        text = tokenizer.decode(prefix_ids + pending, skip_special_tokens=False)[prefix_length:]
        if not text.endswith("\ufffd"):
            pending.clear()
            yield text
    if pending:
        yield text


def _create_byte_level_tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _split_chunks(text: str) -> Iterator[str]:
    """Split at word ends. A space is preferred, since some tokenizers join punctuation and a newline."""
    start = 0
    while start < len(text):
        max_end = start + 2 * CHUNK_LENGTH
        bounds = start + CHUNK_LENGTH, max_end
        match = _WORD_BEFORE_SPACE.search(text, *bounds) or _WORD_BEFORE_NEWLINE.search(text, *bounds)
        end = match.end() if match else max_end
        yield text[start:end]
        start = end


def _get_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _encode_characters(tokenizer: Tokenizer, text: str, description: str) -> Iterator[np.ndarray]:
    """Return the library's ids for a character tokenizer, from a faster lookup table."""
    vocabulary = tokenizer.get_vocab()
    table = np.full(sys.maxunicode + 1, -1, np.int32)
    table[list(map(ord, vocabulary))] = list(vocabulary.values())
    for chunk in _split_chunks(text):
        ids = table[_get_code_points(chunk)]
        if ids.min() < 0:
            unknown = chunk[ids.argmin()]
            line = text.count("\n", 0, text.index(unknown)) + 1
            raise UsageError(
                f"{description} has {unknown!r} (U+{ord(unknown):04X}) in line {line}, which is outside "
                f"the model's vocabulary of {len(vocabulary)} characters; a model trained with "
                "--tokenizer bpe accepts any character"
            )
        yield ids


def _encode_chunks(tokenizer: Tokenizer, text: str) -> Iterator[np.ndarray]:
    """Yield each chunk's ids.

    Some tokenizers prepend a space to their input, so each chunk is encoded after a prefix: the previous
    chunk's last character, whose ids are then removed.
    """
    chunk_pairs = itertools.pairwise(itertools.chain([""], _split_chunks(text)))
    for batch in itertools.batched(chunk_pairs, _CHUNKS_PER_BATCH):
        inputs = [previous[-1:] + chunk for previous, chunk in batch]
        encodings = tokenizer.encode_batch_fast(inputs, add_special_tokens=False)
        for (previous, chunk), encoding in zip(batch, encodings, strict=True):
            ids = encoding.ids
            prefix_ids = tokenizer.encode(previous[-1:], add_special_tokens=False).ids
            if ids[: len(prefix_ids)] == prefix_ids:
                yield np.array(ids[len(prefix_ids) :], np.int32)
            else:  # a token spans the chunk boundary
                yield np.array(tokenizer.encode(chunk, add_special_tokens=False).ids, np.int32)
