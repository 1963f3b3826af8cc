"""Roofs, findings and output, from made-up profiles; and the command, end to end."""

import json
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from msgspec import structs
from typer.testing import CliRunner

from bench.analysis import findings
from bench.analysis.roofline import RooflineModel
from bench.cli import app
from bench.report import profile_files, profile_summary
from bench.report.chrome_trace import build_chrome_trace
from bench.schema.profile import OVERHEAD_LABEL
from bench.schema.roofline import Roofline
from minigpt.errors import UsageError

from support.profile_fakes import BANDWIDTHS, CORE, make_case_profile, make_kernel, make_profile
from support.timeouts import SUBPROCESS_TIMEOUT_S

GPU = structs.replace(CORE, flops={"fp32": 100e9, "fp16": 1000e9})


@pytest.mark.parametrize(
    ("changes", "share", "bound"),
    [
        ({}, 0.9, "compute"),
        ({"flops": 1, "bytes": 5e8, "footprint": 2**21}, 0.5, "memory"),
        ({"flops": 1, "bytes": 5e7, "footprint": 2**29}, 0.5, "memory"),
        ({"flops": 1e4, "time_s": 1e-5}, 0.01, "launch"),
        ({"flops": 1e4}, 1e-5, "compute"),  # slow, but not for its launch
        ({"dtype": "fp16", "tensor_cores": True}, 0.09, "compute"),
        ({"dtype": "fp16", "kind": "layernorm"}, 0.9, "compute"),
    ],
)
def test_kernel_bound_gives_efficiency_and_limiting_resource(changes, share, bound):
    measured = make_kernel(**changes)
    limit = RooflineModel(GPU, make_profile([measured])).get_bound(measured)
    assert (limit.efficiency, limit.bound) == (pytest.approx(share), bound)


def test_weights_larger_than_cache_in_total_are_bound_by_memory_bandwidth():
    layer = make_kernel(time_s=2**22 / 10e9, flops=1, bytes=2**22, footprint=2**22, cold_bytes=2**22)
    assert RooflineModel(CORE, make_profile([layer] * 64)).get_bound(layer).efficiency == pytest.approx(1)
    assert RooflineModel(CORE, make_profile([layer])).get_bound(layer).efficiency == pytest.approx(1 / 9)


def test_read_only_weights_are_bound_by_read_bandwidth():
    layer = make_kernel(time_s=2**28 / 5e9, flops=1, bytes=2**28, footprint=2**28, cold_bytes=2**28)
    one_way = structs.replace(CORE, read_bandwidths=[(size, rate / 2) for size, rate in BANDWIDTHS])
    assert RooflineModel(one_way, make_profile([layer])).get_bound(layer).efficiency == pytest.approx(1)


def test_merge_peaks_takes_maximum_of_each_peak():
    other = Roofline(
        {"fp32": 120e9, "fp16": 90e9}, [(size, 60e9) for size, _ in BANDWIDTHS], BANDWIDTHS, 30e-6
    )
    raised = CORE.merge_peaks(other)
    assert (raised.flops, raised.launch_s) == ({"fp32": 120e9, "fp16": 100e9}, 20e-6)
    assert (raised.get_bandwidth(2**14), raised.get_bandwidth(2**28)) == (200e9, 60e9)


def test_levels_are_the_plateaus():
    assert CORE.levels == [(2**16, 200e9), (2**22, 100e9), (2**28, 10e9)]


def test_step_at_roofline_bound_has_no_findings_or_warnings():
    case_profile = make_case_profile(make_kernel())
    assert (findings.collect_findings(case_profile), list(findings.collect_warnings(case_profile))) == (
        [],
        [],
    )


def test_findings_are_ranked_by_what_they_save():
    case_profile = make_case_profile(
        make_kernel("slow", 0.1, 1e9, program="slow"),
        make_kernel("repeats", 0.02, 1.9e9, recomputed_op="h.1.mlp: gelu", recomputed_fraction=0.5),
        make_kernel("misses", 0.05, 4e9, why_no_tensor_cores="its operands are FP32"),
        overhead_s=0.06,
        rooflines={1: GPU, 2: structs.replace(GPU, flops={"fp32": 200e9, "fp16": 2000e9})},
    )
    expected = [
        ("(slow, forward matmul) is far below its roof", 0.09),
        ("One CPU thread of 2", 0.085),
        ("Launches take", 0.06),
        ("Tensor cores are missed", 0.046),
        ("gelu in h.*.mlp is computed more than once", 0.01),
    ]
    for finding, (title, saves_s) in zip(findings.collect_findings(case_profile), expected, strict=True):
        assert title in finding.title and finding.saves_s == pytest.approx(saves_s, rel=1e-3)


@pytest.mark.parametrize(("transcendental_count", "is_reported"), [(0, True), (1e5, True), (1e7, False)])
def test_far_below_roofline_finding_allows_for_transcendentals(transcendental_count, is_reported):
    case_profile = make_case_profile(make_kernel(flops=5e7, transcendental_count=transcendental_count))
    assert (
        any("far below" in finding.title for finding in findings.collect_findings(case_profile))
        == is_reported
    )


