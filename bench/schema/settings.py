"""The settings of a run: time limits, the regression threshold, and contention checks."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from minigpt.errors import UsageError

THRESHOLD_PERCENT = 5.0
ALLOW_BUSY_VARIABLE = "MINIGPT_ALLOW_BUSY"
CHECKED, NOT_CHECKED = "checked", "not checked"


@dataclass(frozen=True)
class TimeLimits:
    timeout_s: float = 900  # for a case's set-up, and for each later request
    budget_s: float = 3  # of sampling for each case, once it has the fewest samples that give an interval

    def __post_init__(self) -> None:
        if not 0 < self.timeout_s < math.inf:
            raise UsageError(f"--timeout takes a positive number of seconds; not {self.timeout_s:g}")
        if not 0 <= self.budget_s < math.inf:
            raise UsageError(f"--budget takes a number of seconds, 0 or more; not {self.budget_s:g}")


@dataclass(frozen=True)
class Thresholds:
    """The smallest changes that count, as fractions."""

    default: float = THRESHOLD_PERCENT / 100
    by_pattern: tuple[tuple[str, float], ...] = ()  # for the case ids that contain it; the last match counts

    @classmethod
    def parse(cls, texts: Iterable[str]) -> "Thresholds":
        """Each text is PERCENT, or PATTERN=PERCENT."""
        thresholds = cls()
        for text in texts:
            pattern, _, percent = text.rpartition("=")
            thresholds = thresholds.add_threshold(pattern, percent)
        return thresholds

    def add_threshold(self, pattern: str, percent: object) -> "Thresholds":
        try:
            fraction = float(str(percent).removesuffix("%")) / 100
        except ValueError:
            fraction = math.nan
        if not 0 < fraction < math.inf:
            raise UsageError(f"--threshold takes a positive number of percent; not {percent}")
        if not pattern:
            return replace(self, default=fraction)
        return replace(self, by_pattern=(*self.by_pattern, (pattern, fraction)))

    def get_threshold(self, case_id: str) -> float:
        return next(
            (value for pattern, value in reversed(self.by_pattern) if pattern in case_id), self.default
        )

    def require_matches(self, case_ids: Collection[str]) -> None:
        for pattern, _ in self.by_pattern:
            if not any(pattern in case_id for case_id in case_ids):
                raise UsageError(f"--threshold: no case has {pattern!r} in its id")
