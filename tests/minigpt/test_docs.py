"""The Python in the model's docs runs, and its assertions hold."""

import re

import pytest

from minigpt.api.options import TrainOptions
from minigpt.validation import format_flag

from support.paths import PROJECT_ROOT

DOCS = PROJECT_ROOT / "docs"


@pytest.mark.parametrize("page", ["model.md", "minigpt.md"])
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (DOCS / page).read_text("utf-8"), {}
    snippets = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert any("assert" in snippet[1] for snippet in snippets)
    for snippet in snippets:
        lines_before = "\n" * text.count("\n", 0, snippet.start(1))  # so that a failure names the page's line
        exec(compile(lines_before + snippet[1], DOCS / page, "exec"), names)


def test_every_option_is_documented():
    text = (DOCS / "minigpt.md").read_text("utf-8").replace("--no-", "--")
    assert [name for name in TrainOptions.__annotations__ if f"`{format_flag(name)}`" not in text] == []
