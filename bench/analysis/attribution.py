"""Where the extra time of a slower case went: its layers, their kernels, and how those kernels differ."""

import difflib
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import chain, groupby

from msgspec.structs import replace

from bench.analysis.formatting import format_count, format_number
from bench.schema.profile import OVERHEAD_LABEL, KernelStats, Profile, Program

MAX_LAYERS, MAX_KERNELS, MAX_DIFFS, MAX_DIFF_LINES, MAX_CONSECUTIVE_LINES = 5, 4, 3, 60, 12
MIN_SLOWDOWN_FRACTION = 0.02  # of the slowdown, for a layer to be named
_LINE_NUMBER = re.compile(r"(?<=:)\d+")

Layer = list[KernelStats]
Match = tuple[KernelStats | None, KernelStats | None]  # old and new


@dataclass
class LayerSlowdown:
    layer: str
    base_s: float
    new_s: float
    details: list[str] = field(default_factory=list)


@dataclass
class SlowdownAttribution:
    layers: list[LayerSlowdown]  # the worst first
    unlisted_count: int  # further layers that got slower
    diffs: dict[str, list[str]]  # by title


def attribute_slowdown(base: Profile, new: Profile, base_s: float, new_s: float) -> SlowdownAttribution:
    """Attribute a slowdown to layers. Each profile is first scaled to its side's measured time."""
    base, new = _scale_profile(base, base_s), _scale_profile(new, new_s)
    min_slowdown_s = MIN_SLOWDOWN_FRACTION * (new_s - base_s)
    launch_s = new.overhead_s / (new.launches or 1)

    def compute_added_time(pairs: list[Match]) -> float:
        """Return the added time, including the overhead of added launches."""
        added_launch_count = sum(
            (new_kernel.calls if new_kernel else 0) - (base_kernel.calls if base_kernel else 0)
            for base_kernel, new_kernel in pairs
        )
        return _compute_time_increase(*pairs) + added_launch_count * launch_s

    layers = [(name, _match_kernels(*sides)) for name, sides in _match_layers(base, new).items()]
    layers.sort(key=lambda layer: -compute_added_time(layer[1]))
    slower = [
        (name, pairs)
        for name, pairs in layers
        if compute_added_time(pairs) >= min_slowdown_s and any(map(_has_changed, pairs))
    ]
    # Removed kernels are listed too: their work may have moved into a slower layer.
    removed_layers = [
        (name, pairs) for name, pairs in layers[::-1] if any(after is None for _, after in pairs)
    ]
    listed_layers = dict(slower[:MAX_LAYERS] + removed_layers[:MAX_LAYERS])
    slowdowns = [_summarize_layer(name, pairs) for name, pairs in listed_layers.items()]
    if (added_overhead_s := new.overhead_s - base.overhead_s) >= min_slowdown_s:
        added_launch_count = new.launches - base.launches
        why = (
            f"{format_count(added_launch_count, 'more kernel')} to launch"
            if added_launch_count > 0
            else "dispatch, gaps and copies"
        )
        index = (
            len(slowdowns)
            if added_launch_count > 0
            else sum(c.new_s - c.base_s > added_overhead_s for c in slowdowns)
        )
        slowdowns.insert(index, LayerSlowdown(OVERHEAD_LABEL, base.overhead_s, new.overhead_s, [why]))
    unlisted = sum(name not in listed_layers for name, _ in slower)
    return SlowdownAttribution(
        slowdowns,
        unlisted,
        _diff_programs([pair for pairs in listed_layers.values() for pair in pairs], base, new),
    )


def format_time_change(base_s: float, new_s: float) -> str:
    return f"{format_number(1e3 * base_s)} → {format_number(1e3 * new_s)} ms"


def _scale_profile(profile: Profile, step_s: float) -> Profile:
    scale = step_s / (profile.total_s or 1)
    kernels = [
        replace(k, time_s=k.time_s * scale, low_s=k.low_s * scale, high_s=k.high_s * scale)
        for k in profile.kernels
    ]
    return replace(profile, kernels=kernels, overhead_s=profile.overhead_s * scale)


