"""The manual agrees with the product: its figures, its links and its tutorial."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import PROJECT_ROOT
from support.timeouts import SUBPROCESS_TIMEOUT_S

PAGES = [PROJECT_ROOT / "README.md", PROJECT_ROOT / "CHANGELOG.md", *sorted(PROJECT_ROOT.glob("docs/*.md"))]


def test_figures_match_reports():
    generator = runpy.run_path(str(PROJECT_ROOT / "docs" / "generate_figures.py"))
    for page in generator["PAGES"]:
        text = page.read_text("utf-8")
        assert "<!-- end -->" in text
        assert generator["render_page"](text) == text, "run `nox -s figures`"


def test_published_tuning_table_is_rebuilt_from_its_results(tmp_path, user_env):
    published = min(PROJECT_ROOT.glob("reports/*/tune/*/tenth"))
    copy = shutil.copytree(published, tmp_path / "tuning")
    (copy / "tuning.md").write_text("stale")
    command = [sys.executable, "-m", "bench", "report", copy]
    subprocess.run(command, env=user_env, timeout=SUBPROCESS_TIMEOUT_S, check=True)
    assert (copy / "tuning.md").read_bytes() == (published / "tuning.md").read_bytes()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.slow
def test_tutorial_commands_run(tmp_path, user_env):
    shutil.copytree(PROJECT_ROOT / "examples", tmp_path / "examples")
    variables = {name: value for name, value in user_env.items() if name != "PYTEST_XDIST_WORKER"}
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    text = (PROJECT_ROOT / "docs" / "tutorial.md").read_text("utf-8")
    outputs = []
    for block in re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        done = subprocess.run(
            ["sh", "-ec", block],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=SUBPROCESS_TIMEOUT_S,
        )
        # The last block plants a slowdown, whose verdict depends on times.
        assert done.returncode == 0 or "sed" in block, done.stdout + done.stderr
        outputs.append(done.stdout)
    profile, tuning, _, unchanged, slowed = outputs
    assert "conv2" in profile
    assert "schedule" in tuning
    assert "identical" in unchanged
    assert "against baseline 0001" in slowed
    assert "identical" not in slowed
