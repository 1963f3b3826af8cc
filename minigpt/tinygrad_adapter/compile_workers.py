"""Keeps tinygrad's compile workers alive through a signal to the whole process group.

A worker that a signal kills leaves the pool's queue locked, and the parent then deadlocks as it exits.
"""

import signal

from tinygrad.engine import worker


class _SignalBlockingProcess(worker._WorkerProcess):
    def start(self) -> None:
        # The mask is inherited, so it also covers the interpreter's start-up and the compiler's process.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def terminate(self) -> None:
        self.kill()


def install_signal_mask() -> None:
    """Make future workers block SIGINT and SIGTERM. They end when the parent stops them or exits."""
    worker._WorkerContext.Process = _SignalBlockingProcess
