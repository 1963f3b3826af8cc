"""From a replayed step to its kernel table, by each clock."""

import contextlib
import itertools
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from tinygrad import Device, Tensor
from tinygrad.engine import jit, realize

from bench.analysis.fusion import match_fused_kernels
from bench.schema.profile import Profile, encode_profile
from bench.worker import server
from bench.worker.profiler import collection
from minigpt.errors import UsageError
from minigpt.kernels.cpu.graph import capture_threaded_graphs
from minigpt.runtime.transfer import read, upload
from minigpt.scopes import scope
from minigpt.tinygrad_adapter import timers
from minigpt.tinygrad_adapter.jit import CapturedStep
from minigpt.tinygrad_adapter.kernel_labels import label_kernels
from minigpt.tinygrad_adapter.scheduler import unfused

N = 64


def capture_step(step, tracing=contextlib.nullcontext):
    replay = CapturedStep(step, tracing)
    with label_kernels():
        replay()
    return replay


def profile_replay(replay, clock=None):
    return collection.collect_profile(replay, 1, clock or timers.KernelTimer("host"), 0, detailed=True)


def three_layers():
    """The first two run the same program."""
    start = upload(np.ones(N, np.float32))

    def step():
        x = start
        for name in "ab":
            with scope(name):
                x = (x * 2 + 1).contiguous()
        with scope("c"):
            return x.sum()

    return step


def test_profile_counts_transcendentals_per_kernel():
    start = upload(np.ones(N, np.float32))

    def run_step():
        with scope("affine"):
            x = (start * 2 + 1).contiguous()
        with scope("exp"):
            return x.exp().log()

    counts = {
        kernel.layer: kernel.transcendental_count for kernel in profile_replay(capture_step(run_step)).kernels
    }
    assert counts == {"affine": 0, "exp": pytest.approx(2 * N)}


class Scripted(timers.KernelTimer):
    """Runs the step, but reports these starts and ends."""

    def __init__(self, name, wall, stamps):
        super().__init__(name)
        self.wall, self.stamps = wall, stamps

    def record_step(self, step, warm_up):
        spans = zip(super().record_step(step).spans, self.stamps, strict=True)
        return timers.Recording(0, self.wall, [s._replace(start=a, end=b) for s, (a, b) in spans])


def test_look_up_leaves_the_rest_of_a_table_cold():
    table, twice = (upload(np.ones((N, N), np.float32)) for _ in range(2))

    def step():
        with scope("look_up"):
            row = (table[3] + 1).contiguous()
        with scope("head"):
            x = (table @ row).contiguous()
        for name in "ab":
            with scope(name):
                x = (twice @ x).contiguous()
        return x

    cold = {kernel.layer: kernel.cold_bytes for kernel in profile_replay(capture_step(step)).kernels}
    assert 4 * N * (N - 2) <= cold["head"] <= 4 * N * (N + 1)
    assert max(cold["look_up"], cold["a"], cold["b"]) <= 4 * N  # their outputs, at most


def test_table_has_counts_sources_and_memory():
    profile = profile_replay(capture_step(three_layers()), Scripted("host", 20, [(1, 3), (4, 9), (10, 11)]))
    rows = [(k.layer, k.kind, k.calls, k.time_s, k.bytes) for k in profile.kernels]
    assert rows == [
        ("b", "elementwise", 1, 5, 8 * N),
        ("a", "elementwise", 1, 2, 8 * N),
        ("c", "sum", 1, 1, 4 * N + 4),
    ]
    assert (profile.kernels[0].flops, profile.overhead_s, profile.total_s) == (2 * N, 12, 20)
    assert len(profile.programs) == 2
    assert all(program.name in program.source for program in profile.programs.values())
    assert [launch.live_bytes for launch in profile.timeline] == [4 * N, 8 * N, 4 * N]
    assert profile.persistent_bytes == 4 * N + 4
    assert msgspec.convert(json.loads(json.dumps(encode_profile(profile))), Profile) == profile


def test_overlapping_kernels_are_busy_once():
    assert collection._compute_busy_time(np.array([(4.0, 9), (1, 6), (5, 7), (10, 11)])) == 9


def test_profiling_moves_state_once_a_step():
    counter, steps = upload(np.zeros(N, np.float32)), itertools.count(1)
    replay = capture_step(lambda: counter.assign(counter + 1))
    collection.collect_profile(lambda: (replay(), next(steps)), 1, timers.KernelTimer("host"), 0.01)
    assert (read(counter) == next(steps)).all()


def test_step_that_replays_nothing_is_refused():
    with pytest.raises(UsageError, match="no kernel"):
        profile_replay(lambda: None)


def test_repeated_work_is_counted():
    x = upload(np.ones(N, np.float32))

    def step():
        with scope("shared"):
            y = x.sqrt()
        with scope("users"):
            return y.sum(), y.max()

    kernels = profile_replay(capture_step(step)).kernels
    # Each kernel takes N roots and N steps of its reduction, and half of the roots are repeats.
    assert [(kernel.recomputed_op, kernel.recomputed_fraction) for kernel in kernels] == [
        ("shared: sqrt", 0.25)
    ] * 2


