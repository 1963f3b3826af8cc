"""The flags that several commands share."""

import functools
import importlib.util
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bench.planning import axes
from minigpt.errors import UsageError
from minigpt.system.clang import COMPILER_VARIABLE
from minigpt.validation import format_flag

if TYPE_CHECKING:
    from bench.cluster.connection import Cluster

_HELP = {name: ", ".join(values) for name, values in axes.CHOICES_BY_AXIS.items()} | {
    "beam": "BEAM widths; 0 for no search.",
    "accumulate": "Parts that train splits its batch into, adding up their gradients.",
    "lora_rank": "Ranks of the adapters that train updates; 0 updates every weight.",
    "threads": "The most CPU threads that an engine may use. Default: every core.",
    **{name: f"Overrides the size's {name}." for name in ("batch", "seq", *axes.SHAPE_AXES)},
}
_SINGLE_VALUE_FLAGS = {
    "schedules": (
        "FILE",
        "Kernel schedules from `tune`. With A,B, each file in turn; `none` is tinygrad's own.",
    ),
    "model": ("DIR|HUB_ID", "Real weights instead of random ones."),
    "text": ("FILE", "Real text instead of random tokens."),
    "encoding": ("NAME", "The text's encoding, if it is not UTF-8 or UTF-16."),
    "cc": ("PROGRAM", "A clang to compile CPU kernels with, instead of the bundled one."),
}

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new directory under runs/.")]
Timeout = Annotated[
    float, typer.Option(metavar="S", help="Time limit for a case's set-up, and for each sample.")
]
Suite = Annotated[str | None, typer.Option(metavar="quick|full", help="Default with no axes: quick.")]
Label = Annotated[str, typer.Option(metavar="TEXT", help="Names this machine in reports.")]
Plan = Annotated[bool, typer.Option("--plan", help="List the cases and stop.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Measure on the hosts of this Dask scheduler.")
]
Budget = Annotated[float, typer.Option(metavar="S", help="Seconds of sampling for each case.")]
SuiteBudget = Annotated[
    float | None,
    typer.Option(metavar="S", help="Seconds of sampling per case. Default: 3, or 0.4 in the quick suite."),
]
Threshold = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[TEXT=]PERCENT",
        help="The smallest change that counts, default 5; with TEXT, in the cases whose id has it.",
    ),
]
Accept = Annotated[
    bool,
    typer.Option(
        "--accept", help="Save the run as the baseline even if it is slower or its outputs changed."
    ),
]


def _create_flag(name: str, kind: Any, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, typer.Option(format_flag(name), **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_FLAGS = [
    *(_create_flag(name, str, metavar="A,B", help=text) for name, text in _HELP.items()),
    _create_flag(
        "env", list[str], metavar="NAME=A,B", help="A setting of tinygrad or of a peer. Repeatable."
    ),
    _create_flag(
        "target",
        list[str],
        metavar="FILE.py:FUNCTION",
        help="Your own model: a function that sets it up and returns its step. Repeatable.",
    ),
    _create_flag("param", list[str], metavar="NAME=A,B", help="An argument of the target. Repeatable."),
    *(
        _create_flag(name, str, metavar=metavar, help=text)
        for name, (metavar, text) in _SINGLE_VALUE_FLAGS.items()
    ),
]


def connect_cluster(address: str) -> "AbstractContextManager[Cluster]":
    if importlib.util.find_spec("distributed") is None:
        raise UsageError('--scheduler needs Dask; in the checkout, run: pip install -e ".[cluster]"')
    from bench.cluster import connection

    return connection.connect_cluster(address)


def with_axes(command: Callable[..., None]) -> Callable[..., None]:
    """Add the axis flags to `command`, which receives them parsed as its first argument."""

    @functools.wraps(command)
    def parse_and_run(**arguments: Any) -> None:
        flags = {flag.name: arguments.pop(flag.name) for flag in _FLAGS}
        if flags["cc"]:
            os.environ[COMPILER_VARIABLE] = flags["cc"]
        command(axes.parse_axes(flags), **arguments)

    own = list(inspect.signature(command).parameters.values())[1:]
    parse_and_run.__signature__ = inspect.Signature(own + _FLAGS)  # type: ignore[attr-defined]
    parse_and_run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + _FLAGS}
    return parse_and_run
