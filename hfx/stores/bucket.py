"""A prefix in a bucket on the Hugging Face Hub. A bucket has neither commits nor conditions."""

import copy
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfFileSystem

from hfx.common.errors import ConflictError, HfxError, MissingError
from hfx.common.options import Access
from hfx.stores import compat
from hfx.stores.base import (
    Change,
    FileInfo,
    Listing,
    Removal,
    Store,
    Swap,
    Upload,
    UploadReceipt,
)
from hfx.stores.hub_client import HubClient, HubUpload, Login, scratch_for
from hfx.stores.local import LocalStore

_URL = re.compile(r"hf://buckets/(?P<bucket>[^/@]+/[^/@]+)(?:/(?P<folder>.*?))?/*")


class BucketStore(Store):
    """Unlike `HfFileSystem`, it caches no listing."""

    deduplicates = True

    def __init__(self, url: str, access: Access, options: Mapping[str, Any]) -> None:
        if not (match := _URL.fullmatch(url)):
            raise HfxError(f"{url} is not of the form hf://buckets/user/name[/folder].")
        if not compat.HAS_BUCKETS:
            raise HfxError(f"{url} needs a newer client. Run `pip install -U huggingface_hub`.")
        self._bucket: str = match["bucket"]
        self._folder: str = match["folder"] or ""
        self._private = access.private
        login = Login.of(options.get("token") if access.token is None else access.token)
        self._client = HubClient(replace(login, endpoint=options.get("endpoint") or login.endpoint))

    @property
    def url(self) -> str:  # type: ignore[override]
        return f"hf://buckets/{self._bucket}/{self._folder}".rstrip("/")

    def stock_options(self) -> dict[str, Any]:
        """The `storage_options` with which stock sees the bucket as it is now."""
        HfFileSystem.clear_instance_cache()
        return {"token": self._client.login.token, "endpoint": self._client.login.endpoint}

    def at(self, name: str) -> "BucketStore":
        other = copy.copy(self)
        inside = posixpath.dirname(self._folder) if name == ".." else self._path(name)
        other._folder = inside.strip("/")
        return other

    def files(self, depth: int | None = None) -> Listing:
        # A prefix is compared as text, so the Hub also lists `data-old` for `data`.
        entries = self._entries("list_bucket_tree", prefix=self._folder or None, recursive=True)
        prefix = self._path("")
        inside = {path.removeprefix(prefix): i for path, i in entries if path.startswith(prefix)}
        return {name: info for name, info in inside.items() if not depth or name.count("/") < depth}

    def info(self, name: str) -> FileInfo | None:
        path = self._path(name).rstrip("/")
        return dict(self._entries("get_bucket_paths_info", paths=[path])).get(path)

    def open(self, name: str) -> Any:
        return self._client.open(self._file_url(name), self.locate(name))

    def read(self, name: str) -> bytes | None:
        with suppress(MissingError):
            return self._client.read(self._file_url(name), self.locate(name))
        return None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self._client.read_range(self._file_url(name), start, stop, self.locate(name))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._client.require_token(self.url)
        try:
            is_private = self._call("bucket_info").private
        except MissingError:
            self._call("create_bucket", private=self._private, exist_ok=True)
        else:
            if self._private and not is_private:
                raise HfxError(
                    f"The bucket of {self} is public, and private applies only to a new one. "
                    "Make it private on the Hub, or choose another name."
                )
        try:
            yield
        finally:
            HfFileSystem.clear_instance_cache()  # Stock would go on with the old card and listing.

    def create(self, name: str, workspace: str) -> Upload:
        def send(path: Path) -> UploadReceipt:
            self._call("batch_bucket_files", add=[(path, self._path(name))])
            return {}

        return HubUpload(Path(self.scratch().locate(workspace)), self.url, send)

    def copy(self, name: str, receipt: UploadReceipt, new_name: str) -> UploadReceipt:
        if (info := self.info(name)) is None:
            raise MissingError(f"{self.locate(name)} does not exist.")
        self._call("batch_bucket_files", copy=[self._copy_of(info, new_name)])
        return {}

    def scratch(self) -> LocalStore:
        return scratch_for(self._client.login.endpoint, self.url)

    def commit(self, change: Change) -> None:
        """A batch is neither atomic nor ordered, so each step is one of its own."""
        self._write(change.writes)
        if change.swap:
            self._swap(change.swap)
        files = self.files() if any(change.removals) else {}
        for group in change.removals:
            self._remove([removal for removal in group if removal.applies_to(files)], files)

    def remove(self, name: str) -> None:
        self._call("batch_bucket_files", delete=[self._path(name)])

    def _write(self, writes: Mapping[str, bytes]) -> None:
        if added := [(data, self._path(name)) for name, data in writes.items()]:
            with compat.without_progress_bars():
                self._call("batch_bucket_files", add=added)

    def _swap(self, swap: Swap) -> None:
        if self.read(swap.name) != swap.old:
            raise ConflictError(self.locate(swap.name))
        if swap.new is None:
            self.remove(swap.name)
        else:
            self._write({swap.name: swap.new})

    def _remove(self, removals: Sequence[Removal], files: Listing) -> None:
        if moved := [self._copy_of(files[r.path], r.move_to) for r in removals if r.move_to]:
            self._call("batch_bucket_files", copy=moved)
        if paths := [self._path(removal.path) for removal in removals]:
            self._call("batch_bucket_files", delete=paths)

    def _copy_of(self, info: FileInfo, name: str) -> tuple[str, str, str, str]:
        return "bucket", self._bucket, info.version, self._path(name)

    def _path(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    def _file_url(self, name: str) -> str:
        root = f"{self._client.login.endpoint}/buckets/{self._bucket}"
        return f"{root}/resolve/{quote(self._path(name), safe='')}"

    def _entries(self, method: str, **arguments: Any) -> list[tuple[str, FileInfo]]:
        return [
            (entry.path, FileInfo(entry.size, entry.xet_hash, entry.xet_hash))
            for entry in self._call(method, **arguments)
            if entry.type == "file"
        ]

    def _call(self, method: str, **arguments: Any) -> Any:
        def request() -> Any:
            result = getattr(self._client.login.api, method)(self._bucket, **arguments)
            return list(result) if isinstance(result, Iterator) else result

        with self._client.explained(self.url):
            return self._client.retried(request)
