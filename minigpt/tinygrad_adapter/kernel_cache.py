"""Keeps lowered kernels on disk. tinygrad keeps only the compiler's output, and lowering costs more."""

import os
import time
from collections.abc import Callable
from typing import Any

from tinygrad import UOp, codegen, helpers
from tinygrad.codegen.opt import search
from tinygrad.engine import realize
from tinygrad.engine.worker import terminate_worker_pool
from tinygrad.helpers import DEBUG, diskcache_get, diskcache_put
from tinygrad.uop.ops import Ops

from minigpt.system import caching
from minigpt.tinygrad_adapter.compatibility import IS_BEFORE_0_14

search_seconds: dict[str, float] = {}  # for each kernel that BEAM tuned here: what its search cost


class _Programs(dict[tuple[Any, ...], UOp]):
    """tinygrad's table of lowered kernels. The key holds the kernel's whole graph, so it can't go stale."""

    def __contains__(self, key: Any) -> bool:
        # From DEBUG=3 on, users expect to see the opts and source that lowering prints.
        if not super().__contains__(key) and DEBUG < 3:
            stored = diskcache_get("programs", repr(key))
            if stored is not None:
                super().__setitem__(key, stored)
        return super().__contains__(key)

    def __setitem__(self, key: tuple[Any, ...], program: UOp) -> None:
        super().__setitem__(key, program)
        if (
            not search_seconds
        ):  # a searched kernel must pass through `_record_search_time` each time, and bears no mark
            diskcache_put("programs", repr(key), strip_body(program))


def strip_body(program: UOp) -> UOp:
    """A program less its body, which is slow to unpickle and of no use once compiled."""
    sink, lines, *compiled = program.src
    parameters = tuple(line for line in lines.src if line.op is Ops.PARAM)
    return program.replace(src=(sink.replace(src=parameters), lines.replace(src=parameters), *compiled))


def _lower_cached(sink: UOp, renderer: Any) -> UOp:
    if (key := codegen.to_program_key(sink, renderer)) not in realize.to_program_cache:
        realize.to_program_cache[key] = codegen.do_to_program(sink, renderer)
    return realize.to_program_cache[key]


def _record_search_time(beam_search: Callable[..., Any]) -> Callable[..., Any]:
    """Remember what each search cost, or a warm cache would report that BEAM is free."""

    def timed_search(kernel: Any, buffers: Any, values: Any, width: int, *rest: Any) -> Any:
        key = f"{kernel.ast.key.hex()} {width}"
        seconds, started = diskcache_get("search_seconds", key), time.perf_counter()
        afresh = {"disable_cache": True} if seconds is None else {}
        best = beam_search(kernel, buffers, values, width, *rest, **afresh)
        if seconds is None:
            seconds = diskcache_put("search_seconds", key, time.perf_counter() - started)
        search_seconds[key] = seconds
        return best

    return timed_search


def open_database(path: str) -> None:
    """Make `path` the cache of this process and of the compile workers that it starts."""
    if path != helpers.CACHEDB:
        os.environ["CACHEDB"] = path
        helpers.CACHEDB = path
        helpers._db_connection = None
        helpers._db_tables.clear()
        helpers.getenv.cache_clear()  # type: ignore[attr-defined]
        terminate_worker_pool()  # its processes hold the old cache and compiler


def install_cache() -> None:
    open_database(caching.rekey_kernel_cache(helpers.CACHEDB))
    if not IS_BEFORE_0_14 and not isinstance(realize.to_program_cache, _Programs):
        realize.to_program_cache = _Programs()
        if helpers.DEV.device == "CPU":
            from tinygrad.runtime import ops_cpu

            from minigpt.tinygrad_adapter import cpu_renderer

            ops_cpu.do_to_program = _lower_cached  # opening the device lowers four programs of its own
            cpu_renderer.install_renderer()  # it opens the device
        search.beam_search = _record_search_time(search.beam_search)
