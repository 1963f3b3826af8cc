"""An entry of a schedules file, and what the schedule search and its worker exchange."""

from msgspec import Struct

from minigpt.schedules import LoopNest


class ScheduleEntry(Struct, frozen=True):
    layer: str  # for readers only
    schedule: str
    kernel: str  # a digest of what it computes
    device: str
    tinygrad: str  # its version

    @property
    def key(self) -> tuple[str, str, str]:
        return self.tinygrad, self.device, self.kernel


class TunableKernel(Struct):
    key: str  # as in a schedules file
    program: str  # its key in `Profile.programs`, under tinygrad's own schedule
    loop_nest: LoopNest


class Candidate(Struct):
    key: str
    schedule: str


class CandidateResult(Struct):
    """Times are for one launch, alone."""

    time_s: float | None  # None if the schedule does not fit, or its outputs differ
    default_time_s: float
    cost_s: float  # of compiling and measuring it


class SearchPoint(Struct):
    search_s: float
    step_s: float  # estimated from the times of the best kernels so far, each run alone
    trial_count: int
