"""What a kernel computes, read from its graph before lowering turns an exp into dozens of operations."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tinygrad import UOp, dtypes
from tinygrad.mixin.elementwise import ElementwiseMixin
from tinygrad.uop.ops import Ops

from minigpt.tinygrad_adapter.provenance import ARITHMETIC, NodeProvenance, OpLocation
from minigpt.tinygrad_adapter.tensor_cores import Matmul, find_matmul

_PRODUCTS = {"linear", "dot", "matmul", "einsum", "scaled_dot_product_attention"}
_CONVOLUTIONS = {"conv2d", "conv_transpose2d"}
_TRANSCENDENTALS = {Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW, Ops.SQRT, Ops.RECIPROCAL}


@dataclass(frozen=True, eq=False)
class Label:
    locations: tuple[OpLocation, ...] = ()  # the first names the kernel; the rest are sorted by op count
    kind: str = "copy"
    flops: int | None = None  # unknown for a kernel that the model wrote itself
    work: Mapping[NodeProvenance, int] = field(default_factory=dict)  # how many times it computes each node
    matmul: Matmul | None = None
    transcendental_count: int = 0  # `flops` counts each of these as one

    @property
    def is_named(self) -> bool:
        return bool(self.locations and self.locations[0].layer)

    def named_after(self, other: "Label") -> "Label":
        """For a kernel with no layer of its own, such as a copy that the scheduler added."""
        if self.is_named or not other.is_named:
            return self
        return replace(self, locations=(other.locations[0]._replace(op=self.kind),))


def label_call(origin: NodeProvenance | None) -> Label:
    return Label((origin.location,), origin.location.op) if origin else Label(kind="call")


def label_kernel(store: UOp, origins: Mapping[UOp, NodeProvenance]) -> Label:
    nodes = store.toposort(gate=lambda node: node.op is not Ops.AFTER)
    counts = {
        node: _count_evaluations(node) for node in nodes if node.op in ARITHMETIC and node.device is not None
    }
    counts_by_location: Counter[OpLocation] = Counter()
    work: dict[NodeProvenance, int] = {}
    for node, count in counts.items():
        if origin := origins.get(node):
            counts_by_location[origin.location] += count + (node.op is Ops.REDUCE)  # which wins a tie
            if origin.primitive is node.op:
                work[origin] = max(count, work.get(origin, 0))
    locations = [location for location, _ in counts_by_location.most_common()]
    if not any(location.layer for location in locations):  # it only moves data
        locations = list(dict.fromkeys(origins[node].location for node in reversed(nodes) if node in origins))
    if locations:
        locations.insert(0, locations.pop(_find_primary_location(locations)))
    sums = sorted((node for node in counts if node.op is Ops.REDUCE), key=counts.__getitem__, reverse=True)
    matmul = find_matmul(sums) if sums else None
    if matmul and (origin := origins.get(sums[0])) and origin.location.op in _CONVOLUTIONS:
        # A convolution names its kernel, even if it is recomputed for another op's gradient.
        primary = origin.location._replace(phase=locations[0].phase)
        locations = list(dict.fromkeys([primary, *locations]))
    kind = _classify_kernel(locations[0].op if locations else "", matmul, bool(sums)) if counts else "copy"
    flops = sum(count for node, count in counts.items() if _is_flop(node))
    transcendental_count = sum(count for node, count in counts.items() if node.op in _TRANSCENDENTALS)
    return Label(tuple(locations), kind, flops, work, matmul, transcendental_count)


def _count_evaluations(node: UOp) -> int:
    loops = {*node.src[0].ranges, *node.src[1:]} if node.op is Ops.REDUCE else node.ranges
    return math.prod(int(loop.vmax) + 1 for loop in loops)


def _is_flop(node: UOp) -> bool:
    """Integer arithmetic on tensors counts too. That of addresses does not."""
    return node.dtype not in (dtypes.bool, dtypes.weakint) and node.op not in (Ops.CAST, Ops.WHERE)


def _find_primary_location(locations: list[OpLocation]) -> int:
    """The largest named site. A forward one counts last: backward kernels compute forward values again."""
    return min(
        range(len(locations)),
        key=lambda index: (not locations[index].layer, locations[index].phase == "forward", index),
    )


def _classify_kernel(op: str, matmul: Matmul | None, sums: bool) -> str:
    if op in _CONVOLUTIONS and matmul:
        return op
    if matmul and (op in _PRODUCTS or not matmul.has_vector):
        return "matmul"
    if op and op not in _PRODUCTS | _CONVOLUTIONS and not hasattr(ElementwiseMixin, op):
        return op
    return "reduce" if sums else "elementwise"
