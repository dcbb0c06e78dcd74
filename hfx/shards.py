"""Fill files with row groups up to a size, and store each while the next is being filled."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import chain
from threading import Event

import numpy as np
import xxhash

from hfx.arrow.sizes import row_sizes
from hfx.arrow.values import Digest
from hfx.errors import HfxError, StoppedError
from hfx.features.schema import Schema
from hfx.format import names
from hfx.format.manifest import Stored
from hfx.parquet.join import JoinedFile, RowGroup
from hfx.runner import Context
from hfx.sources.base import Attachment
from hfx.sources.rows import Flow, Rows
from hfx.targets.base import Draft
from hfx.tasks import Finished, Job, Task

_FULL_ENOUGH = 0.87


class _OpenShard:
    def __init__(self, task: Task, name: str, schema: Schema) -> None:
        self.name, self.schema = name, schema
        self.draft = task.job.target.create(name, names.workspace_of(task.job.id))
        self.file = JoinedFile(self.draft.write)
        self.digest = None if task.is_provable else Digest()
        self.arrow_bytes = 0

    def add(self, rows: Rows, group: RowGroup) -> None:
        self.file.add(group)
        self.arrow_bytes += rows.table.nbytes
        if self.digest:
            self.digest.update(rows.table)


class ShardSeries:
    def __init__(self, task: Task, context: Context, flow: Flow) -> None:
        self._task, self._context, self._flow = task, context, flow
        self._finished: list[Finished] = []
        self._open: _OpenShard | None = None
        self._storing: Future[None] | None = None
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="hfx-store")
        self._count = self._rows = self.reused = 0

    def reuse(self, old: Finished) -> None:
        self._record(renamed(self._task.job, old, self._task.names.shard(self._count)), last=False)
        self._count, self._rows = self._count + 1, self._rows + (old.file.rows or 0)
        self.reused += 1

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
            self._add_by_size(rows, group.size)

    def finish(self) -> list[Finished]:
        self._seal(last=True)
        self._wait()
        return self._finished

    def close(self) -> None:
        self._uploader.shutdown()
        if self._open:
            self._open.draft.discard()

    def _add_by_count(self, rows: Rows) -> None:
        while rows.length:
            if self._is_full():
                self._seal()
            head, rows = rows.cut(self._rows_wanted())
            self._place(head, self._encode(head))

    def _add_by_size(self, rows: Rows, encoded_size: int) -> None:
        """Spread rows over shards, learning from each attempt how well they compress."""
        cap = self._task.cap or 0
        ends = np.concatenate([[0], np.cumsum(row_sizes(rows.table))])
        density, start, limit = encoded_size / ends[-1], 0, rows.length
        frame = 0
        while start < rows.length:
            room = cap - frame - (self._open.file.promised if self._open else 0)
            reach = np.searchsorted(ends, ends[start] + 0.97 * room / density, side="right") - 1
            stop = max(start + 1, min(int(reach), limit))
            head = Rows(rows.schema, rows.table[start:stop])
            group = self._encode(head)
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
        overhead = group.frame_size + group.size - group.pages.size
        if not self._fits(group) and row.table.nbytes < overhead:
            raise HfxError(
                f"max_shard_size={self._task.cap} is too small: with these columns, a Parquet "
                f"file of one row takes {group.size + group.frame_size:,} bytes."
            )

    def _fits(self, group: RowGroup) -> bool:
        if self._task.cuts:
            return group.rows <= self._rows_wanted()
        promised = self._open.file.promised if self._open else 0
        return not self._task.cap or promised + group.size + group.frame_size <= self._task.cap

    def _is_full(self) -> bool:
        if self._open is None:
            return False
        if self._task.cuts:
            return not self._rows_wanted()
        return self._open.file.promised >= _FULL_ENOUGH * (self._task.cap or np.inf)

    def _rows_wanted(self) -> int:
        if self._count >= len(self._task.cuts):
            raise HfxError("An input file grew while it was being converted. Run again.")
        return self._task.cuts[self._count] - (self._open.file.rows if self._open else 0)

    def _encode(self, rows: Rows) -> RowGroup:
        self._context.crew.check()
        return RowGroup(self._task.job.encoder.encode(rows.table, rows.schema))

    def _place(self, rows: Rows, group: RowGroup) -> None:
        name = self._task.names.shard(self._count)
        self._open = self._open or _OpenShard(self._task, name, rows.schema)
        self._open.add(rows, group)

    def _seal(self, last: bool = False) -> None:
        if (shard := self._open) is None:
            return
        checksum, file = shard.file.finish(), shard.file
        sources = self._flow.origins(self._rows, self._rows + file.rows)
        stored = Stored(shard.name, file.size, checksum, file.rows, shard.arrow_bytes, sources)
        self._wait()  # One at a time bounds the scratch space.
        self._open, self._count, self._rows = None, self._count + 1, self._rows + file.rows
        self._storing = self._uploader.submit(self._store, shard, stored, last)

    def _store(self, shard: _OpenShard, stored: Stored, last: bool) -> None:
        finished = _finish(self._task.job, shard.draft, stored, self._context.crew.stop)
        digest = shard.digest.hexdigest() if shard.digest else ""
        self._record(replace(finished, schema=shard.schema, digest=digest), last)

    def _record(self, shard: Finished, last: bool) -> None:
        self._finished.append(shard)
        if not last:  # The last one is recorded with the task's outcome.
            self._context.report(len(self._finished) - 1, shard)

    def _wait(self) -> None:
        if self._storing:
            self._storing.result()


class AttachmentFile:
    """A file beside the shards, which exists only if something is added to it."""

    def __init__(self, job: Job, name: str, stop: Event) -> None:
        self._job, self._name, self._stop = job, name, stop
        self._draft: Draft | None = None
        self._hash = xxhash.xxh3_128()
        self._size = self._pieces = 0

    def add(self, data: bytes) -> None:
        workspace = names.workspace_of(self._job.id)
        self._draft = self._draft or self._job.target.create(self._name, workspace)
        self._draft.write(data)
        self._hash.update(data)
        self._size, self._pieces = self._size + len(data), self._pieces + 1

    def finish(self) -> list[Finished]:
        """Each piece that was added counts as a row."""
        if self._draft is None:
            return []
        draft, self._draft = self._draft, None
        stored = Stored(self._name, self._size, self._hash.hexdigest(), self._pieces)
        return [_finish(self._job, draft, stored, self._stop)]

    def close(self) -> None:
        if self._draft:
            self._draft.discard()


def store_attachment(job: Job, shard_names: names.ShardNames, attachment: Attachment) -> Finished:
    with closing(AttachmentFile(job, shard_names.attachment(attachment.name), Event())) as file:
        for chunk in chain([b""], attachment.chunks()):
            file.add(chunk)
        (finished,) = file.finish()
    return replace(finished, file=replace(finished.file, rows=None))


def renamed(job: Job, old: Finished, name: str) -> Finished:
    """An earlier run's file under this run's name. That run may be alive, and keeps its own."""
    _require_wanted(job)
    ticket = job.target.copy(old.file.path, old.ticket, name)
    return replace(old, file=replace(old.file, path=name), ticket=ticket)


def _finish(job: Job, draft: Draft, stored: Stored, stop: Event) -> Finished:
    try:
        _require_wanted(job)
        return Finished(stored, draft.finish(stop))
    except BaseException:
        draft.discard()
        raise


def _require_wanted(job: Job) -> None:
    """A task that outlives its export must not leave files that nothing accounts for."""
    if job.detached and job.target.info(names.intent_of(job.id)) is None:
        raise StoppedError(f"Another writer has ended this export to {job.target}. Run again.")
