"""PyTorch and JAX, verified like every other engine. Their CUDA paths need a GPU, and are not run here."""

import importlib.util
import json
import platform
import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from bench.planning.availability import get_skip_reason
from bench.runner.worker_process import build_worker_environment
from bench.schema.case import DTYPES, MODEL_WORKLOADS, encode_case
from bench.schema.engines import PEER_PACKAGES
from bench.workloads.inputs import load_weights

from support.llama_options import LLAMA_OPTIONS
from support.timeouts import SUBPROCESS_TIMEOUT_S

EVERY_OPTION = {"positions": "sinusoidal", "norm": "post", "bias": True, "tied": False}


@pytest.fixture
def peer(tiny_case):
    """Makes a case for a peer, or skips the test where that peer isn't installed."""

    def make_case(engine, options=None, **changes):
        pytest.importorskip(PEER_PACKAGES[engine])
        config = replace(tiny_case.config, **options or {})
        return replace(tiny_case, engine=engine, kernels="", config=config, seq=5, **changes)

    return make_case


@pytest.mark.parametrize(
    ("dtype", "options"), list(zip(DTYPES, [{}, EVERY_OPTION, {}], strict=True)), ids=DTYPES
)
@pytest.mark.parametrize("workload", MODEL_WORKLOADS)
@pytest.mark.parametrize("engine", ["torch", "jax"])
def test_peer_is_verified_in_the_dtype_asked_for(engine, workload, dtype, options, peer, verify_case):
    reply = verify_case(peer(engine, options, workload=workload, dtype=dtype))
    assert reply["status"] == "ok", reply
    assert (reply["rel_error"] > 1e-5) == (dtype != "fp32")
    assert reply["peak_mb"] is None  # neither counts its memory on the CPU


@pytest.mark.parametrize("workload", MODEL_WORKLOADS)
@pytest.mark.parametrize("engine", ["torch", "jax"])
def test_peer_is_verified_on_llama(engine, workload, peer, verify_case):
    reply = verify_case(peer(engine, LLAMA_OPTIONS | {"dim": 16, "heads": 4}, workload=workload))
    assert reply["status"] == "ok", reply


@pytest.mark.parametrize("workload", MODEL_WORKLOADS)
def test_torch_compile_captures_each_step_whole_and_once(workload, peer, verify_case):
    case, graphs = peer("torch-compile", workload=workload), []
    import torch

    def count_graphs(graph, inputs, **options):  # in place of Inductor, whose C++ takes a minute to build
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=count_graphs):
        reply = verify_case(case)
    if reply["status"] == "skipped":
        pytest.skip(reply["reason"])
    assert reply["status"] == "ok", reply
    assert len(graphs) == 1


@pytest.mark.parametrize("workload", MODEL_WORKLOADS)
def test_vocabularys_padding_for_cuda_never_shows(workload, peer, verify_case, monkeypatch):
    case = peer("torch", {"tied": False}, workload=workload)
    from bench.worker.engines import torch_model

    monkeypatch.setitem(torch_model.VOCAB_MULTIPLE, "cpu", torch_model.VOCAB_MULTIPLE["cuda"])
    reply = verify_case(case)
    assert reply["status"] == "ok", reply


@pytest.mark.parametrize(
    ("workload", "options", "quantize"),
    [
        ("decode", {}, ""),
        ("prefill", {"bias": True}, "int8"),
        ("decode", LLAMA_OPTIONS, "int8"),
        ("prefill", LLAMA_OPTIONS, ""),
    ],
)
@pytest.mark.parametrize("engine", ["llama.cpp", "ctranslate2"])
def test_inference_peer_is_verified(engine, workload, options, quantize, peer, verify_case):
    shape = {"vocab": 50, "dim": 128, "heads": 4}
    reply = verify_case(peer(engine, options | shape, workload=workload, batch=1, quantize=quantize))
    assert reply["status"] == "ok", reply
    assert (reply["rel_error"] > 3e-3) == bool(quantize)


def test_jax_compiles_no_more_once_decode_is_set_up(peer):
    case = peer("jax", workload="decode")
    import jax

    from bench.worker import verification
    from bench.worker.engines.jax_engine import Engine

    weights = load_weights(case)
    step, check = verification.prepare_step(case, Engine(case, weights))
    with jax.no_tracing():
        assert check(weights) < 1e-5
        step.run()


