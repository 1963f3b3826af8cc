"""The model that `python -m bench.gate.trials` copies into a repository of its own, and edits.

Its step is equal matmuls in 10 layers. All but one in each layer are by the identity, so no edit of the
settings changes its output. The batch sets what bounds it.
"""

from collections.abc import Callable

import numpy as np
from tinygrad import Tensor

from minigpt.scopes import scope

DIM_FOR_BATCH = {1: 16, 64: 128, 16384: 4}  # bound by Python's dispatch, by arithmetic, by reading
MATMULS_PER_LAYER = 5
EXTRA_MATMULS: dict[tuple[int, int], int] = {}  # by batch and layer
ROTATION_INDEX = 0


def chain(batch: int) -> Callable[[], Tensor]:
    rng, dim = np.random.default_rng(0), DIM_FOR_BATCH[batch]
    start = Tensor(rng.standard_normal((batch, dim), np.float32)).realize()
    rotation = Tensor(np.linalg.qr(rng.standard_normal((dim, dim)))[0].astype(np.float32)).realize()
    identity = Tensor(np.eye(dim, dtype=np.float32)).realize()

    def step() -> Tensor:
        x = start
        for layer in range(10):
            with scope(f"layer{layer}"):
                for index in range(MATMULS_PER_LAYER + EXTRA_MATMULS.get((batch, layer), 0)):
                    x = x.contiguous() @ (rotation if index == ROTATION_INDEX else identity)
        return x

    return step