def test_fusion_is_traced_from_unfused_kernels_to_fused_ones():
    apart, together = (
        profile_replay(capture_step(three_layers(), how)) for how in (unfused, contextlib.nullcontext)
    )
    savings = {
        f.combined_stats.layer: (f.ops, f.compute_saving("calls"), f.compute_saving("bytes"))
        for f in match_fused_kernels(apart, together)
    }
    assert savings == {"a": ("mul, add", 1, 8 * N), "b": ("mul, add", 1, 8 * N), "c": ("sum", 0, 0)}


def test_graph_with_timestamps_is_not_flattened():
    replay = capture_step(three_layers(), lambda: capture_threaded_graphs(1))
    (launch,) = replay.launches
    recording = timers.KernelTimer("host").record_step(replay, warm_up=True)
    times = [recording.start, *(time for span in recording.spans for time in span[2:]), recording.end]
    assert len(times) == 8 and times == sorted(times)
    assert realize.graph_cache[launch.src[0]].spans is None


class SilentGraph(jit.GraphRunner):
    """Like a GPU's: it launches its kernels and times none."""

    def __call__(self, input_uops, var_vals, wait=False):
        for (_, _, buffers, _), runtime in zip(self.calls, self.runtimes, strict=True):
            runtime(*(buffer._buf for buffer in buffers))


@pytest.fixture
def graphed(monkeypatch):
    monkeypatch.setattr(Device["CPU"], "graph", SilentGraph)
    replay = capture_step(three_layers())
    assert len(replay.launches) == 1
    return replay


def test_graph_without_timestamps_is_flattened(graphed):
    profile = profile_replay(graphed, timers.create_timer("metal"))
    assert (profile.timer_name, profile.launches) == ("metal", 3)
    assert all(kernel.time_s > 0 for kernel in profile.kernels)


class FakeCupti:
    """The calls of cupti-python that its own samples make. Records come at a flush, in no order."""

    ActivityKind = SimpleNamespace(CONCURRENT_KERNEL=10)

    def __init__(self):
        self.enabled, self.records = set(), []
        self.activity_enable, self.activity_disable = self.enabled.add, self.enabled.remove

    def activity_register_callbacks(self, requested, completed):
        size, _max_records = requested()
        assert size > 0
        self.completed = completed

    def activity_flush_all(self, flag):
        self.completed([*reversed(self.records), SimpleNamespace(kind=1)])
        self.records = []

    def get_timestamp(self):
        return 10**18

    def ran(self, name, start, end):
        if self.enabled:
            times = {"start": 10**18 + start, "end": 10**18 + end}
            identity = {"correlation_id": 1, "graph_node_id": len(self.records)}
            self.records.append(SimpleNamespace(kind=10, name=name, **times, **identity))


def test_cupti_records_find_their_launches(graphed, monkeypatch):
    cupti = FakeCupti()
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace(cupti=cupti))
    kernels = [
        program.arg.function_name
        for _, program, _, _ in realize.graph_cache[graphed.launches[0].src[0]].calls
    ]
    stamps = [(100, 400), (500, 1500), (450, 470)]

    def step():
        graphed()
        for name, stamp in zip(kernels, stamps, strict=False):
            cupti.ran(name, *stamp)

    profile = profile_replay(step, timers.create_timer("cuda"))
    assert profile.timer_name == "cupti" and not cupti.enabled
    assert {k.layer: round(k.time_s * 1e9) for k in profile.kernels} == {"a": 300, "b": 1000, "c": 20}
    stamps.pop()
    with pytest.raises(RuntimeError, match="no record"):
        profile_replay(step, timers.create_timer("cuda"))


def test_cupti_timer_matches_reordered_kernels_of_one_name_by_graph_node(monkeypatch):
    cupti = FakeCupti()
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace(cupti=cupti))
    x = Tensor([1.0, 2.0]).realize()
    replay = CapturedStep(lambda: ((x + 1).contiguous() + 1).contiguous())
    replay()

    def step():
        replay()
        for launch, stamp in zip(replay.launches, [(500, 1500), (100, 400)], strict=True):
            cupti.ran(launch.src[0].arg.function_name, *stamp)

    spans = timers.create_timer("cuda").record_step(step).spans
    assert len({span.call.src[0].arg.function_name for span in spans}) == 1
    assert [round((span.end - span.start) * 1e9) for span in spans] == [1000, 300]


def test_without_cupti_events_are_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupti", None)
    assert timers.create_timer("cuda").name == "cuda-events"


def test_decode_is_profiled_for_one_token(tiny_case):
    measurement = server.RequestHandler()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server.gc, "freeze", lambda: None)
        reply = measurement.set_up(replace(tiny_case, workload="decode"))
    profile = measurement.collect_profile(0, detailed=True).profile
    assert measurement.step.repeats > 1
    assert profile.launches == len(profile.timeline) == reply.launches
    assert profile.timeline[0].start_s >= 0
    (projection,) = (k for k in profile.kernels if (k.layer, k.kind) == ("h.0.attn.c_attn", "matmul"))
    assert projection.flops == pytest.approx(2 * tiny_case.batch * 3 * tiny_case.config.dim**2, rel=0.1)
