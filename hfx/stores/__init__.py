"""The places that hfx reads from and writes to. A new kind of place is one module here."""

import os
import re
from collections.abc import Mapping
from typing import Any

from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.stores.base import Store
from hfx.stores.local import LocalStore


def is_url(path: PathLike) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+://", os.fspath(path)))


def open_store(path: PathLike, access: Access) -> Store:
    """Nothing is read or created yet. A bare `user/name` is a local path."""
    if not isinstance(path, str | os.PathLike):
        raise HfxError(
            f"A path or URL is needed, not {type(path).__name__}. A dataset that is loaded is "
            "written with hfx.save(data, dest)."
        )
    if not (text := os.fspath(path)):
        raise HfxError("The path is empty. Write '.' for the current folder.")
    if re.match(r"(s3a?|hf|gc?s):[/\\][^/]", text):
        raise HfxError(f"{text} looks like a URL that lost a slash. Pass it as a str, not a Path.")
    protocol, _, rest = text.partition("://") if is_url(text) else ("file", "", text)
    if protocol == "hf" and not rest.startswith("buckets/"):
        from hfx.stores.repository import RepositoryStore

        return RepositoryStore(text, access)
    _refuse_options(access, but="private" if protocol == "hf" else None)
    if protocol in ("file", "local"):
        return LocalStore(rest)
    options = _options_for(protocol, access.storage_options or {})
    if protocol == "hf":
        from hfx.stores.bucket import BucketStore

        return BucketStore(text, access, options)
    if protocol in ("s3", "s3a"):
        from hfx.stores.s3 import S3Store

        return S3Store(f"s3://{rest}", options)
    return _fsspec_store(protocol, text, options)


def _fsspec_store(protocol: str, url: str, options: dict[str, Any]) -> Store:
    from hfx.stores.http import HttpStore
    from hfx.stores.remote import AzureStore, FsspecStore
    from hfx.stores.sftp import SftpStore

    if protocol in ("abfs", "abfss", "az"):
        return AzureStore(url, options)
    if protocol in ("http", "https"):
        return HttpStore(url, options)
    return SftpStore(url, options) if protocol in ("sftp", "ssh") else FsspecStore(url, options)


def _refuse_options(access: Access, but: str | None) -> None:
    for name in ("private", "revision", "commit_message", "create_pr"):
        if name != but and getattr(access, name):
            raise HfxError(f"{name} applies only to a destination hf://datasets/user/name.")


def _options_for(protocol: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options may be grouped by protocol, as in `datasets`: {"s3": {...}, "gs": {...}}."""
    from fsspec import available_protocols

    grouped = {name for name in available_protocols() if isinstance(given.get(name), Mapping)}
    shared = {name: option for name, option in given.items() if name not in grouped}
    return {**shared, **(given[protocol] if protocol in grouped else {})}
