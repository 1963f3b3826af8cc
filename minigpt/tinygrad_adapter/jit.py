"""A step that is traced once and then replayed."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from tinygrad import Device, TinyJit, UOp
from tinygrad.engine import jit
from tinygrad.uop.ops import Ops

from minigpt.tinygrad_adapter import capture_cache


class CapturedStep[Output]:
    """TinyJit, less its eager first call, which would double the set-up.

    So all state must be realized beforehand. Each call returns the same tensors, overwritten.
    """

    def __init__(
        self,
        step: Callable[..., Output],
        tracing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._jit = TinyJit(step)
        self._jit.cnt = 1
        self._tracing = tracing

    def __call__(self, *arguments: Any) -> Output:
        if (captured := self._jit.captured) is not None:
            # Checking that there are no arguments would take a tenth of a small decode step.
            return self._jit(*arguments) if arguments else captured([], {})
        with self._tracing():
            if cache := capture_cache.active_cache:
                return cache.call_first(self._jit, arguments)
            return self._jit(*arguments)

    @property
    def is_captured(self) -> bool:
        """Whether the step has been traced. Never, under JIT=0."""
        return self._jit.captured is not None

    @property
    def launches(self) -> list[UOp]:
        """What a replay launches: kernels, copies, and graphs of them. Empty under JIT=0."""
        return list(self._jit.captured.linear.src) if self._jit.captured else []


def flatten_graph_launch(launch: UOp) -> tuple[UOp, ...]:
    """The kernels and copies that one launch runs."""
    body = launch.src[0]
    return body.src[0].src if body.op is Ops.CUSTOM_FUNCTION and body.arg == "graph" else (launch,)


@contextlib.contextmanager
def capture_graphs(
    device: str, graph_class: Callable[..., jit.GraphRunner], is_supported: Callable[[UOp], bool]
) -> Iterator[None]:
    """Make each run of supported launches that is captured inside one graph of `graph_class`.

    tinygrad would split a long run, and launch a lone kernel through Python.
    """

    def split_into_graphs(linear: UOp, max_batch_size: int) -> UOp:
        launches: list[UOp] = []
        for supported, group in itertools.groupby(linear.src, is_supported):
            calls = list(group)
            launches += [jit.create_graph_call(calls)] if supported else calls
        return linear.replace(src=tuple(launches))

    with (
        mock.patch.object(Device[device], "graph", graph_class),
        mock.patch.object(jit, "graph_split_rewrite", split_into_graphs),
    ):
        yield
