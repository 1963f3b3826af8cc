"""Turns tinygrad's fusion off, which none of its settings does."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import tinygrad.tensor
from tinygrad import UOp
from tinygrad.uop.ops import GroupOp, Ops

_PRIMITIVES = GroupOp.ALU | {Ops.REDUCE, Ops.CAST}


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Give each primitive op scheduled inside its own kernel, in the backward pass and optimizer too."""
    schedule = tinygrad.tensor.create_linear_with_vars

    def schedule_apart(call: UOp) -> tuple[UOp, dict[str, int]]:
        return schedule(call.replace(src=(separate_ops(call.src[0]), *call.src[1:])))

    with mock.patch.object(tinygrad.tensor, "create_linear_with_vars", schedule_apart):
        yield


def separate_ops(graph: UOp) -> UOp:
    nodes = list(graph.toposort(enter_calls=False))
    kept_inline = _parts_of_other_ops(nodes)
    rebuilt: dict[UOp, UOp] = {}
    for node in nodes:
        new = node.replace(src=tuple(rebuilt.get(source, source) for source in node.src))
        is_op = node.op in _PRIMITIVES and node.device is not None and node not in kept_inline
        rebuilt[node] = new.contiguous() if is_op else new
    return rebuilt[graph]


def _parts_of_other_ops(nodes: list[UOp]) -> set[UOp]:
    """What no eager framework would store: a buffer for these would make `unfused` a straw man."""
    readers = Counter(source for node in nodes for source in node.src)
    parts = set()
    for node in nodes:
        if node.op is Ops.STORE and readers[node.src[1]] == 1:
            parts.add(node.src[1])  # it lands in a buffer anyway
        elif node.op is Ops.CAST and _is_broadcast(node, node):
            parts.add(node)
        elif node.op is Ops.REDUCE and node.arg[0] is Ops.ADD:
            parts.update(_find_contraction(node.src[0].base))
    return parts


def _find_contraction(summed: UOp) -> list[UOp]:
    """The nodes under a sum that make it one matmul or one look-up, if they do."""
    if summed.op is Ops.CAST:
        return [summed, *below] if (below := _find_contraction(summed.src[0].base)) else []
    if summed.op is Ops.MUL and all(_is_broadcast(s, summed) and s.device is not None for s in summed.src):
        return [summed]
    if summed.op is Ops.WHERE and (mask := summed.src[0].base).op in GroupOp.Comparison:
        # Indexing is spelled as a sum over a one-hot mask, which tinygrad turns back into a gather.
        comparisons = mask.toposort(gate=lambda node: node.op in GroupOp.Comparison)
        return [summed, *comparisons]
    return []


def _is_broadcast(node: UOp, to: UOp) -> bool:
    while (node := node.base).op is Ops.CAST:
        node = node.src[0]
    return node.max_numel() < to.max_numel()
