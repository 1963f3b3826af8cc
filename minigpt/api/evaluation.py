"""Loss and perplexity over a text, in windows that move by a stride."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from minigpt.api.first_use import Workload
from minigpt.api.loading import LanguageModel, ensure_loaded
from minigpt.errors import Diverged, UsageError
from minigpt.progress import ProgressReporter
from minigpt.validation import validate_integer

if TYPE_CHECKING:
    from minigpt.scorer import Scorer

_TOKENS_PER_BATCH = 1024
_MAX_LOSS = math.log(sys.float_info.max)


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats per scored token
    perplexity: float
    tokens: int  # in the text
    scored: int


def evaluate(
    model: str | Path | LanguageModel, text: str, *, stride: int | None = None, window: int | None = None
) -> Evaluation:
    """Score a string, in windows of the context length by default. A shorter stride overlaps them."""
    model = ensure_loaded(model)
    from minigpt.scorer import Scorer

    context = model.config.context if window is None else window
    validate_integer("window", context, 2, model.config.context)
    stride = context if stride is None else stride
    validate_integer("stride", stride, 1, context)
    tokens = model.encode(text)
    if len(tokens) < 2:
        raise UsageError("the text is too short: a loss needs two tokens, one to predict the other from")
    if len(tokens) < context:  # padding to a long context would take most of the time
        context = stride = min(context, _TOKENS_PER_BATCH * math.ceil(len(tokens) / _TOKENS_PER_BATCH))
    model.verify_kernels(Workload.FORWARD)
    scorer = Scorer(model.gpt, max(1, _TOKENS_PER_BATCH // context), context)
    return score_windows(scorer, tokens, get_window_starts(len(tokens), context, stride), stride)


def get_window_starts(token_count: int, seq: int, stride: int) -> range:
    """Return the offsets up to the first window that reaches the end, which may be shorter than `seq`."""
    return range(0, max(token_count - seq, 0) + stride, stride)


def score_windows(scorer: "Scorer", tokens: np.ndarray, starts: range, stride: int) -> Evaluation:
    """Each window scores the tokens past the previous window's end, except its own first token.

    The loss is the mean over scored tokens, so a short last window has less weight.
    """
    batch, seq = scorer.batch, scorer.seq
    total, scored, reporter = 0.0, 0, ProgressReporter(len(starts) * stride)
    positions = np.arange(1, seq + 1)  # in its window, of the token that each position predicts
    for index in range(0, len(starts), batch):
        batch_starts = starts[index : index + batch]
        # The padding of a short batch or window is not scored, and the causal mask hides it.
        offsets = np.pad(batch_starts, (0, batch - len(batch_starts)), constant_values=len(tokens))[:, None]
        losses = scorer(
            *(tokens.take(offsets + offset, mode="clip") for offset in (positions - 1, positions))
        )
        is_scored = (
            (positions < seq)
            & (offsets + positions < len(tokens))
            & ((positions >= seq - stride) | (offsets == 0))
        )
        total += float(losses[is_scored].sum(dtype=np.float64))
        scored += int(is_scored.sum())
        if not total / scored < _MAX_LOSS:
            raise Diverged(f"the model's loss is {total / scored:g}")
        if reporter.record_tokens(len(batch_starts) * stride):
            reporter.log_progress(
                f"window {index + len(batch_starts)}/{len(starts)}  loss {total / scored:.4f}"
            )
    return Evaluation(total / scored, math.exp(total / scored), len(tokens), scored)
