"""Locates the clang that compiles CPU kernels."""

import functools
import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from minigpt.errors import UsageError
from minigpt.files import write_atomically
from minigpt.system.caching import (
    compute_digest,
    find_package_directory,
    get_cache_directory,
)

COMPILER_VARIABLE = "MINIGPT_CC"


def find_compiler() -> tuple[str, str]:
    """Return the path and a description of the clang that compiles CPU kernels.

    CC is ignored: it often names gcc, which is unsupported, or an old clang, which is far slower.
    """
    if name := os.environ.get(COMPILER_VARIABLE):
        return _resolve_compiler(name)
    script = f'#!/bin/sh\nexec {shlex.quote(str(find_package_directory("ziglang") / "zig"))} clang "$@"\n'
    wrapper = get_cache_directory() / f"clang-{compute_digest(script)}"
    if not (os.access(wrapper, os.X_OK) and wrapper.read_bytes() == os.fsencode(script)):
        write_atomically(wrapper, os.fsencode(script), mode=0o777)
    return str(wrapper), f"clang from ziglang {importlib.metadata.version('ziglang')}"


@functools.cache
def _resolve_compiler(name: str) -> tuple[str, str]:
    if (program := shutil.which(name)) is None:
        raise UsageError(f"the compiler {name} was not found")
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
    if "clang" not in version:
        raise UsageError(f"the compiler {name} is not clang, which tinygrad needs")
    return str(Path(program).absolute()), version
