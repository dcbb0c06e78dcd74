"""One Parquet file of an open dataset: its bytes, footer, page indexes and row groups."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from threading import Lock
from typing import Any, TypeVar

import pyarrow as pa

from hfx.common.errors import HfxError, MissingError
from hfx.common.threads import map_io
from hfx.parquet.join import Chunk
from hfx.parquet.pages import DamageError, Pages
from hfx.parquet.read import Footer, damage_explained, damaged
from hfx.stores.base import File

Item = TypeVar("Item")
Result = TypeVar("Result")
Range = tuple[int, int]

_PARSED_SIZE = 16  # About how many times larger a footer is in memory.


class Cache:
    """Forgets what was used longest ago. Safe from any thread, and empty after a fork."""

    def __init__(self, most_bytes: int) -> None:
        self._most = most_bytes
        self.clear()
        if hasattr(os, "register_at_fork"):  # Another thread may have held the lock.
            os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._lock = Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def pop(self, key: Hashable) -> Any:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._bytes -= size
            return value

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """The newest entry stays, however large it is."""
        with self._lock:
            self._bytes += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size
            while self._bytes > self._most and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]


# Footers, page indexes and dictionaries.
METADATA = Cache(96 << 20)
# Rows that were decoded ahead of their use.
ROWS = Cache(160 << 20)


class ReplacedError(HfxError):
    """A shard is no longer the file that was opened."""


@dataclass(frozen=True, eq=False)
class Shard:
    """Nothing is read until it is needed, and no file stays open."""

    file: File
    # None if only the footer knows.
    stated_rows: int | None
    # Whether other bytes may come to have its name. hfx never uses a name twice.
    may_change: bool
    # Of its footer, if the manifest has one.
    digest: str | None = None
    # The columns that the names of its folders hold, such as `lang=de/`.
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)
    # Stands for it in the caches, which must not keep it alive.
    key: object = field(default_factory=object, repr=False)

    @cached_property
    def is_local(self) -> bool:
        return self.file.folder.is_local

    @cached_property
    def rows(self) -> int:
        return self.footer().starts[-1] if self.stated_rows is None else self.stated_rows

    def described(self) -> tuple[Any, ...]:
        """All but its folder. Stamps do not compress, and only a file that may change needs one."""
        info = self.file.info if self.may_change else (self.file.info.size, "", "")
        return self.file.name, tuple(info), self.rows, self.may_change, self.digest, self.constants

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """Raises HfxError unless the bytes come from the file that was opened."""
        try:
            pieces = self.file.folder.read_ranges(self.file.name, ranges)
        except MissingError as error:
            raise self._replaced() from error
        except HfxError:
            self._require_unchanged()
            raise
        self._require_unchanged()
        return pieces

    def read_range(self, start: int, stop: int) -> bytes:
        if not 0 <= start <= stop <= self.file.info.size:
            raise DamageError("its footer names bytes outside it")
        return self.read([(start, stop)])[0]

    def footer(self) -> Footer:
        footer: Footer | None = METADATA.get(self.key)
        if footer is None:
            with damage_explained(self.file):
                footer = Footer.read(self.read_range, self.file.info.size, self.digest)
                if self.stated_rows not in (None, rows := footer.starts[-1]):
                    raise damaged(self.file, f"it has {rows:,} rows, not {self.stated_rows:,}")
                size = _PARSED_SIZE * len(footer.data) + 200 * len(footer.columns)
            METADATA.put(self.key, footer, size)
        return footer

    def known_pages(self, group: int, numbers: tuple[int, ...]) -> dict[int, Pages] | None:
        known: dict[int, Pages] | None = METADATA.get((self.key, group, numbers))
        return known

    def pages(self, group: int, numbers: tuple[int, ...]) -> dict[int, Pages]:
        """By the number of the leaf. Those without a usable page index are left out."""
        if (found := self.known_pages(group, numbers)) is None:
            with damage_explained(self.file):
                found = self.footer().pages(self.read_range, group, numbers)
            size = sum(400 + 18 * len(pages.offsets) for pages in found.values())
            METADATA.put((self.key, group, numbers), found, 400 + size)
        return found

    def _require_unchanged(self) -> None:
        if self.may_change and not self.file.folder.is_unchanged(self.file.name, self.file.info):
            raise self._replaced()

    def _replaced(self) -> ReplacedError:
        return ReplacedError(
            f"{self.file} was replaced or removed since this dataset was opened. Open "
            f"{self.file.folder} again to read what it holds now."
        )


def for_each(
    shard: Shard, request: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Requests to the store of `shard`: all at once, unless it is a local disk."""
    items = list(items)
    return list(map(request, items)) if shard.is_local or len(items) < 2 else map_io(request, items)


@dataclass(frozen=True)
class StoredGroup:
    """One row group of a sealed shard."""

    shard: Shard
    index: int
    # Its place among the rows of whatever shows it.
    rows: range
    # The columns that are shown unchanged, each with its name in the shard.
    names: Mapping[str, str]

    def moved(self, distance: int) -> "StoredGroup":
        return replace(self, rows=range(self.rows.start + distance, self.rows.stop + distance))

    def only(self, names: Sequence[str]) -> "StoredGroup":
        return replace(self, names={name: self.names[name] for name in names})

    def chunks(self) -> dict[str, list[Chunk]] | None:
        """Of each column's leaves, checked for damage. None if a page index is unusable."""
        footer = self.shard.footer()
        leaves = {name: footer.columns[stored].numbers for name, stored in self.names.items()}
        numbers = tuple(sorted({number for each in leaves.values() for number in each}))
        if len(pages := self.shard.pages(self.index, numbers)) < len(numbers):
            return None
        ranges = [(pages[number].chunk.start, pages[number].chunk.stop) for number in numbers]
        data = dict(zip(numbers, self.shard.read(ranges), strict=True))
        structs = footer.chunk_structs[self.index]
        with damage_explained(self.shard.file):
            return {
                name: [Chunk.copied(structs[n], pages[n], data[n]) for n in own]
                for name, own in leaves.items()
            }


def runs_by_shard(groups: Sequence[StoredGroup]) -> Iterator[range]:
    """The rows that neighbouring groups of one shard cover."""
    for _, run in groupby(groups, lambda group: group.shard):
        same = list(run)
        yield range(same[0].rows.start, same[-1].rows.stop)
