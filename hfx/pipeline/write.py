"""Run one task: read its rows, copy or encode them, and store them as shards."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import IO

import pyarrow as pa

from hfx.common.errors import explained
from hfx.data.batches import is_huge
from hfx.data.compare import Digest
from hfx.data.infer import is_outgrown
from hfx.data.spec import has_media
from hfx.format.manifest import StoredFile
from hfx.parquet.join import RowGroup
from hfx.pipeline.runner import Worker, task_reader
from hfx.pipeline.shards import ShardSeries, renamed
from hfx.pipeline.tasks import Mode, Outgrown, Scanned, Task, TaskResult, UploadedFile, Written
from hfx.pipeline.verify import digest_of, read_back
from hfx.sources.rows import Cursor, RowReader, Rows, row_groups

# Each column of each row group costs time and metadata, so very wide rows get larger groups.
_NARROW, _SMALLEST_CHUNK = 1000, 16 << 10

# Smaller groups are better joined with their neighbours.
_WORTH_COPYING = 1 << 20


class _OutgrownError(Exception):
    """Unwinds the generators that lie between a task's reader and its shards."""


class Rejects:
    """The lines that a task skips."""

    def __init__(self) -> None:
        self.count = 0
        self._lines = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115

    def add(self, line: bytes) -> None:
        with explained(tempfile.gettempdir()):
            self._lines.write(line)
        self.count += 1

    def finish(self, task: Task) -> bytes:
        """Keep them, or return them if the task may be running on another machine."""
        self._lines.seek(0)
        if self.count and not task.export.detached:
            keep_rejects(task, self._lines)
        return self._lines.read()

    def close(self) -> None:
        self._lines.close()


def write(task: Task, worker: Worker) -> TaskResult:
    if task.mode is Mode.SKIP:
        return Outgrown(None)
    if task.earlier and task.is_provable:
        return _reuse_all(task, task.earlier, worker)
    rejects = Rejects()
    reader = task_reader(task, worker, rejects.add)
    with closing(ShardSeries(task, worker, reader)) as series, closing(rejects):
        with worker.pool.core():
            if task.mode is Mode.SCAN or not _fill(series, reader, task, worker):
                if task.mode is Mode.WRITE:
                    return Outgrown(reader.types)
                reader.drain()
                return Scanned(reader.types, reader.rows)
        shards, sent = series.finish(), rejects.finish(task)
    facts = rejects.count, reader.contents
    return Written(reader.types, reader.rows, shards, *facts, sent, series.reused)


def keep_rejects(task: Task, lines: IO[bytes]) -> None:
    """On this machine and for this user alone: they may hold what the export leaves out."""
    path = task.rejects_path
    with explained(path):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            shutil.copyfileobj(lines, draft)
        os.replace(draft.name, path)


def _fill(series: ShardSeries, reader: RowReader, task: Task, worker: Worker) -> bool:
    """False if the rows outgrow the task's features before their end."""

    def fitting() -> Iterator[Rows]:
        for rows in reader:
            is_narrow = task.split[0] in worker.outgrown or is_outgrown(task.types, reader.types)
            if is_narrow and not task.is_read_once:
                raise _OutgrownError
            yield with_copyable_unread(rows, task)
            del rows

    def prepared(each: Rows | UploadedFile) -> tuple[Rows, RowGroup] | UploadedFile:
        return each if isinstance(each, UploadedFile) else series.encoded(each)

    try:
        group_bytes = max(task.group_bytes, _SMALLEST_CHUNK * (task.schema.width - _NARROW))
        fresh = _after_reused(row_groups(fitting(), group_bytes), task, worker, series)
        for each in worker.pool.map(prepared, with_kept_shards(fresh, task), _is_huge_row):
            if isinstance(each, UploadedFile):
                series.keep(each)
            else:
                series.add(*each)
            del each  # Or it stays in memory while the next rows are read.
    except _OutgrownError:
        return False
    except KeyboardInterrupt:  # Only a stream, on the calling thread, gets this.
        worker.pool.stop.set()
        raise
    return True


