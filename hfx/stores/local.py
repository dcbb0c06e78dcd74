"""A folder on a local or mounted disk."""

import copy
import errno
import os
import posixpath
import shutil
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path
from threading import Event
from typing import BinaryIO

from hfx.common.errors import HfxError, explained
from hfx.stores.base import (
    PARTIAL,
    TURN,
    Change,
    File,
    FileInfo,
    Listing,
    Locks,
    Range,
    Removal,
    StepwiseStore,
    Upload,
    UploadReceipt,
    exactly,
)

_NEVER_LISTED = (".git", "lost+found")
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}

# For each source that not everyone may read: the group that may, or None if only its owner.
Limits = frozenset[int | None]


class LocalStore(StepwiseStore):
    """A file appears by a rename, after it was flushed."""

    is_local = True

    def __init__(self, path: str | os.PathLike[str], limits: Limits = frozenset()) -> None:
        self._root = Path(os.path.abspath(os.path.expanduser(path)))
        self.url = str(self._root)
        self.given = os.fspath(path)
        self._limits = limits

    def files(self, depth: int | None = None) -> Listing:
        with explained(self._root):
            found = _walk(self._root, "", depth, frozenset())
            return {name: info for name, info in found if not self._is_lock(name)}

    def _is_lock(self, name: str) -> bool:
        return bool(
            self.workspace and name.endswith(TURN) and posixpath.dirname(name) == self.workspace
        )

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

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self.read_ranges(name, [(start, stop)])[0]

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        path, pieces = f"{self.url}/{name}", []  # A `Path` would cost more than a small read.
        with explained(path), open(path, "rb", buffering=0) as file:
            for start, stop in ranges:
                file.seek(start)
                piece = file.read(stop - start)
                # One call gives 2 GB at most.
                while len(piece) < stop - start and (more := file.read(stop - start - len(piece))):
                    piece += more
                pieces.append(exactly(piece, start, stop, path))
        return pieces

    def at(self, name: str) -> "LocalStore":
        return LocalStore(self._root / name)

    def uncache(self, name: str, size: int) -> None:
        if sys.platform == "linux":
            with suppress(OSError), (self._root / name).open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, size, os.POSIX_FADV_DONTNEED)

    def locate(self, name: str) -> str:
        return str(self._root / name)

    @cached_property
    def address(self) -> str:
        return self._root.resolve().as_posix()

    @contextmanager
    def _prepared(self, dry_run: bool) -> Iterator[None]:
        if dry_run:
            yield
            return
        workspace = self._root / self.workspace
        missing = [folder for folder in (workspace, *workspace.parents) if not folder.exists()]
        with explained(self._root):
            workspace.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):  # Only what this call made, and only if it stayed empty.
                for folder in missing or [workspace]:
                    folder.rmdir()

    @property
    def locks(self) -> Locks:
        return Locks(self._root / self.workspace)

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.locks.held(TURN) as is_alone:
            try:
                yield
            finally:
                self._tidy(is_alone)

    def as_private_as(self, files: Iterable[File]) -> "LocalStore":
        other = copy.copy(self)
        other._limits |= limits_of(files)
        return other

    def require_removable(self, names: Iterable[str]) -> None:
        for folder in {(self._root / name).parent for name in names}:
            with explained(folder):
                if not os.access(folder, os.W_OK):
                    raise PermissionError(errno.EACCES, "read-only", str(folder))

    def create(self, name: str, workspace: str) -> Upload:
        return DiskUpload(self._root / workspace, self._root / name, self._limits)

    def copy(self, name: str, receipt: UploadReceipt | None, new_name: str) -> UploadReceipt:
        old, new = self._root / name, self._root / new_name
        with explained(new), old.open("rb") as stream:
            _make_folder(new.parent)
            try:
                os.link(old.resolve(), new)
            except FileExistsError:  # The same task ran before.
                pass
            except OSError:  # No hard links here.
                self._send(stream, new.parent, new)
            _flush_folder(new.parent)
        return {}

    def commit(self, change: Change) -> None:
        for old, new in change.moves.items():
            with explained(self._root / new):
                _make_folder((self._root / new).parent)
                _move(self._root / old, self._root / new)
        for folder in {(self._root / new).parent for new in change.moves.values()}:
            _flush_folder(folder)
        super().commit(change)

    def remove(self, name: str) -> None:
        with explained(self._root / name):
            (self._root / name).unlink(missing_ok=True)

    def _tidy(self, is_alone: bool) -> None:
        """Remove the locks and drafts that stopped writers have left."""
        for path in self._in_workspace():
            with suppress(OSError):
                if path.suffix == ".lock":
                    self.locks.is_held(path.name)
                elif path.suffix == PARTIAL and is_alone:
                    path.unlink()

    def _abort_uploads(self, marks: Collection[str]) -> None:
        for path in self._in_workspace():
            with suppress(OSError):
                if any(mark in path.name for mark in marks) and path.is_dir():
                    path.rmdir()

    def _in_workspace(self) -> list[Path]:
        with suppress(OSError):
            return list((self._root / self.workspace).iterdir()) if self.workspace else []
        return []

    def _write_durably(self, name: str, data: bytes) -> None:
        """Removals follow, so all that was written up to here must be on the disk."""
        self._write(name, data, is_barrier=True)

    def _write(self, name: str, data: bytes, is_barrier: bool = False) -> None:
        final = self._root / name
        # Drafts directly in the workspace are made only during a turn.
        folder = final.parent if name.startswith(self.workspace) else self._root / self.workspace
        self._send(BytesIO(data), folder, final, is_barrier)

    def _send(self, stream: BinaryIO, folder: Path, final: Path, is_barrier: bool = False) -> None:
        upload = DiskUpload(folder, final, self._limits, is_barrier)
        try:
            shutil.copyfileobj(stream, upload)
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


