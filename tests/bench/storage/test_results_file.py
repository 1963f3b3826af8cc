import csv
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from msgspec import structs

from bench.analysis.estimates import estimate_time
from bench.runner import machine_info
from bench.schema.results import FORMAT_VERSION, Result
from bench.storage import results_file
from bench.storage.output_directory import create_output_directory
from minigpt.errors import UsageError

from support.gate_fakes import (
    LAYERNORM_CASE,
    MATMUL_CASE,
    MLP_CASE,
    make_kernel,
    make_profile,
    make_result,
    make_run,
)
from support.timeouts import SUBPROCESS_TIMEOUT_S


@pytest.fixture
def stored(tmp_path):
    run = make_run(
        Result(MLP_CASE, "wrong", "off by 1"),
        make_result(
            replace(MATMUL_CASE, env=(("NOOPT", "1"),)),
            10,
            11,
            profile=make_profile(make_kernel("h.0", "a", 9)),
        ),
        make_result(LAYERNORM_CASE, 2),
    )
    results_file.write_run(run, tmp_path / results_file.FILE_NAME)
    return run, tmp_path / results_file.FILE_NAME


def test_run_reads_back_as_written(stored):
    run, file = stored
    assert results_file.read_run(file) == results_file.read_run(file.parent) == run


def test_pytest_benchmarks_own_command_reads_it(stored, tmp_path):
    command = [sys.executable, "-m", "pytest_benchmark", "compare", str(stored[1]), "--csv=table.csv"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=SUBPROCESS_TIMEOUT_S)
    with (tmp_path / "table.csv").open() as table:
        medians = {row["name"]: float(row["median"]) for row in csv.DictReader(table)}
    assert medians == {results_file.get_node_id(r.case): r.samples[0] for r in stored[0].results[1:]}


def get_first_benchmark(data):
    return data["benchmarks"][0]


@pytest.mark.parametrize(
    ("corruption", "expected_message"),
    [
        (lambda data: data.pop(results_file.EXTENSION_KEY), "not written by minigpt-bench"),
        (lambda data: data[results_file.EXTENSION_KEY].update(format=FORMAT_VERSION + 1), "newer"),
        (lambda data: data.update(machine_info=None), "corrupt"),
        (lambda data: data.update(datetime="today"), "corrupt"),
        (lambda data: data["benchmarks"].pop(), "corrupt"),
        (lambda data: get_first_benchmark(data)["stats"].pop("data"), "corrupt"),
        (lambda data: get_first_benchmark(data)["stats"]["data"].append(float("nan")), "corrupt"),
        (lambda data: get_first_benchmark(data)["stats"]["data"].append(0), "corrupt"),
        (lambda data: get_first_benchmark(data)["extra_info"].update(status="fine"), "corrupt"),
        (lambda data: get_first_benchmark(data)["extra_info"].update(reruns=[[1.0]]), "corrupt"),
        (lambda data: get_first_benchmark(data)["extra_info"].update(probes=[{"python": "fast"}]), "corrupt"),
        (lambda data: get_first_benchmark(data)["extra_info"]["profile"].update(programs={}), "corrupt"),
    ],
)
def test_bad_file_is_named_and_refused(stored, corruption, expected_message):
    file = stored[1]
    data = json.loads(file.read_text())
    corruption(data)
    file.write_text(json.dumps(data))
    with pytest.raises(UsageError, match=expected_message) as refusal:
        results_file.read_run(file)
    assert str(file) in str(refusal.value)


@pytest.mark.parametrize("content", [b"", b'{"benchmarks": [', b"\xff\xfe\x00", b"[" * 100_000], ids=range(4))
def test_file_that_is_not_json_is_refused(tmp_path, content):
    (tmp_path / results_file.FILE_NAME).write_bytes(content)
    with pytest.raises(UsageError, match="corrupt"):
        results_file.read_run(tmp_path)


def test_earlier_run_is_moved_aside(stored):
    run, file = stored
    store = results_file.IncrementalWriter(later := structs.replace(run, results=[]), file.parent)
    for result in run.results[:2]:
        later.results.append(result)
        store.write_results()
    (kept,) = set(file.parent.iterdir()) - {file}
    assert (results_file.read_run(kept), results_file.read_run(file)) == (run, later)
    assert json.loads(file.read_bytes()) == json.loads(json.dumps(results_file.encode_run(later)))


def test_saving_after_each_case_encodes_each_once(stored, monkeypatch):
    run, file = stored
    monkeypatch.setattr(
        results_file, "encode_benchmark", encode := mock.Mock(wraps=results_file.encode_benchmark)
    )
    store = results_file.IncrementalWriter(growing := structs.replace(run, results=[]), file.parent)
    for result in run.results:
        growing.results.append(result)
        store.write_results()
    assert encode.call_count == len(run.timed) > 0


def test_fingerprint_follows_the_hardware_and_not_the_label(monkeypatch):
    here = machine_info.describe_machine()["fingerprint"]
    assert machine_info.describe_machine("another name")["fingerprint"] == here
    monkeypatch.setattr(machine_info.hardware, "count_usable_cores", lambda: 999)
    assert machine_info.describe_machine()["fingerprint"] != here


def test_output_directories_are_unique_and_must_be_writable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({create_output_directory(None) for _ in range(3)}) == 3
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot write"):
        create_output_directory(tmp_path / "file" / "run")


def test_time_of_several_processes_is_the_median_ones():
    assert estimate_time(make_result(MATMUL_CASE, 20, 10, 11)).value == pytest.approx(0.011)


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[3].glob("reports/*/*/results.json")))
def test_every_published_run_still_opens_whole(file):
    stored, run = json.loads(file.read_bytes()), results_file.read_run(file)
    samples = [result.samples for result in run.results if result.status == "ok"]
    assert samples == [benchmark["stats"]["data"] for benchmark in stored["benchmarks"]]
