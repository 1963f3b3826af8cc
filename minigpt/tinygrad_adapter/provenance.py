"""Records the provenance of each node of a tensor graph, in a side table."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock
from weakref import WeakKeyDictionary

import tinygrad.tensor
from tinygrad import Tensor, UOp
from tinygrad.dtype import DTYPES_DICT
from tinygrad.function import _function
from tinygrad.mixin import gradient
from tinygrad.nn import optim
from tinygrad.uop.ops import GroupOp, Ops

from minigpt import scopes
from minigpt.tinygrad_adapter import module_paths

ARITHMETIC = GroupOp.ALU | {Ops.REDUCE, Ops.CAST}
_CALLS = (Ops.CALL, Ops.FUNCTION)
_OPERATOR = re.compile(r"^__[ri]?(add|sub|mul|matmul|pow|truediv|floordiv)__$")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES_DICT.items() if name[-1].isdigit()}
_METHOD_WRAPPER = Tensor.add.__code__  # every Tensor method is called through it
_SIZES_IN_NAME = re.compile(r"(_\d+)+$")


class OpLocation(NamedTuple):
    layer: str  # empty if nothing names it
    op: str  # the Tensor method that the model called, or the name of its own kernel
    phase: str
    inputs: str = ""  # the shapes and dtypes of the method's operands; only in a user's model


class NodeProvenance(NamedTuple):
    """Equal for the same node in two tracings of a model, however they are fused."""

    location: OpLocation
    primitive: Ops
    size: int  # how many times it must be computed, if it is arithmetic
    repeat: int  # tells apart the nodes that agree in all else


def find_unknown_nodes(root: UOp, known: Collection[UOp], stop: Collection[UOp] = ()) -> list[UOp]:
    """Return the nodes reachable from `root` through no known node, except constants and call bodies."""
    unknown: dict[UOp, None] = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if node in known or node in unknown or node in stop or node.op in GroupOp.Defines:
            continue
        if node.op in _CALLS or node.device is not None:
            unknown[node] = None
            pending += node.src[node.op in _CALLS :]
    return list(unknown)


class ProvenanceRecorder:
    def __init__(self, is_user_file: Callable[[str], bool] | None) -> None:
        self.table: WeakKeyDictionary[UOp, NodeProvenance] = WeakKeyDictionary()
        self.paused = False
        self._is_user_file = is_user_file
        self._repeats: Counter[tuple[OpLocation, Ops, int]] = Counter()
        self._differentiating: OpLocation | None = None
        self._weight_layers: WeakKeyDictionary[UOp, str] = WeakKeyDictionary()  # by the base of any view
        self._sequential_layers: dict[FrameType, str] = {}  # the element that each `sequential` is calling
        self._function_layers: set[str] = set()  # the modules that have called a `@function`

    @contextlib.contextmanager
    def record_provenance(self) -> Iterator[None]:
        apply, call, compute_gradient = Tensor._apply_uop, UOp.call, gradient.compute_gradient

        def noted_apply(*arguments: Any, **options: Any) -> Tensor:
            result = apply(*arguments, **options)
            self._assign_provenance(result.uop, self._get_location(operands=arguments))
            return result

        def noted_sequential(x: Tensor, layers: list[Callable[[Tensor], Tensor]]) -> Tensor:
            frame, path = sys._getframe(), module_paths.active_paths.modules.get(id(layers))
            for index, layer in enumerate(layers):
                with mock.patch.dict(self._sequential_layers, {frame: f"{path}.{index}"} if path else {}):
                    x = layer(x)
            return x

        def noted_call(body: UOp, *arguments: Any, **options: Any) -> UOp:
            result = call(body, *arguments, **options)
            if not self.paused and body.op not in (Ops.CUSTOM_FUNCTION, Ops.COPY):
                name = body.arg.name if body.op in (Ops.SINK, Ops.PROGRAM) and body.arg else None
                location = self._get_location(_SIZES_IN_NAME.sub("", name or options.get("name") or "call"))
                self._assign_provenance(result, location)
                if result.op is Ops.FUNCTION:
                    self._function_layers.add(location.layer)
            return result

        def noted_gradient(*arguments: Any) -> dict[UOp, UOp]:
            with self._record_backward():
                gradients = compute_gradient(*arguments)
            for node, gradient_node in gradients.items():
                self._assign_provenance(gradient_node, self._get_backward_location(node)._replace(op="add"))
            return gradients

        with (
            mock.patch.object(Tensor, "_apply_uop", noted_apply),
            mock.patch.object(Tensor, "sequential", noted_sequential),
            mock.patch.object(UOp, "call", noted_call),
            mock.patch.object(gradient, "compute_gradient", noted_gradient),
        ):
            yield

    @contextlib.contextmanager
    def _record_backward(self) -> Iterator[None]:
        """Whatever is made while a node is differentiated belongs to that node's layer."""
        rules, call_gradient, reduce = gradient.pm_gradient, gradient.call_gradient, UOp._rop

        def differentiate_node(node: UOp, incoming: UOp, rule: Callable[[], Any]) -> Any:
            self._differentiating = location = self._get_backward_location(node)
            # The sum of several layers' gradients.
            self._assign_provenance(incoming, location._replace(op="add"))
            outgoing = rule()
            for gradient_node in outgoing or ():
                if gradient_node is not None:
                    self._assign_provenance(gradient_node, location)
            return outgoing

        def noted_rule(node: UOp, ctx: UOp) -> Any:
            return differentiate_node(node, ctx, lambda: rules.rewrite(node, ctx=ctx))

        def noted_call(incoming: UOp, node: UOp, needed: set[int]) -> Any:
            return differentiate_node(node, incoming, lambda: call_gradient(incoming, node, needed))

        def noted_reduce(*arguments: Any, **options: Any) -> UOp:
            # The sum over a broadcast is made after the rule has returned.
            self._assign_provenance(result := reduce(*arguments, **options), self._get_location())
            return result

        with (
            mock.patch.object(gradient, "pm_gradient", SimpleNamespace(rewrite=noted_rule)),
            mock.patch.object(gradient, "call_gradient", noted_call),
            mock.patch.object(UOp, "_rop", noted_reduce),
            mock.patch.object(self, "_differentiating", self._differentiating),
        ):
            yield

    def _get_backward_location(self, node: UOp) -> OpLocation:
        if node.op is Ops.AFTER and node.src[-1] in self.table:
            node = node.src[-1]  # a kernel's output, which is first seen by the layer that reads it
        origin = self.table.get(node)
        return origin.location._replace(phase="backward") if origin else OpLocation("", "", "backward")

    def _get_location(self, op: str = "", operands: Sequence[object] = ()) -> OpLocation:
        if not op and (method := tinygrad.tensor._METADATA.get()):
            op = _OPERATOR.sub(r"\1", method.name).strip("_").removesuffix("_backward")
        if self._differentiating:
            return self._differentiating._replace(op=op) if op else self._differentiating
        layer = scopes.get_current_scope()
        optimizes = layer.partition(".")[0] == "optimizer"
        if not self._is_user_file:
            return OpLocation(layer, op, "optimizer" if optimizes else "forward")
        stack = _inspect_stack(self._is_user_file, self._sequential_layers)
        tensors = [*stack.inputs, *(operand for operand in operands if isinstance(operand, Tensor))]
        layer = layer or self._find_module_path(stack, tensors) or stack.user_line
        phase = "optimizer" if optimizes or stack.in_optimizer else "forward"
        return OpLocation(layer, op, phase, ", ".join(map(_describe_tensor, stack.inputs[:4])))

    def _find_module_path(self, stack: "_CallStack", operands: list[Tensor]) -> str:
        """Return the layer that owns a weight among `operands`, or else the innermost module being called."""
        paths = module_paths.active_paths
        for tensor in operands:
            if layer := paths.weights.get(id(tensor)):
                self._weight_layers[tensor.uop.base] = layer
        layers = [self._weight_layers.get(tensor.uop.base, "") for tensor in operands]
        if stack.in_optimizer:  # an update belongs to the layer whose gradient or moment it reads
            origins = (self.table.get(tensor.uop) for tensor in operands)
            layers += [origin.location.layer for origin in origins if origin]
            layers = [
                layer
                for layer in layers
                if layer in paths.weight_layers and not layer.startswith(f"{stack.module}.")
            ]
        elif stack.module not in ("", paths.root_name):
            layers = [
                layer
                for layer in layers
                if layer.startswith(f"{stack.module}.") and layer not in paths.tensors
            ]
        return next(filter(None, layers), stack.module)

    def rebase_location(self, location: OpLocation, caller: str) -> OpLocation:
        """Move `location` to the module `caller`: equal modules share the body of a `@function`."""
        if caller in self._function_layers and not f"{location.layer}.".startswith(f"{caller}."):
            owners = (
                owner for owner in self._function_layers if f"{location.layer}.".startswith(f"{owner}.")
            )
            if (owner := max(owners, key=len, default="")) and caller != module_paths.active_paths.root_name:
                return location._replace(layer=caller + location.layer.removeprefix(owner))
        return location

    def _assign_provenance(self, root: UOp, location: OpLocation) -> None:
        for node in find_unknown_nodes(root, self.table):
            size = 0
            if node.op in ARITHMETIC:
                size = (node.src[0] if node.op is Ops.REDUCE else node).max_numel()
            self._repeats[location, node.op, size] += 1
            self.table[node] = NodeProvenance(location, node.op, size, self._repeats[location, node.op, size])


