"""The `minigpt` command. Its subcommands defer slow imports until they run."""

import inspect
import json
import logging
import re
import sys
import time
import typing
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import minigpt
from minigpt.api.options import DataOptions, ModelOptions, OptimizerOptions, RuntimeOptions
from minigpt.cli.exit_status import run_app
from minigpt.progress import log
from minigpt.validation import format_flag

app = typer.Typer(help="Train a small GPT in tinygrad, generate with it, evaluate it.", add_completion=False)
Model = Annotated[
    str, typer.Option(metavar="DIR|HUB_ID", help="A checkpoint, a Hugging Face directory or a hub id.")
]
Command = Callable[..., None]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FLUSH_INTERVAL_S = 0.02  # a small model makes a token in less time than a terminal takes to show it


def _build_flags(group: type) -> list[inspect.Parameter]:
    flags = []
    for name, hint in group.__annotations__.items():
        kind, text = typing.get_args(hint)
        spelling = f"--{name}/--no-{name}" if kind is bool else format_flag(name)
        is_choice = kind is str and name != "encoding"
        lower = {"parser": str.lower, "metavar": "NAME"} if is_choice else {}
        option = typer.Option(spelling, help=text, rich_help_panel=group.__doc__, **lower)  # type: ignore[call-overload]
        annotation = Annotated[(kind if kind in (int, float, bool) else str) | None, option]  # type: ignore[valid-type]
        flags.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    return flags


def register_command(name: str, *groups: type) -> Callable[[Command], Command]:
    """Add a command with a flag for each option of the groups. An omitted flag is passed as None."""

    def register_function(function: Command) -> Command:
        explicit_parameters = list(inspect.signature(function).parameters.values())[:-1]
        parameters = explicit_parameters + [
            parameter for group in groups for parameter in _build_flags(group)
        ]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return app.command(name)(function)

    return register_function


@register_command("train", DataOptions, ModelOptions, OptimizerOptions, RuntimeOptions)
def train(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the checkpoints, loss.csv and loss.png.")],
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the checkpoint in --out.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint in --out.")] = False,
    **options: Any,
) -> None:
    """Train a model on a text."""
    trained = minigpt.train(out, resume=resume, overwrite=overwrite, **options)
    log.info(f"{trained.seconds:.1f} s, after {trained.setup_seconds:.1f} s of start-up")
    print(f"saved step {trained.steps} in {trained.folder}; training loss {trained.loss:.4f}")
    if result := trained.validation:
        extent = "the whole split" if trained.whole_split else "a sample of the split"
        print(f"validation loss {result.loss:.4f} over {extent} ({result.scored:,} tokens scored)")
    if trained.best_step is not None:
        log.info(
            f"the lowest validation loss was at step {trained.best_step}, saved in {trained.folder / 'best'}"
        )


@register_command("generate", RuntimeOptions)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    tokens: Annotated[int | None, typer.Option(help="Tokens to generate. Default: 200.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: 0.8.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from the top k tokens. Default: all.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: random.")] = None,
    keep: Annotated[
        int | None, typer.Option(help="Tokens that stay when the context is full. Default: half of it.")
    ] = None,
    **runtime: Any,
) -> None:
    """Print a prompt and its continuation."""
    from minigpt.api.first_use import Workload

    started = flush_time = time.perf_counter()
    sampling = {"tokens": tokens, "temperature": temperature, "top_k": top_k, "seed": seed, "keep": keep}
    provided_options: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    language_model = minigpt.load(model, **runtime)
    text_chunks = minigpt.generate(language_model, prompt, **provided_options)
    language_model.verify_kernels(Workload.DECODE)  # now, so that its messages do not split the output
    _print_stream(prompt)
    token_count, first_token_time, pending_text = 0, started, ""
    try:
        for token_count, chunk in enumerate(text_chunks, 1):
            pending_text += chunk
            if (now := time.perf_counter()) - flush_time > _FLUSH_INTERVAL_S:
                _print_stream(pending_text)
                pending_text, flush_time = "", now
            if token_count == 1:
                first_token_time = now
    finally:
        _print_stream(pending_text + "\n")
    if token_count:
        rate = (
            f", then {(token_count - 1) / (now - first_token_time):,.1f} tokens/s" if token_count > 1 else ""
        )
        log.info(f"first token after {first_token_time - started:.2f} s, loading included{rate}")


def _print_stream(text: str) -> None:
    """A byte-level model can write control characters, which a terminal would obey."""
    if sys.stdout.isatty():
        text = _CONTROL.sub(lambda result: ascii(result[0]).strip("'"), text)
    print(text, end="", flush=True)


@register_command("eval", RuntimeOptions)
def evaluate(
    model: Model,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to score.")],
    stride: Annotated[int | None, typer.Option(help="Tokens between windows. Default: the window.")] = None,
    window: Annotated[int | None, typer.Option(help="Tokens in a window. Default: the context.")] = None,
    encoding: Annotated[str | None, typer.Option(help="If it is not UTF-8 or UTF-16.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **runtime: Any,
) -> None:
    """Measure a model's loss and perplexity on a text."""
    content = minigpt.read_text(text, encoding)
    result = minigpt.evaluate(minigpt.load(model, **runtime), content, stride=stride, window=window)
    summary = f"loss {result.loss:.4f}  perplexity {result.perplexity:.4f}  tokens {result.tokens:,}"
    print(json.dumps(asdict(result)) if as_json else f"{summary} ({result.scored:,} scored)")


@app.command("export")
def export_model(
    model: Model, out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.")]
) -> None:
    """Write a model as a directory that transformers loads."""
    print(f"exported to {minigpt.export(model, out)}")


def main() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    run_app(app, "minigpt")
