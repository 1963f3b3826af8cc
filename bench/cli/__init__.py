"""The `minigpt-bench` command. Its commands import what is heavy only when they run."""

import typer

from bench.cli.bisect import bisect
from bench.cli.compare import compare
from bench.cli.doctor import doctor
from bench.cli.profile import profile
from bench.cli.report import report
from bench.cli.run import run
from bench.cli.tune import tune
from minigpt.cli.exit_status import run_app

app = typer.Typer(
    help="Benchmarks and kernel profiles for a Mini-GPT in tinygrad.",
    add_completion=False,
    rich_markup_mode=None,
)
for command in (run, profile, tune, compare, bisect, report, doctor):
    app.command()(command)


def main() -> None:
    run_app(app, "minigpt-bench")
