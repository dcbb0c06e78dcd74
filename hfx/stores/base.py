"""What every place that holds files can do. A store knows bytes, not datasets."""

# ruff: noqa: B027  (An empty method is what most stores need to do.)

import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_HOME

from hfx.common.errors import ConflictError, HfxError, explained
from hfx.common.progress import log
from hfx.common.text import fingerprint
from hfx.common.threads import map_io

TURN = "lock"
PARTIAL = ".partial"
LFS_POINTER = b"version https://git-lfs"
_POLL_SECONDS = 0.03
_PATIENCE_SECONDS = 10
# Reading the bytes between two ranges is cheaper than a second request, up to this many.
_WIDEST_GAP = 16 << 10
_LONGEST_REQUEST = 16 << 20

# The offsets of a first byte, and of the one after the last.
Range = tuple[int, int]
# What a store must be told to make a stored file readable. Empty where storing is enough.
UploadReceipt = dict[str, Any]


class FileInfo(NamedTuple):
    """What a listing says of a file."""

    size: int
    # Changes when the file is rewritten; empty where the store cannot tell.
    stamp: str
    # Also changes where a tool has put the old modification time back.
    version: str


Listing = dict[str, FileInfo]


class Removal(NamedTuple):
    """Take a file away, unless it was rewritten since it had this stamp."""

    path: str
    stamp: str | None = None
    move_to: str | None = None

    def applies_to(self, files: Listing) -> bool:
        return self.path in files and self.stamp in (None, files[self.path].stamp)


class Swap(NamedTuple):
    """Replace a file in one step, provided that it still holds `old`. None means no file."""

    name: str
    old: bytes | None
    new: bytes | None


@dataclass(frozen=True)
class Change:
    """Moves, small writes, the swap, then removals. No step shows before those ahead of it."""

    title: str
    writes: Mapping[str, bytes] = field(default_factory=dict)
    swap: Swap | None = None
    # Each group is done before the next one starts.
    removals: Sequence[Sequence[Removal]] = ()
    # Half-sent uploads and empty workspaces whose names hold one of these go ahead of the removals.
    abandoned: Collection[str] = ()
    # Old names to new ones. Only for a local store.
    moves: Mapping[str, str] = field(default_factory=dict)
    # Files that are published together with the swap. Only for a store with history.
    uploads: Mapping[str, UploadReceipt] = field(default_factory=dict)


class Upload(ABC):
    """A large file on its way to a store. It appears there whole or not at all."""

    def __init__(self, workspace: Path | None) -> None:
        """Without a workspace, the bytes wait in a nameless file, which no crash leaves behind."""
        self._path = Path(workspace or tempfile.gettempdir(), f"{uuid.uuid4().hex}{PARTIAL}")
        with explained(self._path.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("xb") if workspace else tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, data: Any) -> None:
        with explained(self._path):
            self._file.write(data)
            self._file.flush()

    def flush(self) -> None:
        """There is time to spare: do now what `finish` would have to wait for."""

    @abstractmethod
    def finish(self, stop: Event) -> UploadReceipt:
        """Store the file for good. A long upload gives up when `stop` is set."""

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._path.unlink()


