"""Keeps captured steps on disk, so that a later process skips their tracing and scheduling.

A stored step names each buffer that existed before it by its order of creation. So the caller's key must
determine everything that the process has done, and a step's tracing must have no effect but its return value.
"""

import contextlib
import gc
import io
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tinygrad import Device, UOp
from tinygrad.helpers import diskcache_get, diskcache_put
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops

from minigpt.system.caching import compute_digest


@dataclass
class CaptureCache:
    key: str
    source_hash: str
    can_store: Callable[[], bool]
    _capture_indices: Iterator[int] = field(default_factory=itertools.count)

    def call_first(self, jit: Any, arguments: tuple[Any, ...]) -> Any:
        """Make the first call of `jit`: a replay of the stored capture, or else a capture that is stored."""
        gc.collect()
        buffers = _sort_by_creation(node for node in ops.buffers if node.op is Ops.BUFFER)
        # One digit of the source's hash separates most sides of comparisons, and bounds the row count.
        row = f"{self.key} {next(self._capture_indices)} {self.source_hash[0]}"
        digest = compute_digest(self.source_hash, list(map(_describe_buffer, buffers)))
        stored_digest, new_buffers, data = diskcache_get("captures", row) or (None, [], b"")
        if stored_digest == digest:
            buffers += [UOp.new_buffer(*description) for description in new_buffers]
            unpickler = pickle.Unpickler(io.BytesIO(data))
            unpickler.persistent_load = buffers.__getitem__  # type: ignore[method-assign]
            jit.captured, jit.cnt = unpickler.load(), 2
            return jit(*arguments)
        output = jit(*arguments)
        if jit.captured and self.can_store():
            _store_capture(row, digest, jit.captured, buffers)
        return output


def _sort_by_creation(buffers: Any) -> list[UOp]:
    return sorted(buffers, key=lambda buffer: buffer.arg.slot)


def _describe_buffer(buffer: UOp) -> tuple[Any, ...]:
    return buffer.device, buffer.max_numel(), buffer.dtype


def _store_capture(row: str, digest: str, captured: Any, buffers: list[UOp]) -> None:
    nodes = captured.linear.toposort(gate=lambda node: node.op is not Ops.PROGRAM)
    new_buffers = _sort_by_creation({node for node in nodes if node.op is Ops.BUFFER} - set(buffers))
    if any(buffer.device != Device.DEFAULT for buffer in new_buffers):  # the source of a copy holds data
        return
    indices = {id(buffer): index for index, buffer in enumerate([*buffers, *new_buffers])}
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.persistent_id = lambda value: indices.get(id(value))  # type: ignore[method-assign]
    pickler.dump(captured)
    diskcache_put("captures", row, (digest, list(map(_describe_buffer, new_buffers)), stream.getvalue()))


active_cache: CaptureCache | None = None


@contextlib.contextmanager
def use_cache(cache: CaptureCache) -> Iterator[None]:
    global active_cache
    active_cache = cache
    try:
        yield
    finally:
        active_cache = None
