"""What a process keeps of the files that it has read, within a bound."""

import os
from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Any


class Cache:
    """Forgets what was used longest ago. Safe from any thread, and empty after a fork."""

    def __init__(self, most_bytes: int) -> None:
        self._most = most_bytes
        self.clear()
        if hasattr(os, "register_at_fork"):  # Another thread may have held the lock.
            os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._lock = Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def pop(self, key: Hashable) -> Any:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._bytes -= size
            return value

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """The newest entry stays, however large it is."""
        with self._lock:
            self._bytes += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size
            while self._bytes > self._most and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]


# Footers, page indexes and dictionaries.
METADATA = Cache(96 << 20)
# Decoded rows of files that have no page index.
GROUPS = Cache(128 << 20)
# Rows that were read ahead.
WINDOWS = Cache(32 << 20)
