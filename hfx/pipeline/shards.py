"""Fill shards with row groups up to a size, and store each while the next is being filled."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import replace
from threading import Event
from typing import Any

import numpy as np
import xxhash

from hfx.common.errors import HfxError, StoppedError
from hfx.common.threads import io_pool
from hfx.data.batches import row_sizes
from hfx.data.compare import Digest
from hfx.data.schema import Schema
from hfx.format import names
from hfx.format.manifest import StoredFile
from hfx.parquet.join import Bytes, JoinedFile, RowGroup
from hfx.pipeline.runner import Worker
from hfx.pipeline.tasks import ExportContext, Task, UploadedFile
from hfx.reader.shard import ReplacedError
from hfx.sources.base import Attachment
from hfx.sources.rows import RowReader, Rows

_WORTH_A_THREAD = 1 << 20
_WORTH_A_FLUSH = 8 << 20
_FULL_ENOUGH = 0.87


class OutgoingFile:
    """Hashes and writes one step behind its caller, whose core so never waits for the disk.

    While the disk keeps up, it flushes too, which leaves little to wait for at the end.
    """

    def __init__(self, export: ExportContext, name: str) -> None:
        self._export, self._name = export, name
        self._upload = export.store.create(export.draft_of(name), names.workspace_of(export.id))
        self._hash = xxhash.xxh3_128()
        self._size = 0
        self._is_finished = False
        self._writing: Future[None] | None = None

    def write(self, data: bytes) -> int:
        self.send([bytes(data)])
        return len(data)

    def flush(self) -> None:
        if self._writing:
            self._writing.result()

    def send(self, pieces: Sequence[Bytes]) -> None:
        """The pieces must not change afterwards."""
        keeps_up = not self._writing or self._writing.done()
        self.flush()
        size = sum(map(len, pieces))
        if size < _WORTH_A_THREAD:
            self._write(pieces)
        else:
            flush = keeps_up and size >= _WORTH_A_FLUSH
            self._writing = io_pool().submit(self._write, pieces, flush)

    def finish(self, stop: Event, **facts: Any) -> UploadedFile:
        """`facts` are what the manifest says of the file besides its size and checksum."""
        self.flush()
        _require_wanted(self._export)
        stored = StoredFile(self._name, self._size, self._hash.hexdigest(), **facts)
        receipt = self._upload.finish(stop)
        self._is_finished = True
        return UploadedFile(stored, receipt, draft=self._export.draft_of(self._name))

    def close(self) -> None:
        wait(filter(None, [self._writing]))
        if not self._is_finished:
            self._upload.discard()

    def _write(self, pieces: Sequence[Bytes], flush: bool = False) -> None:
        for piece in pieces:
            self._hash.update(piece)
            self._upload.write(piece)
            self._size += len(piece)
        if flush:
            self._upload.flush()


def store_attachment(
    export: ExportContext, shard_names: names.ShardNames, attachment: Attachment
) -> UploadedFile:
    with closing(OutgoingFile(export, shard_names.attachment(attachment.name))) as file:
        attachment.write_to(file)
        return file.finish(Event())


def renamed(export: ExportContext, old: UploadedFile, name: str) -> UploadedFile:
    """An earlier run's file under this run's name. That run keeps its own."""
    _require_wanted(export)
    draft = export.draft_of(name)
    receipt = export.store.copy(export.file(old).name, old.receipt, draft)
    return replace(old, file=replace(old.file, path=name), receipt=receipt, draft=draft)


def _require_wanted(export: ExportContext) -> None:
    """A task that outlives its export must not leave files that nothing accounts for."""
    if export.detached and export.store.info(names.intent_of(export.id)) is None:
        raise StoppedError(f"Another writer has ended this export to {export.store}. Run again.")


class _OpenShard:
    """The one path from row groups to a stored, checksummed shard."""

    def __init__(self, task: Task, name: str, schema: Schema) -> None:
        self.schema = schema
        self._out = OutgoingFile(task.export, name)
        self.file = JoinedFile(self._out.send)
        self._digest = Digest() if task.needs_digests else None
        self._arrow_bytes = 0

    def add(self, rows: Rows, group: RowGroup) -> None:
        self.file.add(group)
        self._arrow_bytes += rows.nbytes
        if self._digest:
            self._digest.update(rows.table)

    def store(self, sources: list[str], stop: Event) -> UploadedFile:
        with closing(self):
            footer = self.file.finish()
            facts = {"rows": self.file.rows, "arrow_bytes": self._arrow_bytes, "sources": sources}
            finished = self._out.finish(stop, footer=footer, **facts)
        digest = self._digest.hexdigest() if self._digest else ""
        return replace(finished, schema=self.schema, digest=digest)

    def close(self) -> None:
        self._out.close()


class ShardSeries:
    """The shards of one task."""

    def __init__(self, task: Task, worker: Worker, reader: RowReader) -> None:
        self._task, self._worker, self._reader = task, worker, reader
        self._cap = task.max_shard_bytes
        self._finished: list[UploadedFile] = []
        self._open: _OpenShard | None = None
        self._storing: Future[None] | None = None
        self._count = self._rows = self.reused = 0

    def reuse(self, old: UploadedFile) -> None:
        self._add_whole(old)
        self.reused += 1

    def keep(self, old: UploadedFile) -> None:
        """A shard of the destination stays, under a new name that puts it in its place."""
        self._seal()
        self._wait()
        self._add_whole(old)

    def encoded(self, rows: Rows) -> tuple[Rows, RowGroup]:
        """Any thread may call this."""
        self._worker.pool.check()
        copies = None
        with suppress(ReplacedError):  # Decoding follows a compaction.
            copies = rows.unread.group.chunks() if rows.unread else None
        rows, encoder = rows if copies else rows.decoded(), self._task.export.encoder
        return rows, encoder.encode(rows.table, rows.schema, self._worker.buffers.lend, copies)

    def add(self, rows: Rows, group: RowGroup) -> None:
        if self._open and self._open.schema != rows.schema:
            self._seal()
        if not self._fits(group) and self._is_full():
            self._seal()
        if self._fits(group):
            self._place(rows, group)
        elif self._task.cuts:
            self._add_by_count(rows)
        else:
            self._add_by_size(rows.decoded(), group.size)

    def finish(self) -> list[UploadedFile]:
        self._seal(last=True)
        self._wait()
        return self._finished

    def close(self) -> None:
        wait(filter(None, [self._storing]))
        if self._open:
            self._open.close()

    def _add_whole(self, old: UploadedFile) -> None:
        name = self._task.names.shard(self._count)
        self._record(renamed(self._task.export, old, name), last=False)
        self._count, self._rows = self._count + 1, self._rows + (old.file.rows or 0)

    def _add_by_count(self, rows: Rows) -> None:
        while rows.length:
            if self._is_full():
                self._seal()
            head, rows = rows.cut(self._rows_wanted())
            self._place(*self.encoded(head))

    def _add_by_size(self, rows: Rows, encoded_size: int) -> None:
        """Spread rows over shards, learning from each attempt how well they compress."""
        cap = self._cap or 0
        ends = np.concatenate([[0], np.cumsum(row_sizes(rows.table))])
        density, start, limit = encoded_size / ends[-1], 0, rows.length
        frame = 0
        while start < rows.length:
            room = cap - frame - (self._open.file.promised if self._open else 0)
            reach = np.searchsorted(ends, ends[start] + 0.97 * room / density, side="right") - 1
            stop = max(start + 1, min(int(reach), limit))
            head = Rows(rows.schema, rows.table[start:stop])
            _, group = self.encoded(head)
            density, frame = group.size / (ends[stop] - ends[start]), group.frame_size
            if self._fits(group) or (head.length == 1 and not self._open):
                self._require_room_for_a_row(head, group)
                self._place(head, group)
                start, limit = stop, rows.length
                if self._is_full():
                    self._seal()
            elif head.length == 1:
                self._seal()
                limit = rows.length
            else:
                limit = start + int(0.9 * head.length)

    def _require_room_for_a_row(self, row: Rows, group: RowGroup) -> None:
        overhead = group.frame_size + group.size - group.page_bytes
        if not self._fits(group) and row.table.nbytes < overhead:
            raise HfxError(
                f"max_shard_size={self._cap} is too small: with these columns, a Parquet "
                f"file of one row takes {group.size + group.frame_size:,} bytes."
            )

    def _fits(self, group: RowGroup) -> bool:
        if self._task.cuts:
            return group.rows <= self._rows_wanted()
        promised = self._open.file.promised if self._open else 0
        return not self._cap or promised + group.size + group.frame_size <= self._cap

    def _is_full(self) -> bool:
        if self._open is None:
            return False
        if self._task.cuts:
            return not self._rows_wanted()
        return self._open.file.promised >= _FULL_ENOUGH * (self._cap or np.inf)

    def _rows_wanted(self) -> int:
        if self._count >= len(self._task.cuts):
            raise HfxError("An input file grew while it was being converted. Run again.")
        return self._task.cuts[self._count] - (self._open.file.rows if self._open else 0)

    def _place(self, rows: Rows, group: RowGroup) -> None:
        name = self._task.names.shard(self._count)
        self._open = self._open or _OpenShard(self._task, name, rows.schema)
        self._open.add(rows, group)

    def _seal(self, last: bool = False) -> None:
        if (shard := self._open) is None:
            return
        start, stop = self._rows, self._rows + shard.file.rows
        self._wait()  # One at a time bounds the scratch space.
        self._open, self._count, self._rows = None, self._count + 1, stop
        sources = self._reader.origins(start, stop)
        self._storing = io_pool().submit(
            lambda: self._record(shard.store(sources, self._worker.pool.stop), last)
        )

    def _record(self, shard: UploadedFile, last: bool) -> None:
        self._finished.append(shard)
        if not last:  # The last one is recorded with the task's result.
            self._worker.report(self._task, len(self._finished) - 1, shard)

    def _wait(self) -> None:
        if self._storing:
            self._storing.result()
