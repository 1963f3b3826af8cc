"""A device's measured limits, and how near a kernel comes to them."""

from msgspec import Struct

from bench.schema.profile import KernelStats

_SAME_LEVEL_FRACTION = (
    0.75  # a working set with at least this share of a level's bandwidth is still in that level
)


class Roofline(Struct):
    # FLOP/s for "fp32" and "fp16". With tensor cores, "fp16" and "fp32 tensor" are their rates.
    # A CPU also has "int8", and may have "bf16": the rates of the tuned kernels' dot products.
    flops: dict[str, float]
    bandwidths: list[tuple[int, float]]  # bytes/s for each working set, smallest first; they never rise
    read_bandwidths: list[tuple[int, float]]  # the same for read-only access
    launch_s: float  # what one more kernel adds to a replay on stock tinygrad
    contended: bool = False  # its threads did not get a core each, so it may be too low

    def get_bandwidth(self, working_set: float, reading: bool = False) -> float:
        rates = self.read_bandwidths if reading else self.bandwidths
        fitting = [rate for size, rate in rates if size <= working_set]
        return fitting[-1] if fitting else rates[0][1]

    @property
    def levels(self) -> list[tuple[int, float]]:
        """The plateaus of the bandwidths, each with its largest working set. The last is main memory."""
        plateaus = [self.bandwidths[:1]]
        for size, rate in self.bandwidths[1:]:
            if rate < _SAME_LEVEL_FRACTION * plateaus[-1][0][1]:
                plateaus.append([])
            plateaus[-1].append((size, rate))
        # A plateau of one size is only the slope between two levels.
        caches = [(sizes[-1][0], sizes[0][1]) for sizes in plateaus[:-1] if len(sizes) > 1]
        return [*caches, self.bandwidths[-1]]  # the smaller sets of main memory still hit the last cache

    def get_peak_flops(self, kernel: KernelStats) -> float:
        if kernel.dtype == "fp16" and (kernel.tensor_cores or kernel.why_no_tensor_cores):
            return self.flops["fp16"]
        if kernel.dtype in ("int8", "bf16"):
            return self.flops.get(kernel.dtype, self.flops["fp32"])
        return self.flops.get("fp32 tensor" if kernel.tensor_cores else "fp32", self.flops["fp32"])

    def merge_peaks(self, other: "Roofline") -> "Roofline":
        """Return the higher of each peak, and the lower launch time."""

        def merge_rates(
            own_rates: list[tuple[int, float]], other_rates: list[tuple[int, float]]
        ) -> list[tuple[int, float]]:
            return [max(pair) for pair in zip(own_rates, other_rates, strict=True)]

        return Roofline(
            {name: max(rate, other.flops[name]) for name, rate in self.flops.items()},
            merge_rates(self.bandwidths, other.bandwidths),
            merge_rates(self.read_bandwidths, other.read_bandwidths),
            min(self.launch_s, other.launch_s),
            self.contended and other.contended,
        )
