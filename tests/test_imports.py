"""Which parts may import which."""

import ast
import subprocess
import sys
from inspect import ismodule

import pytest
import tinygrad

from support.paths import PROJECT_ROOT
from support.timeouts import SUBPROCESS_TIMEOUT_S

HEAVY = {"tinygrad", "numpy", "pandas", "scipy", "matplotlib", "torch", "jax"}


def find_imported_names(*directories, skip=None):
    """Return the names of all import statements, including nested ones, outside the package `skip`."""
    names = set()
    files = [file for directory in directories for file in (PROJECT_ROOT / directory).rglob("*.py")]
    for file in (file for file in files if file.parent.name != skip):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert names
    return names


def find_loaded_packages(arguments, env):
    """Return the packages that the command's own process imports, excluding its workers."""
    command = [sys.executable, "-X", "importtime", "-m", *arguments]
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=SUBPROCESS_TIMEOUT_S)
    assert process.returncode == 0, process.stderr[-2000:]
    lines = (line for line in process.stderr.splitlines() if line.startswith("import time:"))
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_minigpt_never_imports_bench():
    assert not [name for name in find_imported_names("minigpt") if name.split(".")[0] == "bench"]


@pytest.mark.parametrize(
    ("lower", "higher"),
    [
        ("minigpt/runtime", ["minigpt.kernels", "minigpt.model"]),
        ("minigpt/kernels/cpu", ["minigpt.kernels.gpu"]),
        ("minigpt/kernels/gpu", ["minigpt.kernels.cpu"]),
    ],
)
def test_packages_import_one_way(lower, higher):
    assert not [name for name in find_imported_names(lower) if name.startswith(tuple(higher))]


def test_only_the_adapter_imports_internal_tinygrad_names():
    """import-linter cannot tell apart the submodules of an external package."""
    names = [
        name
        for name in find_imported_names("bench", "minigpt", skip="tinygrad_adapter")
        if name.startswith("tinygrad.")
    ]
    top_level_names = {f"tinygrad.{name}" for name, value in vars(tinygrad).items() if not ismodule(value)}
    assert {name for name in names if not name.startswith("tinygrad.nn.")} <= top_level_names


def test_the_reference_takes_none_of_the_models_arithmetic():
    project_names = {
        name for name in find_imported_names("minigpt/reference") if name.startswith(("minigpt", "tinygrad"))
    }
    modules = {name.rpartition(".")[0] for name in project_names} - {"minigpt.reference.forward"}
    assert modules == {"minigpt.config", "minigpt.weights"}


@pytest.mark.parametrize("arguments", ["bench --help", "bench run --help", "minigpt --help"])
def test_help_imports_nothing_heavy(arguments, user_env):
    loaded = find_loaded_packages(arguments.split(), user_env)
    assert "typer" in loaded
    assert not loaded & HEAVY


def test_the_parent_of_a_run_imports_no_engine(user_env, tmp_path):
    flags = ["--workload", "matmul", "--dim", "8", "--device", "cpu", "--budget", "0", "--out", tmp_path]
    loaded = find_loaded_packages(["bench", "run", *flags], user_env)
    assert "pandas" in loaded  # it got as far as the report
    assert not loaded & {"tinygrad", "torch", "jax"}
