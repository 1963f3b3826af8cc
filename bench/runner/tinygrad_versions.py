"""Provides other versions of tinygrad for one side of a comparison."""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.storage.paths import is_library_path
from minigpt.errors import UsageError
from minigpt.system import caching

_VERSION = r"\d+(?:\.\d+)+(?:(?:a|b|rc|\.post)\d+)?"
_PIN = re.compile(
    rf"""^[^#\n]*?(?<![\w-])tinygrad(?:\[[^]]*])?(?:\s*==\s*|"\s+version\s*=\s*")({_VERSION})(?![.\w*])""",
    re.MULTILINE,
)
_PIN_FILES = ("uv.lock", "poetry.lock", "requirements.txt", "pyproject.toml", "setup.py", "setup.cfg")


def find_pin(project: Path) -> str | None:
    """Return the exact version of tinygrad that a project's lock file or requirements name."""
    files = (project / name for name in _PIN_FILES if (project / name).is_file())
    matches = (_PIN.search(file.read_text(errors="replace")) for file in files)
    return next((match[1] for match in matches if match), None)


def locate_tinygrad(specification: str) -> tuple[Path, ...]:
    """Return the import paths for a released version, or for a checkout or its package's directory."""
    directory = Path(specification).expanduser().resolve()
    for parent in (directory, directory.parent):
        if specification and directory.is_dir() and (parent / "tinygrad" / "tensor.py").is_file():
            return (parent,)
    if not re.fullmatch(_VERSION, specification):
        raise UsageError(f"{specification!r} is neither a version of tinygrad nor a directory that holds it")
    return locate_release(specification)


def locate_release(version: str) -> tuple[Path, ...]:
    """Return the import paths for a release: none if it is installed, or else a copy in the cache."""
    is_installed = is_library_path(caching.find_package_directory("tinygrad"))
    if is_installed and version == importlib.metadata.version("tinygrad"):
        return ()
    directory = caching.get_cache_directory() / f"tinygrad-{version}"
    if not directory.is_dir():
        print(f"Downloading tinygrad {version}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary:
            partial = Path(temporary, "partial")
            options = "--quiet", "--no-deps", "--only-binary=:all:", "--target", str(partial)
            command = [sys.executable, "-m", "pip", "install", *options, f"tinygrad=={version}"]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise UsageError(
                    f"pip cannot install tinygrad {version}: {done.stderr.strip().splitlines()[-1]}"
                )
            partial.rename(directory)
    return (directory,)


def read_version(package: Path) -> str:
    """Return the version of the tinygrad in the directory `package`."""
    distributions = importlib.metadata.distributions(name="tinygrad", path=[str(package.parent)])
    return next((distribution.version for distribution in distributions), "a local copy")
