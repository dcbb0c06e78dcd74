"""A dataset repository on the Hugging Face Hub, to read from.

Reads come from the commit that was current at the last listing, so they never mix versions.
"""

import copy
import posixpath
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, HfFileSystem, constants, get_token

from hfx.common.errors import HfxError
from hfx.common.options import Access
from hfx.stores import hub_calls
from hfx.stores.base import FileInfo, Listing, Store
from hfx.stores.hub_calls import Result
from hfx.stores.readahead import reading_ahead

_URL = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/\w+|[^/]+))?(?:/(?P<folder>.*?))?/*"
)


class HubReader(Store):
    """The reading half of `HubStore`."""

    def __init__(self, url: str, access: Access) -> None:
        if not (match := _URL.fullmatch(url)):
            raise HfxError(f"{url} is not of the form hf://datasets/user/name[@revision].")
        named = match["revision"] and unquote(match["revision"])
        if named and access.revision not in (None, named):
            raise HfxError(f"{url} and revision={access.revision!r} disagree. Give only one.")
        self.repo_id: str = match["repo"]
        self.revision: str = named or access.revision or "main"
        self.folder: str = match["folder"] or ""
        self._access = access
        # Fixed here, so that the workers of a cluster need no login or settings of their own.
        self._endpoint: str = constants.ENDPOINT
        self._token = get_token() if access.token in (None, True) else access.token
        self._head: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: kept for name, kept in vars(self).items() if name not in ("_fs", "_tree")}

    @property
    def url(self) -> str:  # type: ignore[override]
        revision = self.revision if self.revision.startswith("refs/") else self._quoted_revision
        root = f"hf://datasets/{self.repo_id}{'' if revision == 'main' else f'@{revision}'}"
        return f"{root}/{self.folder}" if self.folder else root

    @property
    def _quoted_revision(self) -> str:
        return self.revision.replace("/", "%2F")

    def files(self, depth: int | None = None) -> Listing:
        self._refresh()
        prefix = self._path("")
        inside = {
            path.removeprefix(prefix): info
            for path, info in self._tree.items()
            if path.startswith(prefix)
        }
        return {name: info for name, info in inside.items() if not depth or name.count("/") < depth}

    def info(self, name: str) -> FileInfo | None:
        self._refresh()
        found = self._call(self._api.get_paths_info, paths=[self._path(name)], revision=self._head)
        return next((_info(entry) for entry in found if hasattr(entry, "blob_id")), None)

    def open(self, name: str) -> Any:
        if self._head is None:
            self._refresh()
        with self._explained(name):
            file = hub_calls.retried(lambda: self._fs.open(self._pinned(name), cache_type="none"))
        return reading_ahead(file, self._explained(name))

    def read(self, name: str) -> bytes | None:
        if self._head is None:
            self._refresh()
        if self._path(name) not in self._tree:
            return None
        with self.open(name) as stream:
            return bytes(stream.read(stream.size))

    def at(self, name: str) -> "HubReader":
        other = copy.copy(self)
        inside = posixpath.dirname(self.folder) if name == ".." else self._path(name)
        other.folder = inside.strip("/")
        return other

    @property
    def _api(self) -> Any:
        return HfApi(endpoint=self._endpoint, token=self._token or False, library_name="hfx")

    @cached_property
    def _fs(self) -> Any:
        token = self._token or False
        return HfFileSystem(endpoint=self._endpoint, token=token, skip_instance_cache=True)

    @cached_property
    def _tree(self) -> Listing:
        def listing(**arguments: Any) -> Listing:
            entries = self._api.list_repo_tree(recursive=True, revision=self._head, **arguments)
            return {entry.path: _info(entry) for entry in entries if hasattr(entry, "blob_id")}

        return self._call(listing)

    def _refresh(self) -> None:
        head = self._call(self._api.repo_info, revision=self.revision, expand=["sha"]).sha
        if head != self._head:
            self._head = head
            vars(self).pop("_tree", None)

    def _path(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def _pinned(self, name: str) -> str:
        return f"datasets/{self.repo_id}@{self._head}/{self._path(name)}"

    def _explained(self, name: str = "") -> Any:
        return hub_calls.explained(self.locate(name), self._token)

    def _call(self, method: Callable[..., Result], **arguments: Any) -> Result:
        with self._explained():
            return hub_calls.retried(
                lambda: method(repo_id=self.repo_id, repo_type="dataset", **arguments),
                connected=self._head is not None,
            )


def _info(entry: Any) -> FileInfo:
    return FileInfo(entry.size, entry.blob_id, entry.blob_id)
