"""The device, kernels and dtype that a model runs on."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from minigpt.api.options import RuntimeOptions
from minigpt.config import DTYPES, KERNELS, QUANTIZATIONS, describe_unsupported
from minigpt.errors import UsageError
from minigpt.runtime import environment
from minigpt.system import hardware
from minigpt.validation import validate_choice, validate_integer

if TYPE_CHECKING:
    from minigpt.kernels.stock import Ops


@dataclass(frozen=True)
class Runtime:
    device: str
    kernels: str
    dtype: str
    beam: int | None  # None leaves tinygrad's BEAM as it is
    quantize: str = ""

    @classmethod
    def from_options(cls, options: RuntimeOptions) -> "Runtime":
        active_device = _get_active_device()
        device = options.get("device") or active_device or hardware.detect_default_device()
        validate_choice("device", device, hardware.DEVICES)
        hardware.get_device_name(device)
        if active_device and device != active_device:
            raise UsageError(
                f"tinygrad is already set to {active_device}, and a process can use only one device"
            )
        kernels = options.get("kernels", "tuned")
        validate_choice("kernels", kernels, KERNELS)
        validate_choice("dtype", dtype := options.get("dtype", "fp32"), DTYPES)
        if reason := describe_unsupported(device, kernels, dtype):
            raise UsageError(reason)
        validate_choice("quantize", quantize := options.get("quantize", "none"), QUANTIZATIONS)
        validate_integer("beam", options.get("beam", 0), 0, 1024)
        for name in ("BEAM", "DEBUG"):  # or importing tinygrad would fail
            if not (value := os.environ.get(name, "0")).isdecimal():
                raise UsageError(f"{name} in the environment must be a non-negative integer; not {value!r}")
        return cls(device, kernels, dtype, options.get("beam"), "" if quantize == "none" else quantize)

    def __str__(self) -> str:
        weights = f", {self.quantize} weights" if self.quantize else ""
        return f"{self.kernels} kernels, {self.dtype}{weights}, on {hardware.get_device_name(self.device)}"

    def create_ops(self) -> "Ops":
        """Initialize tinygrad for the device and return the ops. Import tinygrad only after this."""
        environment.select(self.device)
        from minigpt.ops import for_kernels
        from minigpt.tinygrad_adapter.initialization import initialize_tinygrad, set_beam_width

        initialize_tinygrad()
        ops = for_kernels(self.kernels)
        tracing = ops.create_tracing_context

        @contextlib.contextmanager
        def trace_with_beam() -> Iterator[None]:
            with set_beam_width(self.beam), tracing():
                yield

        ops.create_tracing_context = trace_with_beam  # type: ignore[method-assign]
        return ops


def _get_active_device() -> str:
    helpers = sys.modules.get("tinygrad.helpers")
    return helpers.DEV.device.lower() if helpers else ""