@dataclass
class _CallStack:
    module: str = ""  # the path of the innermost module
    user_line: str = ""  # the innermost function and line of the user's
    in_optimizer: bool = False  # whether that line is calling a tinygrad optimizer
    inputs: Sequence[Tensor] = ()  # of the Tensor method that the model called


def _inspect_stack(
    is_user_file: Callable[[str], bool], sequential_layers: dict[FrameType, str]
) -> _CallStack:
    stack, modules = _CallStack(), module_paths.active_paths.modules
    arguments: Sequence[object] = ()
    frame: FrameType | None = sys._getframe()
    while frame and not (stack.module and stack.user_line):
        code = frame.f_code
        if code is _METHOD_WRAPPER:
            arguments = frame.f_locals["args"]
        elif not stack.module:
            instance = frame.f_locals.get("self")
            if isinstance(instance, _function):  # a decorated method's instance is its first argument
                instance = next(iter(frame.f_locals.get("args", ())), None)
            stack.module = sequential_layers.get(frame) or modules.get(id(instance), "")
        if not stack.user_line:
            stack.in_optimizer |= code.co_filename == optim.__file__
            if is_user_file(code.co_filename):
                function = code.co_qualname.rpartition("<locals>.")[2].removesuffix(".__call__")
                stack.user_line = f"{function} ({PurePath(code.co_filename).name}:{frame.f_lineno})"
        frame = frame.f_back
    stack.inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
    return stack


def _describe_tensor(tensor: Tensor) -> str:
    sizes = (str(size) if isinstance(size, int) else f"≤{size.vmax}" for size in tensor.shape)
    return f"{_DTYPE_NAMES.get(tensor.dtype, tensor.dtype.name)}[{'×'.join(sizes)}]"
