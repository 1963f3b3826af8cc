"""A case's model, text and target files: their public paths, local paths and content hashes."""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bench.schema.case import Case
from bench.storage import paths
from minigpt.errors import UsageError
from minigpt.system import caching


def publish_cases(cases: Iterable[Case]) -> list[Case]:
    """Return `cases` as results store them: with public paths, and the files' current hashes."""
    register_path = functools.cache(paths.register_path)
    hash_model = functools.cache(_hash_model)
    hash_text = functools.cache(lambda text: hash_file(Path(paths.resolve_path(text))))
    return [
        replace(
            case,
            model=register_path(case.model),
            text=register_path(case.text),
            target=register_path(case.target),
            schedules=register_path(case.schedules),
            model_hash=case.model and hash_model(case.model),
            text_hash=case.text and hash_text(case.text),
        )
        for case in cases
    ]


def resolve_case(case: Case) -> Case:
    """Return `case` as a worker takes it: with local paths, and no hashes, which older commits reject."""
    return replace(
        case,
        model=case.model and str(Path(paths.resolve_path(case.model)).absolute()),
        text=case.text and str(Path(paths.resolve_path(case.text)).absolute()),
        schedules=case.schedules and str(Path(paths.resolve_path(case.schedules)).absolute()),
        target=paths.resolve_path(case.target),
        model_hash="",
        text_hash="",
    )


def get_public_id(case: Case) -> str:
    """Return the id that `case` has in a new run. Format 1 stored an absolute `target` as it was given."""
    return replace(case, target=paths.to_public_path(case.target)).id


def find_changed_file(old: Case, new: Case) -> str | None:
    """Return the path of `new`'s model or text if its hash differs from `old`'s. Format 1 has no hashes."""
    for path, old_hash, new_hash in (
        (new.model, old.model_hash, new.model_hash),
        (new.text, old.text_hash, new.text_hash),
    ):
        if old_hash and new_hash and old_hash != new_hash:
            return path
    return None


def hash_file(path: Path) -> str:
    """Return the first 16 hexadecimal digits of the file's SHA-256."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _hash_model(public_path: str) -> str:
    from minigpt.storage import (
        checkpoint,
        model_files,  # they import NumPy
    )

    directory = Path(paths.resolve_path(public_path))
    if checkpoint.has_checkpoint(directory):
        return hash_file(checkpoint.Checkpoint(directory).file)
    return caching.compute_digest(*map(hash_file, model_files.list_model_files(directory)))
