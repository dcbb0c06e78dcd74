"""What the remote stores share about requests: connections, retries, ranges and secrets."""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import fsspec
import fsspec.asyn
from fsspec.caching import ReadAheadCache
from fsspec.spec import AbstractBufferedFile

from hfx.common.errors import OutageError
from hfx.common.progress import log

_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection_string", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")


def without_credentials(text: str) -> str:
    """Drop passwords and signatures from the URLs in `text`."""
    text = re.sub(r"(?<=://)([^/:@\s]*):[^/\s]*@", r"\1:***@", text)
    return re.sub(r"(\bhttps?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)


def scrub(error: BaseException, options: Mapping[str, object]) -> str:
    """The text of a library's error, which may quote what it was given."""
    text = without_credentials(str(error)).strip() or type(error).__name__
    secrets = [*_secrets(options), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return " ".join(text.split())


def _secrets(options: Mapping[str, object]) -> Iterator[str]:
    for name, given in options.items():
        if isinstance(given, Mapping):
            yield from _secrets(given)
        elif isinstance(given, str) and _SECRET_NAME.search(name):
            yield given


FIRST_WAIT = 0.5
_ATTEMPTS = 4
# Some writer wins each round, so a conflict is worth many more attempts than an outage.
CONFLICTS = 100

Result = TypeVar("Result")


def backoff(attempt: int) -> float:
    """Seconds to wait. The jitter keeps workers that failed together from returning together."""
    return float(FIRST_WAIT * 2**attempt * random.uniform(1, 1.25))


def wait_turn(conflicts: int) -> None:
    """Writers that met spread out over a span that doubles, up to 16 times the first wait."""
    time.sleep(random.uniform(0, FIRST_WAIT * 2 ** min(conflicts, 4)))


def retried(call: Callable[[], Result]) -> Result:
    for attempt in range(_ATTEMPTS - 1):
        try:
            return call()
        except OutageError as error:
            log.info("%s Trying again.", error)
            time.sleep(backoff(attempt))
    return call()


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


_LEAST, _MOST = 64 << 10, 16 << 20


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
