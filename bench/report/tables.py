"""One table value, rendered for a terminal, as plain text or as Markdown."""

import io
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import rich.table
from rich.console import Console
from rich.text import Text
from tabulate import tabulate

from bench.analysis.formatting import escape_markdown

MAX_WIDTH = 120
MIN_TEXT_WIDTH = 16  # of the left-aligned columns together


@dataclass
class Table:
    headers: Sequence[str | Text]
    rows: Sequence[Sequence[str | Text]]  # a row may omit its last cells
    text_columns: Collection[int] = (0,)  # left-aligned, and folded to fit; the others hold numbers

    def measure_width(self, gap: int, skipped_columns: Collection[int] = ()) -> int:
        """Return the width without folding, with `gap` spaces between columns."""
        columns = enumerate(zip_longest(self.headers, *self.rows, fillvalue=""))
        widths = [max(Text(str(cell)).cell_len for cell in c) for i, c in columns if i not in skipped_columns]
        return sum(widths) + gap * (len(self.headers) - 1)


def create_console() -> Console:
    """Return a console for standard output, which prints users' text as it is."""
    console = Console(soft_wrap=True, markup=False, emoji=False, highlight=False)
    has_known_width = console.is_terminal or "COLUMNS" in os.environ
    console.width = min(console.width, MAX_WIDTH) if has_known_width else MAX_WIDTH
    return console


def print_table(console: Console, table: Table, *, folds_text: bool) -> None:
    """Print `table`. With `folds_text`, text columns fold to fit `console`; numbers are never cut."""
    gap = 2 if table.measure_width(2) <= console.width else 1
    width = table.measure_width(gap)
    if folds_text:
        width = min(width, max(console.width, table.measure_width(gap, table.text_columns) + MIN_TEXT_WIDTH))
    grid = rich.table.Table(box=None, padding=(0, 0, 0, gap), pad_edge=False, header_style="underline")
    for index, header in enumerate(table.headers):
        is_text = index in table.text_columns
        grid.add_column(header, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    # A console of its own, since Rich never prints wider than the console.
    Console(
        file=console.file,
        width=width if folds_text else width + gap,
        force_terminal=console.is_terminal,
        markup=False,
        emoji=False,
        highlight=False,
    ).print(grid)


def render_text_table(table: Table) -> str:
    """Return `table` at the width of standard output."""
    output = io.StringIO()
    print_table(
        Console(file=output, width=create_console().width, force_terminal=False), table, folds_text=True
    )
    return "\n".join(map(str.rstrip, output.getvalue().splitlines()))


def render_markdown_table(table: Table) -> str:
    """Return `table` as a pipe table, with every cell escaped."""
    headers, *rows = ([escape_markdown(str(cell)) for cell in row] for row in [table.headers, *table.rows])
    alignments = ["left" if index in table.text_columns else "right" for index in range(len(headers))]
    return tabulate(rows, headers, "pipe", disable_numparse=True, colalign=alignments if rows else None)
