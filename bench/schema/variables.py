"""The environment variables of the peers' libraries, and the allowlist of those that a run records."""

import os
from collections.abc import Mapping

from bench.schema.engines import ENGINES
from bench.schema.settings import ALLOW_BUSY_VARIABLE

THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_RECORDED = ("BEAM", "CUDA_VISIBLE_DEVICES", "DEBUG", "DEV", ALLOW_BUSY_VARIABLE)
_LOCATION_SUFFIXES = ("_DIR", "_HOME", "_PATH")
_LOADER_SETTING = "KMP_DUPLICATE_LIB_OK"  # changes no speed, and importing threadpoolctl sets it


def is_library_setting(name: str, engine: str | None = None) -> bool:
    """Return whether the variable `name` can change the speed of `engine`, or by default, of any peer."""
    specs = [ENGINES[engine]] if engine else ENGINES.values()
    is_exempt = name == _LOADER_SETTING or name.endswith(_LOCATION_SUFFIXES)
    return any(name.startswith(spec.variable_prefixes) for spec in specs) and not is_exempt


def get_recorded_variables() -> dict[str, str]:
    """Return the allowlisted variables that are set. Library settings are absent: workers inherit none."""
    return {name: os.environ[name] for name in _RECORDED if name in os.environ}


def redact_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return `variables` with values only for allowlisted names. Format 1 also stored library settings."""
    return {name: value if name in _RECORDED else "(set)" for name, value in variables.items()}
