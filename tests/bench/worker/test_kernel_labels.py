"""Labels name every kernel, and change none. These schedule steps without compiling them."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
from tinygrad import Context, Tensor, UOp, dtypes, function, nn
from tinygrad.codegen import full_rewrite_to_sink
from tinygrad.codegen.opt import tc
from tinygrad.engine import jit
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.uop.ops import KernelInfo, Ops

import bench
from bench.worker import engines, verification
from bench.worker.profiler import microbenchmarks
from bench.workloads import costs, inputs
from bench.workloads.user_target import is_user_file
from minigpt.scopes import scope
from minigpt.tinygrad_adapter import tensor_cores
from minigpt.tinygrad_adapter.kernel_labels import get_label, label_kernels


def trace_step(case, labelled):
    """The launches of a case's step."""
    with (
        label_kernels() if labelled else contextlib.nullcontext(),
        mock.patch.multiple(jit, compile_linear=lambda linear, **_: linear, run_linear=mock.DEFAULT),
        mock.patch.object(jit, "JIT", 2),  # no graphs
    ):
        engine = engines.import_engine(case)(case, inputs.load_weights(case))
        verification.prepare_step(case, engine)
    return [launch for replay in engine.replays for launch in replay.launches]


def schedule_calls(build, by_line=False):
    with label_kernels(is_user_file if by_line else None):
        return Tensor.schedule_linear(*build()).src


def get_layer_names(calls):
    return [(label.locations[0].layer, label.locations[0].phase) for label in map(get_label, calls)]


@pytest.mark.parametrize("kernels", ["fused", "unfused", "tuned"])
@pytest.mark.parametrize("workload", ["forward", "decode", "train"])
def test_every_kernel_is_named_and_none_changes(tiny_case, workload, kernels):
    case = replace(tiny_case, workload=workload, kernels=kernels)
    calls = trace_step(case, labelled=True)
    assert [call.src[0].key for call in calls] == [
        call.src[0].key for call in trace_step(case, labelled=False)
    ]
    assert all(get_label(call).is_named for call in calls)
    named = set(get_layer_names(calls))
    layers = ["embed", "h.0.ln_1", "h.0.attn.c_attn", "h.0.attn", "h.0.mlp.c_fc", "h.0.mlp.c_proj", "lm_head"]
    assert {(layer, "forward") for layer in layers} <= named
    if workload == "train":
        assert {(layer, "backward") for layer in layers} <= named
        assert ("optimizer.h.0.mlp.c_fc", "optimizer") in named
    else:
        assert {phase for _, phase in named} == {"forward"}


def test_blocks_with_the_same_kernels_keep_their_own_names_and_the_analytic_flops(tiny_case):
    case = replace(tiny_case, workload="train", config=replace(tiny_case.config, layers=2, vocab=16))
    products = {}
    for label in map(get_label, trace_step(case, labelled=True)):
        if label.kind == "matmul" and label.locations[0].op != "getitem":
            size = 2 * label.matmul.rows * label.matmul.columns * label.matmul.depth
            products.setdefault((label.locations[0].layer, label.locations[0].phase), []).append(size)
    mlp = 2 * case.batch * case.seq * 4 * case.config.dim**2
    for layer in ("h.0.mlp.c_fc", "h.1.mlp.c_fc", "h.0.mlp.c_proj", "h.1.mlp.c_proj"):
        assert (products[layer, "forward"], products[layer, "backward"]) == ([mlp], [mlp, mlp])

    forward = {layer: sum(sizes) for (layer, phase), sizes in products.items() if phase == "forward"}
    visible = case.batch * case.config.heads * (case.seq + 1) / (2 * case.seq)  # of each head's scores
    useful = sum(
        size * (visible if layer.endswith("attn") and "c_" not in layer else 1)
        for layer, size in forward.items()
    )
    assert costs.count_flops(replace(case, workload="forward")) == pytest.approx(useful)
    assert costs.count_flops(case) == pytest.approx(3 * useful)


def test_fused_kernel_lists_its_layers_by_their_work():
    def build():
        with scope("outer"), bench.scope("product"):
            y = Tensor.empty(2, 8) @ Tensor.empty(8, 4)
        with scope("activation"):
            return [y.relu()]

    (label,) = map(get_label, schedule_calls(build))
    assert [site[:2] for site in label.locations] == [("outer.product", "matmul"), ("activation", "relu")]
    assert (label.kind, label.flops) == ("matmul", 2 * 2 * 8 * 4 + 2 * 4)


def test_names_survive_realizing_part_of_the_graph():
    def build():
        with scope("first"):
            hidden = Tensor.empty(4, 4).sum(1)
        with scope("second"):
            out = hidden.exp()
        hidden.schedule_linear()
        return [out]

    assert get_layer_names(schedule_calls(build)) == [("second", "forward")]


