"""Which memory the launches of one step touch, and when."""

from collections import defaultdict
from collections.abc import Sequence

from tinygrad import UOp
from tinygrad.engine.realize import get_call_arg_uops
from tinygrad.uop.ops import Ops


class BufferUsage:
    """A replay's intermediates are slices of one arena. Its other buffers persist between steps."""

    def __init__(self, calls: Sequence[UOp]) -> None:
        self._calls = calls
        self._touched = [_get_accessed_buffers(call) for call in calls]

    def get_footprint_bytes(self, index: int) -> int:
        return sum(map(_get_byte_count, self._touched[index]))

    def count_cold_bytes(self, traffic: Sequence[float]) -> list[float]:
        """Return each launch's persistent bytes that no other launch can have accessed, given `traffic`.

        So a look-up of one row in a tied table leaves the rest of it cold for the head.
        """
        persistent = [list(filter(_is_persistent_buffer, touched)) for touched in self._touched]
        by_all: defaultdict[UOp, float] = defaultdict(float)
        for buffers, moved in zip(persistent, traffic, strict=True):
            for buffer in buffers:
                by_all[buffer] += moved
        return [
            min(moved, sum(max(0, _get_byte_count(buffer) - (by_all[buffer] - moved)) for buffer in buffers))
            for buffers, moved in zip(persistent, traffic, strict=True)
        ]

    @property
    def persistent_bytes(self) -> int:
        return sum(map(_get_byte_count, filter(_is_persistent_buffer, set().union(*self._touched))))

    def count_live_bytes(self) -> list[int]:
        """For each launch, the intermediates that it touches or that a later one will read."""
        needed: set[UOp] = set()
        live, total = [], 0
        for call, touched in zip(reversed(self._calls), reversed(self._touched), strict=True):
            new = {buffer for buffer in touched if not _is_persistent_buffer(buffer)} - needed
            needed |= new
            total += sum(map(_get_byte_count, new))
            live.append(total)
            arguments, program = get_call_arg_uops(call), call.src[0].arg
            made = needed & {arguments[i] for i in program.outs} - {arguments[i] for i in program.ins}
            needed -= made
            total -= sum(map(_get_byte_count, made))
        return live[::-1]


def _get_accessed_buffers(call: UOp) -> set[UOp]:
    arguments = get_call_arg_uops(call)
    return {arguments[index] for index in call.src[0].arg.globals}


def _is_persistent_buffer(buffer: UOp) -> bool:
    return buffer.op in (Ops.BUFFER, Ops.PARAM)


def _get_byte_count(buffer: UOp) -> int:
    return buffer.max_numel() * buffer.dtype.itemsize
