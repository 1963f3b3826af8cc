"""`compare --tinygrad` on the real previous release, which it downloads."""

import pytest

from bench.runner import tinygrad_versions
from bench.storage import results_file
from minigpt.errors import UsageError

from support.gate_fakes import run_compare

MODEL = """
from tinygrad import Tensor

def accumulate():
    total, x = Tensor.zeros(8).contiguous().realize(), Tensor([1.0] * 8).realize()
    return lambda: total.assign(total + x * 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--workload layernorm --dim 8 --seq 4", "--target model.py:accumulate"])
def test_stock_kernels_and_targets_are_verified_and_timed_on_0_13(flags, tmp_path, monkeypatch, capsys):
    try:
        tinygrad_versions.locate_release("0.13.0")
    except UsageError as error:
        pytest.skip(str(error))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    assert (
        run_compare("--tinygrad", "0.13.0,0.14.0", "--threshold", "100000", "--out", "out", *flags.split())
        == 0
    )
    (old,) = results_file.read_run("out/base").results
    assert (old.status, old.rel_error is not None, bool(old.profile.kernels)) == ("ok", True, True)
    assert "layer labels and tuned kernels need tinygrad 0.14" in capsys.readouterr().err
