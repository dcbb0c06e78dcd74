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
        """Large data is not copied if it is aligned in memory as it will be in the file."""
        rest, head = memoryview(data).cast("B"), -self._held % _ALIGNMENT
        if len(rest) >= _BLOCK and (pa.py_buffer(rest).address + head) % _ALIGNMENT == 0:
            tail = len(rest) - (len(rest) - head) % _ALIGNMENT
            self._hold(rest[:head])
            self._send_held()
            self._send(rest[head:tail])
            rest = rest[tail:]
        self._hold(rest)

    def flush(self) -> None:
        """Leaves out what is held, since writing that would misalign all that follows."""
        os.fsync(self._file.fileno())

    def finish(self) -> None:
        self._write_cached(self._block[: self._held])
        self.flush()
        self.close()

    def close(self) -> None:
        self._file.close()

    def _hold(self, rest: memoryview) -> None:
        while rest:
            count = min(len(rest), _BLOCK - self._held)
            self._block[self._held : self._held + count] = rest[:count]
            self._held, rest = self._held + count, rest[count:]
            if self._held == _BLOCK:
                self._send_held()

    def _send_held(self) -> None:
        self._send(self._block[: self._held])
        self._held = 0

    def _send(self, aligned: memoryview) -> None:
        """If the direct write fails for a real fault, that comes up again in the ordinary one."""
        written = 0
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
                try:
                    written = self._file.write(aligned)
                finally:
                    fcntl.fcntl(self._file, fcntl.F_SETFL, 0)
        self._write_cached(aligned[written:])

    def _write_cached(self, rest: memoryview) -> None:
        while rest:
            rest = rest[self._file.write(rest) :]


def flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