def _is_huge_row(rows: Rows | UploadedFile) -> bool:
    return isinstance(rows, Rows) and rows.length == 1 and is_huge(rows.table.nbytes)


def _reuse_all(task: Task, earlier: Written, worker: Worker) -> Written:
    shards = []
    for index, old in enumerate(earlier.shards):
        worker.pool.check()
        shards.append(renamed(task.export, old, task.names.shard(index)))
    worker.advance(task.size)
    return earlier._replace(shards=shards, reused=len(shards))


def _after_reused(
    groups: Iterable[Rows], task: Task, worker: Worker, series: ShardSeries
) -> Iterator[Rows]:
    """Reuse an earlier run's shards while their rows are the same; yield the rows after them."""
    cursor = Cursor(groups)
    for old in task.earlier_shards:
        count = old.file.rows or 0
        if task.is_provable:
            for _ in cursor.take(count):
                pass
        else:
            digest = old.digest or digest_of(read_back(task.export, old, worker))
            if differing := _unless_same(cursor.take(count), replace(old, digest=digest)):
                yield from differing
                break
        series.reuse(old)
    yield from cursor


def _unless_same(candidate: Iterable[Rows], old: UploadedFile) -> Iterator[Rows] | None:
    """None if the rows are the shard's. A stream cannot be read again, so they wait on disk."""
    digest, schemas = Digest(), []
    with explained(tempfile.gettempdir()):
        spool = tempfile.TemporaryFile()  # noqa: SIM115
    for rows in candidate:
        digest.update(rows.table)
        schemas.append(rows.schema)
        with explained(tempfile.gettempdir()), pa.ipc.new_stream(spool, rows.table.schema) as out:
            out.write_table(rows.table)
    if digest.hexdigest() == old.digest and set(schemas) == {old.schema}:
        spool.close()
        return None

    def replay() -> Iterator[Rows]:
        with spool:
            spool.seek(0)
            for schema in schemas:
                yield Rows(schema, pa.ipc.open_stream(spool).read_all())

    return replay()


def with_copyable_unread(rows: Rows, task: Task) -> Rows:
    """The same rows, with those unread columns decoded that this task must encode anew."""
    if not rows.unread:
        return rows
    if rows.nbytes < _WORTH_COPYING and not _shard_of(rows, task):
        return rows.decoded()
    group, export = rows.unread.group, task.export
    footer, folder = group.shard.footer(), group.shard.file.folder
    # Decoding checks that the media of others names no local files.
    is_trusted = folder.is_local or folder.address == export.store.address

    def is_copyable(name: str) -> bool:
        spec, stored = rows.schema.stored_spec[name], group.names[name]
        codecs = {footer.chunks[group.index][n].codec for n in footer.columns[stored].numbers}
        return (
            spec == footer.schema.spec[stored]
            and (is_trusted or not has_media(spec))
            and export.encoder.could_have_written(spec, codecs, folder.deduplicates)
        )

    return rows.decoded([name for name in group.names if not is_copyable(name)])


def with_kept_shards(groups: Iterable[Rows], task: Task) -> Iterator[Rows | UploadedFile]:
    """The destination's own shards stand for groups that are all of one, and in order."""
    held: list[Rows] = []  # Unread rows take next to no memory.
    for rows in groups:
        old, index = _shard_of(rows, task), rows.unread and rows.unread.group.index
        if held and not (old is _shard_of(held[0], task) and index == len(held)):
            yield from held
            held = []
        if old and index == len(held):
            held.append(rows)
            if sum(each.length for each in held) == old.rows:
                yield UploadedFile(old, {}, rows.schema)
                held = []
        else:
            yield rows
        del rows
    yield from held


def _shard_of(rows: Rows, task: Task) -> StoredFile | None:
    """The destination's shard of which they are a group, with every column as it is there."""
    if not rows.unread:
        return None
    shard, names = rows.unread.group.shard, rows.unread.group.names
    old = task.old_shards.get(shard.file.name)
    if not old or old.footer != shard.digest:
        return None
    shown = [(name, names.get(name)) for name in rows.schema.spec]
    return old if shown == [(name, name) for name in shard.footer().columns] else None
