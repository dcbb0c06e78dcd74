"""A folder on this machine."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import BinaryIO

from filelock import FileLock, Timeout

from hfx.common.errors import HfxError, explained
from hfx.stores.base import (
    PARTIAL,
    FileInfo,
    Listing,
    Removal,
    StepwiseStore,
    Upload,
    UploadReceipt,
)

_PRIVATE = ".hfx"
_LOCK = f"{_PRIVATE}/lock"
_NEVER_LISTED = (".git", "lost+found")


class LocalStore(StepwiseStore):
    """It is `OnDisk` and `Locking`. A file appears by a rename, after it was flushed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = Path(os.path.abspath(os.path.expanduser(path)))
        self.url = str(self._root)
        self.given = os.fspath(path)

    def files(self, depth: int | None = None) -> Listing:
        with explained(self._root):
            return dict(_walk(self._root, "", depth, frozenset()))

    def info(self, name: str) -> FileInfo | None:
        with explained(self._root / name), suppress(FileNotFoundError, NotADirectoryError):
            status = (self._root / name).stat()
            return _info(status) if stat.S_ISREG(status.st_mode) else None
        return None

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with explained(self._root / name), (self._root / name).open("rb") as stream:
            yield stream

    def read(self, name: str) -> bytes | None:
        with explained(self._root / name), suppress(FileNotFoundError, NotADirectoryError):
            return (self._root / name).read_bytes()
        return None

    def at(self, name: str) -> "LocalStore":
        return LocalStore(self._root / name)

    def uncache(self, name: str, size: int) -> None:
        if sys.platform == "linux":
            with suppress(OSError), (self._root / name).open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, size, os.POSIX_FADV_DONTNEED)

    def local_path(self, name: str) -> str:
        return str(self._root / name)

    def locate(self, name: str) -> str:
        return self.local_path(name)

    @property
    def address(self) -> str:
        return self._root.resolve().as_posix()

    @contextmanager
    def session(self) -> Iterator[None]:
        private = self._root / _PRIVATE
        missing = [folder for folder in (private, *private.parents) if not folder.exists()]
        with explained(self._root):
            private.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):  # Only what this call made, and only if it stayed empty.
                for folder in missing or [private]:
                    folder.rmdir()

    @contextmanager
    def lock(self) -> Iterator[None]:
        lock = FileLock(self._root / _LOCK)
        with explained(self._root):
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise HfxError(
                    f"Another hfx call is writing to {self}. Wait for it to end, then run again."
                ) from None
        try:
            with explained(self._root):
                for leftover in (self._root / _PRIVATE).glob(f"*{PARTIAL}"):
                    leftover.unlink()
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and there the release removes it.
                (self._root / _LOCK).unlink()
            lock.release()

    def require_removable(self, names: Iterable[str]) -> None:
        for folder in {(self._root / name).parent for name in names}:
            with explained(folder):
                if not os.access(folder, os.W_OK):
                    raise PermissionError(errno.EACCES, "read-only", str(folder))

    def create(self, name: str, workspace: str) -> Upload:
        return _LocalUpload(self._root / workspace, self._root / name)

    def copy(self, name: str, receipt: UploadReceipt, new_name: str) -> UploadReceipt:
        old, new = self._root / name, self._root / new_name
        with explained(new):
            new.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(old, new)
            except FileExistsError:  # The same task ran before.
                pass
            except OSError:  # No hard links here.
                upload = _LocalUpload(self._root / _PRIVATE, new)
                with old.open("rb") as stream:
                    shutil.copyfileobj(stream, upload)
                upload.finish(Event())
            _flush_folder(new.parent)
        return {}

    def _write(self, name: str, data: bytes) -> None:
        upload = _LocalUpload(self._root / _PRIVATE, self._root / name)
        try:
            upload.write(data)
            upload.finish(Event())
        except BaseException:
            upload.discard()
            raise

    def _remove(self, removal: Removal) -> None:
        path = self._root / removal.path
        with explained(path), suppress(FileNotFoundError):
            if removal.move_to:
                (self._root / removal.move_to).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self._root / removal.move_to)
            else:
                path.unlink()
        with suppress(OSError):
            for folder in Path(removal.path).parents[:-1]:
                (self._root / folder).rmdir()


class _LocalUpload(Upload):
    """Written in a workspace, and renamed once it is whole."""

    def __init__(self, workspace: Path, final: Path) -> None:
        super().__init__(workspace)
        self._final = final

    def flush(self) -> None:
        with explained(self._final):
            os.fsync(self._file.fileno())

    def finish(self, stop: Event) -> UploadReceipt:
        self.flush()
        with explained(self._final):
            self._file.close()
            if not self._final.parent.is_dir():
                self._final.parent.mkdir(parents=True, exist_ok=True)
                _flush_folder(self._final.parent.parent)
            with suppress(FileNotFoundError):
                shutil.copymode(self._final, self._path)
            self._move()
            _flush_folder(self._final.parent)
        return {}

    def _move(self) -> None:
        try:
            self._path.replace(self._final)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # The shard's folder is a link to another disk. No card names the shard yet.
            with open(shutil.move(self._path, self._final), "ab") as copy:
                os.fsync(copy.fileno())


def _flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _walk(
    folder: Path, prefix: str, depth: int | None, above: frozenset[Path]
) -> Iterator[tuple[str, FileInfo]]:
    if depth == 0 or not folder.is_dir() or (real := folder.resolve()) in above:
        return
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if entry.name in _NEVER_LISTED or name == _LOCK:
                continue
            if entry.is_dir():
                yield from _walk(Path(entry), f"{name}/", depth and depth - 1, above | {real})
                continue
            with suppress(FileNotFoundError):  # A broken link is listed, and fails when read.
                yield name, _info(os.stat(entry, follow_symlinks=entry.is_file()))


def _info(status: os.stat_result) -> FileInfo:
    stamp = f"{status.st_size}-{status.st_mtime_ns}"
    return FileInfo(status.st_size, stamp, f"{stamp}-{status.st_ctime_ns}-{status.st_ino}")