def _match_layers(base: Profile, new: Profile) -> dict[str, tuple[Layer, Layer]]:
    """By name, but a layer that is named by its source line gets a new name when lines are added above it."""
    before, after = _group_by_layer(base), _group_by_layer(new)

    def get_launch_signature(layer: Layer) -> Hashable:
        return frozenset((kernel.program, kernel.phase, kernel.calls) for kernel in layer)

    keys: list[Callable[[str, Layer], Hashable]] = [
        lambda name, layer: (name, get_launch_signature(layer)),
        lambda name, layer: (_LINE_NUMBER.sub("", name), get_launch_signature(layer)),
        lambda name, layer: name,
        lambda name, layer: _LINE_NUMBER.sub("", name),
    ]
    matched = {}
    for key in keys:
        unmatched: dict[Hashable, list[str]] = {}
        for name, layer in before.items():
            unmatched.setdefault(key(name, layer), []).append(name)
        for name, layer in list(after.items()):
            if partners := unmatched.get(key(name, layer)):
                matched[name] = before.pop(partners.pop(0)), after.pop(name)
    matched |= {name: ([], layer) for name, layer in after.items()}
    return matched | {name + " (old)" * (name in matched): (layer, []) for name, layer in before.items()}


def _group_by_layer(profile: Profile) -> dict[str, Layer]:
    return profile.group_kernels(lambda kernel: kernel.layer)


def _match_kernels(base: Layer, new: Layer) -> list[Match]:
    """The same program first. Of the rest, one of the same kind is taken to be its next version."""
    before, after = list(base), list(new)
    pairs: list[Match] = []
    for same in ("program", "kind"):
        for kernel in list(after):
            match_key = getattr(kernel, same), kernel.phase
            if partner := next((k for k in before if (getattr(k, same), k.phase) == match_key), None):
                pairs.append((partner, kernel))
                before.remove(partner)
                after.remove(kernel)
    pairs += [(None, kernel) for kernel in after]
    pairs += [(kernel, None) for kernel in before]
    return sorted(pairs, key=lambda pair: -abs(_compute_time_increase(pair)))


def _sum_time(*kernels: KernelStats | None) -> float:
    return sum(kernel.time_s for kernel in kernels if kernel)


def _compute_time_increase(*pairs: Match) -> float:
    return sum(_sum_time(after) - _sum_time(before) for before, after in pairs)


def _has_changed(pair: Match) -> bool:
    base, new = pair
    return not (
        base and new and (base.program, base.calls) == (new.program, new.calls) and new.low_s <= base.high_s
    )


def _summarize_layer(name: str, pairs: list[Match]) -> LayerSlowdown:
    details = [_describe_match(pair) for pair in pairs if _has_changed(pair)]
    if rest := details[MAX_KERNELS:]:
        details[MAX_KERNELS:] = [f"and {format_count(len(rest), 'more kernel')}"]
    before, after = zip(*pairs, strict=True)
    return LayerSlowdown(name, _sum_time(*before), _sum_time(*after), details)


def _describe_match(pair: Match) -> str:
    base, new = pair
    kernel = new or base
    assert kernel
    if not (base and new):
        what = "appeared" if new else "vanished"
    elif base.program != new.program:
        what = "changed" if base.name == new.name else f"replaced {base.name}"
    else:
        what = "got slower" if base.calls == new.calls else "is unchanged"
    calls = f", calls {base.calls} → {new.calls}" if base and new and base.calls != new.calls else ""
    times = format_time_change(_sum_time(base), _sum_time(new))
    return f"{kernel.name} ({kernel.phase} {kernel.kind}) {what}{calls}: {times}"


def _diff_programs(pairs: list[Match], base: Profile, new: Profile) -> dict[str, list[str]]:
    changed: dict[tuple[str, str], KernelStats] = {}  # every block of a model shares its programs
    for base_kernel, new_kernel in pairs:
        if new_kernel and not (base_kernel and base_kernel.program == new_kernel.program):
            changed.setdefault((base_kernel.program if base_kernel else "", new_kernel.program), new_kernel)
    diffs = {}
    for (before, after), kernel in list(changed.items())[:MAX_DIFFS]:
        sides = _format_listing(base.programs[before]) if before else [], _format_listing(new.programs[after])
        lines = difflib.unified_diff(*sides, "old", "new", lineterm="", n=1)
        # Each hunk is truncated separately, so that a long removal does not hide its replacement.
        stretches = (
            _truncate_lines(list(group), MAX_CONSECUTIVE_LINES)
            for _, group in groupby(lines, lambda line: line[0])
        )
        diffs[f"{kernel.name} in {kernel.layer}"] = _truncate_lines(list(chain(*stretches)), MAX_DIFF_LINES)
    return diffs


def _truncate_lines(lines: list[str], max_line_count: int) -> list[str]:
    return lines[:max_line_count] + [" ... (cut; results.json has both sources)"] * (
        len(lines) > max_line_count
    )


def _format_listing(program: Program) -> list[str]:
    return [
        f"// opts: {', '.join(program.opts) or 'none'}",
        f"// launch: {program.global_size} × {program.local_size}",
        *program.source.strip().splitlines(),
    ]
