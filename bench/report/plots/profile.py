"""A profile's plots: the roofline, time by layer, and memory over time."""

import numpy as np
from matplotlib.axes import Axes

from bench.analysis.case_profile import CaseProfile
from bench.analysis.formatting import format_commit, format_count
from bench.analysis.labels import format_case
from bench.analysis.units import format_bytes, format_flops, format_percent
from bench.report.plots import style
from bench.report.plots.plot import Plot
from bench.schema.profile import OVERHEAD_LABEL, PHASES, KernelStats, wildcard_layer_index

PHASE_COLORS = dict(zip(PHASES, ("#0072B2", "#E69F00", "#009E73"), strict=True))
MAX_BARS, NAMED_POINTS = 30, 6
NEGLIGIBLE = 0.005  # of the step


def _create_axes(case_profile: CaseProfile, title: str, height_inches: float) -> Axes:
    figure = style.create_figure(style.wrap_label(title, 80), height_inches)
    axes = figure.subplots()
    commit = format_commit(case_profile.commit)
    origin = f"{format_case(case_profile.case)} on {case_profile.hardware}, commit {commit}"
    axes.set_title(style.wrap_label(origin, 100), fontsize=8, color=style.GRAY)
    return axes


def _render_axes(axes: Axes, name: str) -> Plot:
    return style.render_figure(axes.figure, name, "")  # type: ignore[arg-type]


def _describe_kernel(case_profile: CaseProfile, kernel: KernelStats) -> str:
    name = style.wrap_label(f"{kernel.layer}: {kernel.kind}" + " ∂" * (kernel.phase == "backward"), 40)
    of_step, efficiency = (
        kernel.time_s / case_profile.profile.total_s,
        case_profile.roofline_model.get_bound(kernel).efficiency,
    )
    return f"{name}\n    {format_percent(of_step)} of the time, at {format_percent(efficiency)} of its roof"


@style.apply_style()
def plot_roofline(case_profile: CaseProfile) -> Plot:
    slowest = case_profile.profile.aggregate_across_layers()[0]
    bound = case_profile.roofline_model.get_bound(slowest)
    efficiency = format_percent(bound.efficiency)
    title = f"The slowest kernel, in {slowest.layer}, reaches {efficiency} of its roofline bound"
    axes = _create_axes(case_profile, title, 6.5)
    computing = [
        k for k in case_profile.profile.aggregate_across_layers() if k.flops and k.bytes and k.time_s
    ]
    # A trivial kernel can lie decades from the rest, and would squeeze them into a corner.
    quickest = np.cumsum([kernel.time_s for kernel in reversed(computing[NAMED_POINTS:])])
    left_out = int((quickest < NEGLIGIBLE * case_profile.profile.total_s).sum())
    kernels = computing[: len(computing) - left_out]
    intensities = np.array([kernel.flops / kernel.bytes for kernel in kernels])
    rates = np.array([kernel.flops / kernel.time_s / 1e9 for kernel in kernels])
    roofline = case_profile.roofline_model.roofline
    peak = max([roofline.flops[case_profile.dtype], *map(roofline.get_peak_flops, kernels)])
    ridge = peak / roofline.levels[-1][1]
    x = np.geomspace(intensities.min(initial=1) / 2, intensities.max(initial=2 * ridge) * 3, 400)
    for level_index, (size, rate) in enumerate(roofline.levels):
        is_last = level_index == len(roofline.levels) - 1
        name = f"{format_bytes(rate)}/s " + ("from memory" if is_last else f"up to {format_bytes(size)}")
        shade = str(0.75 * (1 - (level_index + 1) / len(roofline.levels)))
        axes.plot(x, np.minimum(peak, rate * x) / 1e9, color=shade, linewidth=1.2, label=name)
    reading = roofline.read_bandwidths[-1][1]  # bounds weights that are read once
    name = f"{format_bytes(reading)}/s from memory, reading alone"
    axes.plot(x, np.minimum(peak, reading * x) / 1e9, "k-.", linewidth=0.8, label=name)
    peaks = {
        case_profile.format_roofline_name(
            case_profile.cores
        ): case_profile.device_roofline_model.roofline.flops[case_profile.dtype]
    }
    for (name, rate), dashes in zip(
        (peaks | {case_profile.format_roofline_name(case_profile.threads): peak}).items(),
        ("--", ":"),
        strict=False,
    ):
        name = style.wrap_label(f"{format_flops(rate)}/s on {name}", 40)
        axes.axhline(rate / 1e9, color=style.GRAY, linestyle=dashes, linewidth=1, label=name)
    areas = np.array([12 + 900 * kernel.time_s / case_profile.profile.total_s for kernel in kernels])
    for phase, color in PHASE_COLORS.items():
        if in_phase := [index for index, kernel in enumerate(kernels) if kernel.phase == phase]:
            axes.scatter(
                intensities[in_phase], rates[in_phase], areas[in_phase], color, alpha=0.6, linewidths=0
            )
            axes.plot([], [], "o", color=color, label=phase)
    for number, kernel in enumerate(kernels[:NAMED_POINTS], 1):
        axes.plot([], [], " ", label=f"{number}. {_describe_kernel(case_profile, kernel)}")
    axes.set(xscale="log", yscale="log", xlim=(x[0], x[-1]), ylabel="GFLOP/s")
    omitted = f"\nNot drawn: {format_count(left_out, 'kernel')}, under {NEGLIGIBLE:.1%} of the time in all"
    axes.set_xlabel("FLOPs per byte touched; a kernel's area is its time" + omitted * bool(left_out))
    style.set_log_ticks(axes.xaxis)
    style.set_log_ticks(axes.yaxis)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    style.number_points(axes, list(zip(intensities, rates, strict=True))[:NAMED_POINTS])
    return _render_axes(axes, "roofline")


