"""`--target`: a user's own step."""

import gc
import json
import sys
import textwrap
from pathlib import Path

import pytest

from bench.planning import axes, suites
from bench.schema.case import decode_case, encode_case
from bench.storage import case_files
from bench.worker import engines, server, verification
from bench.worker.engines import target_engine
from minigpt.errors import UsageError

HEADER = "import numpy as np; from tinygrad import *; x = Tensor(np.arange(4, dtype='f')).realize()\n"


@pytest.fixture
def cases(tmp_path, monkeypatch):
    """The cases of a function `model` in mine.py, whose source begins on line 2."""
    monkeypatch.chdir(tmp_path)
    for name in ("path", "argv"):  # a worker has these to itself
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def make_cases(source, target="mine.py:model", suite=None, **flags):
        Path("mine.py").write_text(HEADER + textwrap.dedent(source).strip("\n") + "\n")
        return suites.select_cases(suite, axes.parse_axes({"target": target, "device": "cpu", **flags}))

    return make_cases


def test_case_names_its_target_as_given_and_only_the_axes_it_takes(cases):
    plain, other = cases("def model(): ...", kernels="fused,unfused")
    assert (plain.id, other.problem_id) == ("mine.py:model-tinygrad-fused-cpu", "mine.py:model")
    (case,) = cases("def model(dtype, batch, *, seq=5): ...")
    assert case.id == "mine.py:model-batch12-tinygrad-fused-fp32-cpu"
    assert decode_case(encode_case(case)) == case


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("", {"target": "mine.py"}, "FILE.py:FUNCTION"),
        ("", {"target": "absent.py:model"}, "cannot read the target absent.py"),
        ("def other(): ...", {}, "mine.py has no function model; it defines other"),
        ("def model(:", {}, "mine.py:2: "),
        ("def model(seq): ...", {"batch": "2"}, "mine.py:2: model takes no `batch`"),
        ("def model(width): ...", {}, "mine.py:2: model needs `width`"),
        ("def model(): ...", {"param": ["width=1"]}, "mine.py:2: model takes no `width`"),
        ("def model(width): ...", {"param": ["width"]}, "--param takes NAME=a,b"),
        ("def model(batch): ...", {"param": ["batch=1"]}, "use --batch"),
        ("def model(): ...", {"size": "mini"}, "--size cannot be set"),
        ("def model(): ...", {"suite": "quick"}, "--suite cannot be set"),
        ("def model(): ...", {"kernels": "tuned"}, "fused or unfused"),
        ("def model(): ...", {"engine": "numpy"}, "only on tinygrad"),
    ],
)
def test_bad_usage_is_refused_without_running_the_file(cases, source, flags, message):
    with pytest.raises(UsageError, match=message):
        cases(source, **flags)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent\ndef model(): ...", "mine.py:2: ModuleNotFoundError"),
        ("def model():\n  raise SystemExit(3)", "mine.py:3: SystemExit"),
        ("def model():\n  def step():\n    return x.reshape(3)\n  return step", "mine.py:4: ValueError"),
        ("import os\ndef model():\n  os.fork()", "mine.py:4: RuntimeError: the set-up calls os.fork"),
        ("def model():\n  return x", "mine.py:2: model must return the step"),
        ("def model():\n  return lambda: 3", "mine.py:3: the step must return a Tensor"),
        ("def model():\n  return lambda y: y", "mine.py:3: TypeError"),
        ("def model():\n  return lambda: x", "mine.py:3: the step runs no kernel"),
        ("def model():\n  y = x + 1\n  return lambda: y", "mine.py:4: the step runs no kernel"),
        ("def model():\n  return lambda: x + x[0].item()", "mine.py:3: JitError"),
    ],
)
def test_failure_points_at_the_users_line(cases, verify_case, source, reason):
    reply = verify_case(*cases(source))
    assert reply["status"] == "failed" and reply["reason"].startswith(reason)


@pytest.mark.parametrize(
    "source",
    [
        "def model(): return lambda: x + 1",
        "def model(): return lambda: {'view': (x + 1)[1:], 'mask': x.log(), 'scalar': x.argmax()}",
        "def model(): return TinyJit(lambda: x + 1)",
        "def make(): return lambda: x + 1\nmodel = make",
    ],
)
def test_step_without_state_is_verified(cases, verify_case, source):
    reply = verify_case(*cases(source))
    assert (reply["status"], reply["rel_error"]) == ("ok", 0)


