"""Converts records to JSON-compatible values, under their stored names."""

from typing import Any

import msgspec


def encode_record(record: object) -> Any:
    """Return `record` as built-in containers and scalars. NumPy scalars become Python numbers."""
    return msgspec.to_builtins(record, enc_hook=lambda scalar: scalar.item())
