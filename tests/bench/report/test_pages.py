"""`report.md` and `report.html`."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import pytest

from bench.analysis.formatting import sanitize_line
from bench.report.writer import write_report
from bench.schema.profile import KernelStats, Profile, Program
from bench.schema.results import Result
from bench.storage import results_file

from support import gate_fakes
from support.report_fakes import (
    CUDA,
    FUSED,
    HALF,
    METAL,
    UNFUSED,
    UNSAFE_TEXT,
    make_result,
    make_run,
    parse_page,
    save_run,
)


def profile_of(layer="head"):
    """A 10 ms step: 3 ms in each of two blocks, 3.5 ms in `layer`, and the rest outside kernels."""
    spent = [("b", layer, 0.0035), ("a", "h.0.mlp", 0.003), ("a", "h.1.mlp", 0.003)]
    kernels = [
        KernelStats(key, f"r_{key}", name, "forward", "matmul", [], 1, seconds, seconds, seconds, 1e7, 1e5)
        for key, name, seconds in spent
    ]
    programs = {
        key: Program(f"r_{key}", f"void r_{key}() {{ i<n; }}</pre><em>", [], [1], [1]) for key in "ab"
    }
    return Profile(kernels, programs, step_s=0.01, overhead_s=0.0005, round_count=5, timer_name="host")


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """Three machines, one of them twice, with a sweep of batch."""
    output_directory = tmp_path_factory.mktemp("merged")
    sweep = [make_result(replace(FUSED, batch=batch), ms) for batch, ms in ((1, 9), (128, 1500))]
    runs = [
        make_run(
            make_result(FUSED, 100, profile=profile_of(UNSAFE_TEXT)), make_result(UNFUSED, 50), *sweep, day=2
        ),
        make_run(make_result(FUSED, 200), Result(METAL, "skipped", "not a Mac"), day=1),
        make_run(make_result(CUDA, 2, hardware="Card", timing_group_id="b"), label="server"),
        make_run(
            make_result(METAL, 5, hardware="M", timing_group_id="c"),
            Result(HALF, "failed", UNSAFE_TEXT),
            label=UNSAFE_TEXT,
        ),
    ]
    write_report(runs, output_directory)
    return output_directory


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_machines_merge_and_history_is_kept(merged, name):
    rows = parse_page(merged / name).rows
    header = rows.index(next(row for row in rows if "CUDA (Card in server), ms" in row))
    assert rows[header][1] == "CPU (Chip in box), ms"
    assert rows[header][3].startswith("Metal (M in =1+1")
    assert rows[header + 1][1:] == ["100 (97.0–103)", "2.00 (1.94–2.06)", "5.00 (4.85–5.15)"]
    assert any("50.0× faster†" in row for row in rows)
    assert any(row[1:4] == ["2", "200", "100"] and row[-1] == "2.00× faster" for row in rows)
    assert {"history.png", "scaling-batch.png"} < {file.name for file in merged.iterdir()}


@pytest.mark.parametrize(("name", "scripts"), [("report.md", 0), ("report.html", 1)])
def test_users_names_stay_text_in_pages(merged, name, scripts):
    page = parse_page(merged / name)
    assert page.tags.count("script") == scripts
    assert not {"code", "em"} & set(page.tags)
    assert all(re.match(r"#|data:" if scripts else r"[\w-]+\.png$", link) for link in page.links)
    assert any(
        row[1] == "failed" and sanitize_line(row[2]) == sanitize_line(UNSAFE_TEXT) for row in page.rows
    )


@pytest.mark.parametrize(
    ("name", "source"), [("report.md", ""), ("report.html", "void r_a() { i<n; }</pre><em>")]
)
def test_top_kernels_add_up_blocks_and_open_to_their_source(merged, name, source):
    rows = [row[1:7] for row in parse_page(merged / name).rows]
    first = rows.index([f"r_a{source}", "h.*.mlp", "forward", "2", "6.00", "60.0%"])
    assert rows[first + 2] == ["(outside kernels)", "", "", "", "0.500", "5.0%"]


CLICKS = """<script>addEventListener("load", () => {
  const heading = document.querySelectorAll("#times th button")[1];
  const click = () => {
    heading.click();
    return Array.from(document.querySelectorAll("#times td:nth-child(2)"), (cell) => cell.textContent);
  };
  const images = Array.from(document.images, (image) => image.naturalWidth > 0);
  document.body.textContent = JSON.stringify({ up: click(), down: click(), images, title: document.title });
})</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_page_in_a_browser(merged, tmp_path):
    alone = tmp_path / "alone.html"
    alone.write_bytes((merged / "report.html").read_bytes() + CLICKS.encode())
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += [f"--disable-{name}" for name in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", alone.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert seen["up"] == seen["down"][::-1] == ["2.00", "5.00", "9.00", "50.0", "100", "1,500"]
    assert seen["images"] == [True] * len(list(merged.glob("*.png")))
    assert seen["title"] == "Mini-GPT benchmark report"


def test_findings_and_the_roofline_come_from_the_stored_peaks(tmp_path):
    slow = gate_fakes.make_kernel("h.0.mlp", "a", 4)
    slow.flops = 4e6  # 1 GFLOP/s, under a peak of 100
    run = make_run(make_result(FUSED, 4, profile=gate_fakes.make_profile(slow, outside_ms=0.01)))
    write_report([run], tmp_path)
    assert "## Findings" not in (tmp_path / "report.md").read_text()
    run.rooflines = {"cpu": {"1": gate_fakes.ROOFLINE}}
    write_report([results_file.read_run(save_run(run, tmp_path / "run"))], tmp_path)
    (row,) = [row for row in parse_page(tmp_path / "report.html").rows if "99%" in row]
    assert "h.0.mlp" in " ".join(row)
    assert "3.96" in row
    assert (tmp_path / "roofline-1.png").exists()
