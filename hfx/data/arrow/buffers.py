"""Large buffers that are used again, so that their pages are faulted in and cleared only once."""

import weakref

import numpy as np
import pyarrow as pa

_SMALLEST, _LARGEST = 4 << 20, 64 << 20


class Buffers:
    """Arrow's own pool reuses memory too, but at other offsets each time, and so touches all of
    it even where each buffer is only half filled.
    """

    def __init__(self) -> None:
        self._spare: list[pa.Buffer] = []

    def lend(self, size: int) -> pa.Buffer:
        """It comes back by itself, once neither it nor a slice of it is in use."""
        if not _SMALLEST <= size <= _LARGEST:
            return pa.allocate_buffer(size)
        room = self._take(size)
        loan = np.frombuffer(room, np.uint8, size)
        weakref.finalize(loan, self._spare.append, room)
        return pa.py_buffer(loan)

    def _take(self, size: int) -> pa.Buffer:
        try:
            while (room := self._spare.pop()).size < size:
                pass
        except IndexError:  # Asking first whether there is one would race with other threads.
            # The next may be a little larger, and the system maps only the part that gets filled.
            return pa.allocate_buffer(size + _SMALLEST, pa.system_memory_pool())
        return room
