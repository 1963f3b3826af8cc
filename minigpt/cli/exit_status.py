"""Maps both commands' errors to a one-line message and an exit status."""

import os
import signal
import sys
import threading

import typer

from minigpt.errors import Diverged, UsageError
from minigpt.system import caching

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130
_REDELIVERY_DELAY_S = 0.05


def run_app(app: typer.Typer, name: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also saves completed work
    sys.unraisablehook = _redeliver_interrupt
    try:
        status = typer.main.get_command(app).main(sys.argv[1:] or ["--help"], name, standalone_mode=False)
    except typer.Abort:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if not (line := format_user_error(error)):
            raise
        print(f"{name}: error: {line}", file=sys.stderr)
        sys.exit(FAILED if isinstance(error, Diverged) else BAD_USAGE)
    sys.exit(status)


def _redeliver_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Signal again if a KeyboardInterrupt was raised in a `__del__` method, where Python discards it."""
    if unraisable.exc_type is KeyboardInterrupt:
        # The delay lets this hook return first, since its own exceptions are discarded too.
        threading.Timer(_REDELIVERY_DELAY_S, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        sys.__unraisablehook__(unraisable)


def format_user_error(error: Exception) -> str:
    """Return a one-line message for an error that the user can fix, or "" for a bug."""
    if cache_error := caching.describe_cache_error(error):
        message = cache_error
    elif hasattr(error, "format_message"):  # typer's
        message = error.format_message()
    elif isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    elif isinstance(error, UsageError | Diverged | OSError):
        message = str(error)
    else:
        return ""
    return " ".join("; ".join([message, *getattr(error, "__notes__", [])]).split())
