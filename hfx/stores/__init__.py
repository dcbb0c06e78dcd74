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
        from hfx.stores.hub import HubStore

        return HubStore(text, access)
    for name in ("private", "revision", "commit_message", "create_pr"):
        if getattr(access, name):
            raise HfxError(f"{name} applies only to a destination hf://datasets/user/name.")
    if protocol in ("file", "local"):
        return LocalStore(rest)
    options = _options_for(protocol, access.storage_options or {})
    if protocol in ("s3", "s3a"):
        from hfx.stores.s3 import S3Store

        return S3Store(f"s3://{rest}", options)
    from hfx.stores.remote import FsspecStore

    token = {"token": access.token} if protocol == "hf" and access.token is not None else {}
    return FsspecStore(text, {**options, **token})


def _options_for(protocol: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options may be grouped by protocol, as in `datasets`: {"s3": {...}, "gs": {...}}."""
    from fsspec import available_protocols

    grouped = {name for name in available_protocols() if isinstance(given.get(name), Mapping)}
    shared = {name: option for name, option in given.items() if name not in grouped}
    return {**shared, **(given[protocol] if protocol in grouped else {})}
