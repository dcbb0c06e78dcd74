"""Read parts of a remote file: exactly, and in few requests."""

from collections.abc import Callable
from typing import Any

from fsspec.caching import ReadAheadCache
from fsspec.spec import AbstractBufferedFile

from hfx.common.errors import HfxError

_LEAST, _MOST = 64 << 10, 16 << 20


def exactly(data: bytes, start: int, stop: int, where: str) -> bytes:
    if len(data) != stop - start:
        raise HfxError(
            f"{where} gave {len(data)} bytes for the {stop - start} at offset {start}. It was "
            "replaced or cut short since it was opened, or the server ignores ranges."
        )
    return data


class RangeFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file to seek in, made of a function that gives a range of bytes."""

    def __init__(self, name: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        super().__init__(None, name, size=size, cache_type="none")
        self.details = {"name": name, "size": size, "type": "file"}
        self.cache = _GrowingCache(_LEAST, fetch, size)


def reading_ahead(file: Any, explained: Callable[[Any], Any]) -> Any:
    """An fsspec file whose errors, and only those, are explained."""
    if hasattr(file, "cache"):
        file.cache = _GrowingCache(_LEAST, explained(file.cache.fetcher), file.size)
    return file


class _GrowingCache(ReadAheadCache):  # type: ignore[misc]
    """Reads ahead more the longer reading stays sequential: footers are cheap, scans fast."""

    def _fetch(self, start: int, end: int) -> bytes:
        if not self.start <= start < end <= self.end:
            is_sequential = self.cache and self.start <= start <= self.end
            self.blocksize: int = min(4 * self.blocksize, _MOST) if is_sequential else _LEAST
        return bytes(super()._fetch(start, end))
