"""A folder behind any fsspec URL, Azure's among them."""

import copy
import io
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from operator import itemgetter
from threading import Event
from typing import Any, BinaryIO

import fsspec
import fsspec.asyn
from fsspec.utils import infer_storage_options, tokenize

from hfx.common.errors import HfxError, MissingError, OutageError, StoppedError
from hfx.common.threads import Result
from hfx.stores.base import FileInfo, Listing, StepwiseStore, Upload, UploadReceipt, exactly
from hfx.stores.compat import GrowingCache
from hfx.stores.requests import TransientError, retried, scrub, without_credentials

_PART_SIZE = 16 << 20
_MOST_PARTS = 9000
_COPY_POLLS = 60  # About an hour.
_STAMP_KEYS = ("ETag", "etag", "generation", "xet_hash", "mtime", "LastModified", "created")
_STATUS_NAMES = ("status_code", "status", "code")
# Those whose URLs hold a host and a login.
_WITH_LOGIN = ("ftp://", "sftp://", "smb://", "ssh://")
_PASSWORD = re.compile(r"(?P<user>\w+://[^/:@]*):(?P<word>[^/]*)(?=@)")

# What fsspec says of a file.
Details = Mapping[str, Any]

# The open file systems, by process, thread (None if all share it) and connection. A forked child
# keeps its parent's entries unused: freeing one would close the parent's sockets.
_open: dict[tuple[int, int | None, str], Any] = {}
_lock = threading.Lock()


class DeniedError(HfxError):
    """The credentials lack a right."""


