"""Public paths: the form in which results name a user's files, with no absolute path in it."""

import re
from pathlib import Path

from minigpt.system import caching
from minigpt.system.path_registry import read_location, record_location

HUB_PREFIX = "hub:"
_EXTERNAL_DIRECTORY = re.compile(r"external-[0-9a-f]{8}")
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"`(\[=,])/(?:[^\s/'"`]+/)+[^\s/'"`]*""")


def to_public_path(path: str) -> str:
    """Return `path` relative to the working directory, or as `external-DIGEST/NAME` if it is outside it.

    DIGEST identifies the parent directory. A relative `path` is returned unchanged.
    """
    absolute = Path(path)
    if not absolute.is_absolute():
        return path
    parent = absolute.parent.resolve()
    if (parent / absolute.name).is_relative_to(Path.cwd()):
        return str((parent / absolute.name).relative_to(Path.cwd()))
    return f"external-{caching.compute_digest(str(parent))[:8]}/{absolute.name}"


def register_path(path: str) -> str:
    """Return the public form of `path`, and store in the cache directory what `resolve_path` needs."""
    public_path = to_public_path(path)
    if public_path != path and (key := _get_registry_key(public_path)) and not read_location(key):
        record_location(key, Path(path).parent.resolve())
    return public_path


def resolve_path(public_path: str) -> str:
    """Return the local path for `public_path`, which is unchanged if this machine never registered it."""
    if public_path.startswith(HUB_PREFIX):
        from minigpt.storage import pretrained  # imports NumPy

        return str(pretrained.locate_model(public_path.removeprefix(HUB_PREFIX)))
    if (key := _get_registry_key(public_path)) and (directory := read_location(key)):
        return str(directory / Path(public_path).name)
    return public_path


def is_library_path(path: Path) -> bool:
    """Return whether `path` is in an installed package, as opposed to code that the user edits."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def redact_paths(message: str) -> str:
    """Return `message` with each absolute path made relative to the working directory, or cut to its name."""
    relative = re.sub(rf"(?<![\w.]){re.escape(str(Path.cwd()))}/(?=\w)", "", message)
    return _ABSOLUTE_PATH.sub(lambda match: Path(match[0]).name, relative)


def _get_registry_key(public_path: str) -> str | None:
    directory = str(Path(public_path).parent)
    return f"paths/{directory}" if _EXTERNAL_DIRECTORY.fullmatch(directory) else None
