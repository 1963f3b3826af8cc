"""Writes the report files of one or more runs."""

from pathlib import Path

from bench.analysis.axis_comparisons import COMPARISONS
from bench.analysis.formatting import format_csv
from bench.analysis.merging import build_rows, select_latest_rows
from bench.report import html, markdown
from bench.report.answers import build_answers
from bench.report.dataframe import tabulate_rows
from bench.report.sections import cases, trends
from bench.report.sections.claims import build_claims_section
from bench.report.sections.findings import build_findings_section
from bench.report.sections.kernels import build_kernels_section
from bench.report.sections.provenance import build_provenance_section, describe_runs
from bench.report.summaries import summarize_statuses
from bench.schema.results import Run
from bench.storage.output_files import REPORT_NAMES, REPORT_TITLE, write_files


def write_report(runs: list[Run], output_directory: Path) -> None:
    every_row = build_rows(runs)
    rows = select_latest_rows(every_row)
    pairs = {comparison.key: comparison.find_pairs(rows) for comparison in COMPARISONS}
    comparisons = {
        each.key: cases.build_comparison_section(each, rows, pairs[each.key]) for each in COMPARISONS
    }
    for answer in build_answers(rows):
        comparisons[answer.comparison.key].summary_lines = answer.sentences
    parts = [
        *comparisons.values(),
        build_findings_section(rows),
        build_kernels_section(rows),
        trends.build_scaling_section(rows),
        trends.build_history_section(every_row),
        cases.build_times_section(rows),
        cases.build_untimed_section(rows),
        build_provenance_section(runs),
        build_claims_section(rows, pairs),
    ]
    summary = (
        f"{summarize_statuses(rows)} {describe_runs(runs)} Times are per step, and per token for decode. "
        "Prefill's is the time to first token."
    )
    files = {plot.file: plot.png for part in parts for plot in part.plots}
    files["results.csv"] = format_csv(tabulate_rows(every_row)).encode()
    files["report.md"] = markdown.render_markdown(REPORT_TITLE, summary, parts).encode()
    files["report.html"] = html.render_html(REPORT_TITLE, summary, parts).encode()
    write_files(output_directory, files, supersedes=REPORT_NAMES)
