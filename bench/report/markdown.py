"""`report.md`."""

import pandas as pd

from bench.analysis.formatting import escape_markdown
from bench.report.document import Section, drop_source_column, is_numeric
from bench.report.tables import Table, render_markdown_table


def render_markdown(title: str, summary: str, sections: list[Section]) -> str:
    blocks = [f"# {escape_markdown(title)}", escape_markdown(summary), "## Answers"]
    for section in sections:
        if section.summary_lines:
            blocks += [
                f"**{section.title}**",
                "\n".join(f"- {escape_markdown(a)}" for a in section.summary_lines),
            ]
    for section in sections:
        if section.has_body:
            blocks += [f"## {section.title}", *map(escape_markdown, section.notes)]
            for plot in section.plots:
                blocks += [f"![{section.title}]({plot.file})", escape_markdown(plot.caption)]
            blocks += map(_render_table, map(drop_source_column, section.tables))
    return "\n\n".join(blocks) + "\n"


def _render_table(table: pd.DataFrame) -> str:
    text_columns = [index for index, (_, column) in enumerate(table.items()) if not is_numeric(column)]
    return render_markdown_table(Table(list(table.columns), table.to_numpy().tolist(), text_columns))
