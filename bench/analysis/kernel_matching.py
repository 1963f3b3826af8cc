"""Pairs the kernels of two tinygrads, whose sources all differ and may have no layer labels."""

import math
import re
from typing import NamedTuple

from bench.schema.profile import OVERHEAD_LABEL, UNNAMED, KernelStats, Profile, wildcard_layer_index


class KernelMatch(NamedTuple):
    layer: str
    name: str
    base_calls: int
    new_calls: int
    base_s: float
    new_s: float


def _get_work(kernel: KernelStats) -> tuple[object, ...]:
    """A stock kernel's name lists its loops' sizes. Schedules change those, but not their product."""
    kind, *sizes = re.sub(r"n\d+$", "", kernel.name).split("_")  # 0.13 numbers repeated names
    if kind not in ("r", "E"):
        return (kernel.name,)
    return kind, math.prod(int(size) for size in sizes if size.isdecimal())


def match_kernels_by_work(base: Profile, new: Profile) -> list[KernelMatch]:
    """Return the kernels, grouped by their number of loop iterations, the largest change first."""
    before, after = (profile.group_kernels(_get_work) for profile in (base, new))
    matches = [KernelMatch(OVERHEAD_LABEL, "", 0, 0, base.overhead_s, new.overhead_s)]
    for work in before | after:
        sides = before.get(work, []), after.get(work, [])
        kernels = [*sides[1], *sides[0]]
        layers = dict.fromkeys(wildcard_layer_index(x.layer) for x in kernels if x.layer != UNNAMED)
        base_calls, new_calls = (sum(kernel.calls for kernel in side) for side in sides)
        base_s, new_s = (sum(kernel.time_s for kernel in side) for side in sides)
        matches.append(
            KernelMatch(", ".join(layers) or UNNAMED, kernels[0].name, base_calls, new_calls, base_s, new_s)
        )
    return sorted(matches, key=lambda match: -abs(match.new_s - match.base_s))
