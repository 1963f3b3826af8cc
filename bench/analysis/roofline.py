"""Applies a roofline to the kernels of a step."""

from typing import NamedTuple

from bench.schema.profile import KernelStats, Profile
from bench.schema.roofline import Roofline


class KernelBound(NamedTuple):
    """The least time that a kernel could take, for its arithmetic and for its bytes."""

    compute_s: float
    memory_s: float
    efficiency: float  # `min_time_s` divided by the measured time
    bound: str

    @property
    def min_time_s(self) -> float:
        return max(self.compute_s, self.memory_s)


class RooflineModel:
    """A roofline, applied to the kernels of one step."""

    def __init__(self, roofline: Roofline, profile: Profile) -> None:
        self.roofline = roofline
        # What only one launch touches, such as a weight in inference, must outlast all other such data.
        self._cold_bandwidth = roofline.get_bandwidth(
            sum(k.cold_bytes for k in profile.kernels), reading=True
        )
        # A step whose launches are cheaper than stock tinygrad's shows it by its quickest kernel.
        quickest = min(kernel.time_s / kernel.calls for kernel in profile.kernels)
        self._launch_s = min(roofline.launch_s, quickest + profile.overhead_s / profile.launches)

    def get_bound(self, kernel: KernelStats) -> KernelBound:
        compute_s = kernel.flops / self.roofline.get_peak_flops(kernel)
        memory_s = max(
            kernel.bytes / self.roofline.get_bandwidth(kernel.footprint),
            kernel.cold_bytes / self._cold_bandwidth,
        )
        min_time_s = max(compute_s, memory_s)
        bound = "compute" if compute_s > memory_s else "memory"
        if kernel.calls * self._launch_s > max(min_time_s, kernel.time_s / 2):
            bound = "launch"
        return KernelBound(compute_s, memory_s, min_time_s / kernel.time_s if kernel.time_s else 0, bound)
