"""`--target FILE.py:FUNCTION`, checked without running the file, which would import tinygrad."""

import ast
import functools
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bench.schema.case import Case
from minigpt.errors import UsageError
from minigpt.system.caching import find_package_directory

KEYWORDS = ("dtype", "batch", "seq")


def split_target(target: str) -> tuple[str, str]:
    """Return the file and the function. For a test's node id, the second part starts with a colon."""
    if ".py::" in target:
        file, _, test = target.partition(".py:")
        return f"{file}.py", test
    file, _, function = target.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise UsageError(f"--target takes FILE.py:FUNCTION; not {target!r}")
    return file, function


def is_defined(target: str) -> bool:
    """Return False only if the target's file or name is absent. A file with errors counts as defining it."""
    file, name = split_target(target)
    if not Path(file).is_file():
        return False
    try:
        return name.startswith(":") or _may_bind(_parse_module(file), name)
    except UsageError:
        return True


def get_target_arguments(case: Case) -> dict[str, Any]:
    axes = {axis: value for axis in KEYWORDS if (value := getattr(case, axis))}
    return axes | {name: _parse_literal(text) for name, text in case.params}


def _parse_literal(text: str) -> Any:
    """Return the Python literal in `text`, or else `text` itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError):
        return text


def get_target_keywords(
    target: str, selected_axes: Collection[str], param_names: Collection[str] = ()
) -> dict[str, bool]:
    """The axes that a target takes, each with whether it has no default of its own."""
    file, name = split_target(target)
    if name.startswith(":"):  # a test, whose parameters are pytest's
        return {}
    module = _parse_module(file)
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    requested = {axis: False for axis in KEYWORDS if axis in selected_axes}
    if name not in functions:
        if _may_bind(module, name):
            return requested  # only running the file can tell
        raise UsageError(f"{file} has no function {name}; it defines {', '.join(functions) or 'none'}")
    function = functions[name]
    source_location = f"{file}:{function.lineno}: {name}"
    taken = (requested if function.args.kwarg else {}) | _get_required_by_parameter(function.args)
    if refused := [axis for axis in requested if axis not in taken]:
        raise UsageError(f"{source_location} takes no `{refused[0]}`, so --{refused[0]} cannot be set")
    if not function.args.kwarg and (refused := [key for key in param_names if key not in taken]):
        raise UsageError(f"{source_location} takes no `{refused[0]}`, so --param {refused[0]} cannot be set")
    missing = [key for key, needed in taken.items() if needed and key not in (*KEYWORDS, *param_names)]
    if missing and not function.decorator_list:
        raise UsageError(f"{source_location} needs `{missing[0]}`; pass --param {missing[0]}=VALUE")
    return {axis: taken[axis] for axis in KEYWORDS if axis in taken}


@functools.cache
def is_user_file(file: str) -> bool:
    """Return whether `file` is outside the standard library, site-packages, tinygrad and this project."""
    libraries: list[str | Path] = [
        *map(sysconfig.get_path, ("stdlib", "purelib")),
        *map(find_package_directory, ("tinygrad", "bench", "minigpt")),
    ]
    return not file.startswith("<") and not any(map(Path(file).is_relative_to, libraries))


def _parse_module(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes(), file)
    except OSError as error:
        raise UsageError(f"cannot read the target {file}: {error.strerror}") from error
    except SyntaxError as error:
        raise UsageError(f"{file}:{error.lineno or 1}: {error.msg}") from error
    except ValueError as error:
        raise UsageError(f"{file} is not Python source: {error}") from error


def _may_bind(module: ast.Module, name: str) -> bool:
    for node in ast.walk(module):
        match node:
            case ast.Name(id=bound, ctx=ast.Store()) | ast.ClassDef(name=bound) | ast.FunctionDef(name=bound):
                if bound == name:
                    return True
            case ast.alias() if (node.asname or node.name) == name:
                return True
    return False


def _get_required_by_parameter(arguments: ast.arguments) -> dict[str, bool]:
    needed = len(arguments.args) - len(arguments.defaults)
    named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return {parameter.arg: index < needed for index, parameter in enumerate(arguments.args)} | {
        parameter.arg: default is None for parameter, default in named
    }