class FsspecStore(StepwiseStore):
    """Uploads whole files, and compares a swapped file just before it replaces it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if url.startswith(_WITH_LOGIN) and (match := _PASSWORD.match(url)):
            # As an option, it reaches stock and stays out of every URL that is printed or cached.
            url = match["user"] + url[match.end() :]
            options = {"password": match["word"], **options}
        self._given = url.rstrip("/")
        self.url = without_credentials(self._given)
        self.given_options = bool(options)
        self.options = dict(options)
        without_path = re.sub(r"(?<=://)([^/]*)/.*?(?=::|$)", r"\1", self._given, count=1)
        self._connection = tokenize(without_path, options)
        with self._explained():
            is_async = fsspec.get_filesystem_class(url.partition("://")[0]).async_impl
        # A cached listing would hide what other writers have done. Some file systems that block
        # hand every other option on to a client that rejects it.
        self.options |= {"use_listings_cache": False} if is_async else {"skip_instance_cache": True}

    def _add_option(self, group: str, **defaults: Any) -> None:
        self.options[group] = {**defaults, **(self.options.get(group) or {})}

    @property
    def _fs(self) -> Any:
        return filesystem(self._given, self.options, self._connection)

    def _disconnect(self) -> Any:
        """This thread's connection may be dead. Those on an event loop mend themselves."""
        return _open.pop(_own(self._connection), None)

    def _path(self, name: str = "") -> str:
        root = fsspec.core.strip_protocol(self._given.partition("::")[0])
        return str(posixpath.join(root, name)).rstrip("/")

    @property
    def login(self) -> dict[str, Any]:
        """The options that stand in the URL. They are lost from the paths that a glob matches."""
        in_url = infer_storage_options(self.url) if self.url.startswith(_WITH_LOGIN) else {}
        return {name: in_url[name] for name in ("host", "port", "username") if name in in_url}

    def fsspec_options(self) -> dict[str, Any]:
        return {**self.login, **copy.deepcopy(self.options)}

    def files(self, depth: int | None = None) -> Listing:
        with self._explained():
            prefix = f"{self._path()}/"
            # Object stores list a whole tree in one go.
            is_flat = depth is None and self._fs.async_impl
            found = self._find() if is_flat else dict(self._walk(self._path(), depth))
        return {
            path.removeprefix(prefix): file_info(details)
            for path, details in found.items()
            if path.startswith(prefix) and details["type"] == "file" and not path.endswith("/")
        }

    def _find(self) -> Mapping[str, Details]:
        return dict(self._fs.find(self._path(), detail=True))

    def _walk(self, folder: str, depth: int | None) -> Iterator[tuple[str, Details]]:
        """fsspec's own walk passes over a folder that it fails to list."""
        try:
            entries = self._list(folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        for details in sorted(entries, key=itemgetter("name")):
            path = details["name"].rstrip("/")
            if details["type"] != "directory":
                yield path, details
            elif depth != 1 and path.startswith(f"{folder}/"):
                yield from self._walk(path, depth and depth - 1)

    def _list(self, folder: str) -> list[Details]:
        return list(self._fs.ls(folder, detail=True))

    def info(self, name: str) -> FileInfo | None:
        with self._explained(name), suppress(FileNotFoundError):
            details = self._fs.info(self._path(name))
            return file_info(details) if details["type"] == "file" else None
        return None

    def open(self, name: str) -> Any:
        with self._explained(name):
            file = self._fs.open(self._path(name), "rb", cache_type="none")
        if hasattr(file, "cache"):  # Its errors are explained, and not those of its reader.
            file.cache = GrowingCache(self._explained(name)(file.cache.fetcher), file.size)
        return file

    def read(self, name: str) -> bytes | None:
        with self._explained(name), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(name)))
        return None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        request = partial(self._get_range, name, start, stop)
        data = self._request(request, name) if start < stop else b""
        return exactly(data, start, stop, self.locate(name))

    def _get_range(self, name: str, start: int, stop: int) -> bytes:
        # Without a call for ranges, a file system opens the file, and would read ahead.
        plain = type(self._fs).cat_file is fsspec.AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if plain and not self._fs.async_impl else {}
        return bytes(self._fs.cat_file(self._path(name), start=start, end=stop, **options))

    def at(self, name: str) -> "FsspecStore":
        other = copy.copy(self)
        protocol, _, path = self._given.partition("://")
        inside = posixpath.dirname(path) if name == ".." else posixpath.join(path, name)
        other._given = f"{protocol}://{(inside or path).rstrip('/')}"
        other.url = without_credentials(other._given)
        return other

    def create(self, name: str, workspace: str) -> Upload:
        return RemoteUpload(lambda file, stop: self._upload(file, name, stop))

    def copy(self, name: str, receipt: UploadReceipt | None, new_name: str) -> UploadReceipt:
        with self._explained(new_name):
            self._make_parent(new_name)
            try:
                self._fs.cp_file(self._path(name), self._path(new_name))
            except NotImplementedError:
                with self.open(name) as stream:
                    self._upload(stream, new_name, Event())
        return {}

    def _write(self, name: str, data: bytes) -> None:
        with self._explained(name):
            self._make_parent(name)
            self._fs.pipe_file(self._path(name), data)

    def remove(self, name: str) -> None:
        with suppress(MissingError), self._explained(name):
            self._delete(name)

    def _delete(self, name: str) -> None:
        self._fs.rm_file(self._path(name))

    def _make_parent(self, name: str) -> None:
        self._fs.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)

    def _upload(self, file: BinaryIO, name: str, stop: Event) -> None:
        part_size = max(_PART_SIZE, file.seek(0, io.SEEK_END) // _MOST_PARTS)
        file.seek(0)
        with self._explained(name):
            self._make_parent(name)
            # Not in a `with`: closing after an error would store the part that was sent.
            upload = self._fs.open(self._path(name), "wb", block_size=part_size)
            try:
                while part := file.read(part_size):
                    if stop.is_set():
                        raise StoppedError
                    upload.write(part)
                upload.close()
            except BaseException:
                with suppress(Exception):
                    self._abandon(upload, name)
                raise

    def _abandon(self, upload: Any, name: str) -> None:
        if isinstance(upload, fsspec.spec.AbstractBufferedFile):
            try:
                upload.discard()
            finally:
                upload.closed = True
        else:  # The store writes in place.
            upload.close()
            self._delete(name)

    def _request(self, call: Callable[[], Result], name: str) -> Result:
        """Repeat `call` while it fails in a way that may pass, and explain the rest."""
        return retried(self._explained(name)(call))

    @contextmanager
    def _explained(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except HfxError:
            raise
        except Exception as error:
            explained = self._explain(error, self.locate(name), scrub(error, self.options))
            if isinstance(explained, OutageError):
                self._disconnect()
            raise explained from None  # The library's own error may quote a credential.

    def _explain(self, error: Exception, where: str, detail: str) -> HfxError:
        status = _status_of(error)
        if isinstance(error, FileNotFoundError) or status == 404:
            return MissingError(f"{where} does not exist. ({detail})")
        if isinstance(error, PermissionError) or status in (401, 403):
            return DeniedError(
                f"Access to {where} was denied. Check the credentials and their rights. ({detail})"
            )
        if isinstance(error, ImportError | ValueError | TypeError | NotImplementedError):
            return HfxError(f"Cannot use {where}. Check the URL and storage_options. ({detail})")
        if status and status < 500 and status not in (408, 409, 429):
            return HfxError(f"The store refused the request for {where}. ({detail})")
        return TransientError(f"The store at {where} failed or cannot be reached. ({detail})")


class RemoteUpload(Upload):
    """Collects the bytes on this machine, and sends them at the end."""

    def __init__(self, send: Callable[[BinaryIO, Event], None]) -> None:
        super().__init__(None)
        self._upload = send

    def finish(self, stop: Event) -> UploadReceipt:
        with self._file:
            self._upload(self._file, stop)
        return {}


class AzureStore(FsspecStore):
    """Waits for copies, which Azure may finish long after it has accepted them."""

    def copy(self, name: str, receipt: UploadReceipt | None, new_name: str) -> UploadReceipt:
        def require_finished() -> None:
            status = self._ask(new_name, "get_blob_properties").copy.status
            problem = f"Azure did not finish copying {self.locate(name)} to {new_name}"
            if status == "pending":
                raise TransientError(f"{problem} in time.", _COPY_POLLS)
            if status not in (None, "success"):
                raise OutageError(f"{problem}: it is {status}. Run again.")

        super().copy(name, receipt, new_name)
        self._request(require_finished, new_name)
        return {}

    def _find(self) -> Mapping[str, Details]:
        found = self._fs.find(self._path(), detail=True)
        return found if isinstance(found, dict) else {}  # For a file, adlfs gives a list.

    def _delete(self, name: str) -> None:
        self._ask(name, "delete_blob")  # Older releases of adlfs have no rm_file.

    def _ask(self, name: str, method: str) -> Any:
        fs = self._fs
        container, blob, _ = fs.split_path(self._path(name))

        async def request() -> Any:
            async with fs.service_client.get_blob_client(container, blob) as client:
                return await getattr(client, method)()

        return fsspec.asyn.sync(fs.loop, request)

    def _make_parent(self, name: str) -> None:
        """Blobs need no folders, and a mistyped container must not be created."""


def file_info(details: Details) -> FileInfo:
    if tag := details.get("etag"):  # Azure quotes it in a header, and not in a listing.
        details = {**details, "etag": '"{}"'.format(str(tag).strip('"'))}
    stamp = next((str(details[key]) for key in _STAMP_KEYS if details.get(key)), "")
    size = int(details["size"] or 0)
    # Only a content hash or a generation proves that a file was not rewritten.
    exact = any(details.get(key) for key in _STAMP_KEYS[:4])
    return FileInfo(size, f"{size}-{stamp}", stamp if exact else "")


def _status_of(error: Exception) -> int | None:
    """The HTTP status in an error of Azure's client, which adlfs may wrap, aiohttp or gcsfs."""
    places = (error.__cause__, "status_code"), *((error, name) for name in _STATUS_NAMES)
    given = (getattr(holder, name, None) for holder, name in places)
    return next((each for each in given if isinstance(each, int) and each >= 400), None)


def filesystem(url: str, options: Mapping[str, Any], key: str) -> Any:
    """One for the process if it runs on an event loop, else one for each thread."""
    shared, own = (os.getpid(), None, key), _own(key)
    if (found := _open.get(shared)) is not None:
        return found
    if (found := _open.get(own)) is not None:
        found.invalidate_cache()
        return found
    with _lock:
        if (found := _open.get(shared)) is None:
            found = fsspec.core.url_to_fs(url, **options)[0]
            _open[shared if found.async_impl else own] = found
    return found


def _own(key: str) -> tuple[int, int, str]:
    return os.getpid(), threading.get_ident(), key


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    fsspec.asyn.reset_lock()  # Older releases would wait for the parent's event loop.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
