"""What every place that holds files can do. A target knows bytes, not datasets."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from threading import Event
from typing import Any, BinaryIO, ClassVar, NamedTuple

from hfx.errors import CardChangedError, HfxError

CARD = "README.md"
LFS_POINTER = b"version https://git-lfs"

# What a target must be told to make a stored file readable. Empty where storing is enough.
Ticket = dict[str, Any]


class Info(NamedTuple):
    size: int
    # Changes when the file is rewritten; empty where the store cannot tell.
    stamp: str
    # Also changes where a tool has put the old modification time back.
    version: str


Listing = dict[str, Info]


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
    """Small writes, then the card, then removals. No step shows before the ones ahead of it."""

    title: str
    writes: Mapping[str, bytes] = field(default_factory=dict)
    card: CardSwap | None = None
    # Each group is done before the next one starts.
    removals: Sequence[Sequence[Removal]] = ()
    # Half-sent uploads whose names hold one of these are dropped, ahead of the removals.
    abandoned: Collection[str] = ()


class Draft(ABC):
    """A large file on its way to a target. It appears whole or not at all."""

    @abstractmethod
    def write(self, data: Any) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """There is time to spare: do now what `finish` would have to wait for."""

    @abstractmethod
    def finish(self, stop: Event) -> Ticket:
        """Store the file for good. A long upload gives up when `stop` is set."""

    @abstractmethod
    def discard(self) -> None: ...


class Target(ABC):
    """A folder somewhere. Names are relative to it, with slashes. Targets can be pickled."""

    url: str
    # Whether `session` keeps other writers out.
    exclusive: ClassVar[bool] = False
    # Whether the store keeps the bytes that two files share only once.
    deduplicates: ClassVar[bool] = False

    def __repr__(self) -> str:
        return self.url

    # Reading

    @abstractmethod
    def files(self, depth: int | None = None) -> Listing:
        """Every file as it is now, down to `depth` levels. Empty if there is no such folder."""

    @abstractmethod
    def info(self, name: str) -> Info | None:
        """None if `name` is no file."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def at(self, name: str) -> "Target":
        """A folder inside this one, or with "..", the one around it."""

    def uncache(self, name: str, size: int) -> None:  # noqa: B027
        """The first `size` bytes of a file were read, and will not be needed again soon."""

    def local_path(self, name: str) -> str | None:
        return None

    def locate(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}" if name else self.url

    @property
    def address(self) -> str:
        """One spelling for each place, to tell whether two paths overlap."""
        return self.url

    # Writing

    @abstractmethod
    def session(self) -> AbstractContextManager[None]:
        """Create the place if needed, and check that it can be reached."""

    @abstractmethod
    def create(self, name: str, workspace: str) -> Draft:
        """Start a file. Until it is finished, it may be kept in the folder `workspace`."""

    @abstractmethod
    def copy(self, name: str, ticket: Ticket, new_name: str) -> Ticket:
        """Give a stored file a second name, without sending its bytes again."""

    @abstractmethod
    def commit(self, change: Change) -> None:
        """Raises CardChangedError, with nothing removed, if the card is not the expected one."""

    def require_removable(self, names: Iterable[str]) -> None:  # noqa: B027
        """Fail before the work, where the store can tell that a removal would fail after it."""

    def publish(self, tickets: Mapping[str, Ticket]) -> None:  # noqa: B027
        """Make stored files readable, where storing them did not."""

    @property
    def journal(self) -> "Target":
        """Where to keep the frequent small notes that let a run resume."""
        return self


class StepwiseTarget(Target):
    """A target that applies a change one file at a time."""

    def commit(self, change: Change) -> None:
        for name, data in change.writes.items():
            self._write(name, data)
        if change.card:
            self._swap_card(change.card)
        if change.abandoned:
            self._abort_uploads(change.abandoned)
        for group in change.removals:
            if len(group) <= 16:
                for removal in group:
                    self._remove(removal)
            else:
                with ThreadPoolExecutor(16) as pool:
                    list(pool.map(self._remove, group))

    def _abort_uploads(self, marks: Collection[str]) -> None:
        """Only some stores keep what was sent of an unfinished file."""

    @abstractmethod
    def _write(self, name: str, data: bytes) -> None: ...

    def _swap_card(self, swap: CardSwap) -> None:
        """Safe under a lock. Without one, the best that a store without conditions allows."""
        if self.read(CARD) != swap.old:
            raise CardChangedError(f"{self.locate(CARD)} was changed by another writer.")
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

    folder: Target
    name: str
    info: Info

    def __str__(self) -> str:
        return self.folder.locate(self.name)

    @property
    def address(self) -> str:
        return f"{self.folder.address.rstrip('/')}/{self.name}"

    @property
    def identity(self) -> str | None:
        """Equal only while the content is, or None if the store cannot promise that."""
        return f"{self.address} {self.info.size} {self.info.version}" if self.info.version else None

    def open(self) -> AbstractContextManager[BinaryIO]:
        return self.folder.open(self.name)

    def head(self, count: int) -> bytes:
        with self.open() as stream:
            return stream.read(count)

    def refuse_lfs_pointer(self) -> None:
        if self.info.size < 1024 and self.head(len(LFS_POINTER)) == LFS_POINTER:
            raise HfxError(
                f"{self} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in that repository, or download the file again."
            )
