"""One case's kernel profile, with the rooflines of its device."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from bench.analysis.formatting import format_count
from bench.analysis.roofline import RooflineModel
from bench.schema.case import Case
from bench.schema.profile import Profile
from bench.schema.results import Result
from bench.schema.roofline import Roofline
from bench.workloads import costs


def get_thread_counts(result: Result, usable_cores: int) -> tuple[int, int]:
    """Return the thread counts of a case's two rooflines: threads in use, and the whole device."""
    cores = usable_cores if result.case.device == "cpu" else 1
    return min(result.threads or 1, cores), cores


@dataclass
class CaseProfile:
    case: Case
    hardware: str
    threads: int  # in use, on the CPU
    verified: bool
    profile: Profile
    rooflines: dict[int, Roofline]  # by threads: those in use, and every core
    unfused: Profile | None = None  # of the same work, to show fusion
    commit: dict[str, Any] = field(default_factory=dict, kw_only=True)  # as a run records it

    @cached_property
    def roofline_model(self) -> RooflineModel:
        """For the threads in use, so that a kernel's share says how good the kernel is."""
        return RooflineModel(self.rooflines[self.threads], self.profile)

    @property
    def cores(self) -> int:
        return max(self.rooflines)

    @cached_property
    def device_roofline_model(self) -> RooflineModel:
        return RooflineModel(self.rooflines[self.cores], self.profile)

    @property
    def flops(self) -> float:
        """From the model's shapes. A target's are not known, so there it is the sum over its kernels."""
        return (
            sum(k.flops for k in self.profile.kernels) if self.case.target else costs.count_flops(self.case)
        )

    @property
    def bytes(self) -> float:
        if self.case.target:  # it may touch little of what it holds, as with a table of embeddings
            return min(self.profile.persistent_bytes, sum(kernel.bytes for kernel in self.profile.kernels))
        return costs.count_min_bytes(self.case)

    @property
    def dtype(self) -> str:
        """That of the step's largest kernel."""
        return max(self.profile.kernels, key=lambda kernel: kernel.flops).dtype

    @property
    def utilization(self) -> tuple[float, float]:
        """The step's shares of the whole device's FLOP rate and bandwidth."""
        roofline, seconds = self.rooflines[self.cores], self.profile.step_s
        peak = max(roofline.flops[self.dtype], *map(roofline.get_peak_flops, self.profile.kernels))
        working_set = min(self.bytes, self.profile.persistent_bytes)
        moving_s = max(
            self.bytes / roofline.get_bandwidth(working_set),
            working_set / roofline.get_bandwidth(working_set, reading=True),
        )
        return self.flops / seconds / peak, moving_s / seconds

    def format_roofline_name(self, threads: int) -> str:
        return format_count(threads, "thread") if self.case.device == "cpu" else self.hardware

    @property
    def unit(self) -> str:
        """What its times are of."""
        return "token" if self.case.workload == "decode" else "step"
