"""Generating a token at a time, with a static KV cache."""

import numpy as np
from tinygrad import Tensor, UOp

from minigpt.kernels.stock import Position
from minigpt.model import GPT
from minigpt.runtime.transfer import HostBuffer, read, upload, write
from minigpt.scopes import scope
from minigpt.tinygrad_adapter.jit import CapturedStep

_MAX_CHUNK_LENGTH = 64
_MAX_SINGLE_STEPS = 16  # up to this length, single steps take less time than tracing the chunked prefill


class Decoder:
    """Each step consumes the last token and selects the next one, entirely on the device."""

    def __init__(self, model: GPT, batch: int, length: int) -> None:
        self.model, self.length, self.position = model, length, 0
        self.cache = model.allocate_cache(batch, length)
        self._last_ids = upload(np.zeros((batch, 1), np.int32))
        self._generated_ids = upload(np.zeros((batch, length), np.int32))
        self._device_position = upload(np.zeros(1, np.int32))
        self._position_variable = UOp.variable("position", 0, length - 1)
        self.replay = CapturedStep(self._trace_step, model.ops.create_tracing_context)
        self._token = HostBuffer(self._last_ids)
        self._logits: HostBuffer | None = None
        self._chunk = upload(np.zeros((batch, min(_MAX_CHUNK_LENGTH, max(1, length // 2))), np.int32))
        self._chunk_replay = CapturedStep(self._trace_chunk, model.ops.create_tracing_context)

    def set_position(self, position: int) -> None:
        """Set the next step's position. The cache must contain all earlier positions."""
        self.position = position
        write(self._device_position, np.array([position]))

    def set_tokens(self, tokens: np.ndarray) -> None:
        """Replace the selected tokens with `tokens`, one per row, as the next step's input."""
        write(self._last_ids, tokens.reshape(-1, 1))

    def step(self) -> Tensor:
        """Return the logits (batch, 1, vocab), which the next step overwrites."""
        if self.position >= self.length:
            raise IndexError(f"the cache is full at {self.length} positions")
        on_device = self.model.ops.position_on_device
        logits = self.replay() if on_device else self.replay(self._position_variable.bind(self.position))
        self.position += 1
        return logits

    def logits_after(self, token: int) -> np.ndarray:
        """Run one step on `token`, for a batch of one. The next call overwrites the logits."""
        self._token.values[0, 0] = token
        self._token.copy_to_device()
        logits = self.step()
        if self._logits is None or not self.replay.is_captured:
            self._logits = HostBuffer(logits)
        self._logits.copy_from_device()
        return self._logits.values[0, 0]

    def fill(self, tokens: np.ndarray) -> None:
        """Reset the cache and prefill it with `tokens` (batch, count). All counts use the same kernels."""
        token_count, chunk_length = tokens.shape[1], int(self._chunk.shape[1])
        if token_count <= _MAX_SINGLE_STEPS:
            self.set_position(0)
            for column in tokens.T:
                self.set_tokens(column)
                self.step()
            return
        # The padding's cache entries are never read: each step overwrites its own position first.
        padded = np.zeros((len(tokens), self.length), np.int32)
        padded[:, :token_count] = tokens
        for offset in range(0, token_count, chunk_length):
            self.set_position(start := min(offset, self.length - chunk_length))
            write(self._chunk, padded[:, start : start + chunk_length])
            if self.model.ops.position_on_device:
                self._chunk_replay()
            else:
                self._chunk_replay(UOp.variable("start", 0, self.length - chunk_length).bind(start))
        self.set_position(token_count)

    def prepare_fill(self, token_count: int) -> None:
        """Capture the kernels for a later `fill` of `token_count` tokens. This overwrites the cache."""
        if token_count > _MAX_SINGLE_STEPS and not self._chunk_replay.is_captured:
            self.fill(np.zeros((int(self._chunk.shape[0]), _MAX_SINGLE_STEPS + 1), np.int32))

    def read_generated_ids(self) -> np.ndarray:
        """Return the token that each step has selected: (batch, position)."""
        return read(self._generated_ids)[:, : self.position]

    def _trace_chunk(self, start: Position = None) -> Tensor:
        return self.model.compute_hidden_states(
            self._chunk, self.cache, self._device_position if start is None else start
        )

    def _trace_step(self, position: Position = None) -> Tensor:
        position = self._device_position if position is None else position
        logits = self.model(self._last_ids, self.cache, position)
        with scope("pick"):
            return logits.realize(*self.model.ops.pick(logits, self._last_ids, self._generated_ids, position))
