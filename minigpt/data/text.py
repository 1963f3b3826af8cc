"""Reading a user's text file."""

import codecs
import hashlib
import io
from pathlib import Path

from minigpt.errors import UsageError

MAX_FILE_BYTES = 2**30


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """Read a file and normalize newlines. The default encoding is UTF-8, or UTF-16 after its BOM."""
    path = Path(path)
    try:
        data = _read_bytes(path)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(io.BytesIO(data), encoding or ("utf-16" if is_utf16 else "utf-8")).read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise UsageError(str(error)) from error
    except UnicodeError as error:
        raise UsageError(
            f"{path} is in another encoding, such as a legacy code page ({error}); name it with --encoding"
        ) from error
    if "\0" in text:
        raise UsageError(
            f"{path} holds NUL bytes: it is not text, or its encoding needs naming with --encoding"
        )
    if not (text := text.removeprefix("\ufeff")):
        raise UsageError(f"{path} is empty")
    return text


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _read_bytes(path: Path) -> bytes:
    """A pipe reports no size and can be read only once."""
    if path.stat().st_size <= MAX_FILE_BYTES:
        with path.open("rb") as file:
            if len(data := file.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
                return data
    raise UsageError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB")
