"""The NumPy reference judges every case, so it is checked by means that share nothing with it."""

from dataclasses import replace

import numpy as np
import pytest

from bench.workloads import inputs
from bench.workloads.single_ops import WORKLOADS
from minigpt.config import AdamWConfig
from minigpt.reference import backward
from minigpt.reference.forward import Forward
from minigpt.weights import compute_sinusoids

OPTIONS = [{}, {"positions": "sinusoidal"}, {"norm": "post"}, {"bias": True}, {"tied": False}]


@pytest.fixture(params=OPTIONS, ids=lambda option: next(iter(option), "default"))
def reference_inputs(request, tiny_case):
    """A config, float64 weights, ids and targets. The text is shorter than the context."""
    case = replace(
        tiny_case, workload="train", seq=5, config=replace(tiny_case.config, layers=2, **request.param)
    )
    weights = {name: array.astype(np.float64) for name, array in inputs.load_weights(case).items()}
    return case.config, weights, *next(inputs.generate_batches(case)).values()


def test_gradients_match_finite_differences(reference_inputs):
    config, weights, ids, targets = reference_inputs
    _, gradients = backward.compute_loss_and_gradients(config, weights, ids, targets)
    assert gradients.keys() == weights.keys()

    def loss_with(changed):
        model = Forward(config, weights | changed)
        return model.loss(model.logits(ids), targets)

    rng, step = np.random.default_rng(0), 1e-6
    for name, weight in weights.items():
        for direction in rng.standard_normal((3, *weight.shape)):
            ahead, behind = (loss_with({name: weight + way * step * direction}) for way in (1, -1))
            slope = (ahead - behind) / (2 * step)
            assert (gradients[name] * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-8), name


def test_forward_matches_pytorchs_transformer_layer(reference_inputs):
    torch = pytest.importorskip("torch")
    config, arrays, ids, targets = reference_inputs
    weights = {name: torch.tensor(array) for name, array in arrays.items()}
    positions = (
        weights["wpe.weight"] if config.positions == "learned" else torch.tensor(compute_sinusoids(config))
    )
    x = weights["wte.weight"][ids] + positions[: ids.shape[1]]
    layer = torch.nn.TransformerEncoderLayer(
        config.dim,
        config.heads,
        4 * config.dim,
        dropout=0.0,
        activation=lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        batch_first=True,
        norm_first=config.norm == "pre",
        bias=config.bias,
        dtype=torch.double,
    )
    torch_result = {
        "attn.c_attn": "self_attn.in_proj_",
        "attn.c_proj": "self_attn.out_proj.",
        "mlp.c_fc": "linear1.",
        "mlp.c_proj": "linear2.",
        "ln_1": "norm1.",
        "ln_2": "norm2.",
    }
    kinds = ["weight", "bias"] if config.bias else ["weight"]
    for i in range(config.layers):
        layer.load_state_dict(
            {
                torch_result[name] + kind: weights[f"h.{i}.{name}.{kind}"]
                for name in torch_result
                for kind in kinds
            }
        )
        x = layer(x, torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1))
    x = torch.nn.functional.layer_norm(x, [config.dim], weights["ln_f.weight"], weights.get("ln_f.bias"))
    logits = (x @ weights["wte.weight" if config.tied else "lm_head.weight"].T).detach()
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.tensor(targets).long())

    reference = Forward(config, arrays)
    np.testing.assert_allclose(reference.logits(ids), logits.numpy(), atol=1e-12)
    assert reference.loss(reference.logits(ids), targets) == pytest.approx(float(loss), rel=1e-12)


@pytest.mark.parametrize(("shape", "decay"), [((3, 4), 0.1), ((5,), 0.0)], ids=["matrix", "vector"])
def test_adamw_matches_pytorchs(shape, decay):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    weight, mean, square = rng.standard_normal(shape), np.zeros(shape), np.zeros(shape)
    torch_result = torch.tensor(weight, requires_grad=True)
    optimizer = torch.optim.AdamW([torch_result], lr=0.05, betas=(0.9, 0.99), eps=1e-8, weight_decay=decay)
    for step in range(1, 6):
        gradient = rng.standard_normal(shape) * np.logspace(-9, 0, shape[-1])  # down to where eps counts
        torch_result.grad = torch.tensor(gradient)
        optimizer.step()
        backward.adamw(AdamWConfig(), 0.05, step, weight, gradient, mean, square)
        np.testing.assert_allclose(weight, torch_result.detach().numpy(), atol=1e-12)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_numpy_baseline_is_verified(workload, tiny_case, verify_case):
    reply = verify_case(replace(tiny_case, workload=workload, engine="numpy", kernels=""))
    assert reply["status"] == "ok", reply
    assert 0 < reply["rel_error"] < 1e-5  # none at all would mean that it ran in float64
    assert reply["peak_mb"] > 0
