"""Names for the parts of a model, by which a profile names its kernels."""

import contextlib
from collections.abc import Iterator

_open: list[str] = []


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Name the tensor operations made inside. Scopes nest, and never change which kernels run."""
    _open.append(name)
    try:
        yield
    finally:
        _open.pop()


def get_current_scope() -> str:
    return ".".join(_open)