@style.apply_style()
def plot_layers(case_profile: CaseProfile) -> Plot:
    profile = case_profile.profile
    name_of = wildcard_layer_index if len({kernel.layer for kernel in profile.kernels}) > MAX_BARS else str
    layers = profile.aggregate_by(lambda kernel: name_of(kernel.layer))
    names = list(layers)
    slowest_s, slowest = max((layers[names[0]].time_s, names[0]), (profile.overhead_s, OVERHEAD_LABEL))
    title = f"{slowest} takes the most time: {format_percent(slowest_s / profile.total_s)} of the total"
    bar_indices = {name: min(index, MAX_BARS) for index, name in enumerate(names)}
    if len(names) > MAX_BARS:
        names[MAX_BARS:] = [f"({len(names) - MAX_BARS:,} more)"]
    axes = _create_axes(case_profile, title, 2 + 0.22 * len(names))
    ends = np.zeros(len(names))
    for phase, color in PHASE_COLORS.items():
        widths = np.zeros(len(names))
        for kernel in profile.kernels:
            widths[bar_indices[name_of(kernel.layer)]] += kernel.time_s * 1e3 * (kernel.phase == phase)
        if widths.any():
            axes.barh(range(len(names)), widths, left=ends, color=color, label=phase)
        ends += widths
    axes.barh(len(names), profile.overhead_s * 1e3, color=style.GRAY)
    for index, end in enumerate(totals := [*ends, profile.overhead_s * 1e3]):
        axes.text(end, index, f" {format_percent(end / 1e3 / profile.total_s)}", va="center")
    axes.set_yticks(range(len(totals)), [*map(style.wrap_label, names), OVERHEAD_LABEL])
    axes.set(
        xlim=(0, 1.08 * max(totals)), ylim=(len(totals) - 0.4, -0.6), xlabel=f"ms per {case_profile.unit}"
    )
    axes.grid(axis="y", visible=False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return _render_axes(axes, "layers")


@style.apply_style()
def plot_memory(case_profile: CaseProfile) -> Plot:
    profile = case_profile.profile
    launches = sorted(profile.timeline, key=lambda launch: launch.start_s)
    peak = max(launches, key=lambda launch: launch.live_bytes)
    # The title gives the intermediates too, since beside large weights they are too thin to see.
    title = (
        f"Memory peaks at {format_bytes(profile.persistent_bytes + peak.live_bytes)} in "
        f"{profile.kernels[peak.kernel].layer}; {format_bytes(peak.live_bytes)} of that is intermediates"
    )
    axes = _create_axes(case_profile, title, 4.5)
    edges = 1e3 * np.array(
        [*(launch.start_s for launch in launches), launches[-1].start_s + launches[-1].time_s]
    )
    persistent_mb, live = (
        profile.persistent_bytes / 1e6,
        np.array([launch.live_bytes for launch in launches]) / 1e6,
    )
    axes.stairs(
        [persistent_mb],
        edges[[0, -1]],
        fill=True,
        color="#cccccc",
        label="weights, state, inputs and outputs",
    )
    for phase, color in PHASE_COLORS.items():
        in_phase = np.array([profile.kernels[launch.kernel].phase == phase for launch in launches])
        if (live * in_phase).any():
            name = f"intermediates, during {phase}"
            axes.stairs(
                persistent_mb + live * in_phase,
                edges,
                baseline=persistent_mb,
                fill=True,
                color=color,
                label=name,
            )
    top = 1.15 * (persistent_mb + live.max()) or None
    axes.set(xlabel="ms", ylabel="MB in use", xlim=edges[[0, -1]], ylim=(0, top))
    axes.figure.legend(loc="outside lower center", ncols=4)
    return _render_axes(axes, "memory")
