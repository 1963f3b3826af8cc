"""Prepares tinygrad for the `minigpt` commands. Import it only after `environment.select`."""

import contextlib
import os
from typing import Any

from tinygrad import Context, helpers

from minigpt.system import hardware
from minigpt.tinygrad_adapter import compile_workers, cuda_compiler, kernel_cache


def initialize_tinygrad() -> None:
    # A program may have imported tinygrad earlier, when the environment named no device or compiler.
    if not helpers.DEV.device:
        helpers.DEV.value = os.environ["DEV"]
    kernel_cache.open_database(os.environ["CACHEDB"])
    for setting in (helpers.NUM_CPU_THREADS, helpers.PARALLEL):  # their defaults ignore cgroup quotas
        if setting.key not in os.environ:
            setting.value = min(setting.value, hardware.count_usable_cores())
    cuda_compiler.require_compiler()
    kernel_cache.install_cache()
    compile_workers.install_signal_mask()


def set_beam_width(width: int | None) -> contextlib.AbstractContextManager[Any]:
    """Search with that width inside, or for None, with the width that is already set."""
    return Context(BEAM=helpers.BEAM.value if width is None else width)
