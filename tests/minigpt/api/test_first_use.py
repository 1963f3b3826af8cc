"""The first use of a kernel set and dtype is verified against the reference, and a pass is cached."""

import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tinygrad import helpers
from tinygrad.device import CompileError

import minigpt
from minigpt import ops
from minigpt.api import runtime_config
from minigpt.kernels import stock
from minigpt.runtime import environment
from minigpt.system import caching, hardware

from support.paths import RELEASED_DIRECTORY

CHECKPOINT = RELEASED_DIRECTORY / "0.2.0" / "checkpoint"
TEXT = "the cat sat on the mat.\n" * 50


class ZeroQueryOps(stock.Ops):
    def compute_attention(self, q, *arguments):
        return super().compute_attention(q * 0, *arguments)


class NoNormBiasOps(stock.Ops):
    def layernorm(self, x, gain, bias, norm):
        return super().layernorm(x, gain, bias * 0, norm)


class NoQueryGradientOps(stock.Ops):
    def compute_attention(self, q, *arguments):
        return super().compute_attention(q.detach(), *arguments)


class NoWeightDecayOps(stock.Ops):
    def adamw(self, adam, *arguments):
        return super().adamw(replace(adam, weight_decay=0.0), *arguments)


class DoubledSquaredNormOps(stock.Ops):
    def squared_norms(self, tensors):
        return super().squared_norms(tensors) * 2


class CompileErrorOps(stock.Ops):
    def compute_attention(self, *arguments):
        raise CompileError("undeclared identifier")


def run_train(**options):
    Path("cat.txt").write_text(TEXT)
    shape = {"dim": 16, "heads": 2, "layers": 1, "seq": 16, "batch": 4, "bias": True}
    minigpt.train("run", text="cat.txt", overwrite=True, steps=1, **shape, **options)


def run_generate(**options):
    list(minigpt.generate(minigpt.load(CHECKPOINT, **options), "the", tokens=1))


def run_evaluate(**options):
    minigpt.evaluate(minigpt.load(CHECKPOINT, **options), TEXT)


@pytest.fixture(autouse=True)
def empty_verification_cache(tmp_path, monkeypatch):
    """Forget every pass, but keep the compiled kernels."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(caching.CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv("CACHEDB", helpers.CACHEDB)
    monkeypatch.setattr(environment, "select", lambda device: device)


@pytest.mark.parametrize(
    ("run_command", "faulty_ops", "dtype", "expected_message"),
    [
        (run_generate, ZeroQueryOps, "fp16", "logits has a relative L2 error"),
        (run_generate, NoNormBiasOps, "fp16", "logits has a relative L2 error"),
        (run_generate, CompileErrorOps, "fp32", "undeclared identifier"),
        (run_evaluate, ZeroQueryOps, "fp16", "token loss has a relative L2 error"),
        (run_train, NoQueryGradientOps, "fp16", "the gradient of"),
        (run_train, NoWeightDecayOps, "fp16", "the update of"),
        (run_train, DoubledSquaredNormOps, "fp32", "the gradient norm"),
    ],
)
def test_command_with_faulty_kernels_fails_verification(
    run_command, faulty_ops, dtype, expected_message, monkeypatch
):
    monkeypatch.setattr(ops, "for_kernels", lambda _: faulty_ops())
    for _ in range(2):  # a failure is not cached as a pass
        with pytest.raises(minigpt.UsageError, match=f"verification.*{expected_message}.*--kernels fused"):
            run_command(dtype=dtype)
    assert not Path("run/checkpoint.json").exists()


@pytest.mark.parametrize("kernels", ["tuned", "fused", "unfused"])
@pytest.mark.parametrize("run_command", [run_train, run_generate, run_evaluate])
def test_command_verifies_each_dtype_once(run_command, kernels, caplog):
    caplog.set_level(logging.INFO, "minigpt")
    for dtype in ("fp32", "fp16"):
        for is_first_use in (True, False):
            caplog.clear()
            run_command(kernels=kernels, dtype=dtype)
            assert ("verifying" in caplog.text) == is_first_use


def test_editing_minigpt_source_invalidates_verification(tmp_path, user_env):
    shutil.copytree(Path(minigpt.__file__).parent, tmp_path / "minigpt")  # in the working directory

    def run_and_detect_verification(**variables):
        command = [sys.executable, "-m", "minigpt", "generate", "--model", CHECKPOINT, "--tokens", "1"]
        env = user_env | {"DEV": "CPU", caching.CACHE_VARIABLE: os.environ[caching.CACHE_VARIABLE]}
        process = subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=300)
        assert process.returncode == 0, process.stderr
        return "verifying decode" in process.stderr

    assert [run_and_detect_verification(), run_and_detect_verification()] == [True, False]
    with (tmp_path / "minigpt/kernels/cpu/normalization.py").open("a") as file:
        file.write("# edited\n")
    assert run_and_detect_verification()
    assert run_and_detect_verification(TC="0")  # a tinygrad setting selects another kernel cache


@pytest.mark.parametrize("device", hardware.DEVICES)
def test_default_kernels_are_tuned_on_every_device(device, monkeypatch):
    monkeypatch.setattr(runtime_config, "_get_active_device", lambda: "")
    monkeypatch.setattr(hardware, "get_device_name", lambda device: "Fake device")
    assert runtime_config.Runtime.from_options({"device": device}).kernels == "tuned"
