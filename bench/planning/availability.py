"""Whether this machine can run a case, decided without starting a worker."""

import importlib.util
from collections.abc import Collection, Iterable

from bench.schema.case import Case
from bench.schema.engines import ENGINES
from minigpt.config import describe_unsupported
from minigpt.system import caching, clang, hardware


def check_compiler(cases: Iterable[Case]) -> None:
    """Raise UsageError for an unusable compiler or cache, before any directory is created."""
    caching.get_cache_directory()
    if any(case.compiles_for_cpu for case in cases):
        clang.find_compiler()


def get_unsupported_reason(case: Case) -> str | None:
    """Return why `case` cannot run on any machine, or None."""
    spec = ENGINES[case.engine]
    if spec.peer_package and case.workload not in spec.workloads:
        return f"{spec.label} runs only {', '.join(spec.workloads)}"
    if case.quantize and not spec.has_int8:
        return f"{spec.label} has no {case.quantize} weights here"
    if case.lora_rank and case.engine != "tinygrad":
        return "only tinygrad has --lora-rank"
    if case.workload == "train" and case.quantize and not case.lora_rank:
        return "quantized weights cannot be trained; add --lora-rank"
    reason = spec.skip_reasons.get(case.dtype) or spec.skip_reasons.get(case.device)
    return reason or describe_unsupported(case.device, case.kernels, case.dtype)


def select_judged_cases(
    cases: Iterable[Case], *, is_suite: bool, baseline_ids: Collection[str] = ()
) -> list[Case]:
    """Return the cases that the gate must judge. A suite lists every device and peer, present or not."""
    return [
        case
        for case in cases
        if case.id in baseline_ids or not (get_skip_reason if is_suite else get_unsupported_reason)(case)
    ]


def get_skip_reason(case: Case) -> str | None:
    """Return why `case` cannot run on this machine and how to fix that, or None if it can run."""
    try:
        hardware.get_device_name(case.device)
    except hardware.UnavailableError as absent:
        return str(absent)
    if reason := get_unsupported_reason(case):
        return reason
    if (package := ENGINES[case.engine].peer_package) and importlib.util.find_spec(package) is None:
        extra = package.replace("_", "-")
        return f'{package} is not installed; in the checkout, run: pip install -e ".[{extra}]"'
    return None
