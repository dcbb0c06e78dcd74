"""Share the connections of fsspec among threads, and never among processes."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import fsspec
import fsspec.asyn

# A forked child keeps its parent's entries unused: freeing one would close the parent's sockets.
_open: dict[tuple[int, int | None, str], Any] = {}
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    fsspec.asyn.reset_lock()  # Older releases would wait for the parent's event loop.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def filesystem(url: str, options: Mapping[str, Any], key: str) -> Any:
    """One for the process if it runs on an event loop, else one for each thread."""
    shared, own = (os.getpid(), None, key), (os.getpid(), threading.get_ident(), key)
    if (found := _open.get(shared) or _open.get(own)) is not None:
        return found
    with _lock:
        if (found := _open.get(shared)) is None:
            found = fsspec.core.url_to_fs(url, **options)[0]
            _open[shared if found.async_impl else own] = found
    return found