def test_unreliable_profile_produces_warnings():
    case_profile = make_case_profile(
        make_kernel(flops=2e9), rooflines={1: structs.replace(CORE, contended=True)}
    )
    case_profile.verified, case_profile.profile.timer_name, case_profile.profile.step_s = (
        False,
        "cuda-events",
        0.005,
    )
    message = " ".join(findings.collect_warnings(case_profile))
    for words in ("Unverified", "inflated", "200% of the unprofiled", "busy machine", "Above the roof"):
        assert words in message


def test_5000_kernels_make_a_short_table_with_names_kept_as_text(capsys, tmp_path):
    kernels = [make_kernel(f"part{i}", 1e-3, 1e7, program=str(i)) for i in range(4999)]
    case_profile = make_case_profile(make_kernel("=SUM(A1)[red]\x1b[2J$x^$", 1), *kernels)
    profile_summary.print_profile_summary(case_profile)
    output = capsys.readouterr().out
    assert len(output.splitlines()) < 70 and "(4,985 more)" in output
    assert "=SUM(A1)[red]" in output and "\x1b" not in output
    profile_files.write_profile_files(case_profile, tmp_path)
    table = pd.read_csv(tmp_path / "kernels.csv")
    assert len(table) == 5001 and table.layer[0].startswith("'=SUM")


def test_profile_names_its_commit(capsys, tmp_path):
    case_profile = replace(make_case_profile(make_kernel()), commit={"id": "0123456789abcdef", "dirty": True})
    profile_summary.print_profile_summary(case_profile)
    profile_files.write_profile_files(case_profile, tmp_path)
    assert json.loads((tmp_path / "profile.json").read_text())["commit"] == case_profile.commit
    for output in (capsys.readouterr().out, (tmp_path / "trace.json").read_text()):
        assert "0123456789 (modified)" in output


def test_overlapping_kernels_get_tracks_of_their_own():
    case_profile = make_case_profile(make_kernel("a", 0.03), make_kernel("b", 0.02), make_kernel("c", 0.01))
    case_profile.profile.timeline[1].start_s, case_profile.profile.timeline[2].start_s = 0.02, 0.03
    slices = [event for event in build_chrome_trace(case_profile)["traceEvents"] if event.get("cat")]
    assert [(event["tid"], event["ts"], event["dur"]) for event in slices] == [
        (2, 0, 30000),
        (3, 20000, 20000),
        (2, 30000, 10000),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kernels fused,unfused", "--fusion"),
        ("--engine numpy", "tinygrad's kernels"),
        ("--fusion --kernels tuned", "--kernels tuned"),
        ("--env JIT=0", "JIT=0"),
    ],
)
def test_profile_usage_error_creates_no_directory(flags, message, tmp_path):
    result = CliRunner().invoke(app, ["profile", *flags.split(), "--out", str(tmp_path / "out")])
    assert isinstance(result.exception, UsageError) and message in str(result.exception)
    assert not (tmp_path / "out").exists()


PLANTED = """
import numpy as np
from tinygrad import Tensor

def heavy(x, big):
    return x + (big @ big).contiguous().max()

def model():
    x, big = Tensor(np.ones(8, "f")).realize(), Tensor(np.ones((256, 256), "f")).realize()
    return lambda: (heavy((x * 2).contiguous(), big).contiguous() + 1)
"""


@pytest.mark.slow
def test_injected_slow_layer_ranks_first_by_name(tmp_path, user_env):
    (tmp_path / "mine.py").write_text(PLANTED)
    env = user_env | {"MINIGPT_CACHE": str(tmp_path / "cache")}  # the tests' roofline is a busy machine's
    command = [sys.executable, "-m", "bench", "profile", "--target", "mine.py:model", "--device", "cpu"]
    done = subprocess.run(
        [*command, "--budget", "0.05", "--out", "out"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=SUBPROCESS_TIMEOUT_S,
    )
    assert done.returncode == 0, done.stderr
    assert "heavy (mine.py:6)" in done.stdout

    out = tmp_path / "out"
    table = pd.read_csv(out / "kernels.csv")
    assert " ".join(table.columns[:9]) == "kernel layer calls time_ms share flops bytes roofline_share bound"
    assert table.time_ms.is_monotonic_decreasing and table.share.sum() == pytest.approx(1)
    first = table[table.kernel != OVERHEAD_LABEL].iloc[0]
    assert first.layer == "heavy (mine.py:6)" and first.flops == pytest.approx(2 * 256**3, rel=0.01)
    assert f"{first.kernel}, program {first.program}" in (out / "sources.txt").read_text()
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    assert sum("cat" in event for event in events) == table.calls.sum()
    for plot in ("roofline", "layers", "memory"):
        assert (out / f"{plot}.png").read_bytes().startswith(b"\x89PNG")

    stored = json.loads((out / "profile.json").read_text())
    cached = [json.loads(file.read_text()) for file in (tmp_path / "cache").glob("roofline-*.json")]
    assert stored["verified"]
    assert {"id", "dirty"} <= stored["commit"].keys()
    assert all((roofline in cached) != roofline["contended"] for roofline in stored["rooflines"].values())
