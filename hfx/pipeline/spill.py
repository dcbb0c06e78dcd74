"""The temporary files of an export that takes two passes."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from os import SEEK_END
from pathlib import Path
from threading import Event, Lock
from typing import IO

import pyarrow as pa

from hfx.common import text
from hfx.common.errors import DiskFullError, HfxError, explained
from hfx.common.progress import log
from hfx.common.threads import map_io
from hfx.format import names
from hfx.pipeline.shards import OutgoingFile
from hfx.pipeline.tasks import ExportContext

# Adds bytes to a file, and tells where they start.
Write = Callable[[pa.Buffer], int]
# The number of a file, the offset of a first byte, and that of the one after the last.
Piece = tuple[int, int, int]


class Spill(ABC):
    """Numbered files that one task writes and any other reads, until it is closed."""

    def __init__(self, export: ExportContext) -> None:
        self._export, self._count = export, 0
        # The disk that holds them, if this machine can see it.
        self._folder = Path(export.store.locate(names.PRIVATE)) if export.store.is_local else None

    def new(self) -> int:
        self._count += 1
        return self._count - 1

    def prepare(self, size: int) -> None:
        """Before any writing. It fails unless about `size` bytes have room."""
        log.info("Putting the rows in order through about %s of temporary files.", text.size(size))
        if self._folder is None:
            return
        what, cure = "temporary files", "another folder with TMPDIR"
        if self._export.store.is_local:
            size, what, cure = 2 * size, f"the shards and {what}", "another destination"
        with explained(self._folder):
            disk = shutil.disk_usage(self._folder)
        if disk.total and disk.free < size:  # Some mounts tell no size.
            raise DiskFullError(
                f"Saving the rows in this order needs about {text.size(size)} for {what}, and "
                f"the disk of {self._folder} has {text.size(disk.free)} left. Free some space or "
                f"choose {cure}, then run again."
            )

    @abstractmethod
    def writing(self, file: int, stop: Event) -> AbstractContextManager[Write]: ...

    @abstractmethod
    def read(self, pieces: Sequence[Piece]) -> list[bytes]: ...

    @abstractmethod
    def close(self) -> None: ...


def spill_for(export: ExportContext) -> Spill:
    return _InWorkspace(export) if export.detached else _Nameless(export)


class _Nameless(Spill):
    """For the threads of this process: all in one file without a name, which no kill leaves."""

    def __init__(self, export: ExportContext) -> None:
        super().__init__(export)
        self._lock = Lock()
        self._file: IO[bytes] | None = None

    def prepare(self, size: int) -> None:
        self._folder = self._folder or Path(tempfile.gettempdir())
        super().prepare(size)
        with explained(self._folder):
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def writing(self, file: int, stop: Event) -> AbstractContextManager[Write]:
        return nullcontext(self._write)

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        return [self._read(start, stop) for _, start, stop in pieces]

    def close(self) -> None:
        with suppress(OSError), self._lock:  # A full disk fails the last flush too.
            if self._file:
                self._file.close()

    def _write(self, data: pa.Buffer) -> int:
        with self._alone() as file:
            start = file.seek(0, SEEK_END)
            file.write(data)
        return start

    def _read(self, start: int, stop: int) -> bytes:
        with self._alone() as file:
            file.seek(start)
            return file.read(stop - start)

    @contextmanager
    def _alone(self) -> Iterator[IO[bytes]]:
        assert self._file
        with explained(f"a temporary file in {self._folder}"), self._lock:
            yield self._file


class _InWorkspace(Spill):
    """For workers on any machine. After a kill, they go with the export's other drafts."""

    @contextmanager
    def writing(self, file: int, stop: Event) -> Iterator[Write]:
        size = 0

        def write(data: pa.Buffer) -> int:
            nonlocal size
            out.send([memoryview(data)])
            size += len(data)
            return size - len(data)

        with closing(OutgoingFile(self._export, self._name(file))) as out:
            yield write
            out.finish(stop)

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        store = self._export.store

        def read(piece: Piece) -> bytes:
            return store.read_range(self._name(piece[0]), *piece[1:])

        return list(map(read, pieces)) if store.is_local else map_io(read, pieces)

    def close(self) -> None:
        with suppress(HfxError):
            map_io(self._export.store.remove, map(self._name, range(self._count)))

    def _name(self, file: int) -> str:
        return f"{names.workspace_of(self._export.id)}/{file}.spill"
