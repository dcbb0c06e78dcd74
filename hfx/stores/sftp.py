"""A folder on an SSH server."""

import copy
import posixpath
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import PurePosixPath
from threading import Event
from typing import Any, BinaryIO

from hfx.common.errors import HfxError, MissingError, StoppedError
from hfx.stores.base import PARTIAL, File, Range, Removal, Upload, UploadReceipt, exactly
from hfx.stores.compat import hard_link
from hfx.stores.local import limits_of
from hfx.stores.remote import DeniedError, Details, FsspecStore, RemoteUpload, filesystem
from hfx.stores.requests import RangeFile

# A draft that outlasts a turn. Its name tells whose it is.
_COPY = ".copy"


class SftpStore(FsspecStore):
    """SFTP writes in place, so a file is sent under a hidden name and renamed once it is whole."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        del self.options["skip_instance_cache"]  # It keeps no listings, and connecting is slow.
        self._is_private = False

    @property
    def _fs(self) -> Any:
        connect = partial(filesystem, self._given, key=self._connection)
        options = {**self.options, "skip_instance_cache": True}
        if not connect(options).client.get_transport().is_active():  # Servers drop idle clients.
            self._disconnect()
        return connect(options)

    def _disconnect(self) -> None:
        if (fs := super()._disconnect()) is not None:
            fs.client.close()  # Its thread would keep it open for ever.

    def open(self, name: str) -> Any:
        """A connection serves one thread, and a file may be read from any."""
        if (info := self.info(name)) is None:
            raise MissingError(f"{self.locate(name)} does not exist.")
        return RangeFile(self.locate(name), info.size, partial(self.read_range, name))

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self.read_ranges(name, [(start, stop)])[0]

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        """One connection has them all in flight. `read` would wait for each 32 kB in turn."""

        def request() -> dict[Range, bytes]:
            with self._fs.open(self._path(name), "rb") as file:
                size = file.stat().st_size
                inside = sorted({(start, stop) for start, stop in ranges if start < stop <= size})
                pieces = file.readv([(start, stop - start) for start, stop in inside])
                return dict(zip(inside, pieces, strict=True))

        found = self._request(request, name)
        return [exactly(found.get(each, b""), *each, self.locate(name)) for each in ranges]

    def as_private_as(self, files: Iterable[File]) -> "SftpStore":
        """The server's groups are not this machine's, so only the owner is left."""
        other = copy.copy(self)
        other._is_private |= bool(limits_of(files))
        return other

    def create(self, name: str, workspace: str) -> Upload:
        return RemoteUpload(lambda file, stop: self._send(file, name, _draft_in(workspace), stop))

    def copy(self, name: str, receipt: UploadReceipt | None, new_name: str) -> UploadReceipt:
        """Where the server makes no hard links, the bytes pass through this machine."""
        with self._explained(new_name), suppress(OSError):
            self._make_parent(new_name)
            hard_link(self._fs.ftp, self._fs.ftp.normalize(self._path(name)), self._path(new_name))
            return {}
        draft = posixpath.join(self.workspace, posixpath.basename(new_name) + _COPY)
        with self.open(name) as stream:
            self._send(stream, new_name, draft, Event())
        return {}

    def _abort_uploads(self, marks: Collection[str]) -> None:
        with self._explained(self.workspace), suppress(FileNotFoundError):
            for name in self._fs.ftp.listdir(self._path(self.workspace)):
                path, is_marked = f"{self.workspace}/{name}", any(mark in name for mark in marks)
                with suppress(OSError):  # Only an empty folder goes.
                    if name.endswith(PARTIAL) or (is_marked and name.endswith(_COPY)):
                        self._delete(path)
                    elif is_marked:
                        self._fs.ftp.rmdir(self._path(path))

    def _remove_all(self, groups: Sequence[Sequence[Removal]]) -> None:
        super()._remove_all(groups)
        removed = (PurePosixPath(removal.path) for group in groups for removal in group)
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

    def _write(self, name: str, data: bytes) -> None:
        # Drafts directly in the workspace are made only during a turn.
        folder = posixpath.dirname(name) if name.startswith(self.workspace) else self.workspace
        self._send(BytesIO(data), name, _draft_in(folder), Event())

    def _send(self, file: BinaryIO, name: str, draft: str, stop: Event) -> None:
        def check(sent: int, total: int) -> None:
            if stop.is_set():
                raise StoppedError

        file.seek(0)
        with self._explained(name):
            self._make_parent(draft)
            try:
                if self._is_private:
                    with self._fs.ftp.open(self._path(draft), "wb") as empty, suppress(OSError):
                        empty.chmod(0o600)
                self._fs.ftp.putfo(file, self._path(draft), callback=check)
                self._move(draft, name)
            except BaseException:
                with suppress(Exception):
                    self._delete(draft)
                raise

    def _remove(self, removal: Removal) -> None:
        if removal.move_to:
            with self._explained(removal.path), suppress(FileNotFoundError):
                self._move(removal.path, removal.move_to)
        else:
            self.remove(removal.path)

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


def _draft_in(folder: str) -> str:
    return posixpath.join(folder, f"{uuid.uuid4().hex}{PARTIAL}")


def _missing(fs: Any, folder: str) -> list[str]:
    """The folders to create, innermost first."""
    above = posixpath.dirname(folder)
    return [] if above == folder or fs.isdir(folder) else [folder, *_missing(fs, above)]
