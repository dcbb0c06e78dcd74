"""Files on their way into the destination."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Any

import xxhash

from hfx.common.errors import StoppedError
from hfx.common.threads import io_pool
from hfx.format import names
from hfx.format.manifest import StoredFile
from hfx.parquet.join import Bytes
from hfx.pipeline.tasks import ExportContext, UploadedFile
from hfx.sources.base import Attachment

_WORTH_A_THREAD = 1 << 20
_WORTH_A_FLUSH = 8 << 20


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
        return UploadedFile(stored, receipt)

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


class RejectsFile:
    """The lines that a task skips. The file exists only if there are any."""

    def __init__(self, export: ExportContext, name: str) -> None:
        self._export, self._name = export, name
        self._file: OutgoingFile | None = None
        self._lines = 0

    def add(self, line: bytes) -> None:
        self._file = self._file or OutgoingFile(self._export, self._name)
        self._file.write(line)
        self._lines += 1

    def finish(self, stop: Event) -> list[UploadedFile]:
        return [self._file.finish(stop, rows=self._lines)] if self._file else []

    def close(self) -> None:
        if self._file:
            self._file.close()


def store_attachment(
    export: ExportContext, shard_names: names.ShardNames, attachment: Attachment
) -> UploadedFile:
    with closing(OutgoingFile(export, shard_names.attachment(attachment.name))) as file:
        attachment.write_to(file)
        return file.finish(Event())


def renamed(export: ExportContext, old: UploadedFile, name: str) -> UploadedFile:
    """An earlier run's file under this run's name. That run may be alive, and keeps its own."""
    _require_wanted(export)
    receipt = export.store.copy(export.file(old.file).name, old.receipt, export.draft_of(name))
    return replace(old, file=replace(old.file, path=name), receipt=receipt)


def _require_wanted(export: ExportContext) -> None:
    """A task that outlives its export must not leave files that nothing accounts for."""
    if export.detached and export.store.info(names.intent_of(export.id)) is None:
        raise StoppedError(f"Another writer has ended this export to {export.store}. Run again.")
