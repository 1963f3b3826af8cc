"""Selecting the device in a process that has already imported tinygrad."""

import subprocess
import sys
from pathlib import Path

from minigpt.runtime import environment

from support.timeouts import SUBPROCESS_TIMEOUT_S


def test_load_sets_device_and_compiler_after_tinygrad_import(trained, user_env):
    program = """
import sys, tinygrad.device, minigpt
from tinygrad import helpers
tinygrad.device._Device.get_available_devices = None  # tinygrad must never look for one
helpers.getenv("CC", "clang"), helpers.db_connection()
print("".join(minigpt.generate(minigpt.load(sys.argv[1], device="cpu"), "the c", tokens=2, temperature=0)))
print(helpers.getenv("CC", "clang"), helpers.db_connection().execute("pragma database_list").fetchone()[2])
"""
    env = user_env | {"CC": "gcc", "CACHEDB": str(trained.folder.parent / "other.db")}
    printed = subprocess.check_output(
        [sys.executable, "-c", program, trained.folder], env=env, text=True, timeout=SUBPROCESS_TIMEOUT_S
    )
    expected = environment.build_tinygrad_environment("cpu", user_env)
    assert printed == f"at\n{expected['CC']} {Path(expected['CACHEDB']).resolve()}\n"
