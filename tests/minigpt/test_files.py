"""Atomic writes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from minigpt.files import write_atomically

from support.timeouts import SUBPROCESS_TIMEOUT_S


def test_two_threads_may_write_one_file(tmp_path, monkeypatch):
    barrier = threading.Barrier(2, timeout=SUBPROCESS_TIMEOUT_S)
    monkeypatch.setattr(os, "fsync", lambda descriptor: barrier.wait())  # both write before either renames
    contents = [b"first", b"second and longer"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_atomically, [tmp_path / "file"] * 2, contents))
    assert (tmp_path / "file").read_bytes() in contents
    assert [file.name for file in tmp_path.iterdir()] == ["file"]
