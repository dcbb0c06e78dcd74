"""Write new files so that they survive a power cut."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

_BLOCK = 1 << 20  # Small enough to stay in the processor's cache.
_ALIGNMENT = 4096


class DurableFile:
    """Sends whole blocks straight to the disk, where the file system allows it.

    They must be flushed anyway. Going through the page cache first takes a copy, and pushes out
    the source that is being read.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        room = pa.allocate_buffer(_BLOCK + _ALIGNMENT)
        self._block = memoryview(room).cast("B")[-room.address % _ALIGNMENT :][:_BLOCK]
        self._held = 0

    def write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            count = min(len(rest), _BLOCK - self._held)
            self._block[self._held : self._held + count] = rest[:count]
            self._held, rest = self._held + count, rest[count:]
            if self._held == _BLOCK:
                self._write_held(self._write_direct())

    def flush(self) -> None:
        """Covers the whole blocks only, since writing the rest would misalign all that follow."""
        os.fsync(self._file.fileno())

    def finish(self) -> None:
        self._write_held(0)
        self.flush()
        self.close()

    def close(self) -> None:
        self._file.close()

    def _write_direct(self) -> int:
        """How much of the block got through. A real fault comes up again in the ordinary write."""
        written = 0
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
                try:
                    written = self._file.write(self._block)
                finally:
                    fcntl.fcntl(self._file, fcntl.F_SETFL, 0)
        return written

    def _write_held(self, start: int) -> None:
        while start < self._held:
            start += self._file.write(self._block[start : self._held])
        self._held = 0


def flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
