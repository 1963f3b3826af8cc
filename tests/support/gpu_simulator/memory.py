"""Simulated memory, which refuses whatever a GPU would get wrong or get right only by luck."""

import numpy as np

NO_THREAD, SEVERAL = -1, -2
_LANDED = np.iinfo(np.int32).max


class SimulationError(Exception):
    """A kernel did something that is undefined on a GPU."""


class Buffer:
    """Flat memory that threads share. Two of them may touch an element only if neither writes it."""

    def __init__(self, values: np.ndarray, size: int) -> None:
        """`values` holds one array of that size, or one for each block."""
        self.values, self.size = values, size
        self.writer, self.reader = (np.full(values.size, NO_THREAD, np.int32) for _ in range(2))

    def locate_elements(self, index: np.ndarray, lanes: int, block: np.ndarray) -> np.ndarray:
        """Where each thread's vector lies: (lanes, threads)."""
        if ((index < 0) | (index > self.size - lanes)).any():
            raise SimulationError("an access is out of bounds")
        if (index % lanes).any() or self.values.ctypes.data % (lanes * self.values.itemsize):
            raise SimulationError("a vector is misaligned")
        return index + np.arange(lanes)[:, None]

    def read(self, at: np.ndarray, thread: np.ndarray) -> np.ndarray:
        _require_own(self.writer[at], thread, "a read races with another thread's write")
        earlier = self.reader[at]
        self.reader[at] = thread
        others = (self.reader[at] != thread) | ((earlier != NO_THREAD) & (earlier != thread))
        self.reader[at[others]] = SEVERAL
        return self.values[at]

    def write(self, at: np.ndarray, thread: np.ndarray, values: np.ndarray) -> None:
        _require_own(self.reader[at], thread, "a write races with another thread's read")
        _require_own(self.writer[at], thread, "a write races with another thread's write")
        self.writer[at] = thread
        _require_own(self.writer[at], thread, "a write races with another thread's write")
        self.values[at] = values


def _require_own(owners: np.ndarray, thread: np.ndarray, expected_message: str) -> None:
    if ((owners != NO_THREAD) & (owners != thread)).any():
        raise SimulationError(expected_message)


class Shared(Buffer):
    """Each block's own. A barrier orders what came before it, but for copies that are still under way."""

    def __init__(self, blocks: int, size: int, dtype: np.dtype) -> None:
        super().__init__(np.zeros(blocks * size, dtype), size)
        self.filled = np.zeros(blocks * size, bool)
        self.group = np.full(blocks * size, _LANDED, np.int32)  # of the copy that is on its way there

    def locate_elements(self, index: np.ndarray, lanes: int, block: np.ndarray) -> np.ndarray:
        at = super().locate_elements(index, lanes, block) + block * self.size
        if (self.group[at] != _LANDED).any():
            raise SimulationError("an access races with a copy that was not waited for")
        return at

    def read(self, at: np.ndarray, thread: np.ndarray) -> np.ndarray:
        if not self.filled[at].all():
            raise SimulationError("shared memory is read before it is written")
        return super().read(at, thread)

    def write(self, at: np.ndarray, thread: np.ndarray, values: np.ndarray) -> None:
        super().write(at, thread, values)
        self.filled[at] = True

    def complete_async_copies(self, groups: np.ndarray) -> None:
        """Complete each block's first so many groups of copies."""
        group = self.group.reshape(-1, self.size)
        group[group < groups[:, None]] = _LANDED

    def synchronize_blocks(self, blocks: np.ndarray) -> None:
        # A copy counts as its thread's write until a barrier after its completion.
        ordered = blocks.repeat(self.size)
        self.reader[ordered] = NO_THREAD
        self.writer[ordered & (self.group == _LANDED)] = NO_THREAD

    @property
    def busy(self) -> bool:
        return bool((self.group != _LANDED).any())
