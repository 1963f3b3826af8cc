"""The loss at each position of a batch, replayed."""

import numpy as np
from tinygrad import Tensor

from minigpt.model import GPT
from minigpt.runtime.transfer import read, upload, write
from minigpt.tinygrad_adapter.jit import CapturedStep


class Scorer:
    """It shares the model's weight buffers, so it sees each training update."""

    def __init__(self, model: GPT, batch: int, seq: int) -> None:
        self.model, self.batch, self.seq = model, batch, seq
        self._ids, self._targets = (upload(np.zeros((batch, seq), np.int32)) for _ in range(2))
        self._replay = CapturedStep(self._trace_losses, model.ops.create_tracing_context)

    def __call__(self, ids: np.ndarray, targets: np.ndarray) -> np.ndarray:
        write(self._ids, ids)
        write(self._targets, targets)
        return read(self._replay())

    def _trace_losses(self) -> Tensor:
        return self.model.ops.token_losses(self.model(self._ids), self._targets).contiguous()
