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


def uncached(url: str) -> dict[str, bool]:
    """Options against cached listings, which would hide what other writers have done."""
    # Some that block, such as SFTP, hand every other option on to a client that rejects it.
    is_async = fsspec.get_filesystem_class(url.partition("://")[0]).async_impl
    return {"use_listings_cache": False} if is_async else {"skip_instance_cache": True}


def filesystem(url: str, options: Mapping[str, Any], key: str) -> Any:
    """One for the process if it runs on an event loop, else one for each thread."""
    shared, own = (os.getpid(), None, key), _own(key)
    if (found := _open.get(shared)) is not None:
        return found
    if (found := _open.get(own)) is not None:
        found.invalidate_cache()
        return found
    with _lock:
        if (found := _open.get(shared)) is None:
            found = fsspec.core.url_to_fs(url, **options)[0]
            _open[shared if found.async_impl else own] = found
    return found


def forget(key: str) -> None:
    """This thread's connection may be dead. Those on an event loop mend themselves."""
    _open.pop(_own(key), None)


def _own(key: str) -> tuple[int, int, str]:
    return os.getpid(), threading.get_ident(), key