class DiskUpload(Upload):
    """Written in a workspace, and renamed once it is whole."""

    def __init__(
        self, workspace: Path, final: Path, limits: Limits, is_barrier: bool = False
    ) -> None:
        """A barrier also empties the drive's own cache."""
        super().__init__(workspace)
        self._final, self._is_barrier = final, is_barrier
        if limits:
            with suppress(OSError):  # Some mounts give all files one mode.
                status = self._path.stat()
                group = stat.S_IRWXG if limits == {status.st_gid} else 0
                self._path.chmod(status.st_mode & (stat.S_IRWXU | group))

    def flush(self) -> None:
        with explained(self._final):
            _flush(self._file.fileno(), self._is_barrier)

    def finish(self, stop: Event) -> UploadReceipt:
        self.flush()
        with explained(self._final):
            self._file.close()
            _make_folder(self._final.parent)
            with suppress(OSError):
                shutil.copymode(self._final, self._path)
            _move(self._path, self._final)
            _flush_folder(self._final.parent, self._is_barrier)
        return {}


def limits_of(files: Iterable[File]) -> Limits:
    """Who may read these files, given also their folders from the named one down."""
    paths: set[str] = set()
    folders: set[tuple[str, str]] = set()
    for file in files:
        if path := file.local_path:
            paths.add(path)
            folders.add((file.folder.url, posixpath.dirname(file.name)))
            if os.path.islink(path):
                folders.add((os.path.dirname(os.path.realpath(path)), ""))
    for root, inside in folders:
        paths.update(str(root / each) for each in (Path(inside), *Path(inside).parents))
    limits: set[int | None] = set()
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            group, others = (0o050, 0o005) if stat.S_ISDIR(status.st_mode) else (0o040, 0o004)
            if status.st_mode & group != group:
                limits.add(None)
            elif status.st_mode & others != others:
                limits.add(status.st_gid)
    return frozenset(limits)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        _flush_folder(folder.parent)


def _move(old: Path, new: Path) -> None:
    try:
        old.replace(new)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise HfxError(
                f"The file system of {new.parent} cannot rename files, so hfx cannot write there "
                "safely. If it is a mounted bucket, write to the bucket's URL, such as s3://..."
            ) from error
        if error.errno != errno.EXDEV:
            raise
        # The folder is a link to another disk. Nothing refers to the file yet.
        with open(shutil.move(old, new), "ab") as copy:
            _flush(copy.fileno(), is_barrier=True)


def _flush_folder(folder: Path, is_barrier: bool = False) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _flush(descriptor, is_barrier)
        finally:
            os.close(descriptor)


def _flush(descriptor: int, is_barrier: bool) -> None:
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and is_barrier:  # There, fsync stops at the drive's cache.
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _walk(
    folder: Path, prefix: str, depth: int | None, above: frozenset[Path]
) -> Iterator[tuple[str, FileInfo]]:
    if depth == 0 or not folder.is_dir() or (real := folder.resolve()) in above:
        return
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        # Hidden names first: what is written there last then vouches for the files listed later.
        for entry in sorted(entries, key=lambda entry: not entry.name.startswith(".")):
            name = prefix + entry.name
            if entry.name in _NEVER_LISTED:
                continue
            if entry.is_dir():
                yield from _walk(Path(entry), f"{name}/", depth and depth - 1, above | {real})
                continue
            with suppress(FileNotFoundError):  # A broken link is listed, and fails when read.
                yield name, _info(os.stat(entry, follow_symlinks=entry.is_file()))


def _info(status: os.stat_result) -> FileInfo:
    stamp = f"{status.st_size}-{status.st_mtime_ns}"
    return FileInfo(status.st_size, stamp, f"{stamp}-{status.st_ctime_ns}-{status.st_ino}")
