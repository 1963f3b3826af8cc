"""Finds the objects and tensors that a step refers to, and names them by path, as `blocks.3.attn.qkv`."""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

from tinygrad import Tensor, UOp
from tinygrad.engine.jit import _TinyJit
from tinygrad.function import _function
from tinygrad.nn.optim import Optimizer

_CODE_TYPES = (type, ModuleType, _TinyJit, _function, contextlib.ContextDecorator)
_MAX_CONTAINER_LENGTH = 10_000  # a longer one is a data set or a vocabulary


class ModulePaths:
    """Paths by object id. It holds the objects, so that no id is reused."""

    def __init__(self, step: object = None, is_user_file: Callable[[str], bool] = lambda _: False) -> None:
        self.modules: dict[int, str] = {}
        self.weights: dict[int, str] = {}  # the layer that owns each tensor
        self.tensors: dict[str, Tensor] = {}
        self.root_name = ""  # the model's class name, which the paths of its attributes omit
        self._objects: dict[int, object] = {}
        variables = dict(_find_variables(step, "step", is_user_file, set()))
        optimizers = {name: value for name, value in variables.items() if isinstance(value, Optimizer)}
        models = {name: value for name, value in variables.items() if _has_submodules(value)}
        # The model is visited first and optimizers last, so that a weight is named after its layer.
        sizes = {name: ModulePaths()._add_tree(name, value) for name, value in models.items()}
        for name in sorted(variables, key=lambda name: (name in optimizers, -sizes.get(name, 0))):
            is_root = not self._objects and name in models
            if is_root:
                self.root_name = type(variables[name]).__name__
            self._add_tree("" if is_root else name, variables[name])
        self.weight_layers = set(self.weights.values())

    def _add_tree(self, root_path: str, root: object) -> int:
        """Add `root` and its descendants, breadth first. Return the number of tensors known."""
        pending: deque[tuple[str, Any, str]] = deque([(root_path, root, "")])
        optimizers: deque[tuple[str, Any, str]] = deque()
        while pending or optimizers:
            path, value, layer = (pending or optimizers).popleft()
            if id(value) in self._objects:
                continue
            self._objects[id(value)] = value
            if isinstance(value, Tensor):
                self.tensors[path] = value
                if layer:
                    self.weights.setdefault(id(value), layer)
                continue
            self.modules[id(value)] = path or self.root_name
            if isinstance(value, Optimizer):
                self._name_optimizer_state(value)
            owns_tensors = isinstance(value, tuple) or type(value).__module__.startswith("tinygrad.nn")
            for key, child in _get_children(value):
                child_path = f"{path}.{key}".lstrip(".")
                is_owned = path and (owns_tensors or key in ("weight", "bias"))
                queue = optimizers if isinstance(child, Optimizer) else pending
                queue.append((child_path, child, path if is_owned else child_path))
        return len(self.tensors)

    def _name_optimizer_state(self, optimizer: Optimizer) -> None:
        for moments in vars(optimizer).values():
            if isinstance(moments, list) and len(moments) == len(optimizer.params):
                for moment, weight in zip(moments, optimizer.params, strict=True):
                    if isinstance(moment, Tensor) and id(weight) in self.weights:
                        self.weights.setdefault(id(moment), self.weights[id(weight)])


def _is_module(value: object) -> bool:
    is_code = inspect.isroutine(value) or isinstance(value, _CODE_TYPES)
    return not is_code and not isinstance(value, Tensor | UOp) and hasattr(value, "__dict__")


def _get_children(value: Any) -> list[tuple[object, Any]]:
    items: Iterable[tuple[object, Any]]
    if isinstance(value, list | tuple | dict):
        if len(value) > _MAX_CONTAINER_LENGTH:
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        items = vars(value).items() if _is_module(value) else ()
    return [
        (key, child)
        for key, child in items
        if isinstance(child, Tensor | list | tuple | dict) or _is_module(child)
    ]


def _has_submodules(value: object) -> bool:
    """Return whether `value` is a model, as opposed to a single layer, an optimizer or a container."""
    return (
        _is_module(value)
        and not isinstance(value, Optimizer)
        and any(not isinstance(child, Tensor) for _, child in _get_children(value))
    )


def _find_variables(
    value: Any, name: str, is_user_file: Callable[[str], bool], visited: set[int]
) -> Iterator[tuple[str, Any]]:
    """Yield the variables that `value` refers to, through closures, globals, wrappers and bound methods."""
    if value is None or id(value) in visited:
        return
    visited.add(id(value))
    references: list[tuple[str, Any]] = []
    if isinstance(value, _TinyJit | _function):
        references = [(name, value.fxn)]
    elif isinstance(value, functools.partial):
        arguments = [(f"{name}{index or ''}", argument) for index, argument in enumerate(value.args)]
        references = [*arguments, *value.keywords.items(), (name, value.func)]
    elif inspect.ismethod(value):
        references = [(name, value.__self__), (name, value.__func__)]
    elif inspect.isfunction(value):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                references.append((variable, cell.cell_contents))
        if is_user_file(value.__code__.co_filename):
            names = _get_global_names(value.__code__)
            references += [(key, value.__globals__[key]) for key in names if key in value.__globals__]
            parameters = inspect.signature(value).parameters.values()
            references += [(parameter.name, parameter.default) for parameter in parameters]
    elif isinstance(value, Tensor | list | tuple | dict) or _is_module(value):
        yield name, value
        if is_user_file(getattr(inspect.getmodule(type(value)), "__file__", None) or "<builtin>"):
            references = list(vars(type(value)).items())  # its methods may refer to globals
            references = [(key, method) for key, method in references if callable(method)]
    for key, reference in references:
        yield from _find_variables(reference, key, is_user_file, visited)


def _get_global_names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _get_global_names(inner))]


active_paths = ModulePaths()  # those by which `provenance` names layers


def activate_paths(paths: ModulePaths) -> None:
    global active_paths
    active_paths = paths
