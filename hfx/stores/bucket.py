"""A prefix in a bucket on the Hugging Face Hub. A bucket has neither commits nor conditions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfFileSystem, constants

from hfx.common.errors import HfxError, MissingError
from hfx.common.options import Access
from hfx.stores import compat
from hfx.stores.base import FileInfo, Listing, Removal, StepwiseStore, UploadReceipt
from hfx.stores.hub import HubStore, Login
from hfx.stores.local import LocalStore

_URL = re.compile(r"hf://buckets/(?P<bucket>[^/@]+/[^/@]+)(?:/(?P<folder>.*?))?/*")


class BucketStore(HubStore, StepwiseStore):
    """Unlike `HfFileSystem`, it caches no listing."""

    kind = "bucket"

    def __init__(self, url: str, access: Access, options: Mapping[str, Any]) -> None:
        if not (match := _URL.fullmatch(url)):
            raise HfxError(f"{url} is not of the form hf://buckets/user/name[/folder].")
        if not compat.HAS_BUCKETS:
            raise HfxError(f"{url} needs a newer client. Run `pip install -U huggingface_hub`.")
        self._bucket: str = match["bucket"]
        self._target = {"bucket_id": self._bucket}
        token = options.get("token") if access.token is None else access.token
        login = Login(token, options.get("endpoint") or constants.ENDPOINT)
        super().__init__(login, match["folder"] or "", access.private)

    def files(self, depth: int | None = None) -> Listing:
        tree = self._entries("list_bucket_tree", prefix=self.folder or None, recursive=True)
        return self._inside(tree, depth)

    def info(self, name: str) -> FileInfo | None:
        path = self._path(name).rstrip("/")
        return self._entries("get_bucket_paths_info", paths=[path]).get(path)

    def is_unchanged(self, name: str, info: FileInfo) -> bool:
        """A link serves one content for good, so there is no need to ask."""
        link = self._client.links.get(self._file_url(name))
        if link and link.xet_hash:
            return link.xet_hash == info.version
        return super().is_unchanged(name, info)

    def read(self, name: str) -> bytes | None:
        with suppress(MissingError):
            return super().read(name)
        return None

    def fsspec_options(self) -> dict[str, Any]:
        HfFileSystem.clear_instance_cache()
        return {"token": self._client.login.given, "endpoint": self._client.login.endpoint}

    @contextmanager
    def _prepared(self, dry_run: bool) -> Iterator[None]:
        try:
            with super()._prepared(dry_run):
                yield
        finally:
            HfFileSystem.clear_instance_cache()  # Its users would go on with the old listing.

    def copy(self, name: str, receipt: UploadReceipt | None, new_name: str) -> UploadReceipt:
        if (info := self.info(name)) is None:
            raise MissingError(f"{self.locate(name)} does not exist.")
        self._call("batch_bucket_files", copy=[self._copy_of(info, new_name)])
        return {}

    def remove(self, name: str) -> None:
        self._call("batch_bucket_files", delete=[self._path(name)])

    def scratch(self) -> LocalStore:
        return self._scratch_for(self.url)

    def _is_private(self) -> bool:
        return bool(self._call("bucket_info").private)

    def _create(self, private: bool) -> None:
        self._call("create_bucket", private=private, exist_ok=True)

    def _upload(self, name: str, path: Path) -> UploadReceipt:
        self._call("batch_bucket_files", add=[(path, self._path(name))])
        return {}

    def _write(self, name: str, data: bytes) -> None:
        with compat.without_progress_bars():
            self._call("batch_bucket_files", add=[(data, self._path(name))])

    def _remove_all(self, groups: Sequence[Sequence[Removal]]) -> None:
        """A batch is neither atomic nor ordered, so each step is one of its own."""
        files = self.files() if any(groups) else {}
        for group in groups:
            removals = [removal for removal in group if removal.applies_to(files)]
            if moved := [self._copy_of(files[r.path], r.move_to) for r in removals if r.move_to]:
                self._call("batch_bucket_files", copy=moved)
            if paths := [self._path(removal.path) for removal in removals]:
                self._call("batch_bucket_files", delete=paths)

    def _copy_of(self, info: FileInfo, name: str) -> tuple[str, str, str, str]:
        return "bucket", self._bucket, info.version, self._path(name)

    @property
    def _root(self) -> str:
        return f"hf://buckets/{self._bucket}"

    def _file_url(self, name: str) -> str:
        root = f"{self._client.login.endpoint}/buckets/{self._bucket}"
        return f"{root}/resolve/{quote(self._path(name), safe='')}"

    def _entries(self, method: str, **arguments: Any) -> Listing:
        return {
            entry.path: FileInfo(entry.size, entry.xet_hash, entry.xet_hash)
            for entry in self._call(method, **arguments)
            if entry.type == "file"
        }