def test_jax_decodes_without_copying_a_weight(peer):
    case = peer("jax", {"dim": 768, "vocab": 8191}, workload="decode", batch=1)
    from bench.worker.engines.jax_engine import Engine

    decoding = Engine(case, load_weights(case)).create_decode()
    step = decoding.decode.lower(decoding.weights, decoding.cache, np.zeros(1, np.int32), 0, 2)
    program = step.compile().as_text()
    assert "f32[8191,768]" in program
    assert not re.findall(r"= f32\[768,8191\]\S* copy\(", program)


_FAULTS = """
import json, resource, sys
from bench.worker import server
from bench.schema.case import decode_case
measurement = server.RequestHandler()
measurement.set_up(decode_case(json.loads(sys.argv[1])))
fault_counts = []
for _ in range(7):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    measurement.step.run()
    fault_counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(sorted(fault_counts)[3])  # a case's time is a median too; fragmentation can grow the heap in one step
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize("engine", ["torch", "jax"])
def test_timed_step_of_a_peer_gets_no_fresh_memory(engine, peer):
    case = peer(engine, {"vocab": 2**14}, batch=2**8)  # its logits fill 20,480 pages
    command = [sys.executable, "-c", _FAULTS, json.dumps(encode_case(case))]
    assert (
        int(
            subprocess.check_output(
                command, env=build_worker_environment(case, 1), timeout=SUBPROCESS_TIMEOUT_S
            )
        )
        < 1000
    )


_XLA_CORES = """
import json, os, sys, psutil
from bench.worker import server
reply = server.handle_request(server.RequestHandler(), {"do": "set_up", "case": json.loads(sys.argv[1])})
names = {thread.id: open(f"/proc/self/task/{thread.id}/comm").read() for thread in psutil.Process().threads()}
cores = set().union(*(os.sched_getaffinity(thread) for thread, name in names.items() if "XLA" in name))
print(json.dumps([reply["threads"], len(cores)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_thread_keeps_all_of_xla_on_one_core(peer):
    case = json.dumps(encode_case(peer("jax", threads=1)))
    assert json.loads(
        subprocess.check_output([sys.executable, "-c", _XLA_CORES, case], timeout=SUBPROCESS_TIMEOUT_S)
    ) == [1, 1]


def test_torch_takes_its_threads_from_the_case(peer, verify_case):
    assert [verify_case(peer("torch", threads=count))["threads"] for count in (1, 2)] == [1, 2]


@pytest.mark.parametrize("engine", ["torch", "torch-compile", "jax"])
def test_peer_without_cuda_is_skipped_with_fix(engine, peer, verify_case, monkeypatch):
    case = peer(engine, device="cuda")
    if engine == "jax":
        monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    else:
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    reply = verify_case(case)
    assert reply["status"] == "skipped"
    assert "cannot use CUDA" in reply["reason"]
    assert "install" in reply["reason"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("workload", MODEL_WORKLOADS)
def test_mps_peer_code_is_verified_on_cpu_tensors(workload, dtype, peer, verify_case, monkeypatch):
    case = peer("torch", workload=workload, dtype=dtype, device="metal")
    from bench.worker.engines import torch_engine

    assert torch_engine.TORCH_DEVICES["metal"] == "mps"
    monkeypatch.setitem(torch_engine.TORCH_DEVICES, "metal", "cpu")
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    monkeypatch.setattr("minigpt.system.hardware.get_device_name", lambda device: "Apple M1")
    monkeypatch.setattr("torch.mps.synchronize", synchronize := mock.Mock())
    reply = verify_case(case)
    assert reply["status"] == "ok", reply
    assert synchronize.called or workload == "decode"  # decode waits by reading its tokens
    assert (reply["threads"], reply["peak_mb"]) == (None, None)


def test_torch_without_mps_is_skipped(peer, verify_case, monkeypatch):
    case = peer("torch", device="metal")
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    reply = verify_case(case)
    assert reply["status"] == "skipped"
    assert "cannot use MPS" in reply["reason"]


def test_torch_compile_without_compiler_is_skipped_with_fix(peer, verify_case, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    reply = verify_case(peer("torch-compile"))
    assert reply["status"] == "skipped"
    assert "needs no-such-compiler" in reply["reason"]


@pytest.mark.parametrize(("engine", "extra"), PEER_PACKAGES.items())
def test_missing_peer_is_skipped_with_the_install_command(engine, extra, tiny_case, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    reason = get_skip_reason(replace(tiny_case, engine=engine, workload="decode"))
    assert f'pip install -e ".[{extra.replace("_", "-")}]"' in reason
