"""Continuing a prompt, a token at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from minigpt.api.loading import LanguageModel, ensure_loaded
from minigpt.data import tokenizer
from minigpt.errors import Diverged
from minigpt.progress import log
from minigpt.validation import validate_integer, validate_number

Sampler = Callable[[np.ndarray], int]
_NOISE_BATCH_SIZE = 4096


def generate(
    model: str | Path | LanguageModel,
    prompt: str = "",
    *,
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 0,
    seed: int | None = None,
    keep: int | None = None,
) -> Iterator[str]:
    """The continuation, as one string for each token: the characters that it completes, if any.

    When the context is full, it is rebuilt from the last `keep` tokens: by default, half of it.
    """
    validate_integer("tokens", tokens, 0, 10**9)
    sample_token = create_sampler(temperature, top_k, seed)
    model = ensure_loaded(model)
    context = model.config.context
    validate_integer("keep", keep := max(1, context // 2) if keep is None else keep, 1, context)
    prompt_ids = model.tokenizer.encode("").ids[:1]  # the token that some tokenizers put before every text
    prompt_ids += model.encode(prompt.replace("\r\n", "\n"), "the prompt").tolist()
    prompt_ids = prompt_ids or [_get_start_token(model)]
    if len(prompt_ids) > context:
        log.warning(
            f"the prompt has {len(prompt_ids):,} tokens, and the model sees only the last {context:,}"
        )
    if keep < context < min(len(prompt_ids), context) + tokens - 1:
        log.warning(
            f"past the context of {context:,} tokens, each token sees the last {keep:,} or more; see --keep"
        )
    return tokenizer.decode(
        model.tokenizer, _generate_tokens(model, prompt_ids[-context:], tokens, sample_token, keep)
    )


def create_sampler(temperature: float, top_k: int, seed: int | None) -> Sampler:
    """Return a function from logits to a token. Temperature 0 is greedy; `top_k` 0 allows all tokens."""
    validate_number("temperature", temperature, math.inf)
    validate_integer("top_k", top_k, 0, 10**9)
    validate_integer("seed", seed or 0, 0, 2**64 - 1)
    rng = np.random.default_rng(seed)

    @functools.cache
    def draw_noise(token_count: int) -> Iterator[np.ndarray]:
        """The argmax of logits plus Gumbel noise is a sample of their softmax, in two NumPy calls."""
        rows = max(1, _NOISE_BATCH_SIZE // token_count)
        while True:
            yield from np.log(rng.standard_exponential((rows, token_count))) * -temperature

    def sample_token(logits: np.ndarray) -> int:
        if not temperature:
            best = logits.argmax()  # or the first NaN, here and below
        elif 0 < top_k < len(logits):
            top_ids = logits.argpartition(-top_k)[-top_k:]
            top_ids.sort()  # so that a seed draws the same on every processor
            best = top_ids[(logits[top_ids] + next(draw_noise(top_k))).argmax()]
        else:
            best = (logits + next(draw_noise(len(logits)))).argmax()
        if not math.isfinite(logit := logits.item(best)):
            raise Diverged(f"the model gave a logit of {logit}; if it runs in fp16, try --dtype fp32")
        return int(best)

    return sample_token


def _get_start_token(model: LanguageModel) -> int:
    """Return the token that replaces an empty prompt."""
    names = tokenizer.END_OF_TEXT, "\n", "Ċ"  # Ċ is a byte-level newline
    return tokenizer.find_token(model.tokenizer, names) or 0


def _generate_tokens(
    model: LanguageModel, window: list[int], token_count: int, sample_token: Sampler, keep: int
) -> Iterator[int]:
    if not token_count:
        return
    with model.acquire_decoder() as decoder:
        if len(window) + token_count - 1 > decoder.length:
            decoder.prepare_fill(keep - 1)  # avoids a pause during generation
        decoder.fill(np.array([window[:-1]]))
        for _ in range(token_count):
            if decoder.position == decoder.length:
                # Keys and values depend on their positions, so those that stay have to be computed again.
                window = window[-keep:]
                decoder.fill(np.array([window[:-1]]))
            window.append(sample_token(decoder.logits_after(window[-1])))
            yield window[-1]
