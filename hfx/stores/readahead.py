"""Read a remote file in few requests."""

from collections.abc import Callable
from typing import Any

from fsspec.caching import ReadAheadCache

_LEAST, _MOST = 64 << 10, 16 << 20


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
