"""Times each launch of a step as it is replayed. No kernel runs twice, so state moves as it should."""

import contextlib
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

from tinygrad import UOp
from tinygrad.engine import jit, realize
from tinygrad.uop.ops import Ops

from minigpt.tinygrad_adapter.compatibility import IS_BEFORE_0_14
from minigpt.tinygrad_adapter.jit import flatten_graph_launch


class KernelInterval(NamedTuple):
    call: UOp
    variables: dict[str, int]
    start: float
    end: float


@dataclass
class Recording:
    start: float
    end: float
    spans: list[KernelInterval]  # of its kernels, in the order of their launches


# The call, its variables, the seconds that its device reported, and when it returned. A plain tuple is the
# quickest to make, and this is made inside the timed step.
_Launch = tuple[UOp, dict[str, int], list[float | None], float]


@contextlib.contextmanager
def _record_launches(prepare: Callable[[UOp], UOp], wait: bool) -> Iterator[list[_Launch]]:
    """Collects what replays launch. `prepare` sees each replay's launches first, and may swap them."""
    launches: list[_Launch] = []
    track_stats = realize.track_stats

    def run_linear(linear: UOp, *arguments: Any, **options: Any) -> None:
        options["wait"] = wait
        realize.run_linear(prepare(linear), *arguments, **options)

    def track_launch(
        context: realize.ExecContext, call: UOp, started: Any, seconds: list[float | None]
    ) -> None:
        if context.jit:
            launches.append((call, context.var_vals, seconds, time.perf_counter()))
        track_stats(context, call, started, seconds)

    with (
        mock.patch.object(jit, "run_linear", run_linear),
        mock.patch.object(realize, "track_stats", track_launch),
    ):
        yield launches


class KernelTimer:
    """Waits for each kernel and takes the time that its device reports, or that its graph recorded."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._graphs: dict[UOp, Any] = {}  # those that time their own kernels
        self._prepared: dict[UOp, UOp] = {}

    @property
    def has_negligible_overhead(self) -> bool:
        """Whether a profiled step is as quick as any other.

        Waiting drains a GPU's queue, and a graph takes longer to report its times than a small one to run.
        tinygrad 0.13 runs CPU kernels through a queue too.
        """
        return self.name == "host" and not self._graphs and not IS_BEFORE_0_14

    def record_step(self, step: Callable[[], object], warm_up: bool = False) -> Recording:
        """Record one call of `step`. `warm_up` first runs it once more, to warm the recording code."""
        with _record_launches(self._prepare_launches, wait=True) as launches:
            if warm_up:
                step()
                launches.clear()
                for graph in self._graphs.values():
                    graph.spans = []
            start = time.perf_counter()
            step()
            end = time.perf_counter()
        timestamps = {launch: iter(graph.spans or ()) for launch, graph in self._graphs.items()}
        for graph in self._graphs.values():
            graph.spans = None
        spans = []
        for call, variables, seconds, returned in launches:
            if call in timestamps:
                timed = zip(flatten_graph_launch(call), next(timestamps[call]), strict=True)
                spans += [KernelInterval(kernel, variables, *stamp) for kernel, stamp in timed]
            elif call.src[0].op is Ops.PROGRAM:
                spans.append(KernelInterval(call, variables, returned - sum(filter(None, seconds)), returned))
        return Recording(start, end, spans)

    def _prepare_launches(self, linear: UOp) -> UOp:
        if linear not in self._prepared:
            calls: list[UOp] = []
            for launch in linear.src:
                if hasattr(graph := realize.graph_cache.get(launch.src[0]), "spans"):
                    self._graphs[launch] = graph
                calls += [launch] if launch in self._graphs else flatten_graph_launch(launch)
            self._prepared[linear] = linear.replace(src=tuple(calls))
        for graph in self._graphs.values():
            graph.spans = graph.spans or []
        return self._prepared[linear]


class _CuptiRecord(NamedTuple):
    correlation_id: int  # increases with each launch; a graph's kernels share one
    graph_node_id: int  # increases in the order in which the graph's nodes were added
    name: str
    start_ns: int
    end_ns: int


class CuptiTimer(KernelTimer):
    """Leaves the step as it is, graphs included, and reads the times that the GPU itself recorded."""

    _BUFFER_BYTES = 8 << 20

    def __init__(self) -> None:
        from cupti import cupti

        super().__init__("cupti")
        self._cupti, self._kind = cupti, cupti.ActivityKind.CONCURRENT_KERNEL
        self._records: list[_CuptiRecord] = []
        cupti.activity_register_callbacks(lambda: (self._BUFFER_BYTES, 0), self._store_records)
        with self._enabled():  # fails here, if it is going to
            pass

    def _store_records(self, activities: list[Any]) -> None:
        self._records += [
            _CuptiRecord(a.correlation_id, a.graph_node_id, a.name, a.start, a.end)
            for a in activities
            if a.kind == self._kind
        ]

    @contextlib.contextmanager
    def _enabled(self) -> Iterator[None]:
        self._records = []
        self._cupti.activity_enable(self._kind)
        try:
            yield
        finally:
            self._cupti.activity_flush_all(1)
            self._cupti.activity_disable(self._kind)

    def record_step(self, step: Callable[[], object], warm_up: bool = False) -> Recording:
        with self._enabled(), _record_launches(lambda linear: linear, wait=False) as launches:
            start = self._cupti.get_timestamp()
            step()
            end = self._cupti.get_timestamp()
        # A graph may run independent kernels in any order, so their start times don't identify them.
        by_name: dict[str, deque[tuple[float, float]]] = defaultdict(deque)
        for record in sorted(self._records):
            by_name[record.name].append(((record.start_ns - start) / 1e9, (record.end_ns - start) / 1e9))
        spans = []
        for launch, variables, _, _ in launches:
            for call in flatten_graph_launch(launch):
                if (program := call.src[0]).op is Ops.PROGRAM:
                    if not (records := by_name[program.arg.function_name]):
                        raise RuntimeError(f"CUPTI has no record of a launch of {program.arg.function_name}")
                    spans.append(KernelInterval(call, variables, *records.popleft()))
        return Recording(0, (end - start) / 1e9, spans)


def create_timer(device: str) -> KernelTimer:
    if device != "cuda":
        return KernelTimer("host" if device == "cpu" else device)
    try:
        return CuptiTimer()
    except Exception as error:  # not installed, too new for the driver, or held by another profiler
        print(f"CUPTI is not available: {error}", file=sys.stderr)
        return KernelTimer("cuda-events")
