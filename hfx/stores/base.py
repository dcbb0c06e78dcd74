"""What every place that holds files can do. A store knows bytes, not datasets."""

import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO, NamedTuple, Protocol, runtime_checkable

from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_HOME

from hfx.common.errors import CardChangedError, HfxError, explained
from hfx.common.progress import log
from hfx.common.text import fingerprint
from hfx.common.threads import map_io

TURN = "lock"
_POLL_SECONDS = 0.03
_PATIENCE_SECONDS = 10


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


CARD = "README.md"
PARTIAL = ".partial"
LFS_POINTER = b"version https://git-lfs"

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


class CardSwap(NamedTuple):
    """Replace the card in one step, provided that it is still `old`. None means no card."""

    old: bytes | None
    new: bytes | None


@dataclass(frozen=True)
class Change:
    """Moves, small writes, the card, then removals. No step shows before those ahead of it."""

    title: str
    writes: Mapping[str, bytes] = field(default_factory=dict)
    card: CardSwap | None = None
    # Each group is done before the next one starts.
    removals: Sequence[Sequence[Removal]] = ()
    # Half-sent uploads whose names hold one of these are dropped, ahead of the removals.
    abandoned: Collection[str] = ()
    # Old names to new ones. Only for a store that is `OnDisk`.
    moves: Mapping[str, str] = field(default_factory=dict)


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

    def flush(self) -> None:  # noqa: B027
        """There is time to spare: do now what `finish` would have to wait for."""

    @abstractmethod
    def finish(self, stop: Event) -> UploadReceipt:
        """Store the file for good. A long upload gives up when `stop` is set."""

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._path.unlink()


class Store(ABC):
    """A folder somewhere. Names are relative to it, with slashes. Stores can be pickled.

    What only some stores can do is in the protocols below.
    """

    url: str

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

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """These bytes of a file and no others. Safe from any thread, and after a fork."""
        with self.open(name) as stream:
            stream.seek(start)
            return stream.read(stop - start)

    def pinned(self) -> "Store":
        """The folder as it is now, for good, where the store keeps its history."""
        return self

    def session(self) -> AbstractContextManager[None]:
        """Before writing: create the place if needed, and check that it can be reached."""
        return nullcontext()

    @property
    def locks(self) -> Locks:
        """Shared by the writers on this machine, at least."""
        return Locks(Path(HF_HOME, "hfx", "locks"), f"{fingerprint(self.address)}.")

    def turn(self) -> AbstractContextManager[object]:
        """Keep the writers that share `locks` from changing the card meanwhile."""
        return self.locks.held(TURN)

    @abstractmethod
    def create(self, name: str, workspace: str) -> Upload:
        """Start a file. Until it is finished, it may be kept in the folder `workspace`."""

    @abstractmethod
    def copy(self, name: str, receipt: UploadReceipt, new_name: str) -> UploadReceipt:
        """Give a stored file a second name, without sending its bytes again."""

    @abstractmethod
    def commit(self, change: Change) -> None:
        """Raises CardChangedError, with nothing removed, if the card is not the expected one."""


@runtime_checkable
class OnDisk(Protocol):
    """A store whose files this machine can open, map, rename and read again at little cost."""

    def local_path(self, name: str) -> str: ...

    def uncache(self, name: str, size: int) -> None:
        """The first `size` bytes of a file were read, and will not be needed again soon."""

    def require_removable(self, names: Iterable[str]) -> None:
        """Fail before the work if a removal would fail after it."""

    def as_private_as(self, files: Iterable["File"]) -> Store:
        """The same folder, whose new files are closed to all to whom one of these is."""


@runtime_checkable
class OnHub(Protocol):
    """A store that allows few calls, and keeps what its files share only once."""

    def scratch(self) -> Store:
        """A place on this machine for the frequent small notes that would each cost a call."""


@runtime_checkable
class Repository(OnHub, Protocol):
    """A store that keeps its history, and shows uploads only when a commit adds them."""

    def publish(self, receipts: Mapping[str, UploadReceipt]) -> None:
        """Make uploaded files readable."""


class StepwiseStore(Store):
    """A store that applies a change one file at a time."""

    def commit(self, change: Change) -> None:
        for name, data in change.writes.items():
            self._write(name, data)
        if change.card:
            self._swap_card(change.card)
        if change.abandoned:
            self._abort_uploads(change.abandoned)
        for group in change.removals:
            map_io(self._remove, group)

    def _abort_uploads(self, marks: Collection[str]) -> None:
        """Only some stores keep what was sent of an unfinished file."""

    @abstractmethod
    def _write(self, name: str, data: bytes) -> None: ...

    def _swap_card(self, swap: CardSwap) -> None:
        """Safe under a lock. Without one, the best that a store without conditions allows."""
        if self.read(CARD) != swap.old:
            raise CardChangedError(self.locate(CARD))
        if swap.new is None:
            self._remove(Removal(CARD))
        else:
            self._write(CARD, swap.new)

    @abstractmethod
    def _remove(self, removal: Removal) -> None:
        """A file that is already gone is no error."""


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
        return self.folder.local_path(self.name) if isinstance(self.folder, OnDisk) else None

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
