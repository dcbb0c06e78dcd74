"""A split as it lies in its shards: rows one by one, in runs, or unpacked into the cache."""

import json
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import datasets
import numpy as np
import pyarrow as pa
import xxhash

from hfx.common.errors import HfxError, explained
from hfx.common.progress import log
from hfx.common.text import counted, fingerprint, listed
from hfx.common.threads import io_pool
from hfx.data.build import build_table
from hfx.data.reshape import Integers, conform, is_list_type, items_of, null_mask, relist
from hfx.data.schema import Schema, spec_of
from hfx.data.spec import walk
from hfx.format.manifest import SplitRecord
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.parquet.integer_decoder import PageRows
from hfx.parquet.read import damaged
from hfx.reader.rows import ColumnFilter, ShardRows
from hfx.reader.shard import ROWS, ReplacedError, Shard
from hfx.stores.base import File, Locks, Store

Result = TypeVar("Result")
Rows = range | Integers

_RUN_BYTES = 8 << 20
_FIRST_RUN_BYTES = 128 << 10
_RUNS_AHEAD = 2
_WINDOW_BYTES = 4 << 20
_GAP_BYTES = 128 << 10  # Between two reads that still count as reading in order.
_ASSUMED_RATIO = 3  # Of compression, where no manifest tells it.

_splits_read: ContextVar["set[StoredSplit] | None"] = ContextVar("splits_read", default=None)


