"""Read a remote file in few requests."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO

Explainer = Callable[[], AbstractContextManager[None]]


@contextmanager
def open_remote(opener: Callable[[], Any], explainer: Explainer) -> Iterator[BinaryIO]:
    """Open an fsspec file so that its errors, and only those, are explained."""
    with explainer():
        file = opener()
    with file:
        yield _RemoteReader(file, explainer)  # type: ignore[misc]


class _RemoteReader(io.RawIOBase):
    """Reads ahead more the longer reading stays sequential: footers are cheap, scans fast."""

    _LEAST, _MOST = 64 << 10, 16 << 20

    def __init__(self, file: Any, explainer: Explainer) -> None:
        self._file, self._explainer = file, explainer
        self._position = self._start = 0
        self._held = b""
        self._ahead = self._LEAST

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            with self._explainer():
                self._file.seek(0, io.SEEK_END)
                offset += self._file.tell()
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view):
            inside = self._position - self._start
            if not 0 <= inside < len(self._held):
                if not self._fetch(len(view) - filled):
                    break
                inside = 0
            piece = memoryview(self._held)[inside : inside + len(view) - filled]
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
            self._position += len(piece)
        return filled

    def _fetch(self, count: int) -> bool:
        sequential = self._held and self._position == self._start + len(self._held)
        self._ahead = min(4 * self._ahead, self._MOST) if sequential else self._LEAST
        with self._explainer():
            self._file.seek(self._position)
            self._start, self._held = self._position, self._file.read(max(count, self._ahead))
        return bool(self._held)
