"""Parses `--bench`, with the command line's own options."""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import typer

from bench.cli.options import Accept, Out, Suite, SuiteBudget, Threshold, Timeout, with_axes
from bench.planning import suites
from bench.planning.axes import Axes
from bench.schema.settings import Thresholds, TimeLimits
from minigpt.cli.exit_status import format_user_error
from minigpt.errors import UsageError


class BenchFlags(NamedTuple):
    axes: Axes
    suite: str | None
    output_directory: Path | None
    limits: dict[str, float]  # those that were given
    thresholds: Thresholds
    accepts: bool

    def get_limits(self, saved_settings: dict[str, Any], *, has_suite: bool) -> TimeLimits:
        """A baseline's limits apply unless they were given."""
        saved = {x.name: saved_settings[x.name] for x in fields(TimeLimits) if x.name in saved_settings}
        defaults = {"budget_s": suites.get_default_budget(self.suite, self.axes)} if has_suite else {}
        return TimeLimits(**defaults | saved | self.limits)


def parse_flags(text: str) -> BenchFlags:
    parsed = []

    def read_options(
        selected_axes: Axes,
        suite: Suite = None,
        out: Out = None,
        timeout: Timeout = None,  # type: ignore[assignment]
        budget: SuiteBudget = None,
        threshold: Threshold = None,
        accept: Accept = False,
    ) -> None:
        limits = {name: x for name, x in (("timeout_s", timeout), ("budget_s", budget)) if x is not None}
        parsed.append(
            BenchFlags(selected_axes, suite, out, limits, Thresholds.parse(threshold or ()), accept)
        )

    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(with_axes(read_options))
    try:
        typer.main.get_command(app).main(shlex.split(text), "--bench", standalone_mode=False)
    except Exception as error:
        if not (line := format_user_error(error)) and not isinstance(error, ValueError):
            raise
        raise UsageError(f"--bench: {line or error}") from error
    return parsed[0]
