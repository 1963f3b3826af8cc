"""The benchmarks as pytest sees them. Workers do the timing; pytest-benchmark is handed their samples."""

from typing import Any

import pytest

from bench.pytest_plugin import SESSION
from bench.schema.case import Case


def test_case(case: Case, benchmark: Any, request: pytest.FixtureRequest) -> None:
    session: Any = request.config.pluginmanager.get_plugin(SESSION)
    session.report_outcome(request.node, benchmark)
