"""The `tinygrad_benchmark` fixture, and the options that make pytest a gate. The work is in `session.py`.

pytest loads this module in every project that has the package installed, so it imports nothing heavy.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

SUITE = Path(__file__).parents[1] / "test_suite.py"
SESSION = "minigpt-bench"
FIXTURE = "tinygrad_benchmark"
_USER_ENVIRONMENT = dict(os.environ)  # before a conftest points tinygrad at a device
_ACTIVATING_OPTIONS = (
    "bench",
    *(f"benchmark_{name}" for name in ("compare", "compare_fail", "only", "save", "autosave", "json")),
)
# An empty string counts as given: an unset shell variable makes one.
_NOT_GIVEN: tuple[object, ...] = (None, False, [])


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("benchmark").addoption(
        "--bench",
        metavar="FLAGS",
        help='Flags of `minigpt-bench compare` that choose cases and limits: --bench="--workload matmul".',
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{FIXTURE}(threshold): the smallest change that counts, in percent")
    named = any(Path(argument.partition("::")[0]).resolve() == SUITE.resolve() for argument in config.args)
    is_requested = any(config.getoption(name, None) not in _NOT_GIVEN for name in _ACTIVATING_OPTIONS)
    if (named or is_requested) and not config.pluginmanager.has_plugin(SESSION):
        from bench.pytest_plugin.session import Session

        config.pluginmanager.register(Session(config, _USER_ENVIRONMENT), SESSION)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    unasked = collection_path.resolve() == SUITE.resolve() and not config.pluginmanager.has_plugin(SESSION)
    return unasked or None


@pytest.fixture
def tinygrad_benchmark(request: pytest.FixtureRequest, benchmark: Any) -> Callable[[Callable[[], Any]], Any]:
    """Benchmark a step, a function of no arguments, and return what one call of it returns.

    With `--benchmark-compare` or `--benchmark-autosave`, workers repeat the test up to this call and time it.
    """
    session: Any = request.config.pluginmanager.get_plugin(SESSION)
    benchmark._mode = FIXTURE  # or pytest-benchmark warns of an unused fixture when nothing is timed
    steps: list[object] = []

    def run_benchmark(step: Callable[[], Any]) -> Any:
        if steps:
            pytest.fail(
                f"a test can call {FIXTURE} once; parametrize it to benchmark more steps", pytrace=False
            )
        steps.append(step)
        if session:
            session.report_outcome(request.node, benchmark, step)
        return step()

    return run_benchmark
