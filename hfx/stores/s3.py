"""A prefix in S3, or in a store that speaks its protocol."""

import errno
import http.client
import math
import os
import posixpath
import ssl
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from itertools import count
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies

from botocore import exceptions

from hfx.common.errors import ConflictError, HfxError, MissingError
from hfx.stores.base import FileInfo, Listing, Swap
from hfx.stores.remote import DeniedError, FsspecStore, file_info, filesystem
from hfx.stores.requests import CollisionError, TransientError, retried

_CONNECTIONS = 64  # All threads share one client, which by default has 10.
_IMPATIENT = {"connect_timeout": 4, "read_timeout": 10, "retries": {"total_max_attempts": 1}}
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")
_KEY_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_DENIED = {"AccessDenied", "403"}  # The reply to a HEAD has no body, and so only its status.
_CONFLICT = {"ConditionalRequestConflict", "OperationAborted"}
_LOST_RACE = {"PreconditionFailed", "NoSuchKey"}
_UNREACHABLE = (exceptions.ConnectionError, exceptions.HTTPClientError, TimeoutError)
# By the start of an operation's name. All others need s3:PutObject.
_RIGHTS = {
    "Get": "s3:GetObject",
    "Head": "s3:GetObject",
    "List": "s3:ListBucket",
    "Delete": "s3:DeleteObject",
    "Copy": "s3:GetObject and s3:PutObject",
}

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
_readers: dict[tuple[int, str], "_SignedReader"] = {}


class S3Store(FsspecStore):
    """Swaps a file by a conditional write, and drops half-sent uploads."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        # R2 wants parts of one size, and no other store minds.
        self.options.setdefault("fixed_upload_size", True)
        self._add_option("config_kwargs", max_pool_connections=_CONNECTIONS)
        if options.get("requester_pays"):  # Older releases of s3fs say so only in some requests.
            self._add_option("s3_additional_kwargs", RequestPayer="requester")
        self._reached, self._may_sign = False, _is_plain(options)

    @property
    def _fs(self) -> Any:
        return self._client("files")

    def _client(self, purpose: str, **settings: Any) -> Any:
        """A client reads plain keys only once, so renewed keys need a new one."""
        config = {**self.options["config_kwargs"], **settings}
        options = {**self.options, "config_kwargs": config, "skip_instance_cache": True}
        key = f"{self._connection} {purpose} {_version_of_keys()}"
        return filesystem(self._given, options, key)

    def open(self, name: str) -> Any:
        def with_current_keys(start: int, stop: int) -> bytes:
            with self._explained(name):
                file.fs = self._fs
            return bytes(fetch(start, stop))

        file = super().open(name)
        fetch, file.cache.fetcher = file.cache.fetcher, with_current_keys
        return file

    def files(self, depth: int | None = None) -> Listing:
        self._reach()
        try:
            return super().files(depth)
        except DeniedError:
            if self.info(""):  # It is a file, and needs no listing.
                return {}
            raise

    def info(self, name: str) -> FileInfo | None:
        self._reach()
        if "/" not in self._path(name):  # A bucket.
            return None
        with self._explained(name), suppress(FileNotFoundError):
            try:
                head = self._call("head_object", name)
            except PermissionError:
                # To those who may not list, S3 does not tell a missing file from a forbidden one.
                bucket, _, key = self._path(name).partition("/")
                if _first_key(self._fs, bucket, key) == key:
                    raise
                return None
            return file_info({**head, "size": head["ContentLength"]})
        return None

    def read(self, name: str) -> bytes | None:
        try:
            return super().read(name)
        except DeniedError:
            if self.info(name):
                raise
        return None

    def _write(self, name: str, data: bytes) -> None:
        with self._explained(name):
            self._call("put_object", name, Body=data)

    def _delete(self, name: str) -> None:
        self._call("delete_object", name)

    def _call(self, method: str, name: str, **arguments: Any) -> Any:
        """A request for one object, repeated while it collides with another writer's."""
        bucket, _, key = self._path(name).partition("/")

        def request() -> Any:
            try:
                return self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments)
            except OSError as error:
                if _code(error) in _CONFLICT:
                    raise CollisionError(self.locate(name)) from None
                raise

        return retried(request)

    def _get_range(self, name: str, start: int, stop: int) -> bytes:
        if self._may_sign and (data := self._reader.read(self._path(name), start, stop)):
            return data
        try:
            return super()._get_range(name, start, stop)
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
        return b""

    @property
    def _reader(self) -> "_SignedReader":
        if (key := (os.getpid(), self._connection)) not in _readers:
            _readers[key] = _SignedReader(self._signed_url)
        return _readers[key]

    def _signed_url(self, path: str, seconds: int) -> str:
        # For URLs, botocore still defaults to a signature that new buckets refuse.
        return str(self._client("signing", signature_version="s3v4").url(path, seconds))

    def _path(self, name: str = "") -> str:
        return posixpath.join(self._given.removeprefix("s3://"), name).rstrip("/")

    def _abort_uploads(self, marks: Collection[str]) -> None:
        # Orphans only cost storage, so lacking the right to list them fails no export.
        with suppress(OSError):
            bucket, _ = self._split()
            for upload in list(self._uploads()):
                if any(mark in upload["Key"] for mark in marks):
                    names = {key: upload[key] for key in ("Key", "UploadId")}
                    self._fs.call_s3("abort_multipart_upload", Bucket=bucket, **names)

    def _uploads(self) -> Iterator[dict[str, Any]]:
        bucket, prefix = self._split()
        # MinIO takes a prefix for a whole key, and answers for the bucket without one.
        for scope in ({"Prefix": prefix}, {}):
            page: dict[str, Any] = {"IsTruncated": True}
            found = False
            while page.get("IsTruncated"):
                after = {
                    marker: page[f"Next{marker}"]
                    for marker in ("KeyMarker", "UploadIdMarker")
                    if page.get(f"Next{marker}")
                }
                page = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, **scope, **after)
                for upload in page.get("Uploads", []):
                    found = True
                    if upload["Key"].startswith(prefix):
                        yield upload
            if found:
                return

    def _reach(self) -> None:
        """Fail at once on a wrong address or key, where the usual retries take minutes."""
        if self._reached:
            return
        with self._explained():
            probe = self._client("probe", **_IMPATIENT)
            probe.retries = 2
            _first_key(probe, *self._split())
        self._reached = True

    def _swap(self, swap: Swap) -> None:
        if swap.new is None:
            return super()._swap(swap)
        before = self.info(swap.name)  # Its tag is older than, or as old as, what is read next.
        if self.read(swap.name) != swap.old:
            raise ConflictError(self.locate(swap.name))
        condition = {"IfMatch": before.version} if before else {"IfNoneMatch": "*"}
        with self._explained(swap.name):
            try:
                self._call("put_object", swap.name, Body=swap.new, **condition)
            except OSError as error:
                if _code(error) == "NotImplemented":
                    return super()._swap(swap)
                if _code(error) not in _LOST_RACE and error.errno != errno.EEXIST:
                    raise
                if self.read(swap.name) != swap.new:  # Otherwise a retry met our own first attempt.
                    raise ConflictError(self.locate(swap.name)) from None
        return None

    def _make_parent(self, name: str) -> None:
        """S3 has no folders, and s3fs would create a mistyped bucket."""

    def _split(self) -> tuple[str, str]:
        bucket, _, prefix = self._path().partition("/")
        return bucket, f"{prefix}/" if prefix else ""

    def _explain(self, error: Exception, where: str, detail: str) -> HfxError:
        if _code(error) == "NoSuchBucket":
            return MissingError(
                f"The bucket of {where} does not exist. Create it, or check its name and the "
                "endpoint."
            )
        if _code(error) in _BAD_CREDENTIALS:
            return HfxError(f"The credentials for {where} are wrong or expired. ({detail})")
        if _code(error) in _DENIED:
            operation = getattr(error.__cause__ or error, "operation_name", "")
            right = next((v for k, v in _RIGHTS.items() if operation.startswith(k)), "s3:PutObject")
            single = " If it is one file, it is missing or needs s3:GetObject."
            return DeniedError(
                f"Access to {where} was denied. The credentials need the right {right} there."
                f"{single if operation.startswith('List') else ''} ({detail})"
            )
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return HfxError(
                f"No credentials were found for {where}. Set the AWS variables or a profile, or "
                "pass storage_options."
            )
        if isinstance(error, exceptions.ProfileNotFound | exceptions.ParamValidationError):
            return HfxError(f"Cannot use {where}. ({detail})")
        if isinstance(error, _UNREACHABLE):
            return TransientError(f"The endpoint of {where} cannot be reached. ({detail})")
        return super()._explain(error, where, detail)


