"""Shows the progress of a measurement on standard error."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column

from bench.runner.measurement import ProgressCallback


@contextlib.contextmanager
def show_progress(total: float) -> Iterator[ProgressCallback]:
    """A bar on a terminal, and a line for each step elsewhere."""
    with _create_progress_bar() as bar:
        task = bar.add_task("starting", total=total)

        def report_progress(description: str, cases_done: float) -> None:
            # Redrawn only here: a timer's thread would compete with the case being timed.
            bar.update(task, description=description, advance=cases_done, refresh=True)
            if not bar.console.is_terminal and not cases_done:
                left = bar.tasks[task].time_remaining
                about = f", about {left:.0f} s left" if left else ""
                # One write, since set-ups report from several threads.
                sys.stderr.write(f"[{bar.tasks[task].percentage:3.0f}%{about}] {description}\n")

        yield report_progress


def _create_progress_bar() -> Progress:
    return Progress(
        BarColumn(20),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("left · {task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=(console := Console(stderr=True)),
        disable=not console.is_terminal,
        auto_refresh=False,
        transient=True,
        expand=True,
        speed_estimate_period=24 * 3600,
    )
