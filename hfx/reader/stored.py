"""An open split: its shards, which a compaction may exchange, and what is kept of its rows."""

import json
import math
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import datasets
import numpy as np
import pyarrow as pa
from datasets.fingerprint import Hasher

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint, listed
from hfx.data.batches import HeldRows
from hfx.data.batches import Rows as Rows
from hfx.data.build import build_table
from hfx.data.reshape import Integers, conform, is_list_type, items_of, null_mask, relist
from hfx.data.schema import Schema, spec_of
from hfx.data.spec import walk
from hfx.format.manifest import SplitRecord
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.parquet.decoders import PageRows
from hfx.parquet.read import damaged
from hfx.reader.ahead import RUN_BYTES, runs
from hfx.reader.rows import ColumnFilter, ShardRows
from hfx.reader.shard import ROWS, ReplacedError, Shard, StoredGroup
from hfx.stores.base import File, Store

Result = TypeVar("Result")

# Columns up to this size are kept, once random rows have cost about an eighth of reading them all.
_KEPT_BYTES = 128 << 20
_BYTES_FOR_A_RANDOM_ROW = 512 << 10
_FREE_ROWS = 16
_ASSUMED_RATIO = 3  # Of compression, where no manifest tells it.

_splits_read: ContextVar["set[StoredSplit] | None"] = ContextVar("splits_read", default=None)


class RowSource(ABC):
    """What a lazy table shows a part of: a split, or a mix of tables."""

    # Whether rows with neighbouring numbers lie apart.
    is_scattered = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Rows, schema: pa.Schema, may_keep: bool = False) -> pa.Table:
        """Some of its columns. `may_keep` allows keeping what a later request may want."""

    @abstractmethod
    def bytes_of(self, names: Sequence[str]) -> int:
        """About what all rows of these columns take in memory."""

    @property
    def splits(self) -> list["StoredSplit"]:
        return []

    @property
    def mapped_files(self) -> list[str]:
        """The Arrow files that it needs."""
        return []

    def is_remote(self, name: str) -> bool:
        """Whether any values of a column come from another machine."""
        return False

    def origin_of(self, rows: Rows) -> tuple["StoredSplit", Rows] | None:
        """The one split that these rows come from, and their numbers there."""
        return None

    def addresses(self, rows: Integers, starts: Mapping["StoredSplit", int]) -> Integers:
        """Where rows are stored, counted from the start of their split. Zero if in no split."""
        return np.zeros_like(rows)

    def groups(self, rows: range, names: Sequence[str]) -> list[StoredGroup]:
        """The stored row groups that lie wholly within these rows."""
        return []

    @cached_property
    def fingerprint(self) -> str:
        return str(Hasher.hash([self, list(map(os.path.getmtime, self.mapped_files))]))


