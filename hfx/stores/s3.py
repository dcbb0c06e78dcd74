"""A prefix in S3, or in a store that speaks its protocol."""

import errno
import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from botocore import exceptions

from hfx.common.errors import CardChangedError, HfxError, MissingError, OutageError
from hfx.stores import connections
from hfx.stores.base import CARD, CardSwap, FileInfo, Listing
from hfx.stores.remote import FsspecStore

_CONNECTIONS = 64  # All threads share one client, which by default has 10.
_IMPATIENT = {"connect_timeout": 4, "read_timeout": 10, "retries": {"total_max_attempts": 1}}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_LOST_RACE = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}
_UNREACHABLE = (exceptions.ConnectionError, exceptions.HTTPClientError, TimeoutError)


class S3Store(FsspecStore):
    """Replaces the card by a conditional write, and drops half-sent uploads."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        # R2 wants parts of one size, and no other store minds.
        self.options.setdefault("fixed_upload_size", True)
        config = self.options.get("config_kwargs") or {}
        self.options["config_kwargs"] = {"max_pool_connections": _CONNECTIONS, **config}
        self._reached = False

    def files(self, depth: int | None = None) -> Listing:
        self._reach()
        return super().files(depth)

    def info(self, name: str) -> FileInfo | None:
        self._reach()
        return super().info(name)

    def _get_range(self, name: str, start: int, stop: int) -> bytes:
        try:
            return super()._get_range(name, start, stop)
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
        return b""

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
        config = {**self.options.get("config_kwargs", {}), **_IMPATIENT}
        with self._explained():
            bucket, prefix = self._split()
            options = {**self.options, "config_kwargs": config}
            probe = connections.filesystem(self._given, options, f"{self._connection} probe")
            probe.retries = 2
            probe.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
        self._reached = True

    def _swap_card(self, swap: CardSwap) -> None:
        before = self.info(CARD)  # Its tag is older than, or as old as, what is read next.
        if swap.new is None or self.read(CARD) != swap.old:
            return super()._swap_card(swap)
        condition = {"IfMatch": before.version} if before else {"IfNoneMatch": "*"}
        bucket, prefix = self._split()
        with self._explained(CARD):
            try:
                self._fs.call_s3(
                    "put_object", Bucket=bucket, Key=prefix + CARD, Body=swap.new, **condition
                )
            except OSError as error:
                if _code(error) == "NotImplemented":
                    return super()._swap_card(swap)
                if _code(error) not in _LOST_RACE and error.errno != errno.EEXIST:
                    raise
                if self.read(CARD) != swap.new:  # Otherwise a retry met our own first attempt.
                    raise CardChangedError(self.locate(CARD)) from None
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
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return HfxError(
                f"No credentials were found for {where}. Set the AWS variables or a profile, or "
                "pass storage_options."
            )
        if isinstance(error, exceptions.ProfileNotFound | exceptions.ParamValidationError):
            return HfxError(f"Cannot use {where}. ({detail})")
        if isinstance(error, _UNREACHABLE):
            return OutageError(f"The endpoint of {where} cannot be reached. ({detail})")
        return super()._explain(error, where, detail)


def _code(error: BaseException) -> str:
    """The S3 error code behind the OSError that s3fs raises."""
    response = getattr(error.__cause__ or error, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""
