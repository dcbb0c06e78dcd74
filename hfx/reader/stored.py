"""A split as it lies in its shards: rows one by one, in runs, or unpacked into the cache."""

import os
import re
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock

from hfx.common.errors import explained
from hfx.common.progress import log
from hfx.common.text import counted, fingerprint
from hfx.common.threads import io_pool
from hfx.data.reshape import Integers, conform_table
from hfx.data.schema import Schema
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.reader.rows import ShardRows
from hfx.reader.shard import WINDOWS, Shard
from hfx.stores.base import File

Rows = range | Integers

_RUN_BYTES = 8 << 20
_FIRST_RUN_BYTES = 128 << 10
_RUNS_AHEAD = 2
_WINDOW_BYTES = 4 << 20
_GAP_BYTES = 128 << 10  # Between two reads that still count as reading in order.


@dataclass(frozen=True, eq=False)
class StoredSplit:
    """What all tables of one open split share. Each `schema` names the columns to read."""

    rows: ShardRows
    # About what all rows take in memory.
    nbytes: int
    # Equal only for equal rows and features.
    fingerprint: str
    # Where `datasets` keeps what it derives from the split.
    cache_folder: Path
    attachments: Sequence[File] = ()
    # The wider types of its shards, where it shares those with other splits.
    shared: pa.Schema | None = None

    @property
    def row_bytes(self) -> float:
        return max(1, self.nbytes / max(1, len(self.rows)))

    def share_of(self, schema: pa.Schema) -> float:
        """How much of a row these columns are, going by the first shard."""
        footer = self.rows.shards[0].footer()
        sizes = {
            name: sum(group[n].raw_size for group in footer.chunks for n in column.numbers)
            for name, column in footer.columns.items()
        }
        return sum(sizes.get(name, 0) for name in schema.names) / max(1, sum(sizes.values()))

    def take(self, rows: Rows, schema: pa.Schema) -> pa.Table:
        """While requests come in order, it reads further and further ahead of them."""
        low, high = (rows[0], rows[-1] + 1) if isinstance(rows, range) else _span(rows)
        key = self.rows.shards[0].key, *schema.names
        start, stop, window = WINDOWS.get(key) or (len(self.rows), 0, None)
        if window is None or not start <= low < high <= stop:
            gap = _GAP_BYTES / self.row_bytes
            most = int(
                _WINDOW_BYTES / (window.nbytes / len(window) + 1 if window else self.row_bytes)
            )
            if not (start <= low <= stop + gap and high - low <= min(most, (gap + 1) * len(rows))):
                WINDOWS.put(key, (low, high, None), 200)
                return self._read(rows, schema)
            ahead = min(len(self.rows), low + min(most, 2 * (stop - start)))
            start, stop = low, max(high, ahead)
            window = self._read(range(start, stop), schema)
            WINDOWS.put(key, (start, stop, window), window.get_total_buffer_size())
        if isinstance(rows, range) or np.all(np.diff(rows) == 1):
            return window.slice(low - start, high - low)
        return pa.concat_tables(window.slice(row - start, 1) for row in rows.tolist())

    def runs(self, rows: Rows, schema: pa.Schema, budget: int = _RUN_BYTES) -> Iterator[pa.Table]:
        """The rows in tables of about `budget` bytes. The first are smaller, and come at once."""
        done, count = 0, max(1, int(min(budget, _FIRST_RUN_BYTES) / self.row_bytes))
        while done < len(rows):
            table = self._read(rows[done : (done := done + count)], schema)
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
                    pending.append(io_pool().submit(self._read, run, schema))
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
        path = self.cache_folder / f"cache-{name}-{fingerprint(schema.names)}.arrow"
        with explained(path):
            self.cache_folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.cache_folder / "unpacking.lock"):
                if not path.exists():
                    self._unpack(rows, schema, path)
        return path, 0

    def _read(self, rows: Rows, schema: pa.Schema) -> pa.Table:
        if self.shared is None:
            return self.rows.take(rows, schema)
        wide = pa.schema(map(self.shared.field, schema.names))
        return conform_table(self.rows.take(rows, wide), schema)

    def _unpacked_before(self, rows: range, schema: pa.Schema) -> tuple[Path, int] | None:
        for path in self.cache_folder.glob("cache-rows-*.arrow"):
            start, stop = map(int, re.findall(r"\d+", path.name)[:2])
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
        partial = path.with_suffix(".partial")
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


def _span(rows: Integers) -> tuple[int, int]:
    return int(rows.min()), int(rows.max()) + 1


_ASSUMED_RATIO = 3  # Of compression, where no manifest tells it.


def rows_of(snapshot: Snapshot, split: SplitRecord) -> ShardRows:
    """`snapshot` is one of a pinned store."""
    shards = []
    for stored in split.shards:
        file = snapshot.file(stored.path)
        shards.append(Shard(file, stored.rows, stored.xxh3 is None and may_change(file)))
        if stored.xxh3 and file.info.size != stored.bytes:
            file.refuse_lfs_pointer()
            raise shards[-1].damaged(f"it was written with {stored.bytes:,} bytes")
    return ShardRows(shards)


def may_change(file: File) -> bool:
    """For a file of another tool, in a pinned store."""
    return not file.folder.has_history


def recorded_split(snapshot: Snapshot, split: SplitRecord) -> tuple[StoredSplit, Schema]:
    """With the features that it was saved with. Of the shards that hfx wrote, none is read."""
    rows, shared = rows_of(snapshot, split), Schema(snapshot.features_of(split))
    own = Schema(split.details.own_features or shared.spec)
    pairs = list(zip(split.shards, rows.shards, strict=True))
    contents = [stored.xxh3 or version_of(shard.file) for stored, shard in pairs]
    nbytes = sum(stored.arrow_bytes or _ASSUMED_RATIO * stored.bytes for stored in split.shards)
    # Those that count rows hold the lines that were rejected, which stay behind.
    attachments = [snapshot.file(each.path) for each in split.attachments if each.rows is None]
    whole = replace(stored_split(rows, own, nbytes, contents), attachments=attachments)
    return (whole if own == shared else replace(whole, shared=shared.arrow)), own


def stored_split(
    rows: ShardRows, schema: Schema, nbytes: int, contents: Sequence[str]
) -> StoredSplit:
    """`contents` has a text for each shard that changes when its rows do."""
    name = fingerprint(contents, schema.key)
    return StoredSplit(rows, nbytes, name, cache_folder(name))


def version_of(file: File) -> str:
    """Where a store cannot tell whether a file has changed, nothing is taken from a cache."""
    return file.identity or uuid.uuid4().hex


def cache_folder(name: str) -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "hfx", name).expanduser().absolute()
