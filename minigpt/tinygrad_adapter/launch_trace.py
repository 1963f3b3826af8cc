"""Records what a step launches, in a form that is equal in two processes if their launches are."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tinygrad import UOp
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops

from minigpt.tinygrad_adapter.jit import flatten_graph_launch


@contextlib.contextmanager
def trace_launches() -> Iterator[list[object]]:
    """Yield a list that gets each launch's binaries, sizes and buffer layout, whether replayed or not."""
    trace: list[object] = []
    executor = realize.pm_exec

    class Recorder:
        def rewrite(self, launch: UOp, context: Any) -> Any:
            trace.append([_describe_call(call, context.var_vals) for call in flatten_graph_launch(launch)])
            return executor.rewrite(launch, context)

    with mock.patch.object(realize, "pm_exec", Recorder()):
        yield trace


def _describe_call(call: UOp, variables: dict[str, int]) -> tuple[object, ...]:
    body, *arguments = call.src
    # A buffer's graph holds its size, and its offset in an arena, as constants.
    layout = [
        [(node.op.name, str(node.dtype), node.arg if node.op is Ops.CONST else None) for node in x.toposort()]
        for x in arguments
    ]
    if body.op is not Ops.PROGRAM:
        return body.op.name, layout
    binary_hash = hashlib.sha256(body.src[-1].arg).hexdigest()
    return binary_hash, body.arg.launch_dims(variables), sorted(variables.items()), layout
