"""Verifies a kernel set and dtype at their first use on a device, and caches each pass."""

import os
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from minigpt.api.runtime_config import Runtime
from minigpt.config import Config
from minigpt.errors import UsageError
from minigpt.progress import log
from minigpt.runtime import environment
from minigpt.system import caching, hardware, nvrtc
from minigpt.verification import VerificationError


class Workload(StrEnum):
    FORWARD = "forward"
    DECODE = "decode"
    TRAIN = "train"


def verify_first_use(runtime: Runtime, workload: Workload, config: Config) -> None:
    """Raise UsageError unless `workload` matches the float64 reference. Call `runtime.create_ops` first."""
    marker_file = _get_marker_file(runtime, workload, config.uses_llama_ops)
    if marker_file.exists():
        return
    from minigpt.api import self_test
    from minigpt.tinygrad_adapter.codegen import CompileError

    log.info(f"first use: verifying {workload} with {runtime}")
    check_workload = {
        Workload.FORWARD: self_test.check_forward,
        Workload.DECODE: self_test.check_decode,
        Workload.TRAIN: self_test.check_train,
    }[workload]
    try:
        # A search would tune kernels for shapes that the user's model does not have.
        ops = replace(runtime, beam=0).create_ops()
        for test_config in (self_test.CONFIG, self_test.LLAMA_CONFIG)[: 1 + config.uses_llama_ops]:
            check_workload(ops, runtime.dtype, test_config, runtime.quantize)
    except (VerificationError, CompileError, RuntimeError) as error:
        if caching.describe_cache_error(error):
            raise
        raise UsageError(
            f"verification of {workload} failed with {runtime}: {error}; {_suggest_fix(runtime, error)}"
        ) from error
    marker_file.touch()


def _get_marker_file(runtime: Runtime, workload: Workload, uses_llama_ops: bool) -> Path:
    # The kernel cache's name covers the device, the compiler, and tinygrad's source and settings.
    kernel_cache_name = Path(os.environ["CACHEDB"]).name
    driver_version = hardware.get_cuda_driver_major_version() if runtime.device == "cuda" else None
    key = caching.compute_digest(
        kernel_cache_name,
        driver_version,
        runtime.quantize,
        uses_llama_ops,
        caching.hash_package_source("minigpt"),
    )
    return caching.get_cache_directory() / f"verified-{workload}-{runtime.kernels}-{runtime.dtype}-{key}"


def _suggest_fix(runtime: Runtime, error: Exception) -> str:
    fixes = ["use --kernels fused" if runtime.kernels != "fused" else "use another --kernels or --device"]
    if settings := environment.list_kernel_settings(os.environ):
        fixes.append(f"unset {', '.join(settings)}")
    if runtime.device == "cuda" and not isinstance(error, VerificationError):
        fixes.insert(0, nvrtc.describe_cuda_problem(str(error)))
    return "; or ".join(fixes)
