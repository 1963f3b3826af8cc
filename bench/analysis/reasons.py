"""What the profiles of two cases show about the difference between their times."""

from bench.analysis.axis_comparisons import BEAM, BF16, FP16, FUSION, QUANTIZATION, AxisComparison, Pair
from bench.analysis.formatting import UNCLEAR, classify_speedup, format_integer, format_number
from bench.analysis.units import format_bytes, format_duration, format_flops, format_percent
from bench.schema.profile import KernelStats, Profile

MATMULS, OTHER_KERNELS, OVERHEAD = "matmuls", "kernels other than matmuls", "launch overhead"
_MIN_COMPUTE_INTENSITY = 2  # FLOPs for each byte
_MATMUL_KINDS = (
    "matmul",
    "conv",
    "linear",
    "layernorm_linear",
    "matvec",
    "quantized_linear",
    "quantized_matvec",
)


def _get_part(kernel: KernelStats) -> str:
    return MATMULS if kernel.kind.startswith(_MATMUL_KINDS) else OTHER_KERNELS


def _split_time(profile: Profile) -> dict[str, float]:
    times = {part: kernels.time_s for part, kernels in profile.aggregate_by(_get_part).items()}
    return {MATMULS: 0, OTHER_KERNELS: 0, **times, OVERHEAD: profile.overhead_s}


def _describe_largest_part(profile: Profile) -> str:
    times = _split_time(profile)
    part = max(times, key=times.__getitem__)
    text = f"{format_percent(times[part] / profile.total_s)} of the step is {part}"
    if part == OVERHEAD:
        return f"{text}, for {format_integer(profile.launches)} launches"
    kernels = profile.aggregate_by(_get_part)[part]
    is_memory_bound = kernels.flops < _MIN_COMPUTE_INTENSITY * kernels.bytes
    amount = (
        format_bytes(kernels.bytes / times[part])
        if is_memory_bound
        else format_flops(kernels.flops / times[part])
    )
    return f"{text}, at {amount}/s"


def _describe_largest_change(pair: Pair, before: Profile, after: Profile) -> str:
    """Name the part that moves most in the direction of the whole step."""
    # A profile is brief, so it gives the shares, and the samples give the total.
    old, new = (
        {
            part: time_s / profile.total_s * row.result.median_time_s
            for part, time_s in _split_time(profile).items()
        }
        for profile, row in ((before, pair.baseline), (after, pair.subject))
    )
    direction = 1 if pair.speedup.value > 1 else -1
    part = max(old, key=lambda part: direction * (old[part] - new[part]))
    share = format_percent(old[part] / sum(old.values()))
    name = part if part == OVERHEAD else f"time in {part}"
    change = f"from {format_duration(old[part])} to {format_duration(new[part])}"
    return f"{name}, {share} of the step, goes {change}"


def explain_difference(comparison: AxisComparison, pair: Pair) -> str | None:
    """Return a clause, or None if the subject has no profile."""
    before, after = pair.baseline.result.profile, pair.subject.result.profile
    if after is None or not after.total_s:
        return None
    if before is None or not before.total_s:
        return _describe_largest_part(after)
    clauses = []
    if comparison is FUSION:
        clauses.append(f"launches go from {before.launches:,} to {after.launches:,}")
    elif comparison in (FP16, BF16, QUANTIZATION):
        old, new = (format_bytes(sum(kernel.bytes for kernel in each.kernels)) for each in (before, after))
        clauses.append(f"memory traffic goes from {old} to {new}")
    elif comparison is BEAM and pair.subject.result.search_s is not None:
        clauses.append(f"the search takes {format_number(pair.subject.result.search_s)} s")
    if classify_speedup(pair.speedup) == UNCLEAR:
        clauses.append(_describe_largest_part(after))
    else:
        clauses.append(_describe_largest_change(pair, before, after))
    return ", and ".join(clauses)