@dataclass(eq=False)
class StoredSplit:
    """An open split, which all its tables share. Each `schema` names the columns to read."""

    # Its shards. After a compaction these are others, and may hold rows that were appended.
    rows: ShardRows
    length: int
    # About what all rows take in memory.
    nbytes: int
    # Equal only for equal rows and features.
    fingerprint: str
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

    def read(self, rows: Rows | Sequence[int], schema: pa.Schema) -> pa.Table:
        """Rows in any order, from their pages. Nothing but metadata is kept."""

        def read_from(shards: ShardRows) -> pa.Table:
            if self.shared is None:
                return shards.take(rows, schema)
            table = shards.take(rows, pa.schema(map(self.shared.field, schema.names)))
            columns = [
                pa.chunked_array([_narrowed(chunk, own) for chunk in column.chunks], own)
                for column, own in zip(table.columns, schema.types, strict=True)
            ]
            return pa.Table.from_arrays(columns, schema=schema)

        self.note_reading()
        return self._following(read_from)

    def integer_pages(
        self, span: range, is_wanted: ColumnFilter
    ) -> dict[str, "list[PageRows] | pa.Array"]:
        return self._following(lambda rows: rows.integer_pages(span, is_wanted))

    def note_reading(self) -> None:
        if (splits := _splits_read.get()) is not None:
            splits.add(self)

    @property
    def row_bytes(self) -> float:
        return max(1, self.nbytes / max(1, len(self)))

    def share_of(self, schema: pa.Schema) -> float:
        """How much of a row these columns are, going by the first shard."""
        footer = self._following(lambda rows: rows.shards[0].footer())
        sizes = {
            name: sum(group[n].raw_size for group in footer.chunks for n in column.numbers)
            for name, column in footer.columns.items()
        }
        return sum(sizes.get(name, 0) for name in schema.names) / max(1, sum(sizes.values()))

    def take(self, rows: Rows, schema: pa.Schema) -> pa.Table:
        """While requests come in order, it reads further and further ahead of them."""
        self.note_reading()
        low, high = (rows[0], rows[-1] + 1) if isinstance(rows, range) else _span(rows)
        key = self._key, *schema.names
        start, stop, window = ROWS.get(key) or (len(self), 0, None)
        if window is None or not start <= low < high <= stop:
            gap = _GAP_BYTES / self.row_bytes
            most = int(
                _WINDOW_BYTES / (window.nbytes / len(window) + 1 if window else self.row_bytes)
            )
            if not (start <= low <= stop + gap and high - low <= min(most, (gap + 1) * len(rows))):
                ROWS.put(key, (low, high, None), 200)
                return self.read(rows, schema)
            ahead = min(len(self), low + min(most, 2 * (stop - start)))
            start, stop = low, max(high, ahead)
            window = self.read(range(start, stop), schema)
            ROWS.put(key, (start, stop, window), window.get_total_buffer_size())
        if isinstance(rows, range) or np.all(np.diff(rows) == 1):
            return window.slice(low - start, high - low)
        return pa.concat_tables(window.slice(row - start, 1) for row in rows.tolist())

    def runs(self, rows: Rows, schema: pa.Schema, budget: int = _RUN_BYTES) -> Iterator[pa.Table]:
        """The rows in tables of about `budget` bytes. The first are smaller, and come at once."""
        done, count = 0, max(1, int(min(budget, _FIRST_RUN_BYTES) / self.row_bytes))
        while done < len(rows):
            table = self.read(rows[done : (done := done + count)], schema)
            yield table
            count = max(1, min(8 * count, budget * len(table) // max(1, table.nbytes)))

    def runs_ahead(self, rows: range, schema: pa.Schema) -> Iterator[pa.Table]:
        """Like `runs`, but once the caller is under way, threads read what it will want next."""
        done, count = 0, 1
        for table in self.runs(rows, schema):
            yield table
            done, count = done + len(table), len(table)
            if table.nbytes > _RUN_BYTES // 2:
                break
        pending: deque[Future[pa.Table]] = deque()
        try:
            while pending or done < len(rows):
                while done < len(rows) and len(pending) <= _RUNS_AHEAD:
                    run = rows[done : (done := done + count)]
                    pending.append(io_pool().submit(self.read, run, schema))
                table = pending.popleft().result()
                count = max(1, min(2 * count, _RUN_BYTES * len(table) // max(1, table.nbytes)))
                yield table
        finally:
            wait(pending)  # A fork must not find them holding a lock.

    def unpacked(self, rows: Rows, schema: pa.Schema) -> tuple[Path, int]:
        """An Arrow file in the cache with these rows and columns, and where they begin in it."""
        if not isinstance(rows, range):
            name = f"chosen-{xxhash.xxh3_128_hexdigest(rows.tobytes())}"
        elif found := self._unpacked_before(rows, schema):
            return found
        else:
            name = f"rows-{rows.start}-{rows.stop}"
        path = (
            self.cache_folder / f"cache-{self.fingerprint}-{name}-{fingerprint(schema.names)}.arrow"
        )
        with explained(path):
            self.cache_folder.mkdir(parents=True, exist_ok=True)
            with Locks(self.cache_folder).held("unpacking.lock"):
                if not path.exists():
                    self._unpack(rows, schema, path)
        return path, 0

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

    def _unpacked_before(self, rows: range, schema: pa.Schema) -> tuple[Path, int] | None:
        for path in self.cache_folder.glob(f"cache-{self.fingerprint}-rows-*.arrow"):
            start, stop = map(int, path.name.split("-")[3:5])
            if start <= rows.start and rows.stop <= stop:
                with pa.OSFile(str(path)) as file:
                    if set(schema.names) <= set(pa.ipc.open_stream(file).schema.names):
                        return path, rows.start - start
        return None

    def _unpack(self, rows: Rows, schema: pa.Schema, path: Path) -> None:
        log.warning(
            "This needs whole Arrow data, so hfx unpacks %s of %s into %s, once.",
            counted(len(rows), "row"),
            self.rows.shards[0].file.folder,
            path,
        )
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial.arrow")  # A mount may lack locks.
        try:
            with partial.open("wb") as file:
                with pa.ipc.new_stream(file, schema) as writer:
                    for table in self.runs(rows, schema, 4 * _RUN_BYTES):
                        writer.write_table(table)
                file.flush()
                os.fsync(file.fileno())  # A stream that is cut short reads without an error.
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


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


def _span(rows: Integers) -> tuple[int, int]:
    return int(rows.min()), int(rows.max()) + 1
