"""The tinygrad model, against the float64 reference and the definitions of its options."""

from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Context, Tensor

from bench.workloads import inputs
from minigpt.config import Config
from minigpt.decoder import Decoder
from minigpt.kernels.stock import Ops
from minigpt.model import GPT
from minigpt.runtime.transfer import read, upload
from minigpt.trainer import Trainer

OPTIONS = {"positions": "sinusoidal", "norm": "post", "bias": True, "tied": False}


def load_model(case):
    return GPT.load(case.config, inputs.load_weights(case), Ops())


@pytest.mark.parametrize("option", OPTIONS)
def test_forward_matches_the_reference_with_each_option(option, tiny_case, verify_case):
    reply = verify_case(
        replace(tiny_case, config=replace(tiny_case.config, layers=2, **{option: OPTIONS[option]}))
    )
    assert reply["status"] == "ok", reply


@pytest.mark.parametrize("workload", ["decode", "train"])
def test_decode_and_train_match_reference_with_all_options(workload, tiny_case, verify_case):
    reply = verify_case(replace(tiny_case, workload=workload, config=replace(tiny_case.config, **OPTIONS)))
    assert reply["status"] == "ok", reply


def test_cached_decode_equals_the_full_forward(tiny_case):
    case = replace(tiny_case, config=replace(tiny_case.config, layers=2))
    model, ids = load_model(case), next(inputs.generate_batches(case))["ids"]
    expected, decoder = read(model(upload(ids)).realize()), Decoder(model, case.batch, case.seq)
    for position in range(case.seq):
        decoder.set_tokens(ids[:, position])
        np.testing.assert_allclose(read(decoder.step())[:, 0], expected[:, position], atol=1e-5)
    np.testing.assert_array_equal(decoder.read_generated_ids(), expected.argmax(-1))
    with pytest.raises(IndexError, match="full"):
        decoder.step()


def test_accumulated_gradients_equal_full_batch_gradients(tiny_case, verify_case):
    # The reference takes the batch whole, and the verified step is the second, so stale totals would show.
    reply = verify_case(replace(tiny_case, workload="train", batch=2 * tiny_case.batch, accumulate=2))
    assert reply["status"] == "ok", reply


def test_dropout_zeroes_its_fraction_and_preserves_mean():
    config = Config(vocab=2, context=1, dim=1, heads=1, layers=1)
    model = replace(GPT.load(config, {"branch.weight": np.ones((1, 1), np.float32)}, Ops()), dropout=0.25)
    ones = upload(np.ones((1, 4000, 1), np.float32))
    Tensor.manual_seed(0)
    with Context(TRAINING=1):
        added = model.add_projection("branch", ones, residual=ones).numpy() - 1
    assert (added == 0).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(added[added != 0], 1 / 0.75, rtol=1e-6)


def test_dropout_varies_per_training_step_and_is_off_in_inference(tiny_case):
    case = replace(tiny_case, workload="train", config=replace(tiny_case.config, dropout=0.5))
    model, batch = load_model(case), next(inputs.generate_batches(case))
    trainer = Trainer(model, case.batch, case.seq)
    trainer.feed(**batch)
    assert len({float(read(trainer.backward())) for _ in range(4)}) == 4
    with_option, without = (
        read(gpt(upload(batch["ids"])).realize()) for gpt in (model, load_model(tiny_case))
    )
    np.testing.assert_array_equal(with_option, without)
