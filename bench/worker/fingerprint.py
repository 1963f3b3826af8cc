"""A digest of everything that a step executes. Steps with equal digests need no timing."""

import ast
import os
import platform
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from bench.schema.case import Case
from bench.schema.variables import is_library_setting
from bench.storage.case_files import hash_file
from bench.storage.paths import is_library_path
from minigpt.runtime import environment
from minigpt.system import caching, hardware

_CONSTANT_TYPES = (bool, int, float, str)
_NOT_LIBRARIES = {*sys.stdlib_module_names, "bench", "minigpt", "tinygrad"}
_PATH_VARIABLES = ("CACHEDB", "CC", "PARALLEL")  # the binaries show the compiler


def compute_fingerprint(case: Case, step: Callable[[], object], dependency_files: Iterable[str]) -> str:
    """Run `step` once. `dependency_files` are the user's files that its set-up read."""
    launches: list[object] = []
    modules = _list_source_modules()
    code: list[tuple[str, ...]] = sorted(
        (module.__name__, hash_file(Path(str(module.__file__)))) for module in modules
    )
    if case.engine == "tinygrad":
        from minigpt.tinygrad_adapter.launch_trace import trace_launches

        with trace_launches() as launches:
            executed_files = _trace_files(step)
        launches.append(caching.hash_package_source("tinygrad"))
        # Only the model's set-up is known to act through its kernels alone. Other code counts whole.
        if not case.target:
            code = sorted(map(_describe_module, _select_executed_modules(modules, executed_files)))
    settings = {
        name: value
        for name, value in os.environ.items()
        if (name in environment.find_tinygrad_settings() and name not in _PATH_VARIABLES)
        or is_library_setting(name)
    }
    return caching.compute_digest(
        launches,
        code,
        sorted(_hash_source(Path(file)) for file in dependency_files),
        _describe_libraries(),
        sorted(settings.items()),
        (platform.python_version(), hardware.get_device_name(case.device), case.usable_threads),
    )


def _get_file(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def _list_source_modules() -> list[ModuleType]:
    packages = {name: module for name, module in sys.modules.copy().items() if _get_file(module)}
    return [module for name, module in packages.items() if name.partition(".")[0] in ("bench", "minigpt")]


def _trace_files(step: Callable[[], object]) -> set[str]:
    files = set()

    def record_call(frame: FrameType, event: str, argument: Any) -> None:
        files.add(frame.f_code.co_filename)

    sys.setprofile(record_call)
    try:
        step()
    finally:
        sys.setprofile(None)
    return files


def _select_executed_modules(modules: list[ModuleType], executed_files: set[str]) -> list[ModuleType]:
    """The thread pool is native code that no launch shows, so the modules that write it count too."""
    executed = [module for module in modules if _get_file(module) in executed_files]
    generator_names = {
        getattr(value, "__module__", None)
        for module in executed
        if module.__name__.startswith("minigpt.kernels")
        for value in vars(module).values()
    }
    return [module for module in modules if module in executed or module.__name__ in generator_names]


def _describe_module(module: ModuleType) -> tuple[str, str, str]:
    """Its constants count, since it may import them from a module that does not run."""
    constants = {
        name: value
        for name, value in vars(module).items()
        if name.isupper() and type(value) in _CONSTANT_TYPES
    }
    return module.__name__, _hash_source(Path(str(module.__file__))), repr(constants)


def _hash_source(file: Path) -> str:
    """Comments and formatting do not count in Python source."""
    if file.suffix != ".py":
        return hash_file(file)
    try:
        return caching.compute_digest(ast.dump(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # it was read as data
        return hash_file(file)


def _describe_libraries() -> list[tuple[str, int, int]]:
    """Return the size and modification time of each loaded module of an installed package."""
    files = (
        (name, file)
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] not in _NOT_LIBRARIES
        and (file := _get_file(module))
        and is_library_path(Path(file))
    )
    return sorted((name, (status := Path(file).stat()).st_size, status.st_mtime_ns) for name, file in files)
