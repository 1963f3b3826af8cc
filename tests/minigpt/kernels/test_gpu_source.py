"""The GPU kernels' source at GPT-2's shapes: within Metal's limits, and compiled where nvcc is present."""

import functools
import math
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Context, Tensor, dtypes

from minigpt.config import PRESETS, AdamWConfig, Config
from minigpt.decoder import Decoder
from minigpt.kernels.gpu import GpuOps
from minigpt.kernels.gpu.target import CUDA, METAL
from minigpt.model import GPT
from minigpt.ops import for_kernels
from minigpt.tinygrad_adapter.jit import flatten_graph_launch
from minigpt.weights import initial, shapes

from support.gpu_simulator import EmulatedOps

both_dtypes = pytest.mark.parametrize("dtype", [dtypes.half, dtypes.float], ids=["fp16", "fp32"])
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")


def create_integers(*shape):
    return Tensor.empty(*shape, dtype=dtypes.int)


@functools.cache
def kernels(gpu, dtype):
    """Those of a training step at 4 × 1024 and of a decoding step. None is run."""
    ops, config = EmulatedOps(gpu), replace(PRESETS["gpt2"], layers=1)
    weights = {name: Tensor.empty(*shape, dtype=dtype) for name, shape in shapes(config).items()}
    model, position = GPT(config, ops, weights), create_integers(1)
    with Context(TRAINING=1):
        model.loss(create_integers(4, 1024), create_integers(4, 1024)).gradient(*weights.values())
    cache = Tensor.empty(2, 1, config.heads, config.context, config.head_dim, dtype=dtype)
    ops.pick(
        model(create_integers(1, 1), [cache], position),
        create_integers(1, 1),
        create_integers(1, 1024),
        position,
    )
    state = [Tensor.empty(config.vocab, config.dim) for _ in range(4)]
    ops.adamw(AdamWConfig(), *state, Tensor.empty(4))
    ops.squared_norms(state)
    assert not ops.fallbacks
    return ops.kernels


def get_writer_name(kernel):
    return re.sub(r"(_\d+)+$", "", kernel.name)


@both_dtypes
def test_metal_source_keeps_within_metals_limits(dtype):
    sizes = []
    for k in kernels(METAL, dtype):
        shared = re.findall(r"^ *threadgroup .* (\w+) \w+\[(\d+)\];", k.source, re.MULTILINE)
        sizes.append(sum({"half": 2, "float": 4, "int": 4}[kind] * int(count) for kind, count in shared))
        assert re.search(r"^kernel void \w+\(device ", k.source, re.MULTILINE)
        assert len(k.parameters) <= 31
        assert k.threads <= 256  # a kernel that uses every register may have fewer than 1,024
        assert not re.search(r"\b(?:double|(?:half|float|int|bool)(?:[5-9]|\d\d+))\b|asm|__shfl", k.source)
        depths = np.cumsum([1 if bracket == "(" else -1 for bracket in re.findall(r"[()]", k.source)])
        assert depths.max() < 256  # clang's limit
    assert 0 < max(sizes) <= 32 * 1024


@both_dtypes
def test_cuda_uses_tensor_cores_for_fp16_only(dtype):
    using = {get_writer_name(k) for k in kernels(CUDA, dtype) if "mma.sync" in k.source}
    products = {
        get_writer_name(k) for k in kernels(CUDA, dtype) if k.name.startswith(("linear", "attention"))
    }
    assert len(products) == 7
    assert using == (products if dtype == dtypes.half else set())


@needs_nvcc
@both_dtypes
def test_cuda_compiles_for_sm_80_and_sm_90(dtype, tmp_path):
    one_of_each = {get_writer_name(k): k for k in kernels(CUDA, dtype)}
    parts = [f"namespace {name} {{\n{k.source}\n}}" for name, k in one_of_each.items()]
    (tmp_path / "all.cu").write_text("\n".join(["#include <cuda_fp16.h>", *parts]))
    # PTX for sm_80 is assembled for both, which spares a second pass over the source.
    command = ["nvcc", "-fatbin", "-gencode=arch=compute_80,code=[sm_80,sm_90]", "-Xptxas=-v", "all.cu"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr[-2000:]
    assert len(re.findall("Compiling entry function", ran.stderr)) == 2 * len(one_of_each)
    # The assembler spills a word or two where that lets one more block fit. A tile in memory is hundreds.
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", ran.stderr))) <= 32


def test_attention_and_its_gradient_take_memory_linear_in_seq():
    def count_elements(seq):
        ops, qkv = EmulatedOps(METAL), Tensor.empty(1, seq, 48, dtype=dtypes.half)
        with Context(TRAINING=1):
            ops.attention(qkv, heads=1).sum().gradient(qkv)
        return sum(math.prod(buffer.shape) for k in ops.kernels for buffer in k.parameters)

    assert count_elements(4096) == 16 * count_elements(256) > 0


@needs_nvcc
def test_tinygrad_compiles_a_decode_step_into_one_graph():
    """On its NULL device, which runs nothing. Left alone, it would start a second graph after 32 kernels."""
    config = Config(vocab=8, context=4, dim=8, heads=1, layers=8)
    with Context(DEV="NULL:NVCC:sm_90", NULL_ALLOW_COPYOUT=1):
        ops = for_kernels("tuned")
        decoder = Decoder(GPT.load(config, initial(config, np.random.default_rng(0)), ops), 1, 4)
        decoder.step()
    (graph,) = decoder.replay.launches
    assert len(flatten_graph_launch(graph)) == 5 * 8 + 4


def test_an_older_gpu_gets_stock_kernels_and_says_so():
    with Context(DEV="NULL:NVCC:sm_75"):
        ops = for_kernels("tuned")
    assert not isinstance(ops, GpuOps)
    assert {"linear", "attention"} <= ops.fallbacks
    assert all(hasattr(ops, name) for name in ops.fallbacks)