TRAINING = """
def model():
    layer, inputs = nn.Linear(4, 4), (x * {scale}).realize()
    optimizer = nn.optim.SGD(nn.state.get_parameters(layer), lr={rate})
    @Context(TRAINING=1)
    def step():
        optimizer.zero_grad()
        return layer(inputs).square().mean().backward().realize(*optimizer.schedule_step())
    return step
"""
DECODER = """
import itertools
def model():
    cache, positions = Tensor.zeros(8, 4).contiguous().realize(), itertools.cycle(range(1, 7))
    @TinyJit
    def decode(position):
        cache[position : position + 1].assign(x.reshape(1, 4) * position).realize()
        return cache[: position + 1].sum(0)
    return lambda: decode(Variable("position", 1, 7).bind(next(positions)))
"""


@pytest.mark.parametrize(
    "source",
    [
        "def model(): return lambda: x.assign(x + 1)",
        "def model(): return lambda: (x.assign(x + 1).realize(), None)[1]",
        "def model(): return lambda: x + Tensor.rand(4)",
        "def model():\n  w = Tensor(np.random.default_rng().random(4, 'f'))\n  return lambda: x * w",
        "def model(): return lambda: (x > 1).where(float('inf'), x)",
        "def model(): return (lambda y: x * y), lambda: Tensor(np.random.rand(4).astype('f'))",
        "n = Variable('n', 1, 4)\ndef model(): return lambda: x[: n.bind(3)] + 1",
        "n = Variable('n', 1, 4)\n"
        "def model(): return lambda: [x[: n.bind(i)].sum().realize() for i in (2, 3)]",
        "from tinygrad.helpers import ContextVar\nSCALE = ContextVar('TARGET_SCALE', 2)\n"
        "def model(): return lambda: x * SCALE.value",
        TRAINING.format(scale=1, rate=0.01),
        DECODER,
    ],
)
def test_step_with_state_inputs_or_variables_is_verified(cases, verify_case, source):
    reply = verify_case(*cases(source))
    assert (reply["status"], reply["rel_error"]) == ("ok", 0), reply["reason"]


def test_state_in_an_imported_module_is_not_shared_with_the_reference(cases, verify_case):
    Path("target_state.py").write_text("from tinygrad import Tensor\nw = Tensor.rand(4).realize()\n")
    reply = verify_case(*cases("from target_state import w\ndef model(): return lambda: w.assign(w + x)"))
    del sys.modules["target_state"]
    assert (reply["status"], reply["rel_error"]) == ("ok", 0)


@pytest.mark.parametrize(
    "source",
    [
        "def model():\n  steps = iter(range(1, 99))\n  return lambda: x + next(steps)",
        "import os\ndef model():\n  w = Tensor(list(os.urandom(4))).realize()\n  return lambda: x * w",
    ],
)
def test_step_with_frozen_or_unseeded_state_is_unverified(cases, verify_case, source):
    reply = verify_case(*cases(source))
    assert (reply["status"], reply["rel_error"]) == ("ok", None)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (TRAINING.format(scale=100, rate=1e6), "diverges"),
        ("def model(): return lambda: x.assign(x * 1e8)", "a later step holds NaN or infinity"),
        ("def model(): return lambda: (x - 1).sqrt()", "step 1 holds NaN"),
        ("def model(): return lambda: (x * 1e3).exp()", "overflows"),
        (
            "from tinygrad.engine.realize import capturing\n"
            "def model(): return lambda: (x.assign(x + (2 if capturing else 1)).realize(), None)[1]",
            "the update of the state has a relative L2 error",
        ),
        (  # the user's own TinyJit freezes the scalar
            "def model():\n  steps = iter(range(1, 99))\n  return TinyJit(lambda: x + next(steps))",
            "output 1 has a relative L2 error",
        ),
    ],
)
def test_non_finite_or_miscaptured_step_is_wrong(cases, verify_case, source, reason):
    reply = verify_case(*cases(source))
    assert reply["status"] == "wrong" and reason in reply["reason"], reply["reason"]


def set_up_handler(case):
    handler = server.RequestHandler()
    handler.set_up(case_files.resolve_case(case))
    gc.unfreeze()
    return handler


def collect_kernels(case):
    profile = set_up_handler(case).collect_profile(0.01, detailed=True).profile
    return [profile.kernels[launch.kernel] for launch in profile.timeline]


def test_step_outputs_are_those_of_the_second_step(cases):
    (case,) = map(case_files.resolve_case, cases(DECODER))
    step, _ = verification.prepare_step(case, engines.import_engine(case)(case, {}))
    assert [output.tolist() for output in step.outputs] == [[0, 3, 6, 9]]  # rows x and 2x


def test_each_call_gets_fresh_inputs(cases):
    source = """
        import itertools
        counter = itertools.count()
        def model(): return (lambda y: x + y), lambda: Tensor([float(next(counter))])
    """
    step = set_up_handler(*cases(source)).step
    first, second = ((step.run(), step.run.__self__.get_output())[1][0] for _ in range(2))
    assert (second - first).tolist() == [1] * 4


