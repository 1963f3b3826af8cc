"""`report.html`: one file that needs no other, and no network."""

from base64 import b64encode

import jinja2

from bench.analysis.formatting import replace_control_characters
from bench.report.document import SOURCE_COLUMN, Section, drop_source_column, is_numeric

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bench.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["base64"] = lambda data: b64encode(data).decode()
TEMPLATES.filters |= {"is_numeric": is_numeric, "shown": drop_source_column}
TEMPLATES.globals["SOURCE"] = SOURCE_COLUMN


def render_html(title: str, summary: str, sections: list[Section]) -> str:
    html = TEMPLATES.get_template("report.html").render(title=title, summary=summary, sections=sections)
    return replace_control_characters(html)
