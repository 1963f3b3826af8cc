"""Every difference between tinygrad 0.13 and 0.14. On 0.13, stock kernels run without layer labels."""

import importlib.util
import math
import os
import sys
from types import SimpleNamespace
from typing import Any

from tinygrad import UOp, device, helpers
from tinygrad.engine import jit, realize
from tinygrad.tensor import all_tensors
from tinygrad.uop.ops import Ops

IS_BEFORE_0_14 = importlib.util.find_spec("tinygrad.engine.worker") is None
MISSING_FEATURES = "layer labels and tuned kernels need tinygrad 0.14" if IS_BEFORE_0_14 else None
PROGRAM_SOURCE_INDEX = 3 if IS_BEFORE_0_14 else 2  # in the sources of a PROGRAM node


def get_stock_thread_count() -> int:
    """Return how many host threads run a stock kernel. 0.13 splits CPU kernels across threads."""
    is_threaded = IS_BEFORE_0_14 and device.Device.default.renderer.has_threads
    return helpers.NUM_CPU_THREADS.value if is_threaded else 1


def install_backports() -> None:
    """Add the names of 0.14 that the adapter imports to the modules of 0.13."""
    if not IS_BEFORE_0_14:
        return
    modules: Any = sys.modules
    modules["tinygrad.engine.worker"] = SimpleNamespace(terminate_worker_pool=lambda: None)
    modules["tinygrad.mixin.gradient"] = importlib.import_module("tinygrad.gradient")
    thread_count = vars(helpers)["CPU_COUNT"]
    thread_count.value = int(os.environ.get("NUM_CPU_THREADS", thread_count.value))
    vars(helpers).update(NUM_CPU_THREADS=thread_count, TRAINING=helpers.ContextVar("TRAINING", 0))
    vars(jit).update(_TinyJit=jit.TinyJit)
    vars(device).update(TinyELF=object)
    UOp.max_numel = lambda self: math.prod(self.max_shape)  # type: ignore[method-assign]
    _backport_launch_tracking(realize)
    _backport_live_buffers(jit)


def _backport_live_buffers(module: Any) -> None:
    """Keep the buffers of live tensors, such as gradients, out of a capture's arena."""
    jit_lower = module.jit_lower

    def lower_capture(linear: UOp, persistent_buffers: set[UOp], input_uops: list[UOp]) -> UOp:
        roots = [tensor.uop for reference in list(all_tensors) if (tensor := reference()) is not None]
        live_buffers = {node for node in UOp.sink(*roots).toposort() if node.op is Ops.BUFFER}
        return jit_lower(linear, persistent_buffers | live_buffers, input_uops)

    module.jit_lower = lower_capture


def _backport_launch_tracking(module: Any) -> None:
    """Make `run_linear` call `track_stats` after each launch, as the kernel timers expect."""
    track_stats = module.track_stats

    def run_linear(
        linear: Any, var_vals: Any = None, input_uops: Any = (), update_stats: bool = True, **options: bool
    ) -> None:
        if not options.get("jit"):
            linear = module.compile_linear(linear)
        context = module.ExecContext(var_vals or {}, input_uops, update_stats, **options)
        track_launch, module.track_stats = module.track_stats, track_stats
        try:
            for call in linear.src:
                track_launch(context, call, None, [module.pm_exec.rewrite(call, context)])
        finally:
            module.track_stats = track_launch

    # 0.13's own callers pass five arguments, and expect a context manager.
    module.track_stats = lambda *arguments: track_stats(*arguments) if len(arguments) == 5 else None
    module.run_linear = run_linear
