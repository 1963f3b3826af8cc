"""Suites, memory planning, thread counts and rooflines on a GPU, with a fake driver and fake workers."""

import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from msgspec import structs

import bench
from bench.planning import axes, suites
from bench.planning.availability import get_skip_reason
from bench.report import run_summary
from bench.report.writer import write_report
from bench.runner import measurement, profiling
from bench.runner.scheduling import Runner
from bench.schema.messages import Reply
from bench.schema.settings import TimeLimits
from bench.workloads import costs
from minigpt.system import hardware

from support.gate_fakes import ROOFLINE, install_fake_workers, make_kernel, make_profile
from support.report_fakes import CUDA, FUSED, METAL, make_result, make_run, parse_page, save_run

FAKE_DRIVER = """
import ctypes, os, types

def get_memory_info(free, total):
    free.contents.value = int(os.environ["FAKE_FREE_BYTES"])
    total.contents.value = 80 * 10**9
    return 0

ctypes.CDLL = lambda name: types.SimpleNamespace(
    cuInit=lambda flags: 0,
    cuDevicePrimaryCtxRetain=lambda context, device: 0 if os.environ["FAKE_FREE_BYTES"] else 2,
    cuCtxSetCurrent=lambda context: 0,
    cuMemGetInfo_v2=get_memory_info,
)
"""
LARGE_TRAINING_FLAGS = {
    "workload": "train",
    "size": "gpt2",
    "batch": "4",
    "seq": "1024",
    "dtype": "fp16",
    "device": "cuda",
    "kernels": "tuned",
    "engine": "tinygrad,torch,torch-compile,jax",
}


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    """Fake an 80 GB GPU in a host with 128 GB and 16 cores. Subprocesses load FAKE_DRIVER."""
    (tmp_path / "sitecustomize.py").write_text(FAKE_DRIVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hardware, "get_device_name", lambda device: "Fake GPU")
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=128e9, available=120e9))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)


@pytest.mark.parametrize("suite", suites.SUITES)
@pytest.mark.parametrize("device", ["cuda", "metal"])
def test_suite_on_gpu_includes_tuned_kernels(suite, device):
    cases = suites.select_cases(suite, {"device": [device]})
    assert {"forward", "decode", "train"} <= {case.workload for case in cases if case.kernels == "tuned"}


@pytest.mark.parametrize("suite", suites.SUITES)
@pytest.mark.parametrize("selected_axes", [{}, {"threads": [1]}, {"size": ["nano"]}])
def test_suite_without_device_flag_covers_every_device(suite, selected_axes, monkeypatch):
    monkeypatch.delenv("DEV", raising=False)
    assert {case.device for case in suites.select_cases(suite, selected_axes)} == set(hardware.DEVICES)


def test_gpu_rows_show_no_cpu_thread_count(tmp_path, capsys):
    run = make_run(
        make_result(FUSED, 10, threads=77),
        make_result(CUDA, 5, threads=99),
        make_result(METAL, 5, threads=99),
    )
    directory = save_run(run, tmp_path / "run")
    write_report([run], directory)
    run_summary.print_run_summary(run)
    assert bench.load(directory).threads.dropna().tolist() == [77]
    cells = [cell for row in parse_page(directory / "report.html").rows for cell in row]
    for tokens in (cells, capsys.readouterr().out.split()):
        assert "77" in tokens and "99" not in tokens


@pytest.mark.parametrize(("free_bytes", "group_count"), [(79 * 10**9, 1), (12 * 10**9, 4), ("", 4)])
def test_timing_groups_follow_free_gpu_memory(free_bytes, group_count, fake_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_FREE_BYTES", str(free_bytes))
    install_fake_workers(monkeypatch)
    runner = Runner(tmp_path / "logs", TimeLimits(budget_s=0))
    with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run_subprocess:
        runner.measure_cases(axes.expand_axes(axes.parse_axes(LARGE_TRAINING_FLAGS)))
    assert [result.status for result in runner.results] == ["ok"] * 4
    assert len({result.timing_group_id for result in runner.results}) == group_count
    assert run_subprocess.call_count == 1


def test_gpu_estimate_charges_scores_only_without_fused_attention():
    tuned, _, compiled, jax = map(
        costs.estimate_gpu_bytes, axes.expand_axes(axes.parse_axes(LARGE_TRAINING_FLAGS))
    )
    assert 5e9 < tuned == compiled < 10e9 < jax


@pytest.mark.parametrize(("available_bytes", "setup_count"), [(500e9, 4), (70e9, 2), (1e9, 1)])
def test_concurrent_cuda_setups_fit_in_host_memory(available_bytes, setup_count, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available_bytes))
    assert (
        measurement._count_concurrent_setups(axes.expand_axes(axes.parse_axes(LARGE_TRAINING_FLAGS)), 16)
        == setup_count
    )


@pytest.mark.parametrize(
    ("engine", "is_skipped"), [("torch", False), ("torch-compile", False), ("jax", True)]
)
def test_metal_has_pytorch_peers(engine, is_skipped, fake_gpu):
    assert bool(get_skip_reason(replace(METAL, engine=engine, kernels=""))) == is_skipped


@pytest.fixture
def roofline_worker(monkeypatch, tmp_path):
    """Return a mock worker whose nth roofline peaks at 10**n FLOP/s."""
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hardware, "get_device_name", lambda device: "Fake device")
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: 1)
    worker = mock.Mock()
    worker.send_request.side_effect = lambda request: Reply(
        roofline=structs.replace(ROOFLINE, flops={"fp32": 10.0**worker.send_request.call_count})
    )
    monkeypatch.setattr(profiling, "Worker", lambda *arguments: worker)
    return worker


def get_peak_for_run(case, kernel_flop_rate, logs):
    profile = make_profile(make_kernel("h.0", "a", 1e4 / kernel_flop_rate))
    run = make_run(make_result(case, 10, profile=profile))
    profiling.add_rooflines(run, logs, TimeLimits())
    (roofline,) = run.rooflines[case.device].values()
    return roofline.flops["fp32"]


def test_gpu_roofline_is_measured_once(roofline_worker, tmp_path):
    assert [get_peak_for_run(CUDA, 1e6, tmp_path) for _ in range(2)] == [10, 10]
    assert profiling.get_roofline("cuda", 8, tmp_path, TimeLimits(), remeasure=False).flops["fp32"] == 10
    assert roofline_worker.send_request.call_count == 1


def test_kernel_above_cpu_roofline_raises_it_for_that_run_only(roofline_worker, tmp_path):
    peaks = [get_peak_for_run(FUSED, flop_rate, tmp_path) for flop_rate in (5, 50, 5, 50)]
    assert (peaks, roofline_worker.send_request.call_count) == ([10, 100, 10, 100], 2)
    profiling.get_roofline("cpu", 1, tmp_path, TimeLimits(), remeasure=True)
    assert len(list((tmp_path / "cache").glob("roofline-*"))) == 1
