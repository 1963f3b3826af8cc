"""Rewrites the tables of measured figures from `reports/`: `nox -s figures`.

A table lies between `<!-- KIND DIRECTORY... -->` and `<!-- end -->`, with directories under `reports/`.
"""

import json
import re
import statistics
from pathlib import Path

import msgspec

from bench.analysis import axis_comparisons
from bench.analysis.estimates import Estimate
from bench.analysis.formatting import format_interval, format_number
from bench.analysis.labels import format_implementation, format_problem
from bench.analysis.merging import Row, build_rows, group_by
from bench.gate import trials
from bench.report.tables import Table, render_markdown_table
from bench.schema.case import decode_case
from bench.storage import results_file

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs" / "figures.md"]
_BLOCK = re.compile(r"^(<!-- (\w+) ([^>]+) -->\n).*?(^<!-- end -->)", re.MULTILINE | re.DOTALL)


def read_rows(directories: list[Path]) -> list[Row]:
    return [
        row for directory in directories for row in build_rows([results_file.read_run(directory)]) if row.ok
    ]


def format_work(row: Row) -> str:
    return ", ".join(filter(None, [format_problem(row.case), row.case.quantize or row.case.dtype.upper()]))


def format_ratio(ratio: Estimate) -> str:
    return f"{format_number(ratio.value)}× ({format_interval(ratio)})"


def render_peers(directories: list[Path]) -> str:
    pairs = axis_comparisons.PEERS.find_pairs(read_rows(directories))
    rows = [
        [
            format_work(pair.subject),
            format_number(pair.subject.ms.value),
            format_implementation(pair.baseline.case),
            format_number(pair.baseline.ms.value),
            format_ratio(pair.speedup),
        ]
        for pair in axis_comparisons.select_fastest_baselines(pairs)
        if pair.subject.case.kernels == "tuned"
    ]
    return render_markdown_table(
        Table(["work", "tuned, ms", "best peer", "its ms", "speed-up"], rows, (0, 2))
    )


def render_stock(directories: list[Path]) -> str:
    names, rows = ["unfused", "fused", "NumPy"], []
    for work, group in group_by(
        (x for x in read_rows(directories) if not x.case.threads), format_work
    ).items():
        times = {format_implementation(row.case): row.ms.value for row in group if not row.case.beam}
        if times.keys() >= set(names):
            rows.append([work, *(format_number(times[name]) for name in names)])
    return render_markdown_table(Table(["work", *(f"{name}, ms" for name in names)], rows, (0,)))


def render_quality(directories: list[Path]) -> str:
    rows = [
        [
            format_work(row),
            format_implementation(row.case),
            format_number(row.ms.value),
            f"{row.result.rel_error:.1e}",
            f"{row.result.kl_divergence:.4f}",
        ]
        for row in read_rows(directories)
    ]
    return render_markdown_table(Table(["work", "engine", "ms", "error", "KL divergence"], rows, (0, 1)))


def render_trials(directories: list[Path]) -> str:
    (directory,) = directories
    record = msgspec.json.decode((directory / "trials.json").read_bytes(), type=trials.Record)
    return trials.format_counts(record).strip()


def render_tuning(directories: list[Path]) -> str:
    """Each directory holds `beam`, and `tune` with a tenth, perhaps a third, and all of its time."""
    rows, leads = [], []
    for directory in directories:
        records = {
            file.parent.name: json.loads(file.read_bytes()) for file in directory.glob("*/tuning.json")
        }
        speedups = {name: 1 / record["time_ratio"]["value"] for name, record in records.items()}
        cells = [
            f"[{speedups[name]:.2f}× in {records[name]['search_s']:.0f} s]"
            f"(../{directory.relative_to(ROOT)}/{name}/tuning.md)"
            if name in records
            else ""
            for name in ("beam", "tenth", "third", "equal")
        ]
        leads.append(speedups["equal"] / speedups["beam"])
        rows.append([format_problem(decode_case(records["beam"]["case"])), *cells, f"{leads[-1]:.2f}×"])
    rows.append(["geometric mean", "", "", "", "", f"{statistics.geometric_mean(leads):.2f}×"])
    headers = ["model", "BEAM=2", "tune, a tenth of its time", "a third", "equal time", "lead at equal time"]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


RENDERERS = {
    "peers": render_peers,
    "stock": render_stock,
    "quality": render_quality,
    "trials": render_trials,
    "tuning": render_tuning,
}


def render_page(text: str) -> str:
    def render_block(match: re.Match[str]) -> str:
        table = RENDERERS[match[2]]([ROOT / "reports" / name for name in match[3].split()])
        return f"{match[1]}\n{table}\n\n{match[4]}"

    return _BLOCK.sub(render_block, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page.read_text("utf-8")), "utf-8")
