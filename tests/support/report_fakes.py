"""Made-up runs for the report's tests, and a reader of its pages."""

from dataclasses import replace
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from bench.schema.case import Case
from bench.schema.results import Result, Run
from bench.storage import results_file

FUSED = Case()
UNFUSED, TUNED = replace(FUSED, kernels="unfused"), replace(FUSED, kernels="tuned")
NUMPY, TORCH, JAX = (replace(FUSED, engine=engine, kernels="") for engine in ("numpy", "torch", "jax"))
HALF, CUDA, METAL = (
    replace(FUSED, dtype="fp16"),
    replace(FUSED, device="cuda"),
    replace(FUSED, device="metal"),
)
SAMPLE_FACTORS = (0.97, 0.98, 0.99, 1, 1.01, 1.02, 1.03)  # with seven samples, the 95% interval is the range
UNSAFE_TEXT = (
    "=1+1 <script>document.title='run'</script> | **b** [l](http://a.b) `c` $\\x$ &amp; \x1b[2J\n# h"
)


def make_result(case, ms, spread=SAMPLE_FACTORS, **fields):
    usual = {"timing_group_id": "a", "stopped": "tight", "threads": 1, "rel_error": 1e-6, "hardware": "Chip"}
    return Result(case, "ok", samples=[ms / 1e3 * factor for factor in spread], **usual | fields)


def make_run(*results, label="box", day=1, fingerprint=None):
    machine = {"label": label, "fingerprint": fingerprint or label}
    return Run(list(results), machine, {"id": "abc"}, {}, f"2026-01-{day:02}T00:00:00+00:00")


def save_run(run, output_directory):
    output_directory.mkdir()
    results_file.write_run(run, output_directory / results_file.FILE_NAME)
    return output_directory


def make_mixed_run():
    return make_run(
        make_result(FUSED, 10, launches=40, peak_mb=8.0),
        make_result(UNFUSED, 5, stopped="budget"),
        make_result(NUMPY, 2, threads=2),
        make_result(TORCH, 4),
        make_result(JAX, 1),
        Result(HALF, "wrong", "error 0.3 in logits", samples=[1.0] * 7),
        Result(CUDA, "skipped", "no driver"),
        Result(replace(CUDA, kernels="unfused"), "skipped", "no driver"),
    )


class Page(HTMLParser):
    """The tags, links, text and table rows of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text, self.rows, self.in_cell = [], [], "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.rows[-1][-1] += data


def parse_page(file):
    content = file.read_text("utf-8")
    return Page(MarkdownIt().enable("table").render(content) if file.suffix == ".md" else content)
