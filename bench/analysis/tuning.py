"""What `tune` or BEAM did to each kernel of a step, and when its search pays off."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from bench.analysis.regression import BROKEN, CHANGED, CaseComparison
from bench.schema.case import Case
from bench.schema.profile import KernelStats, Profile, sum_kernels
from bench.schema.tuning import SearchPoint

_MIN_SLOWDOWN = 1.1


class KernelChange(Struct):
    """One kernel's launches in a step, under tinygrad's own schedule and under the chosen one."""

    before: KernelStats
    after: KernelStats
    schedule: str  # empty if the kernel is unchanged

    @property
    def speedup(self) -> float:
        return self.before.time_s / self.after.time_s if self.after.time_s else math.nan

    @property
    def is_slower(self) -> bool:
        """Whether a new schedule loses clearly: by a margin, and with quartiles that do not overlap."""
        is_apart = self.after.low_s > self.before.high_s
        return bool(self.schedule) and is_apart and self.speedup < 1 / _MIN_SLOWDOWN


def _format_opt(opt: str) -> str:
    """Return "UPCAST(0, 4)" as a schedules file has it: "upcast 0 4"."""
    return " ".join(re.findall(r"-?\w+", opt.lower()))


def match_kernels(before: Profile, after: Profile) -> list[KernelChange]:
    """Return the changes, the largest first. Schedules keep the order of launches, which pairs them."""
    pairs: dict[tuple[str, str], list[tuple[KernelStats, KernelStats]]] = {}
    for old_launch, new_launch in zip(before.timeline, after.timeline, strict=True):
        old, new = before.kernels[old_launch.kernel], after.kernels[new_launch.kernel]
        pairs.setdefault((old.program, new.program), []).append(
            (old.get_per_call_stats(), new.get_per_call_stats())
        )
    changes = []
    for (old_program, new_program), launches in pairs.items():
        schedule = ", ".join(map(_format_opt, after.programs[new_program].opts)) or "plain loops"
        old, new = map(sum_kernels, zip(*launches, strict=True))
        changes.append(KernelChange(old, new, "" if old_program == new_program else schedule))
    return sorted(changes, key=lambda change: -abs(change.before.time_s - change.after.time_s))


@dataclass
class Tuning:
    case: Case  # with tinygrad's own schedules
    method: str
    search_s: float
    curve: list[SearchPoint]
    total_s: float = 0  # with the set-up, the roofline and the paired comparison
    comparison: CaseComparison | None = None  # None if the search found nothing to confirm
    kernels: list[KernelChange] = field(default_factory=list)
    schedules_file: Path | None = None  # if one was written

    @property
    def has_wrong_outputs(self) -> bool:
        return bool(self.comparison and self.comparison.verdict in (BROKEN, CHANGED))

    def set_comparison(self, comparison: CaseComparison) -> None:
        self.comparison = comparison
        if comparison.base and comparison.base.profile and comparison.new and comparison.new.profile:
            self.kernels = match_kernels(comparison.base.profile, comparison.new.profile)

    def count_steps_to_repay(self) -> int:
        assert self.comparison and self.comparison.base and self.comparison.change
        saved_s = self.comparison.base.median_time_s * (1 - self.comparison.change.ratio.value)
        return math.ceil(self.search_s / saved_s)