@dataclass(eq=False)
class StoredSplit(RowSource):
    """An open split, which all its tables share. Each `schema` names the columns to read."""

    # Its shards. After a compaction these are others, and may hold rows that were appended.
    rows: ShardRows
    length: int
    # About what all rows take in memory.
    nbytes: int
    # Equal only for equal rows and features.
    fingerprint: str = field()
    # Where it was opened.
    store: Store
    key: Key
    # Where `datasets` keeps what it derives from any version of the split.
    cache_folder: Path
    # Empty for files of another tool.
    lineage: str = ""
    attachments: Sequence[File] = ()
    # The types of its shards, where those may be wider than its own.
    shared: pa.Schema | None = None
    # Stands for it in the caches, which must not keep it alive.
    _key: object = field(default_factory=object, repr=False)
    # The bytes of each column in the first shard.
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    # For some columns, the random rows that were read, and at how many they will be kept.
    _asked: dict[tuple[str, ...], tuple[int, float]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, snapshot: Snapshot, record: SplitRecord) -> "StoredSplit":
        """Of the shards that hfx wrote, none is read."""
        rows, shared = _rows_of(snapshot, record), _shared_schema(snapshot, record)
        own = schema_of_split(snapshot, record)
        adopted = [version_of(snapshot.file(s.path)) for s in record.shards if not s.xxh3]
        return cls(
            rows,
            len(rows),
            sum(shard.arrow_bytes or _ASSUMED_RATIO * shard.bytes for shard in record.shards),
            fingerprint(record.version, adopted, own.key),
            snapshot.store,
            record.key,
            cache_folder_of(snapshot.store, record.key),
            "" if record.foreign else record.lineage,
            snapshot.pinned().attachments_of(record),
            None if own == shared else shared.arrow,
        )

    def __len__(self) -> int:
        return self.length

    @property
    def files(self) -> list[File]:
        return [shard.file for shard in self.rows.shards]

    @property
    def splits(self) -> list["StoredSplit"]:
        return [self]

    def is_remote(self, name: str) -> bool:
        return not self.rows.shards[0].is_local

    def origin_of(self, rows: Rows) -> tuple["StoredSplit", Rows]:
        return self, rows

    def addresses(self, rows: Integers, starts: Mapping["StoredSplit", int]) -> Integers:
        return rows + starts[self]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sizes": {}, "_asked": {}}

    def read(self, rows: Rows, schema: pa.Schema, may_keep: bool = False) -> pa.Table:
        """Rows in any order. Without `may_keep`, only footers and indexes stay in memory."""
        self.note_reading()
        if may_keep and (kept := self._kept(schema, 1 if isinstance(rows, range) else len(rows))):
            return kept.take(rows)

        def read_from(shards: ShardRows) -> pa.Table:
            if self.shared is None:
                return shards.take(rows, schema, may_keep)
            table = shards.take(rows, pa.schema(map(self.shared.field, schema.names)), may_keep)
            columns = [
                pa.chunked_array([_narrowed(chunk, own) for chunk in column.chunks], own)
                for column, own in zip(table.columns, schema.types, strict=True)
            ]
            return pa.Table.from_arrays(columns, schema=schema)

        return self._following(read_from)

    def integer_pages(
        self, span: range, is_wanted: ColumnFilter
    ) -> dict[str, "list[PageRows] | pa.Array"]:
        return self._following(lambda rows: rows.integer_pages(span, is_wanted))

    def groups(self, rows: range, names: Sequence[str]) -> list[StoredGroup]:
        """The row groups that lie wholly within these rows, where hfx has sealed them."""
        found, stop = [], rows.start
        for footer, (shard, index, inside) in self._following(lambda own: list(own.locate(rows))):
            place = range(stop, stop := stop + len(inside))
            if shard.digest and len(place) == footer.starts[index + 1] - footer.starts[index]:
                own = {name: name for name in names if name in footer.columns}
                found.append(StoredGroup(shard, index, place, own))
        return found

    def note_reading(self) -> None:
        if (splits := _splits_read.get()) is not None:
            splits.add(self)

    def bytes_of(self, names: Sequence[str]) -> int:
        """About what these columns take in memory, going by their share of the first shard."""
        if not self._sizes:
            self._sizes = self._following(lambda rows: rows.shards[0].footer()).sizes
        share = sum(self._sizes.get(name, 0) for name in names) / max(1, sum(self._sizes.values()))
        return int(self.nbytes * share)

    def _kept(self, schema: pa.Schema, count: int) -> HeldRows | None:
        """All rows of these columns, if they are small and have been asked for often enough."""
        names = tuple(schema.names)
        kept: HeldRows | None = ROWS.get((self._key, names))
        if kept:
            return kept
        asked, enough = self._asked.get(names, (0, 0))
        asked += count
        if not enough and asked > _FREE_ROWS:
            size = self.bytes_of(names)
            enough = _FREE_ROWS + size / _BYTES_FOR_A_RANDOM_ROW + len(self.rows.shards) / 8
            enough = enough if size <= _KEPT_BYTES else math.inf
        self._asked[names] = asked, enough
        if not 0 < enough <= asked:
            return None
        self._asked[names] = 0, math.inf  # Unless all goes well.
        batches, size = [], 0
        read, row_bytes = partial(self.read, schema=schema), max(1, self.nbytes / len(self))
        with suppress(HfxError):  # Only the rows that are asked for may fail.
            for table in runs(read, range(len(self)), row_bytes, RUN_BYTES):
                batches += table.to_batches()
                if (size := size + table.get_total_buffer_size()) > 1.1 * _KEPT_BYTES:
                    return None
            ROWS.put((self._key, names), kept := HeldRows(batches, schema), size)
            self._asked[names] = 0, 4 * enough  # In case that they do not stay.
        return kept

    def _following(self, read: Callable[[ShardRows], Result]) -> Result:
        """Where a shard is gone, go on with the split's present ones, if its rows are the same."""
        while True:
            rows = self.rows
            try:
                return read(rows)
            except ReplacedError:
                if self.rows is rows and not self._follow(rows):
                    raise

    def _follow(self, old: ShardRows) -> bool:
        snapshot = Snapshot.read(self.store) if self.lineage else None
        record = snapshot and next((s for s in snapshot.splits if s.key == self.key), None)
        if not (snapshot and record and record.lineage == self.lineage):
            return False
        paths = {shard.path for shard in record.shards}
        if record.rows < len(self) or all(shard.file.name in paths for shard in old.shards):
            return False
        # In this order, so that another thread never has the new shards with the old types.
        self.shared = _shared_schema(snapshot, record).arrow
        self.rows = _rows_of(snapshot, record)
        return True


