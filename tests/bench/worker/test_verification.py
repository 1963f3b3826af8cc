"""The check before timing has teeth: bugs planted in the model's ops come out `wrong`."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Context

from bench.schema.case import DTYPES
from bench.worker.engines import numpy_engine
from minigpt import ops
from minigpt.kernels import stock
from minigpt.verification import OutputVerifier, VerificationError


def changed_queries(change):
    class Planted(stock.Ops):
        def compute_attention(self, q, *rest):
            return super().compute_attention(change(q), *rest)

    return Planted


def changed_adam(**changes):
    class Planted(stock.Ops):
        def adamw(self, adam, *rest):
            return super().adamw(replace(adam, **changes), *rest)

    return Planted


# Each with its workload, and the start of the reason that it must be caught for.
BUGS = {
    "wrong attention scale": (changed_queries(lambda q: q / math.sqrt(q.shape[1])), "forward", "logits"),
    "QK ignored": (changed_queries(lambda q: q * 0), "forward", "logits"),
    "no query gradient": (changed_queries(lambda q: q.detach()), "train", "the gradient of"),
    "no weight decay": (changed_adam(weight_decay=0.0), "train", "the update of"),
    "wrong betas": (changed_adam(beta2=0.999), "train", "the second moment of"),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("workload", ["forward", "train"])
def test_correct_engine_passes_verification(workload, dtype, tiny_case, verify_case):
    reply = verify_case(replace(tiny_case, workload=workload, dtype=dtype))
    assert reply["status"] == "ok", reply
    assert (reply["rel_error"] > 1e-5) == (dtype != "fp32")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bug", BUGS)
def test_injected_bug_fails_verification(bug, dtype, tiny_case, verify_case, monkeypatch):
    planted, workload, caught_by = BUGS[bug]
    monkeypatch.setattr(ops, "for_kernels", lambda *_: planted())
    reply = verify_case(replace(tiny_case, workload=workload, dtype=dtype))
    assert reply["status"] == "wrong", reply
    assert re.match(f"{caught_by}.* has a relative L2 error", reply["reason"])


def test_tinygrads_own_unsound_fusion_is_wrong(tiny_case, verify_case):
    case = replace(tiny_case, workload="layernorm")
    with Context(PCONTIG=2, SCACHE=0):
        assert verify_case(case)["status"] == "wrong"
    assert verify_case(case)["status"] == "ok"


def test_step_that_ignores_fresh_inputs_is_wrong(tiny_case, verify_case, monkeypatch):
    monkeypatch.setattr(
        numpy_engine.ForwardWorkload, "set_inputs", lambda self, new: vars(self).setdefault("inputs", new)
    )
    assert verify_case(replace(tiny_case, engine="numpy"))["status"] == "wrong"


def test_timed_decode_loop_that_skips_its_work_is_wrong(tiny_case, verify_case, monkeypatch):
    def repeat_token(self, tokens, position, count):
        return np.tile(tokens[:, None], count)

    monkeypatch.setattr(numpy_engine.DecodeWorkload, "generate_tokens", repeat_token)
    reply = verify_case(replace(tiny_case, workload="decode", engine="numpy"))
    assert reply["status"] == "wrong"
    assert "greedy" in reply["reason"]


@pytest.mark.parametrize(
    ("actual", "reason"),
    [([1, math.nan], "NaN"), ([1, math.inf], "infinity"), ([1], "shape"), ([1, 1.1], "relative L2 error")],
)
def test_output_verifier_rejects_invalid_output(actual, reason):
    with pytest.raises(VerificationError, match=reason):
        OutputVerifier(2e-2).check_array("x", np.array(actual), np.ones(2))


def test_shift_common_to_a_row_of_logits_neither_counts_nor_hides_an_error():
    logits = np.random.default_rng(0).standard_normal((3, 50))
    OutputVerifier(1e-4).check_logits(logits - 100, logits)
    with pytest.raises(VerificationError):
        OutputVerifier(2e-2).check_logits(1.1 * logits - 100, logits - 100)
