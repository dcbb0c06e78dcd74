"""A folder on an SSH server."""

import posixpath
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import PurePosixPath
from threading import Event
from typing import Any, BinaryIO

from hfx.common.errors import HfxError, MissingError, StoppedError
from hfx.stores.base import PARTIAL, Change, Removal, Upload
from hfx.stores.remote import DeniedError, Details, FsspecStore, RemoteUpload
from hfx.stores.requests import RangeFile, filesystem, forget


class SftpStore(FsspecStore):
    """SFTP writes in place, so a file is sent under a hidden name and renamed once it is whole."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        del self.options["skip_instance_cache"]  # It keeps no listings, and connecting is slow.

    @property
    def _fs(self) -> Any:
        connect = partial(filesystem, self._given, key=self._connection)
        options = {**self.options, "skip_instance_cache": True}
        if not connect(options).client.get_transport().is_active():  # Servers drop idle clients.
            forget(self._connection)
        return connect(options)

    def open(self, name: str) -> Any:
        """A connection serves one thread, and a file may be read from any."""
        if (info := self.info(name)) is None:
            raise MissingError(f"{self.locate(name)} does not exist.")
        return RangeFile(self.locate(name), info.size, partial(self.read_range, name))

    def create(self, name: str, workspace: str) -> Upload:
        return RemoteUpload(lambda file, stop: self._upload(file, name, stop, workspace))

    def commit(self, change: Change) -> None:
        super().commit(change)
        removed = (PurePosixPath(removal.path) for group in change.removals for removal in group)
        folders = {str(folder) for path in removed for folder in path.parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with self._explained(folder), suppress(OSError):  # It is not empty.
                self._fs.rmdir(self._path(folder))

    def _list(self, folder: str) -> list[Details]:
        if self._fs.info(folder or "/")["type"] != "directory":
            return []
        entries = super()._list(folder or "/")
        return [self._followed(each) if each["type"] == "link" else each for each in entries]

    def _followed(self, link: Details) -> Details:
        """A broken link is listed, and fails when read. One to a folder is not followed."""
        with suppress(FileNotFoundError):
            target: Details = self._fs.info(link["name"])
            return link if target["type"] == "directory" else target
        return {**link, "type": "file"}

    def _get_range(self, name: str, start: int, stop: int) -> bytes:
        with self._fs.open(self._path(name), "rb") as file:
            stop = min(stop, file.stat().st_size)
            # `read` would wait for each 32 kB before it asks for the next.
            return b"".join(file.readv([(start, stop - start)])) if start < stop else b""

    def _write(self, name: str, data: bytes) -> None:
        self._upload(BytesIO(data), name, Event())

    def _upload(self, file: BinaryIO, name: str, stop: Event, workspace: str = "") -> None:
        def check(sent: int, total: int) -> None:
            if stop.is_set():
                raise StoppedError

        draft = posixpath.join(workspace or self.workspace, f"{uuid.uuid4().hex}{PARTIAL}")
        file.seek(0)
        with self._explained(name):
            self._make_parent(draft)
            try:
                self._fs.ftp.putfo(file, self._path(draft), callback=check)
                self._move(draft, name)
            except BaseException:
                with suppress(Exception):
                    self._delete(draft)
                raise

    def _remove(self, removal: Removal) -> None:
        if not removal.move_to:
            return super()._remove(removal)
        with self._explained(removal.path), suppress(FileNotFoundError):
            self._move(removal.path, removal.move_to)
        return None

    def _move(self, name: str, new_name: str) -> None:
        self._make_parent(new_name)
        self._fs.mv(self._path(name), self._path(new_name))

    def _make_parent(self, name: str) -> None:
        for folder in reversed(_missing(self._fs, posixpath.dirname(self._path(name)))):
            try:
                self._fs.ftp.mkdir(folder)
            except OSError:
                if not self._fs.isdir(folder):  # Otherwise another thread was faster.
                    raise

    def _explain(self, error: Exception, where: str, detail: str) -> HfxError:
        if any(kind.__name__ == "AuthenticationException" for kind in type(error).__mro__):
            return DeniedError(f"The server of {where} did not accept the login. ({detail})")
        return super()._explain(error, where, detail)


def _missing(fs: Any, folder: str) -> list[str]:
    """The folders to create, innermost first."""
    above = posixpath.dirname(folder)
    return [] if above == folder or fs.isdir(folder) else [folder, *_missing(fs, above)]