class _SignedReader:
    """Reads ranges by signed URLs, in a fraction of botocore's CPU time.

    Whatever goes wrong is left to botocore. urllib3 would be slower here, and would log the URLs.
    """

    def __init__(self, sign: Callable[[str, int], str]) -> None:
        """`sign` gives the URL of a path, valid for so many seconds."""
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
        idle = self._idle.setdefault(url.netloc, deque())
        with suppress(IndexError):  # The server may have closed an idle connection.
            if data := self._get(idle.pop(), url, start, stop):
                return data
        if not (data := self._get(_connect(url), url, start, stop)):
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


def _connect(url: SplitResult) -> http.client.HTTPConnection:
    if url.scheme != "https":
        return http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
    trust = _trust(os.environ.get("AWS_CA_BUNDLE") or None)
    return http.client.HTTPSConnection(url.netloc, timeout=_TIMEOUT_SECONDS, context=trust)


@cache
def _trust(bundle: str | None) -> ssl.SSLContext:
    """Loading the certificates takes longer than many requests."""
    return ssl.create_default_context(cafile=bundle)


def _is_plain(options: Mapping[str, Any]) -> bool:
    """Whether none asks for a proxy, headers or the like, which only botocore knows of."""
    client = options.get("client_kwargs") or {}
    return options.keys() <= _PLAIN_OPTIONS and client.keys() <= _PLAIN_CLIENT_OPTIONS


def _first_key(fs: Any, bucket: str, prefix: str) -> str | None:
    """None also without the right to list, which reading a named file does not need."""
    try:
        page = fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
    except PermissionError as error:
        if _code(error) not in _DENIED:
            raise
        return None
    return next((each["Key"] for each in page.get("Contents", [])), None)


def _version_of_keys() -> int:
    """Changes when the variables or files that hold this machine's keys do."""
    state: list[object] = [os.environ.get(name) for name in _KEY_VARIABLES]
    for variable, default in _KEY_FILES.items():
        with suppress(OSError):
            status = os.stat(os.path.expanduser(os.environ.get(variable, default)))
            state.append((status.st_ino, status.st_mtime_ns))
    return hash(tuple(state))


def _code(error: BaseException) -> str:
    """The S3 error code behind the OSError that s3fs raises."""
    response = getattr(error.__cause__ or error, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""
