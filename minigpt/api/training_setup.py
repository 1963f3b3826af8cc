"""Validates a user's options, and resolves them to the recipe, config, corpus and initial weights."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from minigpt import weights
from minigpt.api.corpus import Corpus
from minigpt.config import BATCH_AND_SEQ, PRESETS, Config
from minigpt.errors import UsageError
from minigpt.progress import log
from minigpt.recipe import Recipe
from minigpt.storage import pretrained, stored_paths
from minigpt.storage.checkpoint import Checkpoint
from minigpt.validation import format_flag, validate_choice

_ARCHITECTURE: tuple[str, ...] = ("dim", "heads", "layers", "positions", "norm", "bias", "tied", "init")
_ARCHITECTURE += ("kv_heads", "mlp_dim", "activation", "normalization")
_NEW_MODEL_OPTIONS = ("size", "tokenizer", "vocab", *_ARCHITECTURE)
_IMMUTABLE_ON_RESUME = ("start_from", "seq", "validation", "lora_rank", "quantize", *_NEW_MODEL_OPTIONS)
_FINE_TUNING_LR, _LORA_LR = 1e-4, 1e-3
_BYTES_PER_PARAMETER = 16  # its value, its gradient and AdamW's two moments


@dataclass(frozen=True)
class TrainingPlan:
    recipe: Recipe
    config: Config
    corpus: Corpus
    weights: Iterable[tuple[str, np.ndarray]]
    resumed: Checkpoint | None = None

    def require_memory(self) -> None:
        """Raise UsageError if a lower bound on the run's memory exceeds this machine's."""
        config, recipe = self.config, self.recipe
        # The backward pass needs at least this many activations per token, of two bytes or more.
        activation_count = 12 * config.dim * config.layers + config.vocab
        required_bytes = (1 if recipe.lora_rank else _BYTES_PER_PARAMETER) * weights.count_parameters(config)
        required_bytes += 2 * activation_count * recipe.seq * recipe.batch // recipe.accumulate
        if required_bytes > (memory := psutil.virtual_memory().total):
            raise UsageError(
                f"this run needs over {required_bytes / 1e9:,.0f} GB of memory, and the machine has "
                f"{memory / 1e9:.0f} GB; use a smaller model or --batch, or --accumulate"
            )


def plan_new_model(options: dict[str, Any]) -> TrainingPlan:
    validate_choice("size", size := options.get("size", Recipe.size), PRESETS)
    recipe = _apply_options(Recipe(*BATCH_AND_SEQ[size]), options)
    if "vocab" in options and recipe.tokenizer != "bpe":
        raise UsageError("--vocab needs --tokenizer bpe; the others bring their own vocabulary")
    config = replace(PRESETS[size], context=recipe.seq, **_select_config_options(options))
    corpus = Corpus.load(recipe)
    config = replace(config, vocab=corpus.tokenizer.get_vocab_size())
    return TrainingPlan(recipe, config, corpus, _generate_initial_weights(config, recipe.seed))


def plan_fine_tuning(options: dict[str, Any]) -> TrainingPlan:
    if fixed := [name for name in _NEW_MODEL_OPTIONS if name in options]:
        raise UsageError(
            f"--from brings its own model and tokenizer, so {format_flag(fixed[0])} cannot be set"
        )
    directory = pretrained.locate_model(options["start_from"])
    config = replace(pretrained.read_config(directory), **_select_config_options(options))
    # The sizes of the smallest preset that is no shorter than the model.
    batch, seq = next(
        (sizes for sizes in BATCH_AND_SEQ.values() if sizes[1] >= config.context), BATCH_AND_SEQ["gpt2"]
    )
    rate = _LORA_LR if options.get("lora_rank") else _FINE_TUNING_LR
    recipe = _apply_options(Recipe(batch, min(seq, config.context), lr=rate), options)
    if recipe.seq > config.context:
        raise UsageError(f"--seq {recipe.seq} is beyond the model's context, {config.context}")
    corpus = Corpus.load(recipe, (pretrained.read_tokenizer(directory), config.vocab))
    adapters = weights.create_adapters(config, recipe.lora_rank, np.random.default_rng(recipe.seed))
    return TrainingPlan(
        recipe, config, corpus, chain(pretrained.iterate_weights(directory), adapters.items())
    )


def plan_resume(checkpoint: Checkpoint, options: dict[str, Any]) -> TrainingPlan:
    """Omitted options keep the checkpoint's values."""
    state = checkpoint.state
    stored = asdict(state.config) | asdict(state.recipe)
    changed = {name: value for name, value in options.items() if stored.get(name, value) != value}
    if _is_same_model(changed.get("start_from"), state.recipe.start_from):
        del changed["start_from"]
    if name := next((name for name in _IMMUTABLE_ON_RESUME if name in changed), ""):
        raise UsageError(f"--resume cannot change {format_flag(name)} from {stored[name]} to {changed[name]}")
    recipe = _apply_options(state.recipe, changed)
    if recipe.text and "text" not in options:
        text_file = stored_paths.find_text(
            recipe.text, recipe.encoding, state.text_sha256, checkpoint.directory
        )
        recipe = replace(recipe, text=text_file)
    changed.pop("text", None)  # its content is compared, not its path
    if recipe.steps < state.step:
        raise UsageError(f"the checkpoint is at step {state.step}, past --steps {recipe.steps}")
    config = replace(state.config, **_select_config_options(changed))
    corpus = Corpus.load(recipe, (checkpoint.read_tokenizer(), config.vocab))
    if corpus.sha256 != state.text_sha256:
        raise UsageError(f"{corpus.name} is not the text that this run began on; for a new text, use --from")
    for name, value in changed.items():
        log.info(f"{format_flag(name)} was {stored[name]}, and is {value} from here on")
    return TrainingPlan(recipe, config, corpus, checkpoint.read_tensors("weights"), checkpoint)


def _is_same_model(model: str | None, stored_model: str | None) -> bool:
    """Compare by name, which is all that a checkpoint stores of a directory."""
    if not (model and stored_model):
        return False
    return Path(stored_model).name in (Path(model).name, stored_paths.get_model_name(model))


def _generate_initial_weights(config: Config, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    yield from weights.initial(config, np.random.default_rng(seed)).items()  # not before `require_memory`


def _apply_options(recipe: Recipe, options: dict[str, Any]) -> Recipe:
    recipe = replace(recipe, **{name: options[name] for name in asdict(recipe) if name in options})
    if recipe.warmup > recipe.steps:
        if "warmup" in options:
            raise UsageError(
                f"--warmup {recipe.warmup} exceeds --steps {recipe.steps}, so the learning rate would never "
                "reach --lr; lower --warmup"
            )
        if "steps" in options:
            recipe = replace(recipe, warmup=recipe.steps // 10)
            log.info(f"--warmup is {recipe.warmup}, a tenth of --steps")
    return recipe


def _select_config_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in (*_ARCHITECTURE, "dropout") if name in options}
