"""Propagates the provenance of a tensor graph's nodes through tinygrad's scheduler, to their kernels.

The graph is never touched, so the kernels are those of an unlabelled run. Each launch gets its label as its
`aux`, which compiling and the JIT pass along.
"""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any
from unittest import mock

import tinygrad.tensor
from tinygrad import Context, Tensor, UOp, schedule
from tinygrad.function import _function
from tinygrad.mixin import gradient
from tinygrad.schedule.rangeify import split_kernels
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops, RewriteContext

from minigpt.tinygrad_adapter import kernel_analysis
from minigpt.tinygrad_adapter.compatibility import IS_BEFORE_0_14
from minigpt.tinygrad_adapter.kernel_analysis import Label
from minigpt.tinygrad_adapter.provenance import (
    ARITHMETIC,
    NodeProvenance,
    OpLocation,
    ProvenanceRecorder,
    find_unknown_nodes,
)

_FOLLOWED = ARITHMETIC | {Ops.CONTIGUOUS, Ops.STORE, Ops.COPY, Ops.CALL, Ops.FUNCTION, Ops.PAD, Ops.STACK}
_NO_LABEL = Label(kind="call")


def get_label(launch: UOp) -> Label:
    return label if isinstance(label := getattr(launch.arg, "aux", None), Label) else _NO_LABEL


