"""tinygrad's process-wide debug level and compile workers."""

from collections.abc import Callable

from tinygrad.engine.worker import terminate_worker_pool
from tinygrad.helpers import DEBUG


def prepare_for_timing(step: Callable[[], object]) -> None:
    """Log one `step` if DEBUG is set. Then disable DEBUG, which waits for each kernel, and stop the pool."""
    if DEBUG.value:
        print("One replay, before DEBUG is turned off for checking and timing:")
        step()
    DEBUG.value = 0
    terminate_worker_pool()
