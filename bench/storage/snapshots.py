"""Content-addressed archives of source files, which baselines refer to."""

import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from minigpt.errors import UsageError
from minigpt.files import write_atomically

DIRECTORY_NAME = "sources"
_DIGEST_LENGTH = 24


def _compute_digest(files: dict[str, bytes]) -> str:
    hashes = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in files.items())
    return hashlib.sha256(repr(hashes).encode()).hexdigest()[:_DIGEST_LENGTH]


def write_snapshot(directory: Path, root: Path, files: Iterable[Path]) -> str:
    """Store `files`, which lie under `root`, in `directory`. Return the snapshot's digest."""
    contents = {file.relative_to(root).as_posix(): file.read_bytes() for file in sorted(files)}
    digest = _compute_digest(contents)
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in contents.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(directory / f"{digest}.zip", data.getvalue())
    return digest


def extract_snapshot(directory: Path, digest: str, destination: Path) -> list[str]:
    """Write a snapshot's files under `destination`, and return their relative paths."""
    file = directory / f"{digest}.zip"
    if not re.fullmatch(r"[0-9a-f]+", digest) or not file.is_file():
        raise UsageError(f"its source, {DIRECTORY_NAME}/{file.name}, is missing")
    try:
        with zipfile.ZipFile(file) as archive:
            contents = {name: archive.read(name) for name in archive.namelist()}
            if _compute_digest(contents) != digest:
                raise zipfile.BadZipFile("its content does not match its name")
            archive.extractall(destination)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"its source, {DIRECTORY_NAME}/{file.name}, is corrupt: {error}") from error
    return list(contents)
