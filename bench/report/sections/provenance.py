"""Where and how the numbers were measured."""

from typing import Any

from bench.analysis.formatting import format_commit, format_count, format_number
from bench.analysis.merging import get_machine_labels
from bench.report.document import Section, build_table
from bench.schema.results import Run
from bench.schema.settings import THRESHOLD_PERCENT
from bench.schema.variables import redact_variables

METHOD = [
    "Each case runs in a process of its own, and is checked against NumPy in float64 before it is timed. "
    "One that fails the check is wrong, and has no time. One that cannot be checked is marked unverified.",
    "A time is the median wall-clock time of a step, with the device synchronised, after JIT capture and "
    "with DEBUG off. For decode it is per token. Sampling stops when the interval is tight or the budget "
    "is spent.",
    "Cases that are compared are interleaved, and their ratio is the median of the ratios of each round. "
    f"A ratio within {THRESHOLD_PERCENT:g}% of 1, or whose interval holds 1, is no clear difference. "
    "Intervals are 95% and assume no distribution. "
    "They do not cover what varies from one process to the next, and one in twenty may miss by chance.",
]


def describe_runs(runs: list[Run]) -> str:
    machines = dict.fromkeys(get_machine_labels(runs))
    sentence = f"{format_count(len(runs), 'run')} on {', '.join(machines)}."
    if len(runs) > 1:
        sentence += " Where a machine ran a case more than once, the latest counts."
    if len(commits := {run.commit.get("id") for run in runs}) > 1:
        sentence += f" The runs come from {len(commits)} different commits."
    return sentence


def build_provenance_section(runs: list[Run]) -> Section:
    labelled = list(zip(get_machine_labels(runs), runs, strict=True))
    machines = [_format_machine(label, run.machine) for label, run in dict(labelled).items()]
    tables = [build_table(machines), build_table([_format_run(label, run) for label, run in labelled])]
    return Section("method", "Machines and method", notes=METHOD, tables=tables)


def _join_values(*values: Any) -> str:
    return " ".join(str(value) for value in values if value is not None)


def _format_machine(label: str, machine: dict[str, Any]) -> dict[str, str]:
    cpu = machine.get("cpu", {})
    return {
        "machine": label,
        "processor": _join_values(cpu.get("brand_raw"), cpu.get("arch")),
        "usable cores": _join_values(machine.get("cores")),
        "memory GB": format_number(machine.get("memory_gb")),
        "system": _join_values(machine.get("system"), machine.get("release")),
        "Python": _join_values(machine.get("python_version")),
    }


def _format_run(label: str, run: Run) -> dict[str, str]:
    settings = run.settings
    variables = redact_variables(settings.get("env", {}))
    return {
        "run (UTC)": run.datetime[:19].replace("T", " "),
        "machine": label,
        "hardware": ", ".join(dict.fromkeys(filter(None, (result.hardware for result in run.results)))),
        "commit": format_commit(run.commit),
        "versions": ", ".join(_join_values(*package) for package in settings.get("versions", {}).items()),
        "compiler": _join_values(settings.get("compiler")),
        "environment": " ".join(f"{name}={value}" for name, value in variables.items()),
        "contention": _join_values(settings.get("contention")),
        "budget s": _join_values(settings.get("budget_s")),
        "timeout s": _join_values(settings.get("timeout_s")),
    }
