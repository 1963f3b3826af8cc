"""What changed between two results, besides their times."""

from typing import Any

from bench.schema.case import encode_case
from bench.schema.results import Result, Run
from bench.schema.variables import redact_variables

_NOT_SETTINGS = ("timeout_s", "budget_s", "contention")
_FILE_FIELDS = ("model", "text", "target", "model_hash", "text_hash")  # where a file lies changes no work


def describe_differences(base_values: dict[str, Any], new: dict[str, Any]) -> list[str]:
    lines = []
    for key in base_values | new:
        before, after = base_values.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            lines += [f"{key} {line}" for line in describe_differences(before, after)]
        elif before != after:
            lines.append(f"{key}: {_format_value(before)} → {_format_value(after)}")
    return lines


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    return "none" if value in (None, "") else str(value)


def describe_changed_settings(base: Run, new: Run) -> list[str]:
    def get_settings(run: Run) -> dict[str, Any]:
        run_settings = {key: value for key, value in run.settings.items() if key not in _NOT_SETTINGS}
        run_settings["env"] = redact_variables(run_settings.get("env", {}))
        return run_settings | {
            "Python": run.machine.get("python_version"),
            "OS release": run.machine.get("release"),
        }

    base_values, new_values = get_settings(base), get_settings(new)
    # A run that compiles nothing records no compiler, and format 1 has no hash.
    for key in ("compiler", "tinygrad_hash"):
        if not (base_values.get(key) and new_values.get(key)):
            base_values[key] = new_values[key] = ""
    return describe_differences(base_values, new_values)


def describe_changed_counts(base: Result, new: Result) -> list[str]:
    """Return the changes in deterministic counts, which timing noise cannot cause."""

    def get_counts(result: Result) -> dict[str, Any]:
        shape = {key: value for key, value in encode_case(result.case).items() if key not in _FILE_FIELDS}
        kernels = result.profile.kernels if result.profile else None
        peak_mb = result.peak_mb if result.case.engine == "tinygrad" else None  # the others' are not exact
        return shape | {
            "bytes touched": kernels and f"{sum(kernel.bytes for kernel in kernels):,.0f}",
            "FLOPs": kernels and f"{sum(kernel.flops for kernel in kernels):,.0f}",
            "kernels launched": result.launches,
            "peak bytes": peak_mb and f"{peak_mb * 1e6:,.0f}",
            "threads used": result.threads,
            "ops left to stock kernels": result.fallbacks,
        }

    base_values, new_values = get_counts(base), get_counts(new)
    known = [key for key in base_values if base_values[key] is not None and new_values[key] is not None]
    lines = describe_differences(
        {key: base_values[key] for key in known}, {key: new_values[key] for key in known}
    )
    if base.profile and new.profile:
        before, after = (side.programs.keys() for side in (base.profile, new.profile))
        if before != after:
            lines.append(f"distinct kernels: {len(after - before)} appeared, {len(before - after)} vanished")
    return lines
