"""What a report says, as plain text. Markdown and HTML each escape it in their own way."""

import re
from dataclasses import dataclass, field

import pandas as pd

from bench.report.plots.plot import Plot

SOURCE_COLUMN = "source"  # a column that is not shown: in HTML, the cell under "kernel" opens to it
NUMERIC = re.compile(r"\d[\d,]*(\.\d+)?(e[+-]\d+)?(%|–.+| \(.+–.+\))?|never|unverified|not measured")


@dataclass
class Section:
    key: str
    title: str
    summary_lines: list[str] = field(default_factory=list)  # shown at the top of the report
    notes: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    tables: list[pd.DataFrame] = field(default_factory=list)

    @property
    def has_body(self) -> bool:
        return bool(self.notes or self.plots or self.tables)


def build_table(records: list[dict[str, str]]) -> pd.DataFrame:
    """Cells are text. A column with nothing in it is left out."""
    cells = pd.DataFrame(records, dtype=object).fillna("")
    return cells.loc[:, (cells != "").any()]


def drop_source_column(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.drop(columns=SOURCE_COLUMN, errors="ignore")


def is_numeric(column: pd.Series) -> bool:
    """Whether to align it to the right, and to sort it by value."""
    return all(NUMERIC.fullmatch(cell) for cell in column if cell)
