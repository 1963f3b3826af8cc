"""The order of a training step's transfers and launches."""

from dataclasses import replace
from unittest import mock

from tinygrad import Device
from tinygrad.engine import jit

from bench.worker import engines
from bench.workloads import inputs


def test_training_step_has_no_write_between_launches(tiny_case):
    """Metal's allocator waits for every launch before it copies."""
    case = replace(tiny_case, workload="train")
    training = engines.import_engine(case)(case, inputs.load_weights(case)).create_train()
    training.set_inputs(next(inputs.generate_batches(case)))
    training.run_step(0.0)
    log = mock.Mock()
    with (
        mock.patch.object(Device["CPU"].allocator, "_copyin", log.write),
        mock.patch.object(jit, "run_linear", log.launch),
    ):
        training.run_step(0.0)
    assert [name for name, _, _ in log.mock_calls] == ["write", "launch", "launch"]
