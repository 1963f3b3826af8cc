"""The outcome of `tune`: on a terminal, as Markdown and JSON, and as a plot of the search."""

import json
from pathlib import Path

import msgspec

from bench.analysis.estimates import FASTER
from bench.analysis.formatting import escape_markdown, format_count, format_number, sanitize_line
from bench.analysis.labels import format_case
from bench.analysis.regression import compare_runs
from bench.analysis.tuning import KernelChange, Tuning
from bench.analysis.units import format_duration
from bench.report.plots import style
from bench.report.plots.plot import Plot
from bench.report.tables import Table, create_console, print_table, render_markdown_table
from bench.schema.case import decode_case, encode_case
from bench.schema.encoding import encode_record
from bench.schema.settings import Thresholds
from bench.schema.tuning import SearchPoint
from bench.storage import output_files, results_file
from minigpt.errors import UsageError

_MAX_TERMINAL_ROWS = 12


def describe_outcome(tuning: Tuning) -> list[str]:
    comparison = tuning.comparison
    if comparison is None:
        return [f"In {format_number(tuning.search_s)} s, no schedule beat tinygrad's own, so none was saved."]
    if not (comparison.change and comparison.base and comparison.new):
        verdict = (
            "the same program" if comparison.is_identical else f"{comparison.verdict}: {comparison.note}"
        )
        return [f"{tuning.method} gives {verdict}."]
    times = " to ".join(format_duration(side.median_time_s) for side in (comparison.base, comparison.new))
    speedup, high, low = (format_number(1 / ratio) for ratio in comparison.change.ratio)
    lines = [
        f"{tuning.method} takes the step from {times}: a speed-up of {speedup}× (95% interval {low}–{high})."
    ]
    cost = f"The search took {format_number(tuning.search_s)} s"
    if comparison.verdict == FASTER:
        lines.append(f"{cost}, which {format_count(tuning.count_steps_to_repay(), 'step')} repay.")
    else:
        lines.append(
            f"{cost}. The verdict is {comparison.verdict}, so it is never repaid. {comparison.note}".strip()
        )
    if slower := [change for change in tuning.kernels if change.is_slower]:
        names = ", ".join(f"{change.before.name} in {change.before.layer}" for change in slower)
        lines.append(f"{tuning.method} made {format_count(len(slower), 'kernel')} slower: {names}.")
    return lines


def _build_table(changes: list[KernelChange]) -> Table:
    rows = [
        [
            *map(sanitize_line, (change.before.layer, f"{change.before.phase} {change.before.kind}")),
            f"{change.before.calls:,}",
            *(format_number(1e3 * side.time_s) for side in (change.before, change.after)),
            f"{change.speedup:.2f}×" + (" slower" if change.is_slower else ""),
            change.schedule or "unchanged",
        ]
        for change in changes
    ]
    return Table(
        ["layer", "kernel", "calls", "before ms", "after ms", "speed-up", "schedule"], rows, (0, 1, 6)
    )


def print_tuning_summary(tuning: Tuning) -> None:
    console = create_console()
    if tuning.kernels:
        print_table(console, _build_table(tuning.kernels[:_MAX_TERMINAL_ROWS]), folds_text=True)
        hidden_count = len(tuning.kernels) - _MAX_TERMINAL_ROWS
        console.print(f"and {hidden_count:,} more, in tuning.md\n" if hidden_count > 0 else "")
    for line in describe_outcome(tuning):
        console.print(sanitize_line(line))


@style.apply_style()
def _plot_search(tuning: Tuning) -> Plot:
    first, last = tuning.curve[0], tuning.curve[-1]
    half_gain_s = next(
        point.search_s for point in tuning.curve if point.step_s <= (first.step_s + last.step_s) / 2
    )
    figure = style.create_figure(
        f"Half of the gain comes in the first {format_number(half_gain_s)} s of the search", 4
    )
    axes = figure.subplots()
    axes.step(
        [point.search_s for point in tuning.curve],
        [1e3 * point.step_s for point in tuning.curve],
        where="post",
    )
    axes.set(xlabel="search time (s)", ylabel="estimated step time (ms)", ylim=0)
    return style.render_figure(figure, "tuning", "Estimated from each kernel's best time so far, run alone.")


def rebuild_tuning_files(directory: Path) -> None:
    """Write the table and plot again, from `tuning.json` and the stored sides of the final comparison."""
    try:
        record = json.loads((directory / "tuning.json").read_bytes())
        curve = msgspec.convert(record["curve"], list[SearchPoint])
        tuning = Tuning(decode_case(record["case"]), record["method"], record["search_s"], curve)
        tuning.total_s = record["total_s"]
        was_compared = record["verdict"] is not None
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{directory / 'tuning.json'} is corrupt: {error!r}") from error
    if was_compared:
        base, new = (results_file.read_run(directory / side) for side in ("base", "new"))
        tuning.set_comparison(compare_runs([base], new, Thresholds(), "").cases[0])
    write_tuning_files(tuning, directory)


def write_tuning_files(tuning: Tuning, output_directory: Path) -> None:
    blocks = [
        f"# {escape_markdown(format_case(tuning.case))}",
        *map(escape_markdown, describe_outcome(tuning)),
    ]
    files = {}
    if tuning.comparison and tuning.curve:
        plot = _plot_search(tuning)
        files[plot.file] = plot.png
        blocks += [f"![Step time against search time]({plot.file})", plot.caption]
    if tuning.kernels:
        blocks.append(render_markdown_table(_build_table(tuning.kernels)))
    change = tuning.comparison and tuning.comparison.change
    record = {
        "case": encode_case(tuning.case),
        "method": tuning.method,
        "search_s": tuning.search_s,
        "total_s": tuning.total_s,
        "verdict": tuning.comparison and tuning.comparison.verdict,
        "time_ratio": change and change.ratio._asdict(),
        "curve": encode_record(tuning.curve),
        "kernels": encode_record(tuning.kernels),
    }
    files |= {"tuning.md": "\n\n".join(blocks).encode() + b"\n", "tuning.json": json.dumps(record).encode()}
    output_files.write_files(output_directory, files, supersedes=output_files.TUNING_NAMES)
