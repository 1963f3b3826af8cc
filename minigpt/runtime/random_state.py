"""The private random state of a captured step."""

import numpy as np

from minigpt.runtime.transfer import upload, write


class RandomState:
    """Threefry's key and counter, on the device. Each replay advances the counter."""

    def __init__(self) -> None:
        self.key, self.counter = (upload(np.zeros(2, np.uint32)) for _ in range(2))

    def seed(self, rng: np.random.Generator) -> None:
        write(self.key, rng.integers(2**32, size=2, dtype=np.uint32))
        write(self.counter, np.zeros(2, np.uint32))
