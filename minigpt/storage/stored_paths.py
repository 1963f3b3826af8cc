"""The form in which a checkpoint names its text and its base model, with no absolute path."""

import os
from dataclasses import replace
from pathlib import Path

from minigpt.data.text import hash_text, read_text
from minigpt.errors import UsageError
from minigpt.recipe import Recipe
from minigpt.system import caching
from minigpt.system.path_registry import read_location, record_location


def remove_absolute_paths(recipe: Recipe, checkpoint_directory: Path) -> Recipe:
    """Return `recipe` as a checkpoint in `checkpoint_directory` stores it."""
    return replace(
        recipe,
        text=recipe.text and _get_relative_path(Path(recipe.text), checkpoint_directory),
        start_from=recipe.start_from and get_model_name(recipe.start_from),
    )


def get_model_name(model: str) -> str:
    """Return a hub id unchanged, and only the last component of a directory."""
    is_directory = model.startswith((os.sep, ".")) or Path(model).is_dir()
    return Path(model).resolve().name if is_directory else model


def record_text_location(text_file: str, text_sha256: str) -> None:
    """Keep the absolute path in the user's cache, so that a checkpoint that is moved still resumes."""
    record_location(_get_text_key(text_sha256), text_file)


def find_text(stored_path: str, encoding: str | None, text_sha256: str, checkpoint_directory: Path) -> str:
    """Return the absolute path of the text that a checkpoint names."""
    candidates = [checkpoint_directory / stored_path, Path(stored_path)]
    if location := read_location(_get_text_key(text_sha256)):
        candidates.append(location)
    files = list({file.resolve(): file.absolute() for file in candidates if file.exists()}.values())
    if not files:
        raise UsageError(
            f"cannot find {stored_path}, the text of {checkpoint_directory}; name it with --text"
        )
    if len(files) > 1:
        return str(next((file for file in files if _has_hash(file, encoding, text_sha256)), files[-1]))
    return str(files[0])


def _get_relative_path(file: Path, start_directory: Path) -> str:
    """Return only the name if the path would pass above the home directory, and so spell an absolute one."""
    file = file.parent.resolve() / file.name
    start_directory = start_directory.resolve()
    common_directory = Path(os.path.commonpath([file, start_directory]))
    home_directory = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111 (Path.home() can raise)
    if common_directory == Path(file.anchor) or common_directory in home_directory.parents:
        return file.name
    return os.path.relpath(file, start_directory)


def _get_text_key(text_sha256: str) -> str:
    return f"text-{caching.compute_digest(text_sha256)}.path"


def _has_hash(file: Path, encoding: str | None, text_sha256: str) -> bool:
    try:
        return file.is_file() and hash_text(read_text(file, encoding)) == text_sha256
    except UsageError:
        return False
