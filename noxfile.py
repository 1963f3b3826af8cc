"""Sessions run in the environment that nox itself is installed in, so the same commands work without it."""

import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "typecheck", "tests"]


def _run_module(session: nox.Session, *arguments: str) -> None:
    session.run(sys.executable, "-m", *arguments)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the quick suite and report; show the change since the last baseline, and save a new one."""
    _run_module(session, "bench", "compare", "--baseline", "--save", *session.posargs)


@nox.session
def report(session: nox.Session) -> None:
    """Write the report of the given runs, or of the latest one."""
    runs = sorted(Path("runs").glob("*/results.json"), key=lambda file: file.stat().st_mtime)
    if not (runs or session.posargs):
        session.error("there is no run under runs/; make one with `nox -s bench`")
    _run_module(session, "bench", "report", *(session.posargs or [str(runs[-1].parent)]))


@nox.session
def figures(session: nox.Session) -> None:
    """Rewrite the docs' tables of figures from `reports/`."""
    session.run(sys.executable, "docs/generate_figures.py")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, and no benchmark."""
    _run_module(session, "pytest", "--numprocesses=auto", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the import contracts."""
    _run_module(session, "ruff", "check", ".")
    _run_module(session, "ruff", "format", "--check", ".")
    session.run(str(Path(sys.executable).with_name("lint-imports")), "--no-cache")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the source's types."""
    _run_module(session, "mypy")
