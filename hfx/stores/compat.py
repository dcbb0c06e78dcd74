"""The private names of `huggingface_hub`, fsspec and paramiko."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from threading import Lock
from typing import Any

from fsspec.caching import ReadAheadCache
from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.lfs import UploadInfo

HAS_BUCKETS = hasattr(HfApi, "batch_bucket_files")
# These name the URLs of the client's requests: all of them at INFO, and failed ones as warnings.
HUB_LOGGERS = ("httpx", "httpx2", "huggingface_hub.utils._http", "huggingface_hub.file_download")
_LEAST_AHEAD, _MOST_AHEAD = 64 << 10, 16 << 20

_bars = import_module("huggingface_hub.utils.tqdm")
_bar_states = _bars.progress_bar_states
_bars_lock = Lock()
# One entry for each running upload: whether bars were on before the first began.
_bars_before: list[bool] = []


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """hfx draws one bar. The client would add some for each shard, named for a temporary file."""
    with _bars_lock:
        # An upload that finds no lock on the class makes one, and deletes it under the others.
        _bars.tqdm.get_lock()
        _bars_before.append(_bars_before[0] if _bars_before else _bar_states.get("_global", True))
        _bar_states["_global"] = False
    try:
        yield
    finally:
        with _bars_lock:
            _bar_states["_global"] = _bars_before.pop() and not _bars_before


def is_large(operation: Any) -> bool:
    """Whether a preuploaded file went to large-file storage."""
    return bool(operation._upload_mode == "lfs")


def is_ignored(operation: Any) -> bool:
    """Whether the Hub has answered that git ignores an added file."""
    return bool(getattr(operation, "_should_ignore", False))


def add_uploaded(name: str, sha256: str, size: int) -> Any:
    """An operation that adds content which the Hub already holds."""
    operation = CommitOperationAdd(name, b"")
    operation.upload_info = UploadInfo(size=size, sample=b"", sha256=bytes.fromhex(sha256))
    operation._upload_mode = "lfs"
    operation._is_uploaded = True
    return operation


def hard_link(sftp: Any, path: str, new_path: str) -> None:
    """OpenSSH's extension, for which paramiko has no method."""
    sftp._request(
        import_module("paramiko.sftp").CMD_EXTENDED, "hardlink@openssh.com", path, new_path
    )


class GrowingCache(ReadAheadCache):  # type: ignore[misc]
    """Reads ahead more the longer reading stays sequential: footers are cheap, scans fast."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        super().__init__(_LEAST_AHEAD, fetch, size)

    def _fetch(self, start: int, end: int) -> bytes:
        if not self.start <= start < end <= self.end:
            is_sequential = self.cache and self.start <= start <= self.end
            grown = min(4 * self.blocksize, _MOST_AHEAD)
            self.blocksize: int = grown if is_sequential else _LEAST_AHEAD
        return bytes(super()._fetch(start, end))
