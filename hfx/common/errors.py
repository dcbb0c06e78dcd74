"""The errors that hfx raises."""

import errno
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PACKAGES = {"PIL.Image": "pillow", "distributed": '"dask[distributed]"'}


class HfxError(Exception):
    """A refusal or failure. The message names the cause and, where there is one, the cure."""

    __module__ = "hfx"


class MissingError(HfxError):
    """A folder, bucket, repository or file does not exist."""


class OutageError(HfxError):
    """A remote store failed in a way that may pass, so finished work is worth keeping."""


class BadLineError(HfxError):
    """A line that a second run can skip or find mended, so finished work is worth keeping."""


class DiskFullError(HfxError):
    """A disk has no room left, so unfinished work must give its space back."""


class ConflictError(HfxError):
    """Another writer has replaced a file since it was read."""


class SupersededError(HfxError):
    """Another writer has changed the splits of an export, which can no longer commit."""


class StartAgainError(HfxError):
    """A call must look at its destination anew, once the writer that holds `lock` has ended."""

    def __init__(self, lock: str | None = None) -> None:
        self.lock = lock


class StoppedError(HfxError):
    """A task gave up because the call was interrupted or another task failed."""


@contextmanager
def explained(path: str | Path) -> Iterator[None]:
    """Turn the errors of the operating system into ones that name the cure."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(
                f"The disk is full: cannot write {path}. Free some space or choose another "
                "destination, then run again."
            ) from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise HfxError(
                f"No permission for {error.filename or path}: it is read-only or not yours. "
                "Change its permissions or choose another destination."
            ) from error
        if error.errno in (errno.ENOTDIR, errno.EEXIST):
            raise HfxError(f"{path} needs a folder where there is a file.") from error
        if error.errno == errno.ENOENT:
            raise MissingError(f"{error.filename or path} does not exist.") from error
        raise HfxError(f"{path}: {error.strerror or error}") from error


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HfxError(
            f"This needs {module}. Install it with `pip install {_PACKAGES.get(module, module)}`, "
            f"or install hfx with its extra, hfx[{extra}]."
        ) from error
