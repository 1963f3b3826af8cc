"""Replaces tinygrad's global random state."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from tinygrad import Device, Tensor


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators of tinygrad, `random` and NumPy on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with mock.patch.multiple(Tensor, _seed=Tensor._seed, _device_seeds={}, _device_rng_counters={}):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def use_random_state(key: Tensor, counter: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Random tensors that are created in this context use Threefry's `key` and `counter`."""
    return mock.patch.multiple(
        Tensor, _device_seeds={Device.DEFAULT: key}, _device_rng_counters={Device.DEFAULT: counter}
    )
