"""The files of a model in the Hugging Face layout, on disk or on the hub."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from minigpt.errors import UsageError
from minigpt.files import RUNS_DIRECTORY, read_prefix
from minigpt.progress import log
from minigpt.storage import checkpoint, tensor_files

FILES = CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
SHARD_INDEX, BPE_FILES = "model.safetensors.index.json", ("vocab.json", "merges.txt")
_ALTERNATIVE_PATTERNS = {WEIGHTS: (SHARD_INDEX, "model-*-of-*.safetensors"), TOKENIZER: BPE_FILES}
GPT2_HUB_ID = "openai-community/gpt2"
_MISSING_FILE_HINTS = {
    WEIGHTS: "; a pickle file, such as pytorch_model.bin, can run code and is not read: convert it with "
    "transformers' save_pretrained, which writes safetensors",
    TOKENIZER: "; write it with the save_pretrained of transformers' tokenizer",
}


def resolve_file(directory: Path, name: str) -> list[Path]:
    """Return the files that stand for `name`, one of FILES: itself, shards, or a vocabulary and merges."""
    if not (directory / name).is_file():
        if name == TOKENIZER and (directory / BPE_FILES[0]).is_file():
            return [directory / file for file in BPE_FILES]
        if name == WEIGHTS and (index := directory / SHARD_INDEX).is_file():
            shards = tensor_files.read_json_object(index).get("weight_map")
            if not (isinstance(shards, dict) and shards and all(map(_is_file_name, shards.values()))):
                raise UsageError(f"{index} has no weight_map of file names")
            return [directory / shard for shard in sorted(set(shards.values()))]
    return [directory / name]


def list_model_files(directory: Path, names: Sequence[str] = FILES) -> list[Path]:
    return [file for name in names for file in resolve_file(directory, name)]


def require_files(directory: Path, names: Sequence[str], model: str | Path) -> Path:
    for file in list_model_files(directory, names):
        if not file.is_file():
            hint = _MISSING_FILE_HINTS.get(file.name, "")
            raise UsageError(f"{model} has no {checkpoint.INDEX}, and lacks {file.name}{hint}")
        if read_prefix(file).startswith(b"version https://git-lfs"):
            raise UsageError(f"{file} is a Git LFS pointer; run `git lfs pull` in {directory}")
    return directory


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name


def is_local_path(model: str | Path) -> bool:
    """Return True if `model` must not go to the hub, whose ids are NAME or OWNER/NAME."""
    if isinstance(model, Path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        return True
    first_component = model.partition("/")[0]
    return first_component == RUNS_DIRECTORY.name or os.path.lexists(first_component)


def download_snapshot(model: str, files: Sequence[str]) -> Path:
    from huggingface_hub import constants, snapshot_download  # slow to import
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

    model = GPT2_HUB_ID if model == "gpt2" else model
    patterns = [pattern for name in files for pattern in (name, *_ALTERNATIVE_PATTERNS.get(name, ()))]
    try:
        with contextlib.suppress(LocalEntryNotFoundError):
            cached = Path(snapshot_download(model, allow_patterns=[], local_files_only=True))
            if all(map(Path.is_file, list_model_files(cached, files))):
                return cached
        if not constants.HF_HUB_OFFLINE:
            # At this level it reaches standard error in programs that configure no logging.
            log.warning(f"downloading {model} ({', '.join(files)}) from {constants.ENDPOINT}")
        return Path(snapshot_download(model, allow_patterns=patterns))
    except HFValidationError as error:
        raise UsageError(f"{model} is neither a directory nor a hub id") from error
    except Exception as error:  # the hub's errors, and its HTTP client's, share no base
        raise UsageError(
            f"{model} is not a directory, and its download failed: {_describe_hub_error(error)}"
        ) from error


def _describe_hub_error(error: Exception) -> str:
    """Return the cause. For three errors, the library's message is only a status code or API advice."""
    from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return "it is gated; ask for access on its page, then run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return "there is no such model, or it is private"
    if isinstance(error.__cause__, OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None  # the connection error
    return str(cause or error).strip().partition("\n")[0]
