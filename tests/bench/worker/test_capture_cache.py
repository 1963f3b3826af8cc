"""A step that a worker loads from the cache is the step that it would have traced."""

import contextlib
import sqlite3
from dataclasses import replace

import pytest

from bench.runner.scheduling import Runner
from bench.runner.worker_process import build_worker_environment
from bench.schema.settings import TimeLimits


def describe_result(result):
    kernels = sorted(
        (kernel.layer, kernel.phase, kernel.name, kernel.flops) for kernel in result.profile.kernels
    )
    return result.status, result.fingerprint, result.rel_error, result.peak_mb, kernels


@pytest.mark.parametrize(("workload", "kernels"), [("decode", "fused"), ("train", "tuned")])
def test_cached_capture_gives_the_same_program_outputs_and_labels(workload, kernels, tiny_case, tmp_path):
    case = replace(tiny_case, workload=workload, kernels=kernels)

    def measure_case():
        runner = Runner(tmp_path, TimeLimits(budget_s=0))
        runner.measure_cases([case])
        return describe_result(*runner.results)

    def execute_query(query):
        path = build_worker_environment(case, 1)["CACHEDB"]
        with contextlib.closing(sqlite3.connect(path, autocommit=True)) as database:
            tables = database.execute("select name from sqlite_master where name like 'captures%'").fetchall()
            return [row for (table,) in tables for row in database.execute(query.format(table))]

    execute_query("delete from '{}'")
    traced = measure_case()
    rows = execute_query("select rowid, key from '{}'")
    assert rows
    assert measure_case() == traced
    assert execute_query("select rowid, key from '{}'") == rows  # a new capture would have replaced its row
