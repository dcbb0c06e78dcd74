"""Put a file on a local or mounted disk, whole and for good, as far as the mount allows."""

import errno
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from threading import Event

from hfx.common.errors import HfxError, explained
from hfx.stores.base import Upload, UploadReceipt

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


class DiskUpload(Upload):
    """Written in a workspace, and renamed once it is whole."""

    def __init__(self, workspace: Path, final: Path, denied: int, is_barrier: bool = False) -> None:
        """`denied` are permissions to take away. A barrier also empties the drive's own cache."""
        super().__init__(workspace)
        self._final, self._is_barrier = final, is_barrier
        if denied:
            with suppress(OSError):  # Some mounts give all files one mode.
                self._path.chmod(self._path.stat().st_mode & ~denied)

    def flush(self) -> None:
        with explained(self._final):
            _flush(self._file.fileno(), self._is_barrier)

    def finish(self, stop: Event) -> UploadReceipt:
        self.flush()
        with explained(self._final):
            self._file.close()
            make_folder(self._final.parent)
            with suppress(OSError):
                shutil.copymode(self._final, self._path)
            move(self._path, self._final)
            flush_folder(self._final.parent, self._is_barrier)
        return {}


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        flush_folder(folder.parent)


def move(old: Path, new: Path) -> None:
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
        # The shard's folder is a link to another disk. No card names the shard yet.
        with open(shutil.move(old, new), "ab") as copy:
            _flush(copy.fileno(), is_barrier=True)


def flush_folder(folder: Path, is_barrier: bool = False) -> None:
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