@contextlib.contextmanager
def label_kernels(is_user_file: Callable[[str], bool] | None = None) -> Iterator[None]:
    """Label the kernels that are traced inside: by scope, or else by a user's module path or line."""
    if IS_BEFORE_0_14:
        yield
        return
    origins = ProvenanceRecorder(is_user_file)
    carrier = _ProvenancePropagator(origins.rebase_location)
    make_linear, rebind = Tensor.linear_with_vars, tinygrad.tensor._apply_map_to_tensors

    def labelled_linear(*tensors: Tensor) -> Any:
        followed = {node: origin for node, origin in origins.table.items() if node.op in _FOLLOWED}
        # A cached schedule would have the labels of the first layer that made it.
        with (
            Context(SCACHE=0),
            mock.patch.object(origins, "paused", True),
            carrier.propagate_provenance(followed),
        ):
            return make_linear(*tensors)

    def labelled_rebind(*arguments: Any, **options: Any) -> None:
        # Realizing some tensors rebuilds the graphs of the others on the new buffers.
        with carrier.propagate_provenance(table := dict(origins.table)):
            rebind(*arguments, **options)
        origins.table.update(table)

    def propagate_through(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_with_propagation(*arguments: Any, **options: Any) -> Any:
            with carrier.propagate_provenance(origins.table):
                return function(*arguments, **options)

        return call_with_propagation

    with (
        # Both rebuild a `@function`'s body on parameters.
        mock.patch.object(_function, "__call__", propagate_through(_function.__call__)),
        mock.patch.object(gradient, "call_gradient", propagate_through(gradient.call_gradient)),
        # tinygrad leaves the name of a method that raised in place, and every later op would bear it.
        mock.patch.object(tinygrad.tensor._METADATA, "state", None),
        origins.record_provenance(),
        mock.patch.object(Tensor, "linear_with_vars", labelled_linear),
        mock.patch.object(tinygrad.tensor, "_apply_map_to_tensors", labelled_rebind),
    ):
        yield


class _ProvenancePropagator:
    def __init__(self, rebase_location: Callable[[OpLocation, str], OpLocation]) -> None:
        self._rebase_location = rebase_location
        self._caller = ""  # the layer of the `@function` call that is being inlined
        self._table: MutableMapping[UOp, NodeProvenance] = {}
        self._labels: dict[tuple[UOp, ...], Label] = {}
        self._is_hooked = False
        self._rebuilt_node: UOp | None = None  # keeps a weak key alive until tinygrad creates the same node

    @contextlib.contextmanager
    def propagate_provenance(self, table: MutableMapping[UOp, NodeProvenance]) -> Iterator[None]:
        """Add to `table` each node that replaces one of its keys during a rewrite."""
        hooks = contextlib.nullcontext() if self._is_hooked else self._install_hooks()
        with mock.patch.multiple(self, _table=table, _labels={}, _is_hooked=True, _rebuilt_node=None), hooks:
            yield

    @contextlib.contextmanager
    def _install_hooks(self) -> Iterator[None]:
        top_down, bottom_up = RewriteContext.pm_rewrite, RewriteContext.cached_bpm_rewrite
        rebuilt_dtype, replace_node = ops._rebuild_dtype, UOp.replace

        def carried_top_down(context: RewriteContext, old: UOp) -> UOp | None:
            new = self._apply_rule(top_down, context, old)
            if new is not None and context.pm is schedule.pm_schedule:
                return self._attach_labels(new)
            return self._propagate_rewrite(old, new)

        def carried_bottom_up(context: RewriteContext, old: UOp) -> UOp | None:
            if context.bpm is not split_kernels:
                return self._propagate_rewrite(old, self._apply_rule(bottom_up, context, old))
            if old.op is Ops.CALL:  # those that the model wrote itself have no label yet
                self._labels.setdefault(
                    _get_call_identity(old), kernel_analysis.label_call(self._table.get(old))
                )
            # Layers share the graph of a finished kernel, so no origin may enter it.
            table, self._table = self._table, {}
            call = bottom_up(context, old)
            self._table = table
            if call is not None:
                self._labels[_get_call_identity(call)] = kernel_analysis.label_kernel(old, table)
            return call

        def carried_rebuild(old: UOp, sources: tuple[UOp, ...]) -> Any:
            dtype = rebuilt_dtype(old, sources)
            if origin := self._table.get(old):
                if self._caller:
                    origin = origin._replace(location=self._rebase_location(origin.location, self._caller))
                self._rebuilt_node = UOp(old.op, dtype, sources, old.arg, old.tag)
                self._table.setdefault(self._rebuilt_node, origin)
            return dtype

        def carried_replace(old: UOp, **changes: Any) -> UOp:
            new = replace_node(old, **changes)
            if origin := self._table.get(old):
                self._table.setdefault(new, origin)
            return new

        with (
            mock.patch.multiple(
                RewriteContext, pm_rewrite=carried_top_down, cached_bpm_rewrite=carried_bottom_up
            ),
            mock.patch.object(ops, "_rebuild_dtype", carried_rebuild),
            mock.patch.object(UOp, "replace", carried_replace),
        ):
            yield

    def _apply_rule(
        self, rule: Callable[[RewriteContext, UOp], UOp | None], context: RewriteContext, old: UOp
    ) -> UOp | None:
        if old.op is not Ops.FUNCTION or old.arg.precompile or not (origin := self._table.get(old)):
            return rule(context, old)
        with mock.patch.object(self, "_caller", origin.location.layer):
            return rule(context, old)

    def _propagate_rewrite(self, old: UOp, new: UOp | None) -> UOp | None:
        if new is not None and (origin := self._table.get(old)):
            for node in find_unknown_nodes(new, self._table, old.src):
                if node.op in _FOLLOWED:
                    self._table[node] = origin
        return new

    def _attach_labels(self, linear: UOp) -> UOp:
        labels = [self._labels.get(_get_call_identity(call), _NO_LABEL) for call in linear.src]
        for backwards in (True, False):  # the next to use its output; failing that, the last to use its input
            neighbours: dict[UOp, Label] = {}
            for index in sorted(range(len(labels)), reverse=backwards):
                buffers = linear.src[index].src[1:]
                for buffer in buffers[:1] if backwards else buffers:
                    labels[index] = labels[index].named_after(neighbours.get(buffer, _NO_LABEL))
                if labels[index].is_named:
                    neighbours |= dict.fromkeys(buffers, labels[index])
        return linear.replace(src=tuple(map(self._attach_label, linear.src, labels)))

    def _attach_label(self, call: UOp, label: Label) -> UOp:
        if (body := call.src[0]).op is not Ops.LINEAR:
            return call.replace(arg=replace(call.arg, aux=label))
        caller = label.locations[0].layer if label.locations else ""  # of a precompiled function
        launches = []
        for launch in body.src:
            inner = get_label(launch).named_after(label)
            locations = tuple(self._rebase_location(location, caller) for location in inner.locations)
            work = {
                origin._replace(location=self._rebase_location(origin.location, caller)): count
                for origin, count in inner.work.items()
            }
            launches.append(self._attach_label(launch, replace(inner, locations=locations, work=work)))
        return call.replace(src=(body.replace(src=tuple(launches)), *call.src[1:]))


def _get_call_identity(call: UOp) -> tuple[UOp, ...]:
    """Return a key for `call` that is stable from kernel splitting to scheduling."""
    buffers = (schedule._unwrap_src(source).buf_uop for source in call.src[1:] if not source.is_bound_var)
    return call.src[0], *buffers