@pytest.mark.parametrize("step", ["lambda: x + 1", "TinyJit(lambda: x + 1)"])
def test_python_time_is_reported_and_timed(cases, step):
    source = f"import time\ndef model():\n  add = {step}\n  return lambda: (time.sleep(0.02), add())[1]"
    handler = set_up_handler(*cases(source))
    assert handler.step.host_times.python_s >= 0.02
    assert handler.collect_sample(0.001).sample_s >= 0.02


def test_costs_use_bound_values_and_count_integer_arithmetic(cases):
    source = """
        def model():
            table, a = Tensor.empty(256, 64).assign(1).realize(), Tensor(np.ones((64, 64), np.int8)).realize()
            n = Variable("n", 1, 255)
            return lambda: (table[: n.bind(40)].sum(0).realize(), a.matmul(a, dtype=dtypes.int32))
    """
    total, product = collect_kernels(*cases(source))
    assert (total.flops, total.bytes) == (40 * 64, 41 * 64 * 4)
    assert (product.flops, product.inputs) == (2 * 64**3, "int8[64×64], int8[64×64]")


@pytest.mark.parametrize(
    "decorator", ["", "@function(allow_implicit=True)", "@function(allow_implicit=True, precompile=True)"]
)
def test_layers_are_named_by_module_path(cases, decorator):
    source = f"""
        class Block:
            def __init__(self): self.mlp, self.weights = nn.Linear(4, 4), [Tensor.rand(4, 4)]
            {decorator}
            def __call__(self, x): return self.mlp(x).contiguous()
        class Net:
            def __init__(self): self.blocks, self.head = [Block(), Block()], {{"weight": Tensor.rand(4, 2)}}
        def model():
            net = Net()
            Tensor.realize(*nn.state.get_parameters(net))
            return lambda: x.sequential(net.blocks) @ net.head["weight"]
    """
    products = [kernel for kernel in collect_kernels(*cases(source)) if kernel.kind == "matmul"]
    assert [kernel.layer for kernel in products] == ["blocks.0.mlp", "blocks.1.mlp", "head"]
    assert products[-1].inputs == "float32[4], float32[4×2]"


def test_convolution_under_function_keeps_its_kind_in_the_backward_pass(cases):
    source = """
        class Net:
            def __init__(self): self.conv = nn.Conv2d(2, 4, 3, bias=False)
            @function
            def __call__(self, images): return self.conv(images).relu()
        def model():
            net, images = Net(), Tensor.rand(2, 2, 6, 6).realize()
            net.conv.weight.realize()
            return lambda: net(images).sum().gradient(net.conv.weight)
    """
    kernels = collect_kernels(*cases(source))
    # The forward convolution is recomputed for the gradient of relu.
    assert [(kernel.layer, kernel.phase, kernel.kind) for kernel in kernels] == [
        ("conv", "backward", "conv2d")
    ] * 2


def test_params_and_targets_are_swept(cases, verify_case):
    source = """
        def model(width, mode="a", shape=()):
            assert (width, mode, shape) == (2, "fast", (1, 2))
            return lambda: x + width
        def other(**options): ...
    """
    params = ["width=2,3", "mode=fast", "shape=(1,2)"]
    swept = cases(source, target=["mine.py:model,mine.py:other"], param=params)
    assert [case.problem_id for case in swept] == [
        f"mine.py:{name}-mode=fast-shape=(1,2)-width={width}"
        for name in ("model", "other")
        for width in (2, 3)
    ]
    assert decode_case(json.loads(json.dumps(encode_case(swept[0])))) == swept[0]
    assert verify_case(swept[0])["status"] == "ok"


def test_replay_that_differs_from_the_plain_run_is_wrong(cases, verify_case):
    source = """
        from tinygrad.engine.realize import capturing
        def model(): return lambda: x + (2 if capturing else 1)
    """
    reply = verify_case(*cases(source))
    assert reply["status"] == "wrong" and "output 1 has a relative L2 error" in reply["reason"]


def test_axes_are_passed_and_unfused_applies(cases, verify_case):
    source = """
        def model(dtype, batch, seq=7):
            assert (dtype, batch, seq) == ("fp16", 3, 7)
            return lambda: x * 2 + 1
    """
    variants = cases(source, dtype="fp16", batch="3", kernels="fused,unfused")
    assert [verify_case(case)["launches"] for case in variants] == [1, 2]


def test_example_is_a_target(monkeypatch, verify_case):
    monkeypatch.chdir(Path(target_engine.__file__).parents[3])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    flags = {"target": "examples/convnet.py:infer", "batch": "1", "device": "cpu"}
    assert verify_case(*axes.expand_axes(axes.parse_axes(flags)))["rel_error"] == 0
