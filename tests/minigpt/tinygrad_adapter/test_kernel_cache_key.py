"""Kernel caches are keyed by the content of the tinygrad that a process imports."""

import os
import shutil
import subprocess
import sys

import pytest

from minigpt.runtime import environment
from minigpt.system import caching

SELECT_DEVICE = "from minigpt.runtime import environment; environment.select('cpu')\n"
PRINT_CACHE_PATH = """
from minigpt.tinygrad_adapter import kernel_cache
kernel_cache.install_cache()
from tinygrad import helpers
print(helpers.db_connection().execute("pragma database_list").fetchone()[2])
"""


@pytest.mark.parametrize(
    "script", [SELECT_DEVICE + PRINT_CACHE_PATH, PRINT_CACHE_PATH], ids=["command", "worker"]
)
def test_editing_tinygrad_checkout_changes_kernel_cache(script, tmp_path, user_env):
    """A worker inherits the variables of a parent that imports the installed tinygrad."""
    checkout = tmp_path / "checkout"
    shutil.copytree(caching.find_package_directory("tinygrad"), checkout / "tinygrad")
    env = user_env | environment.build_tinygrad_environment("cpu", user_env)
    env["PYTHONPATH"] = os.pathsep.join([str(checkout), *sys.path])

    def get_cache_path():
        return subprocess.check_output(
            [sys.executable, "-c", script], env=env, text=True, timeout=120
        ).strip()

    original_path = get_cache_path()
    assert original_path == os.path.realpath(env["CACHEDB"])
    with (checkout / "tinygrad/codegen/opt/heuristic.py").open("a") as file:
        file.write("\ndef hand_coded_optimizations(k): return k\n")
    assert get_cache_path() != original_path
