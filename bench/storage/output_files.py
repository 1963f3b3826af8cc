"""Writes into an output directory without replacing a user's file or losing an earlier measurement.

A manifest in the directory maps each name that this program wrote to its content hash. The hash is null
where the content is unknown, as for a directory of logs; such an entry is moved, never replaced or deleted.
"""

import contextlib
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from bench.storage.output_directory import create_unique_directory
from minigpt.errors import UsageError
from minigpt.files import write_atomically

MANIFEST_NAME = "minigpt-bench-files.json"
REPORT_TITLE = "Mini-GPT benchmark report"
_REPORT_PLOTS = (
    *("fusion", "tuned", "schedules", "beam", "fp16", "bf16", "int8", "lora", "devices", "numpy", "peers"),
    *("accumulation", "env", "times", "history"),
    *("scaling-batch", "scaling-seq", "scaling-threads", "roofline-1", "roofline-2"),
)
REPORT_NAMES = ("report.md", "report.html", "results.csv", *(f"{plot}.png" for plot in _REPORT_PLOTS))
RUN_NAMES = ("results.json", "hosts", "logs", "base", "new", "comparison.md", *REPORT_NAMES)
PAIRED_NAMES = ("base", "new", "hosts", "comparison.md")
TUNING_NAMES = ("tuning.md", "tuning.json", "tuning.png")
PROFILE_NAMES = (
    *("profile.json", "kernels.csv", "fusion.csv", "sources.txt", "trace.json"),
    *("roofline.png", "layers.png", "memory.png"),
)

Manifest = dict[str, str | None]


def reserve_names(directory: Path, names: Collection[str], *, keep_earlier: bool = False) -> None:
    """Prepare `directory` for a command that writes `names`; those with no suffix are subdirectories.

    Earlier output under these names moves to `previous-DATE/`, unless `keep_earlier` is set.
    Raises UsageError, with nothing changed, if a name is taken by a file that this program did not write.
    """
    manifest = _read_manifest(directory)
    existing = _require_ownership(directory, names, manifest)
    if not keep_earlier:
        _archive_files(directory, existing)
        manifest = {name: content_hash for name, content_hash in manifest.items() if name not in names}
    _write_manifest(directory, manifest | {name: None for name in names if not Path(name).suffix})


def write_files(directory: Path, files: Mapping[str, bytes], supersedes: Collection[str] = ()) -> None:
    """Write `files`, and remove this program's own files among `supersedes`, which would be stale.

    Raises UsageError, with nothing changed, if a name is taken by a file that this program did not write.
    """
    directory.mkdir(parents=True, exist_ok=True)
    manifest = _read_manifest(directory)
    existing = _require_ownership(directory, files, manifest)
    stale = [name for name in supersedes if name not in files and _is_owned(directory, name, manifest)]
    _archive_files(directory, [name for name in (*existing, *stale) if manifest.get(name) is None])
    for name in stale:
        (directory / name).unlink(missing_ok=True)
        manifest.pop(name, None)
    # Listed before they are written, so that a crash leaves no file that looks like the user's.
    _write_manifest(directory, manifest | dict.fromkeys(files))
    for name, data in files.items():
        write_atomically(directory / name, data)
    _write_manifest(directory, manifest | {name: _hash_bytes(data) for name, data in files.items()})


def _require_ownership(directory: Path, names: Collection[str], manifest: Manifest) -> list[str]:
    """Return the `names` that exist in `directory`, all of which this program wrote."""
    existing = [name for name in names if os.path.lexists(directory / name)]
    if foreign := [name for name in existing if not _is_owned(directory, name, manifest)]:
        raise UsageError(
            f"cannot write to {directory}: it holds {', '.join(foreign)}, which minigpt-bench did not write "
            "or which changed since; move that away, or choose another --out"
        )
    return existing


def _is_owned(directory: Path, name: str, manifest: Manifest) -> bool:
    path = directory / name
    if name == "results.json":  # saved repeatedly during a run, so it is recognized by its content
        return _is_results_file(path)
    if name not in manifest or not path.exists():
        return False
    return manifest[name] in (None, _hash_bytes(_read_bytes(path)))


def _archive_files(directory: Path, names: Collection[str]) -> None:
    if names:
        archive = create_unique_directory(directory / time.strftime("previous-%Y%m%d-%H%M%S"))
        for name in names:
            (directory / name).rename(archive / name)
        print(f"Moved the earlier output to {archive}", file=sys.stderr)


def _read_manifest(directory: Path) -> Manifest:
    with contextlib.suppress(FileNotFoundError, ValueError):
        if isinstance(manifest := json.loads((directory / MANIFEST_NAME).read_bytes()), dict):
            return manifest
    return _infer_manifest(directory)


def _infer_manifest(directory: Path) -> Manifest:
    """Recognize output by its content, in a directory whose manifest is missing or damaged."""
    names: list[str] = []
    if _is_results_file(directory / "results.json"):
        names += ["logs", "results.csv"]
    if (report := _read_bytes(directory / "report.md")).startswith(f"# {REPORT_TITLE}\n".encode()):
        plots = re.findall(rb"^!\[.*\]\(([\w-]+\.png)\)$", report, re.MULTILINE)
        names += ["report.md", "report.html", "results.csv", *map(bytes.decode, plots)]
    if _read_bytes(directory / "comparison.md").startswith(b"## Benchmarks\n\n**"):
        names.append("comparison.md")
    if b'"rooflines": ' in _read_bytes(directory / "profile.json"):
        names += ["logs", *PROFILE_NAMES]
    if b'"search_s": ' in _read_bytes(directory / "tuning.json"):
        names += TUNING_NAMES
    names += [side for side in ("base", "new") if _is_results_file(directory / side / "results.json")]
    return {name: None for name in names if (directory / name).exists()}


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    write_atomically(directory / MANIFEST_NAME, json.dumps(manifest, indent=1, sort_keys=True).encode())


def _is_results_file(path: Path) -> bool:
    return b'"minigpt_bench":' in _read_bytes(path)


def _read_bytes(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
