"""Selects the CPU and a private cache before any test imports tinygrad, and gives each test a timeout."""

import gc
import os
import signal
from pathlib import Path

import pytest

from bench.schema.case import Case, encode_case
from bench.worker import server
from minigpt.config import Config
from minigpt.errors import UsageError
from minigpt.runtime import environment
from minigpt.system import caching

from support.timeouts import TEST_TIMEOUT_S

TESTS_DIRECTORY = Path(__file__).parent
# Never the developer's cache, which holds their measurement lock and rooflines. It persists between
# sessions, for the compiled kernels, and each xdist worker has its own lock.
_cache_root = os.environ.get("MINIGPT_TEST_CACHE") or TESTS_DIRECTORY.parent / ".pytest_cache" / "minigpt"
os.environ[caching.CACHE_VARIABLE] = str(Path(_cache_root, os.environ.get("PYTEST_XDIST_WORKER", "gw0")))
environment.select("cpu")
os.environ["MINIGPT_ALLOW_BUSY"] = "1"  # no test depends on a time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs

from tinygrad.helpers import PARALLEL  # noqa: E402

from minigpt.tinygrad_adapter import kernel_cache  # noqa: E402

kernel_cache.install_cache()
PARALLEL.value = 0  # starting a pool of compilers costs more than the tests' small kernels do


def pytest_collection_modifyitems(items):
    """Not pytest-timeout's global setting, which would also interrupt `pytest --benchmark-compare`."""
    for item in items:
        if item.path.is_relative_to(TESTS_DIRECTORY) and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(TEST_TIMEOUT_S))


@pytest.fixture(scope="session")
def tiny_case():
    """The case that most tests vary, so that they share its compiled kernels."""
    return Case(config=Config(vocab=11, context=6, dim=8, heads=2, layers=1), batch=2, seq=6)


@pytest.fixture(scope="session")
def verify_case():
    """Sets a case up and verifies it as a worker does, but in this process. Gives the worker's reply."""

    def set_up(case):
        gc.freeze()  # or the worker's collections would walk all that the other tests have imported
        reply = server.handle_request(server.RequestHandler(), {"do": "set_up", "case": encode_case(case)})
        gc.unfreeze()
        return reply

    return set_up


@pytest.fixture(scope="session")
def user_env():
    """The environment of a user's shell: this one, less tinygrad's settings."""
    return {
        name: value for name, value in os.environ.items() if name not in environment.find_tinygrad_settings()
    }


@pytest.fixture(scope="session")
def shared_data():
    directory = TESTS_DIRECTORY.resolve().parents[1] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"{directory} is absent")
    return directory


@pytest.fixture(scope="session")
def hub_directory():
    """Return a function that downloads a model. It skips the test only if the download fails."""
    from minigpt.storage import pretrained

    def locate_model(model):
        try:
            return pretrained.locate_model(model)
        except UsageError as error:
            if "its download failed" not in str(error):
                raise
            pytest.skip(str(error))

    return locate_model


@pytest.fixture(scope="session")
def gpt2_directory(hub_directory):
    return hub_directory("openai-community/gpt2")
