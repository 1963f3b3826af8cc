"""`bench.load_schedules`, in a program of a user's own."""

import subprocess
import sys

import pytest

from bench.schema.tuning import ScheduleEntry
from bench.storage.schedules_file import write_schedules

from support.timeouts import SUBPROCESS_TIMEOUT_S

PROGRAM = """
import sys, numpy as np, bench
from tinygrad import Tensor
from minigpt.tinygrad_adapter.schedule_table import ScheduleTable

a, b = (np.random.default_rng(seed).standard_normal((24, 24), np.float32) for seed in (0, 1))
if sys.argv[1] == "list":
    table = ScheduleTable({})
else:
    bench.load_schedules(sys.argv[1])
np.testing.assert_allclose((Tensor(a).realize() @ Tensor(b).realize()).numpy(), a @ b, atol=1e-4)
if sys.argv[1] == "list":
    print(*(key for _, key in table.seen_kernels))
"""


@pytest.fixture
def run_program():
    def run_with_argument(argument):
        command = [sys.executable, "-c", PROGRAM, argument]
        return subprocess.run(command, capture_output=True, text=True, timeout=SUBPROCESS_TIMEOUT_S)

    return run_with_argument


def test_load_schedules_applies_matching_entry_and_reports_the_other(run_program, tmp_path):

    (key,), file = run_program("list").stdout.split(), tmp_path / "schedules.json"
    stale = ScheduleEntry("removed", "upcast 0 2", "0" * 16, "cpu", "0.14.0")
    write_schedules(
        file, [ScheduleEntry("product", "upcast 0 3, vectorize 1 8", key, "cpu", "0.14.0"), stale]
    )
    done = run_program(str(file))
    assert done.returncode == 0, done.stderr
    assert (
        "1 of 2 schedules in schedules.json are unused: for a kernel that did not run (removed)"
        in done.stderr
    )
    write_schedules(file, [ScheduleEntry("product", "upcast 0 7", key, "cpu", "0.14.0")])
    assert "does not fit" in run_program(str(file)).stderr