def test_without_scopes_kernels_are_named_by_function_and_line():
    def build():
        layer = nn.Linear(3, 2, bias=False)
        layer.weight = Tensor.empty(2, 3)
        optimizer = nn.optim.SGD([layer.weight])
        with Context(TRAINING=1):
            layer(Tensor.empty(4, 3)).contiguous().square().sum().backward()
            layer.weight.grad = layer.weight.grad.contiguous()
            return optimizer.schedule_step()

    first = build.__code__.co_firstlineno
    model, update = (f"build (test_kernel_labels.py:{first + line})" for line in (5, 7))
    assert {(model, "forward"), (model, "backward"), (update, "optimizer")} <= set(
        get_layer_names(schedule_calls(build, by_line=True))
    )


def test_custom_kernel_and_its_gradient_are_named():
    def scaled(name):
        def write(out, x):
            i = UOp.range(4, 0)
            return out[i].store(x[i] * 2).end(i).sink(arg=KernelInfo(name))

        return write

    def gradient(incoming, _):
        return None, Tensor.empty(4).custom_kernel(Tensor(incoming), fxn=scaled("twice_back_4"))[0].uop

    def build():
        x = Tensor.empty(4)
        with scope("mine"):
            y = Tensor.empty(4).custom_kernel(x, fxn=scaled("twice_4"), grad_fxn=gradient)[0]
        with scope("loss"):
            return y.square().sum().gradient(x)

    sites = [get_label(call).locations[0] for call in schedule_calls(build)]
    assert (sites[0][:3], sites[-1][:3]) == (("mine", "twice", "forward"), ("mine", "twice_back", "backward"))


@pytest.mark.parametrize("precompile", [False, True])
def test_shared_function_is_named_by_each_caller(precompile):
    @function(precompile=precompile)
    def block(x):
        return (x @ x).contiguous()

    def build():
        x = Tensor.empty(4, 4)
        for name in "ab":
            with scope(name):
                x = block(x)
        return [x]

    assert list(dict.fromkeys(get_layer_names(schedule_calls(build)))) == [("a", "forward"), ("b", "forward")]


class Hopper(CUDARenderer):
    """It renders, and needs no compiler."""

    def __init__(self):
        self.target, self.tensor_cores = Target("CUDA", arch="sm_90"), tc.get_cuda("sm_90")


def make_half_tensor(*shape):
    return Tensor.empty(*shape, dtype=dtypes.half)


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (lambda: make_half_tensor(16, 16) @ make_half_tensor(16, 8), None),
        (lambda: make_half_tensor(1, 16) @ make_half_tensor(16, 8), ""),
        (lambda: Tensor.empty(16, 16) @ Tensor.empty(16, 8), "operands are FP32"),
        (lambda: make_half_tensor(16, 16) @ Tensor.empty(16, 8), "widened"),
        (lambda: make_half_tensor(16, 16) @ make_half_tensor(16, 7), "16×7×16"),
        (
            lambda: (
                make_half_tensor(16, 16) @ make_half_tensor(16, 8)
                + make_half_tensor(16, 32) @ make_half_tensor(32, 8)
            ),
            "2 axes",
        ),
    ],
)
def test_reasons_for_missing_tensor_cores_agree_with_tinygrad(product, reason):
    (call,) = schedule_calls(lambda: [product()])
    lowered = full_rewrite_to_sink(call.src[0], Hopper())
    assert any(node.op is Ops.WMMA for node in lowered.toposort()) == (reason is None)
    format_user_error = tensor_cores.explain_missed_tensor_cores(get_label(call).matmul, Hopper())
    expected = "BEAM" if reason is None else reason  # the last resort: it has no objection
    assert expected in format_user_error and bool(format_user_error) == bool(expected)


@pytest.mark.parametrize(
    ("probe", "options", "instruction"),
    [
        (microbenchmarks.multiply_add, {"lanes": 1, "chains": 2}, "*0.5f"),
        (
            microbenchmarks.tensor_multiply,
            {"core": microbenchmarks.tensor_cores(Hopper())["fp16"]},
            "mma.sync.aligned.m16n8k16",
        ),
        (microbenchmarks.sweep_slices, {"lanes": 4, "updates": True, "streams": 1}, "make_float4"),
    ],
)
def test_roofline_probes_render_as_cuda_for_whole_blocks(monkeypatch, probe, options, instruction):
    monkeypatch.setattr(microbenchmarks.GpuKernel, "renderer", Hopper())
    k = microbenchmarks.GpuKernel()
    probe(k, k.declare_buffer((1024,), dtypes.float), k.declare_buffer((3,), dtypes.int), tasks=2, **options)
    source = k.build_program("probe").src[2].arg
    assert instruction in source and f"__launch_bounds__({k.local_size[0]})" in source