@contextmanager
def splits_read() -> Iterator[set[StoredSplit]]:
    """Collects the splits whose rows this thread reads meanwhile."""
    splits: set[StoredSplit] = set()
    token = _splits_read.set(splits)
    try:
        yield splits
    finally:
        _splits_read.reset(token)


def schema_of_split(snapshot: Snapshot, record: SplitRecord) -> Schema:
    """The features that it was saved with."""
    return Schema(record.details.own_features or snapshot.features_of(record))


def version_of(file: File) -> str:
    """Where a store cannot tell whether a file has changed, nothing is taken from a cache."""
    return file.identity or uuid.uuid4().hex


def cache_folder(name: str) -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "hfx", name).expanduser().absolute()


def cache_folder_of(store: Store, key: Key) -> Path:
    """All versions of a split share one, so that cleaning it takes those that were replaced."""
    return cache_folder(fingerprint(store.address)) / fingerprint(key)


def _rows_of(snapshot: Snapshot, record: SplitRecord) -> ShardRows:
    shards = []
    for stored, file in zip(record.shards, snapshot.pinned().shards_of(record), strict=True):
        if stored.xxh3 and file.info.size != stored.bytes:
            file.refuse_lfs_pointer()
            raise damaged(file, f"it was written with {stored.bytes:,} bytes")
        may_change = not (stored.xxh3 or file.folder.has_history)
        shards.append(Shard(file, stored.rows, may_change, stored.footer))
    return ShardRows(shards)


def _shared_schema(snapshot: Snapshot, record: SplitRecord) -> Schema:
    """A column that no shard has would read as nulls, so the manifest must know each."""
    spec = snapshot.features_of(record)
    if record.features and spec != record.features:
        known = {path for path, _ in walk(record.features)}
        if unknown := [path for path, _ in walk(spec) if path not in known]:
            raise HfxError(
                f"The card in {snapshot.store} names the column {listed(map(repr, unknown))}, "
                "which was not saved. Put its features back as they were. To rename a column, "
                "use `rename_column` and save again."
            )
    return Schema(spec)


def _narrowed(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Undo a widening that other rows needed: more fields in a struct, or JSON in its place."""
    if array.type == wanted:
        return array
    if isinstance(array.type, pa.JsonType):
        rows, spec = [{"v": t and json.loads(t)} for t in array.to_pylist()], {"v": spec_of(wanted)}
        return conform(build_table(rows, spec, Schema(spec))["v"].combine_chunks(), wanted)
    if pa.types.is_struct(array.type) and pa.types.is_struct(wanted):
        fields = dict(zip(array.type.names, array.flatten(), strict=True))
        children = [_narrowed(fields[each.name], each.type) for each in wanted]
        return pa.StructArray.from_arrays(children, fields=list(wanted), mask=null_mask(array))
    if is_list_type(array.type) and is_list_type(wanted):
        return relist(array, _narrowed(items_of(array), wanted.value_type), wanted)
    return conform(array, wanted)
