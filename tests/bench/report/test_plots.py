"""The report's plots."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
from matplotlib.text import Text

from bench.analysis import axis_comparisons
from bench.analysis.merging import build_rows
from bench.report.plots import comparison, style
from bench.report.sections.trends import build_scaling_section
from bench.report.writer import write_report

from support.report_fakes import (
    CUDA,
    FUSED,
    HALF,
    TORCH,
    TUNED,
    make_mixed_run,
    make_result,
    make_run,
    parse_page,
)


def test_each_comparison_has_a_plot_and_a_rebuild_leaves_no_stale_one(tmp_path):
    more = [
        make_result(case, 3) for case in (replace(FUSED, beam=2), CUDA, replace(FUSED, env=(("TC", "0"),)))
    ]
    write_report([make_run(*make_mixed_run().results[:4], make_result(HALF, 20), *more)], tmp_path)
    expected = {
        f"{name}.png" for name in ("fusion", "beam", "fp16", "devices", "numpy", "peers", "env", "times")
    }
    assert (
        {file.name for file in tmp_path.glob("*.png")}
        == set(parse_page(tmp_path / "report.md").links)
        == expected
    )
    (tmp_path / "mine.png").touch()
    write_report([make_run()], tmp_path)
    assert [file.name for file in tmp_path.glob("*.png")] == ["mine.png"]


def test_capped_plot_keeps_the_worst_case_of_an_implementation_that_mostly_wins():
    results = []
    for batch in range(1, 51):
        times = {TORCH: 10, TUNED: 11 if batch == 25 else batch / 10, FUSED: 100 + batch}
        results += [make_result(replace(case, batch=batch), ms) for case, ms in times.items()]
    drawn = comparison.select_extremes(axis_comparisons.PEERS.find_pairs(build_rows([make_run(*results)])))
    assert len(drawn) == comparison.MAX_LINES
    assert {0.1, 11, 101, 150} <= {round(pair.subject.ms.value, 1) for pair in drawn}


def test_long_name_keeps_its_end():
    config = replace(FUSED.config, dim=1024, heads=8, layers=1, vocab=333)
    (row,) = build_rows([make_run(make_result(replace(TUNED, config=config, batch=3, seq=51), 1))])
    output = [style.wrap_label(part) for part in comparison.split_label(row, " vs PyTorch")]
    assert output == [
        "nano, forward, dim 1024, 8 heads, 1 layer, vocab 333, batch 3,\nseq 51",
        "tuned, FP32 vs PyTorch",
    ]


@pytest.mark.parametrize("corner", [0, 0.5, 1])
def test_labels_of_coincident_points_are_separate_and_inside_axes(corner):
    with style.apply_style():
        axes = style.create_figure("", 6).subplots()
        style.number_points(axes, [(corner, corner)] * 6)
        axes.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(number) for number in axes.texts]  # without the lines to their points
    assert [number.get_text() for number in axes.texts] == list("123456")
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert all(axes.bbox.contains(*end) for box in boxes for end in box.get_points())


@pytest.mark.parametrize(("label", "output"), [("box", "Chip in box"), ("Chip, 2 cores", "Chip, 2 cores")])
def test_hardware_is_named_once(label, output):
    assert build_rows([make_run(make_result(FUSED, 1), label=label)])[0].hardware == f"CPU ({output})"


def test_scaling_plots_show_throughput_with_the_gain_in_their_titles():
    results = [
        make_result(replace(TUNED, threads=1), 12),
        make_result(TUNED, 8, threads=2),
        make_result(replace(TUNED, batch=24), 10, threads=2),
        make_result(FUSED, 50),  # one thread, whatever the limit
        make_result(replace(FUSED, threads=2), 50),
    ]
    with mock.patch.object(style, "create_figure", wraps=style.create_figure) as create_figure:
        section = build_scaling_section(build_rows([make_run(*results)]))
    assert [plot.name for plot in section.plots] == ["scaling-batch", "scaling-threads"]
    assert [call.args[0].rpartition(" ")[2] for call in create_figure.call_args_list] == ["1.60×", "1.50×"]
