"""Whether two sides of a comparison compute the same values."""

import math

from bench.schema.results import Result


def describe_output_change(base: Result, new: Result) -> str | None:
    """Return the first difference beyond rounding, or None. Old results have no outputs to differ."""
    if base.outputs is None or new.outputs is None:
        return None
    if len(base.outputs) != len(new.outputs):
        return f"the step has {len(new.outputs)} outputs, and had {len(base.outputs)}"
    for number, (before, after) in enumerate(zip(base.outputs, new.outputs, strict=True), 1):
        if before.shape != after.shape:
            return f"output {number} has shape {tuple(after.shape)}, and had {tuple(before.shape)}"
        if before.nonfinite_count != after.nonfinite_count:
            counts = f"{after.nonfinite_count:,} NaN or infinite values, and had {before.nonfinite_count:,}"
            return f"output {number} has {counts}"
        size = math.hypot(*before.projections) or math.hypot(*after.projections) or 1
        difference = math.dist(before.projections, after.projections) / size
        limit = before.tolerance + after.tolerance  # each side may be that far from the exact values
        if difference > limit:
            return f"output {number} differs by about {difference:.2g} (relative L2; the limit is {limit:g})"
    return None


def is_identical(base: Result, new: Result) -> bool:
    return (
        bool(base.fingerprint)
        and base.fingerprint == new.fingerprint
        and not describe_output_change(base, new)
    )