@dataclass(frozen=True)
class Locks:
    """Lock files in one folder. Where the file system has no locks, nobody ever holds one."""

    folder: Path
    prefix: str = ""

    @contextmanager
    def held(self, name: str) -> Iterator[bool]:
        """Wait for a lock. Yields False if there are no locks here."""
        try:
            lock = self._acquire(name, _PATIENCE_SECONDS)
        except Timeout:
            log.info("Waiting for the lock %s.", self._path(name))
            lock = self._acquire(name, float("inf"))
        try:
            yield lock is not None
        finally:
            self._release(name, lock)

    def is_held(self, name: str) -> bool:
        """Asking also removes the file that a killed holder has left."""
        try:
            if self._path(name).exists():
                self._release(name, self._acquire(name, 0))
        except Timeout:
            return True
        return False

    def _path(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def _acquire(self, name: str, timeout: float) -> FileLock | None:
        # All who may write to the folder must be able to lock it.
        lock = FileLock(self._path(name), mode=0o666, fallback_to_soft=False)
        for _ in range(3):
            try:
                lock.acquire(timeout, _POLL_SECONDS)
            except Timeout:
                raise
            except FileNotFoundError:  # A writer that left has just removed the empty folder.
                continue
            except OSError as error:
                log.info("Going on without the lock %s: %s", self._path(name), error)
                break
            return lock
        return None

    def _release(self, name: str, lock: FileLock | None) -> None:
        with suppress(OSError):  # Windows refuses, and there the release removes it.
            self._path(name).unlink()
        if lock:
            lock.release()


class Store(ABC):
    """A folder somewhere. Names are relative to it, with slashes. Stores can be pickled."""

    url: str
    # This machine can open, map, rename and reread its files at little cost.
    is_local = False
    # It keeps every version, and shows an upload only once `publish` has added it.
    has_history = False
    # It keeps only once the bytes that its files share.
    deduplicates = False
    # The user passed `storage_options` for it.
    given_options = False
    # The folder for locks and drafts, as the session was given it.
    workspace = ""
    # What the user should know of the session, such as that it made a private repository.
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        return self.url

    @property
    def address(self) -> str:
        """One spelling for each place, to tell whether two paths overlap."""
        return self.url

    def locate(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}" if name else self.url

    @abstractmethod
    def at(self, name: str) -> "Store":
        """A folder inside this one, or with "..", the one around it."""

    @abstractmethod
    def files(self, depth: int | None = None) -> Listing:
        """Every file as it is now, down to `depth` levels. Empty if there is no such folder."""

    @abstractmethod
    def info(self, name: str) -> FileInfo | None:
        """None if `name` is no file."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """These bytes of a file and no others. Safe from any thread, and after a fork."""

    def read_ranges(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        """The bytes of each range, in the order given. Close ranges share one request."""
        groups = _close_together(ranges)

        def read(group: list[Range]) -> list[tuple[Range, bytes]]:
            first = group[0][0]
            data = self.read_range(name, first, max(stop for _, stop in group))
            return [((start, stop), data[start - first : stop - first]) for start, stop in group]

        pieces = dict(read(groups[0]) if len(groups) == 1 else chain(*map_io(read, groups)))
        return [pieces[each] for each in ranges]

    def is_unchanged(self, name: str, info: FileInfo) -> bool:
        """Whether the ranges that were just read came from the file that had this `info`."""
        now = self.info(name)
        return now is not None and (now.size, now.stamp) == (info.size, info.stamp)

    def uncache(self, name: str, size: int) -> None:
        """The first `size` bytes of a file were read, and will not be needed again soon."""

    def pinned(self) -> "Store":
        """The folder as it is now, for good, where the store keeps its history."""
        return self

    def fsspec_options(self) -> dict[str, Any]:
        """The `storage_options` with which another program sees the files as they are now."""
        return {}

    def session(self, workspace: str, dry_run: bool = False) -> AbstractContextManager[None]:
        """Check that the place may be written to and, except in a dry run, create it."""
        self.workspace = workspace
        return self._prepared(dry_run)

    def _prepared(self, dry_run: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def as_private_as(self, files: Iterable["File"]) -> "Store":
        """The same folder, whose new files are closed to all to whom one of these is."""
        return self

    def require_removable(self, names: Iterable[str]) -> None:
        """Fail before the work if a removal would fail after it, where that can be known."""

    def require_acceptable(self, readme: Callable[[], bytes]) -> None:
        """Fail before the work if the store would refuse such a README after it."""

    def scratch(self) -> "Store":
        """Where frequent small notes go: here, or on this machine if each would cost a call."""
        return self

    @property
    def locks(self) -> Locks:
        """Shared by the writers on this machine, at least."""
        return Locks(Path(HF_HOME, "hfx", "locks"), f"{fingerprint(self.address)}.")

    def turn(self) -> AbstractContextManager[object]:
        """Keep the writers that share `locks` from committing meanwhile."""
        return self.locks.held(TURN)

    @abstractmethod
    def create(self, name: str, workspace: str) -> Upload:
        """Start a file. Until it is finished, it may be kept in the folder `workspace`."""

    @abstractmethod
    def copy(self, name: str, receipt: UploadReceipt | None, new_name: str) -> UploadReceipt:
        """Give a stored file a second name, without sending its bytes again.

        `receipt` is the one that its upload gave, or None for a file that is readable already.
        """

    def publish(self, receipts: Mapping[str, UploadReceipt]) -> None:
        """Make uploaded files readable, where storing them is not enough."""

    @abstractmethod
    def commit(self, change: Change) -> None:
        """Raises ConflictError, with nothing removed, if the swapped file is not as expected."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove one file by one operation, and do nothing after it. It may be gone already."""


class StepwiseStore(Store):
    """A store that applies a change one file at a time."""

    def commit(self, change: Change) -> None:
        for name, data in change.writes.items():
            self._write(name, data)
        if change.swap:
            self._swap(change.swap)
        if change.abandoned:
            self._abort_uploads(change.abandoned)
        self._remove_all(change.removals)

    @abstractmethod
    def _write(self, name: str, data: bytes) -> None: ...

    def _write_durably(self, name: str, data: bytes) -> None:
        self._write(name, data)

    def _swap(self, swap: Swap) -> None:
        """Safe under a lock. Without one, the best that a store without conditions allows."""
        if self.read(swap.name) != swap.old:
            raise ConflictError(self.locate(swap.name))
        if swap.new is None:
            self.remove(swap.name)
        else:
            self._write_durably(swap.name, swap.new)

    def _abort_uploads(self, marks: Collection[str]) -> None:
        """Only some stores keep what was sent of an unfinished file."""

    def _remove_all(self, groups: Sequence[Sequence[Removal]]) -> None:
        for group in groups:
            map_io(self._remove, group)

    def _remove(self, removal: Removal) -> None:
        if removal.move_to and self.info(removal.path):
            self.copy(removal.path, None, removal.move_to)
        self.remove(removal.path)


@dataclass(frozen=True)
class File:
    """One file of a source or an export."""

    folder: Store
    name: str
    info: FileInfo

    def __str__(self) -> str:
        return self.folder.locate(self.name)

    @property
    def address(self) -> str:
        return f"{self.folder.address.rstrip('/')}/{self.name}"

    @property
    def identity(self) -> str | None:
        """Equal only while the content is, or None if the store cannot promise that."""
        return f"{self.address} {self.info.size} {self.info.version}" if self.info.version else None

    @property
    def local_path(self) -> str | None:
        return str(self) if self.folder.is_local else None

    def open(self) -> AbstractContextManager[BinaryIO]:
        return self.folder.open(self.name)

    def head(self, count: int | None = None) -> bytes:
        """The first `count` bytes, or all."""
        with self.open() as stream:
            return stream.read(self.info.size if count is None else count)

    def refuse_lfs_pointer(self) -> None:
        if self.info.size < 1024 and self.head(len(LFS_POINTER)) == LFS_POINTER:
            raise HfxError(
                f"{self} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in that repository, or download the file again."
            )


def exactly(data: bytes, start: int, stop: int, where: str) -> bytes:
    if len(data) != stop - start:
        raise HfxError(
            f"{where} gave {len(data)} bytes for the {stop - start} at offset {start}. It was "
            "replaced or cut short since it was opened, or the server ignores ranges."
        )
    return data


def _close_together(ranges: Iterable[Range]) -> list[list[Range]]:
    groups: list[list[Range]] = []
    end = 0
    for start, stop in sorted(set(ranges)):
        if not groups or start - end > _WIDEST_GAP or stop - groups[-1][0][0] > _LONGEST_REQUEST:
            groups.append([])
        groups[-1].append((start, stop))
        end = max(end, stop)
    return groups
