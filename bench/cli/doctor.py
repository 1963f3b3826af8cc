"""`minigpt-bench doctor`."""

import json
import subprocess
import sys

import typer

from bench.planning.availability import get_skip_reason
from bench.schema.case import Case
from bench.schema.engines import PEER_PACKAGES
from minigpt.errors import UsageError
from minigpt.system import caching, clang, hardware, nvrtc

_AUTOGRAD = """
from tinygrad import Tensor
from minigpt.tinygrad_adapter.cuda_compiler import require_compiler

require_compiler()
x = Tensor([1.0, 2.0, 3.0]).half().contiguous().realize().float()  # FP16 needs headers of its own
print((x * x).sum().gradient(x)[0].tolist())
"""
_REMEDIATION_HINTS = {
    "cpu": f"delete the cache directory, or name another clang in {clang.COMPILER_VARIABLE}",
    "metal": "Metal's compiler is part of macOS, so update that, or use the CPU with DEV=CPU",
}


def doctor() -> None:
    """Check the devices, the compiler and the versions, and print a fix for each problem."""
    from bench.cli.installation import describe_cache_problems, describe_tinygrad_problem
    from bench.runner.machine_info import get_package_versions

    hardware.detect_default_device()  # refuses a DEV that every other command would
    print(f"ok       Python {sys.version.split()[0]}, {hardware.count_usable_cores()} usable cores")
    version_problem = describe_tinygrad_problem()
    installed = ", ".join(f"{name} {version}" for name, version in get_package_versions().items())
    print(f"problem  {version_problem}" if version_problem else f"ok       {installed}")
    cache_problems = [f"problem  {problem}" for problem in describe_cache_problems()]
    print("\n".join(cache_problems) or f"ok       cache: {caching.get_cache_directory()}")
    reasons = (get_skip_reason(Case("decode", engine=engine)) for engine in PEER_PACKAGES)
    for reason in dict.fromkeys(filter(None, reasons)):
        print(f"absent   {reason}")
    findings = [_check_device(device) for device in hardware.DEVICES]
    for device, (state, detail) in zip(hardware.DEVICES, findings, strict=True):
        print(f"{state:8} {device}: {detail}")
    raise typer.Exit(
        bool(version_problem or cache_problems) or any(state == "problem" for state, _ in findings)
    )


def _get_fix(device: str, error_text: str) -> str:
    return nvrtc.describe_cuda_problem(error_text) if device == "cuda" else _REMEDIATION_HINTS[device]


def _check_device(device: str) -> tuple[str, str]:
    from bench.runner.worker_process import build_worker_environment

    case = Case(device=device)
    if reason := get_skip_reason(case):
        return "absent", reason
    try:
        # With no cache, since a warm one hides a missing compiler.
        env = build_worker_environment(case, compile_jobs=1) | {"CACHELEVEL": "0", "DEBUG": "0"}
        ran = subprocess.run(
            [sys.executable, "-c", _AUTOGRAD], env=env, capture_output=True, text=True, timeout=120
        )
    except (UsageError, subprocess.TimeoutExpired) as error:
        return "problem", f"{error}. Fix: {_get_fix(device, str(error))}"
    if ran.returncode or json.loads(ran.stdout) != [2, 4, 6]:
        cause = (
            ran.stderr.strip().rpartition("\n")[2] or f"the gradient of x² came out as {ran.stdout.strip()}"
        )
        return "problem", f"{cause}. Fix: {_get_fix(device, ran.stderr)}"
    compiler = f"; {clang.find_compiler()[1]}" if device == "cpu" else ""
    return "ok", f"{hardware.get_device_name(device)}{compiler}; autograd is right"
