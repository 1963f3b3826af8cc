"""Reading a user's text file."""

import os
import tracemalloc

import pytest

from minigpt.data import text
from minigpt.errors import UsageError

from support.text_samples import SAMPLE


def test_legacy_code_page_requires_encoding(tmp_path):
    (file := tmp_path / "old").write_bytes("café “au” lait".encode("cp1252"))
    with pytest.raises(UsageError, match=r"legacy code page.*--encoding"):
        text.read_text(file)
    assert text.read_text(file, "cp1252") == "café “au” lait"
    with pytest.raises(UsageError, match="unknown encoding"):
        text.read_text(file, "klingon")


def test_oversized_file_is_rejected_without_reading(tmp_path):
    with (file := tmp_path / "sparse").open("wb") as opened:
        opened.truncate(text.MAX_FILE_BYTES + 1)
    tracemalloc.start()
    with pytest.raises(UsageError, match="limit of 1 GiB"):
        text.read_text(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_pipe_is_read_completely():
    read_end, write_end = os.pipe()
    os.write(write_end, SAMPLE.encode("utf-16"))
    os.close(write_end)
    assert text.read_text(f"/dev/fd/{read_end}") == SAMPLE
    os.close(read_end)
