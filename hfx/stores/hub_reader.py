"""A dataset repository on the Hugging Face Hub, to read from.

Reads come from the commit that was current at the last listing, so they never mix versions.
"""

import copy
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from hfx.common.errors import HfxError
from hfx.common.options import Access
from hfx.stores import compat, hub_calls
from hfx.stores.base import CARD, FileInfo, Listing, Store
from hfx.stores.hub_client import HubClient, Login
from hfx.stores.local import LocalStore
from hfx.stores.retries import Result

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
        self._client = HubClient(Login.of(access.token))
        self._head: str | None = None

    @property
    def url(self) -> str:  # type: ignore[override]
        revision = self.revision if self.revision.startswith("refs/") else self._quoted_revision
        root = f"hf://datasets/{self.repo_id}{'' if revision == 'main' else f'@{revision}'}"
        return f"{root}/{self.folder}" if self.folder else root

    @property
    def _quoted_revision(self) -> str:
        return self.revision.replace("/", "%2F")

    def files(self, depth: int | None = None) -> Listing:
        prefix = self._path("")
        tree = self._tree(self._refresh(), self.folder, recursive=depth != 1)
        inside = {path.removeprefix(prefix): info for path, info in tree.items()}
        return {name: info for name, info in inside.items() if not depth or name.count("/") < depth}

    def info(self, name: str) -> FileInfo | None:
        """Asking about many files of one folder costs one API call, as the Hub allows few."""
        with self._explained(name):
            commit = self._client.commit_of(self._file_url(self.revision, name))
        if commit is None:
            return None
        self._head = commit
        path = self._path(name)
        return self._tree(commit, posixpath.dirname(path), recursive=False).get(path)

    def open(self, name: str) -> Any:
        return self._client.open(self._file_url(self._commit, name), self.locate(name))

    def read(self, name: str) -> bytes | None:
        return self._client.read(self._file_url(self._commit, name), self.locate(name))

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        url = self._file_url(self._commit, name)
        return self._client.read_range(url, start, stop, self.locate(name))

    def pinned(self) -> "HubReader":
        """Fixed to the commit of the last listing, or without one, to the current commit."""
        return self._at_commit(self._commit)

    def keep_in_cache(self, name: str) -> None:
        """Put a file beside those that stock caches of this commit."""
        with suppress(HfxError), compat.without_progress_bars():  # The cache may be read-only.
            self._call(self._api.hf_hub_download, filename=self._path(name), revision=self._commit)

    def cached(self) -> LocalStore | None:
        """What is cached of the commit whose card stock fetched last. Its folder is named so."""
        card = try_to_load_from_cache(self.repo_id, CARD, None, self.revision, "dataset")
        return LocalStore(Path(card).parent) if isinstance(card, str) and not self.folder else None

    def at(self, name: str) -> "HubReader":
        other = copy.copy(self)
        inside = posixpath.dirname(self.folder) if name == ".." else self._path(name)
        other.folder = inside.strip("/")
        return other

    @property
    def _api(self) -> Any:
        return self._client.login.api

    @property
    def _commit(self) -> str:
        return self._head or self._refresh()

    def _at_commit(self, commit: str) -> "HubReader":
        other = copy.copy(self)
        other.revision = other._head = commit
        return other

    def _refresh(self) -> str:
        head = self.revision
        if head != self._head:  # Otherwise it is pinned.
            head = self._head = self._call(
                self._api.repo_info, revision=self.revision, expand=["sha"]
            ).sha
        return head

    def _tree(self, commit: str, folder: str, *, recursive: bool) -> Listing:
        with self._explained():
            return _listing(self._client.login, self.repo_id, commit, folder, recursive)

    def _path(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def _file_url(self, revision: str, name: str) -> str:
        root = f"{self._client.login.endpoint}/datasets/{self.repo_id}"
        return f"{root}/resolve/{quote(revision, safe='')}/{quote(self._path(name))}"

    def _explained(self, name: str = "") -> Any:
        return self._client.explained(self.locate(name))

    def _call(self, method: Callable[..., Result], **arguments: Any) -> Result:
        with self._explained():
            return self._client.retried(
                lambda: method(repo_id=self.repo_id, repo_type="dataset", **arguments)
            )


@lru_cache(maxsize=16)
def _listing(login: Login, repo_id: str, commit: str, folder: str, recursive: bool) -> Listing:
    """A commit never changes, so all stores of this process share its listings."""

    def request() -> Listing:
        entries = login.api.list_repo_tree(
            repo_id, folder or None, recursive=recursive, revision=commit, repo_type="dataset"
        )
        return {
            entry.path: FileInfo(entry.size, entry.blob_id, entry.blob_id)
            for entry in entries
            if hasattr(entry, "blob_id") and entry.path != folder
        }

    try:
        return hub_calls.retried(request)
    except EntryNotFoundError:
        return {}
