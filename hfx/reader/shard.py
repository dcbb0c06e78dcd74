"""One Parquet file of an open dataset: its bytes, its footer and its page indexes."""

import os
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError, MissingError, explained
from hfx.parquet.decode import ChunkPlace, Footer
from hfx.parquet.pages import DamageError, OffsetIndex
from hfx.stores.base import File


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
# Decoded rows of files that have no page index.
GROUPS = Cache(128 << 20)
# Rows that were read ahead.
WINDOWS = Cache(32 << 20)


Range = tuple[int, int]

_FIRST_GUESS = 16 << 10  # Of a footer's size.
_PARSED_SIZE = 16  # About how many times larger a footer is in memory.


class Pages(NamedTuple):
    """The data pages of one column chunk. A dictionary page lies between its start and them."""

    chunk: ChunkPlace
    # Both have one more entry than there are pages. Rows count from the start of the row group.
    offsets: Sequence[int]
    first_rows: Sequence[int]


@dataclass(frozen=True, eq=False)
class Shard:
    """Nothing is read until it is needed."""

    file: File
    # None if only the footer knows.
    stated_rows: int | None
    # Whether other bytes may come to have its name. hfx never uses a name twice.
    may_change: bool
    # The columns that the names of its folders hold, such as `lang=de/`.
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)
    # Stands for it in the caches, which must not keep it alive.
    key: object = field(default_factory=object, repr=False)

    @cached_property
    def local_path(self) -> str | None:
        return self.file.local_path

    @cached_property
    def rows(self) -> int:
        return self.footer().starts[-1] if self.stated_rows is None else self.stated_rows

    def described(self) -> tuple[Any, ...]:
        """All but its folder. Stamps do not compress, and only a file that may change needs one."""
        info = self.file.info if self.may_change else (self.file.info.size, "", "")
        return self.file.name, tuple(info), self.rows, self.may_change, self.constants

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """One after the other. Raises HfxError unless they come from the file that was opened."""
        pieces = self.read_unchecked(ranges)
        self.require_unchanged()
        return pieces

    def read_unchecked(self, ranges: Sequence[Range]) -> list[bytes]:
        """For many requests that share one `require_unchanged` after them."""
        file = self.file
        try:
            if not self.local_path:
                return [file.folder.read_range(file.name, *each) for each in ranges]
            pieces, size = _read_locally(self.local_path, ranges)
            if size != file.info.size or sum(map(len, pieces)) != sum(b - a for a, b in ranges):
                raise self.damaged("it is cut short")
        except MissingError as error:
            raise self._replaced() from error
        except HfxError:
            self.require_unchanged()
            raise
        return pieces

    def require_unchanged(self) -> None:
        if self.may_change:
            now = self.file.folder.info(self.file.name)
            if now is None or now[:2] != self.file.info[:2]:
                raise self._replaced()

    def footer(self) -> Footer:
        footer: Footer | None = METADATA.get(self.key)
        if footer is None:
            footer = self._read_footer()
            METADATA.put(self.key, footer, _PARSED_SIZE * len(footer.data))
        return footer

    def known_pages(self, group: int, numbers: tuple[int, ...]) -> dict[int, Pages] | None:
        known: dict[int, Pages] | None = METADATA.get((self.key, group, numbers))
        return known

    def pages(self, group: int, numbers: tuple[int, ...]) -> dict[int, Pages]:
        """By the number of the leaf. Those without a usable page index are left out."""
        if (found := self.known_pages(group, numbers)) is not None:
            return found
        footer, found = self.footer(), {}
        chunks, rows = footer.chunks[group], footer.starts[group + 1] - footer.starts[group]
        if places := {n: place for n in numbers if (place := chunks[n].offset_index)}:
            start, stop = min(places.values())[0], max(places.values())[1]
            if not 0 <= start <= stop <= self.file.info.size:
                raise self.damaged("its page index lies outside it")
            (data,) = self.read([(start, stop)])
            for number, (first, after) in places.items():
                if pages := _pages(data[first - start : after - start], chunks[number], rows):
                    found[number] = pages
        size = sum(400 + 16 * len(pages.offsets) for pages in found.values())
        METADATA.put((self.key, group, numbers), found, 400 + size)
        return found

    def damaged(self, reason: object) -> HfxError:
        return HfxError(
            f"{self.file} is cut short, damaged or not Parquet. Restore it from a copy. ({reason})"
        )

    @contextmanager
    def damage_explained(self) -> Iterator[None]:
        try:
            yield
        except (DamageError, pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self.damaged(error) from error

    def _read_footer(self) -> Footer:
        size = self.file.info.size
        (tail,) = self.read([(max(0, size - _FIRST_GUESS), size)])
        self.file.refuse_lfs_pointer()
        with self.damage_explained():
            if (needed := Footer.size_from(tail)) > size:
                raise DamageError("its footer is larger than it")
            if needed > len(tail):
                tail = self.read([(size - needed, size - len(tail))])[0] + tail
            footer = Footer(tail[-needed:])
            if self.stated_rows not in (None, footer.starts[-1]):
                raise DamageError(f"it has {footer.starts[-1]:,} rows, not {self.stated_rows:,}")
        return footer

    def _replaced(self) -> HfxError:
        return HfxError(
            f"{self.file} was replaced or removed since this dataset was opened. Open "
            f"{self.file.folder} again to read what it holds now."
        )


def _read_locally(path: str, ranges: Sequence[Range]) -> tuple[list[bytes], int]:
    """No file stays open: that would hold on to replaced shards, and not survive a fork."""
    try:
        with open(path, "rb", buffering=0) as stream:
            pieces = []
            for start, stop in ranges:
                stream.seek(start)
                pieces.append(stream.read(stop - start))
            return pieces, stream.seek(0, os.SEEK_END)
    except OSError:
        with explained(path):
            raise


def _pages(data: bytes, chunk: ChunkPlace, rows: int) -> Pages | None:
    """None unless the pages fill the chunk and their rows the row group."""
    try:
        index = OffsetIndex.load(data)
    except ValueError:
        return None
    offsets, first_rows = np.append(index.offsets, chunk.stop), np.append(index.first_rows, rows)
    if offsets[0] < chunk.start or np.any(np.diff(offsets) != index.sizes):
        return None
    if first_rows[0] or np.any(np.diff(first_rows) <= 0):
        return None
    return Pages(chunk, array("q", offsets.tobytes()), array("q", first_rows.tobytes()))
