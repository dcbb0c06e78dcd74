"""Files on their way into the destination."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Any

import xxhash

from hfx.errors import StoppedError
from hfx.format import names
from hfx.format.manifest import Stored
from hfx.parquet.group import Bytes
from hfx.sources.base import Attachment
from hfx.tasks import Finished, Job

_WORTH_A_THREAD = 1 << 20
_WORTH_A_FLUSH = 8 << 20


class OutgoingFile:
    """Hashes and writes one step behind its caller, whose core so never waits for the disk.

    While the disk keeps up, it flushes too, which leaves little to wait for at the end.
    """

    def __init__(self, job: Job, name: str) -> None:
        self._job, self._name = job, name
        self._draft = job.target.create(name, names.workspace_of(job.id))
        self._hash = xxhash.xxh3_128()
        self._size = 0
        self._is_finished = False
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="hfx-write")
        self._writing: Future[None] | None = None

    def write(self, pieces: Sequence[Bytes]) -> None:
        keeps_up = not self._writing or self._writing.done()
        self._catch_up()
        size = sum(map(len, pieces))
        if size < _WORTH_A_THREAD:
            self._write(pieces)
        else:
            flush = keeps_up and size >= _WORTH_A_FLUSH
            self._writing = self._writer.submit(self._write, pieces, flush)

    def finish(self, stop: Event, **facts: Any) -> Finished:
        """`facts` are what the manifest says of the file besides its size and checksum."""
        self._catch_up()
        _require_wanted(self._job)
        stored = Stored(self._name, self._size, self._hash.hexdigest(), **facts)
        ticket = self._draft.finish(stop)
        self._is_finished = True
        return Finished(stored, ticket)

    def close(self) -> None:
        self._writer.shutdown()
        if not self._is_finished:
            self._draft.discard()

    def _write(self, pieces: Sequence[Bytes], flush: bool = False) -> None:
        for piece in pieces:
            self._hash.update(piece)
            self._draft.write(piece)
            self._size += len(piece)
        if flush:
            self._draft.flush()

    def _catch_up(self) -> None:
        if self._writing:
            self._writing.result()


class RejectsFile:
    """The lines that a task skips. The file exists only if there are any."""

    def __init__(self, job: Job, name: str) -> None:
        self._job, self._name = job, name
        self._file: OutgoingFile | None = None
        self._lines = 0

    def add(self, line: bytes) -> None:
        self._file = self._file or OutgoingFile(self._job, self._name)
        self._file.write([line])
        self._lines += 1

    def finish(self, stop: Event) -> list[Finished]:
        return [self._file.finish(stop, rows=self._lines)] if self._file else []

    def close(self) -> None:
        if self._file:
            self._file.close()


def store_attachment(job: Job, shard_names: names.ShardNames, attachment: Attachment) -> Finished:
    with closing(OutgoingFile(job, shard_names.attachment(attachment.name))) as file:
        for chunk in attachment.chunks():
            file.write([chunk])
        return file.finish(Event())


def renamed(job: Job, old: Finished, name: str) -> Finished:
    """An earlier run's file under this run's name. That run may be alive, and keeps its own."""
    _require_wanted(job)
    ticket = job.target.copy(old.file.path, old.ticket, name)
    return replace(old, file=replace(old.file, path=name), ticket=ticket)


def _require_wanted(job: Job) -> None:
    """A task that outlives its export must not leave files that nothing accounts for."""
    if job.detached and job.target.info(names.intent_of(job.id)) is None:
        raise StoppedError(f"Another writer has ended this export to {job.target}. Run again.")
