"""Each release's results and profiles load completely, and reproduce that release's tables."""

import json

import msgspec
import pandas as pd
import pytest

import bench
from bench.analysis.case_profile import CaseProfile
from bench.analysis.formatting import format_csv
from bench.analysis.regression import compare_runs
from bench.report import profile_files
from bench.schema.case import decode_case, encode_case
from bench.schema.profile import Profile
from bench.schema.results import Run
from bench.schema.roofline import Roofline
from bench.schema.settings import Thresholds
from bench.storage import results_file

from support.paths import RELEASED_DIRECTORY


def parametrize_directories(name, pattern):
    """Parametrize `name` with the directory of each path in RELEASED_DIRECTORY that matches `pattern`."""
    directories = sorted(path.parent for path in RELEASED_DIRECTORY.glob(pattern))
    return pytest.mark.parametrize(
        name, directories, ids=lambda path: str(path.relative_to(RELEASED_DIRECTORY))
    )


@parametrize_directories("run_directory", "*/run*/results.json")
def test_released_run_reproduces_its_table(run_directory, tmp_path):
    written = pd.read_csv(run_directory / "results.csv")
    (tmp_path / "now.csv").write_text(format_csv(bench.load(run_directory)))
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "now.csv")[written.columns], written)


@parametrize_directories("run_directory", "*/run*/results.json")
def test_released_run_round_trips(run_directory, tmp_path):
    results_file.write_run(results_file.read_run(run_directory), tmp_path / results_file.FILE_NAME)
    old, new = (
        json.loads((directory / results_file.FILE_NAME).read_text())
        for directory in (run_directory, tmp_path)
    )
    assert new[results_file.EXTENSION_KEY] == old[results_file.EXTENSION_KEY]
    for actual, expected in zip(new["benchmarks"], old["benchmarks"], strict=True):
        assert (actual["extra_info"], actual["stats"]["data"]) == (
            expected["extra_info"],
            expected["stats"]["data"],
        )


@parametrize_directories("run_directory", "*/run-baseline/results.json")
def test_released_baseline_is_compared_with_new_run(run_directory):
    baseline = results_file.read_run(run_directory)
    new_run = Run(baseline.results, baseline.machine, baseline.commit, baseline.settings)
    (finding,) = compare_runs([baseline], new_run, Thresholds(), "baseline").cases
    assert (finding.case_id, finding.change.ratio.value) == ("model.py:build-tinygrad-fused-cpu", 1)


@parametrize_directories("profile_directory", "*/run*/profile.json")
def test_released_profile_rebuilds_its_kernel_table(profile_directory, tmp_path):
    stored = json.loads((profile_directory / "profile.json").read_text())
    rooflines = {
        int(threads): msgspec.convert(data, Roofline) for threads, data in stored["rooflines"].items()
    }
    case, profile = decode_case(stored["case"]), msgspec.convert(stored["profile"], Profile)
    profile_files.write_profile_files(
        CaseProfile(case, stored["hardware"], stored["threads"], True, profile, rooflines), tmp_path
    )
    assert encode_case(case) == stored["case"]
    assert (tmp_path / "kernels.csv").read_text() == (profile_directory / "kernels.csv").read_text()
