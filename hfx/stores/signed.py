"""Ranges of S3 objects by signed URLs, which take a fraction of the CPU time of botocore."""

import http.client
import math
import os
import ssl
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from itertools import count
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies

# A URL is signed anew every minute, with the credentials that hold then.
_RENEWAL_SECONDS, _VALID_SECONDS = 60, 900
_TIMEOUT_SECONDS = _REST_SECONDS = 10
_KEPT_URLS = 4096
# Signing costs about as much as a request, so it pays only for a file that is read often.
_READS_BEFORE_SIGNING = 16
# The storage options that a signed URL holds all of.
_PLAIN_OPTIONS = {"anon", "client_kwargs", "endpoint_url", "key", "profile", "secret", "token"}
_PLAIN_CLIENT_OPTIONS = {"endpoint_url", "region_name"}

# By process and connection.
_readers: dict[tuple[int, str], "SignedReader"] = {}


def is_plain(options: Mapping[str, Any]) -> bool:
    """Whether none asks for a proxy, headers or the like, which only botocore knows of."""
    client = options.get("client_kwargs") or {}
    return options.keys() <= _PLAIN_OPTIONS and client.keys() <= _PLAIN_CLIENT_OPTIONS


def reader_for(connection: str, sign: Callable[[str, int], str]) -> "SignedReader":
    """`sign` gives the URL of a path, valid for so many seconds."""
    if (key := (os.getpid(), connection)) not in _readers:
        _readers[key] = SignedReader(sign)
    return _readers[key]


class SignedReader:
    """A shortcut that only ever succeeds. Whatever goes wrong is left to the full client."""

    def __init__(self, sign: Callable[[str, int], str]) -> None:
        self._url = lru_cache(_KEPT_URLS)(lambda path, _: urlsplit(sign(path, _VALID_SECONDS)))
        self._reads = lru_cache(_KEPT_URLS)(lambda path: count())
        self._idle: dict[str, deque[http.client.HTTPConnection]] = {}
        self._resting_until = math.inf if {"http", "https"} & getproxies().keys() else 0.0

    def read(self, path: str, start: int, stop: int) -> bytes | None:
        """None unless the server sent just these bytes."""
        now = time.monotonic()
        if next(self._reads(path)) < _READS_BEFORE_SIGNING or now < self._resting_until:
            return None
        url = self._url(path, now // _RENEWAL_SECONDS)
        with suppress(IndexError):  # The server may have closed an idle connection.
            if data := self._get(
                self._idle.setdefault(url.netloc, deque()).pop(), url, start, stop
            ):
                return data
        if not (data := self._get(_connection(url), url, start, stop)):
            self._resting_until = time.monotonic() + _REST_SECONDS
        return data

    def _get(
        self, connection: http.client.HTTPConnection, url: SplitResult, start: int, stop: int
    ) -> bytes | None:
        with suppress(OSError, http.client.HTTPException):
            span = f"{start}-{stop - 1}"
            connection.request("GET", f"{url.path}?{url.query}", headers={"Range": f"bytes={span}"})
            reply = connection.getresponse()
            if reply.status == 206 and f" {span}/" in reply.getheader("Content-Range", ""):
                data = reply.read()
                self._idle[url.netloc].append(connection)
                return data
        connection.close()
        return None


def _connection(url: SplitResult) -> http.client.HTTPConnection:
    if url.scheme != "https":
        return http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
    trust = _trust(os.environ.get("AWS_CA_BUNDLE") or None)
    return http.client.HTTPSConnection(url.netloc, timeout=_TIMEOUT_SECONDS, context=trust)


@cache
def _trust(bundle: str | None) -> ssl.SSLContext:
    """Loading the certificates takes longer than many requests."""
    return ssl.create_default_context(cafile=bundle)
