"""The records of a run: one `Result` for each case."""

import statistics
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from bench.schema.case import Case
from bench.schema.profile import Profile
from bench.schema.roofline import Roofline

FORMAT_VERSION = 2  # format 1 has a subset of its fields
MIN_SAMPLE_COUNT = 6  # with fewer, even the full range is not a 95% interval for the median
SKIPPED_TEST = "the test is skipped"  # begins the reason of a case that the gate leaves out
# "verified" has no samples: the gate does not time a program that is identical to its baseline.
Status = Literal["ok", "verified", "wrong", "failed", "timeout", "skipped"]


class OutputSketch(Struct):
    """Random projections of one output of a step."""

    shape: list[int]
    projections: list[float]
    nonfinite_count: int
    tolerance: float  # of the relative L2 error, in its dtype


class Result(Struct):
    case: Case
    status: Status
    reason: str = ""
    samples: list[float] = field(default_factory=list)  # seconds a step, one for each round
    timing_group_id: str = field(default="", name="heat")  # samples within a group pair up by round
    stopped: str = ""  # why sampling ended: "tight", "budget" or "interrupted"
    threads: int | None = None  # in use, which may be fewer than the case allows
    launches: int | None = None
    peak_mb: float | None = None
    rel_error: float | None = None
    setup_s: float | None = None
    search_s: float | None = None  # what the BEAM search cost when it ran, even if cached since
    hardware: str = ""  # the name of the CPU or GPU
    fallbacks: list[str] = field(default_factory=list)  # ops that `tuned` left to stock kernels
    profile: Profile | None = None  # the kernel table of a tinygrad case
    reruns: list[list[float]] = field(default_factory=list)  # the samples of further, fresh processes
    probes: list[dict[str, float]] = field(default_factory=list)  # only earlier releases measured these
    dependencies: dict[str, str] = {}  # a target's files and any schedules file: content hash by public path
    fingerprint: str = ""  # of everything that the step executes
    outputs: list[OutputSketch] | None = None  # None if they are unknown, or differ between processes
    sources: dict[str, str] = {}  # in a baseline: the digests of its snapshots
    contended: bool = False  # other programs kept it waiting for a core in most rounds
    kl_divergence: float | None = None  # of a quantized model's predictions from the original's, in nats

    @property
    def is_correct(self) -> bool:
        return self.status in ("ok", "verified")

    @property
    def broken(self) -> bool:
        return not self.is_correct and self.status != "skipped"

    @property
    def cpu_threads(self) -> int | None:
        """The threads that compute. On a GPU, `threads` counts only the host thread that launches kernels."""
        return self.threads if self.case.device == "cpu" else None

    @property
    def samples_by_process(self) -> list[list[float]]:
        return [self.samples, *self.reruns]

    @property
    def median_time_s(self) -> float:
        """The median process's median."""
        return statistics.median(map(statistics.median, self.samples_by_process))

    def with_rerun(self, rerun: "Result") -> "Result":
        """Return this result with the samples of `rerun` added, or `rerun` if it is not `ok`."""
        if rerun.status != "ok":
            return rerun
        return replace(self, reruns=self.reruns + rerun.samples_by_process)

    def is_interleaved_with(self, other: "Result") -> bool:
        return bool(self.timing_group_id) and self.timing_group_id == other.timing_group_id


class Run(Struct):
    results: list[Result]
    machine: dict[str, Any]  # hardware and operating system
    commit: dict[str, Any]  # as pytest-benchmark records it
    settings: dict[str, Any]  # versions, compiler, environment and limits
    datetime: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    rooflines: dict[str, dict[str, Roofline]] = field(default_factory=dict)  # by device, then by threads
    format_version: int = FORMAT_VERSION

    @property
    def timed(self) -> list[Result]:
        return [result for result in self.results if result.status == "ok"]
