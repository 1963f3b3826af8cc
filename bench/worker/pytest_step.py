"""Runs a user's test up to its call of `tinygrad_benchmark`, and suspends it there."""

import os
from collections.abc import Callable
from typing import Any

import pytest
from greenlet import greenlet

from bench.schema.results import SKIPPED_TEST
from minigpt.errors import UsageError
from minigpt.system.hardware import UnavailableError

_SESSION_NAME = "minigpt-bench"
# The project's own options may start xdist, coverage or a timeout.
_OPTIONS = (
    "-o",
    "addopts=",
    "--capture=no",
    "--quiet",
    "--assert=plain",
    "-p",
    "no:cacheprovider",
    "-p",
    "no:timeout",
)
_suspended_tests: list[greenlet] = []  # a collected one would unwind, and tear down its fixtures


class _StepReceiver:
    """Takes the place of the gate's session, which the fixture hands its step to."""

    __name__ = _SESSION_NAME

    def __init__(self) -> None:
        self._caller = greenlet.getcurrent()
        self.error: BaseException | None = None

    def report_outcome(self, item: pytest.Item, benchmark: Any, step: Callable[[], Any]) -> None:
        self._caller.switch(step)

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self.error = self.error or (call.excinfo and call.excinfo.value)


def load_test_step(node_id: str) -> Callable[[], Any]:
    """Return the test's step. Its fixtures and `with` blocks stay open, on this thread."""
    os.environ.pop("PYTEST_ADDOPTS", None)
    receiver = _StepReceiver()
    test = greenlet(lambda: pytest.main([*_OPTIONS, "-p", "bench.pytest_plugin", node_id], [receiver]))
    _suspended_tests.append(test)
    step = test.switch()
    if not test.dead:
        return step
    if isinstance(receiver.error, pytest.skip.Exception):
        raise UnavailableError(f"{SKIPPED_TEST}: {receiver.error}")
    if isinstance(receiver.error, Exception):
        raise receiver.error
    raise UsageError(f"the test did not call tinygrad_benchmark: {receiver.error or step!r}")
