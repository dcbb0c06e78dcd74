"""One Arrow or Feather file as a part."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from hfx.common.errors import HfxError, explained
from hfx.data.schema import Schema
from hfx.sources.arrow.tables import bounded, features_of
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.inflate import ARCHIVE_ERRORS, CountingReader, inflated
from hfx.sources.media import MediaFiles
from hfx.sources.table import require_valid
from hfx.stores.base import File

_FILE, _FIRST_FEATHER = b"ARROW1", b"FEA1"
_END_OF_STREAM = b"\0\0\0\0"
_STEP = 1 << 20

# Each with the bytes of the stored file that it took.
Batches = Iterator[tuple[pa.RecordBatch, int]]


class ArrowPart(Part):
    """Read one record batch at a time."""

    schema: Schema

    def __init__(self, file: File, name: str, columns: Sequence[str] | None) -> None:
        self._file, self.name, self.files, self.weight = file, name, [file], file.info.size
        with _opened(file) as (arrow, _):
            self.all_columns: list[str] = arrow.names
        self._places = [at for at, name in enumerate(arrow.names) if name in (columns or [name])]
        try:
            self.schema = features_of(pa.schema(map(arrow.field, self._places), arrow.metadata))
        except HfxError as error:
            raise HfxError(f"{file}: {error}") from error
        self.identity = None if self.schema.has_media else file.identity

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        media = MediaFiles.beside(self._file)
        return media.embedded(self._batches(context), context.schema, context)

    def _batches(self, context: ReadContext) -> Iterator[Batch]:
        with _opened(self._file) as (_, batches):
            for whole, weight in batches:
                require_valid(batch := whole.select(self._places), self._file)
                yield from bounded(pa.Table.from_batches([batch]), context.batch_bytes, weight)


@contextmanager
def _opened(file: File) -> Iterator[tuple[pa.Schema, Batches]]:
    with inflated(file, _STEP) as (stream, raw), _damage_explained(file):
        source = _Watched(stream)
        if source.start.startswith(_FIRST_FEATHER):
            raise HfxError(
                f"{file} is of Feather's first version, which Arrow is giving up. Read it with "
                "pandas.read_feather, and pass that to hfx.save."
            )
        if source.start.startswith(_FILE):
            with _seekable(file, source) as whole, _damage_explained(file):
                reader = pa.ipc.open_file(whole)
                yield reader.schema, _file_batches(reader, file.info.size)
        else:
            reader = pa.ipc.open_stream(source)
            yield reader.schema, _stream_batches(reader, source, raw)


@contextmanager
def _damage_explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, *ARCHIVE_ERRORS) as error:
        raise HfxError(
            f"{file} is not Arrow, or is cut short or damaged. Restore it from a copy. ({error})"
        ) from error


@contextmanager
def _seekable(file: File, inflating: "_Watched") -> Iterator[Any]:
    """The file format is read from its end, so an archive of it is unpacked first."""
    if file.head(len(_FILE)) == _FILE:
        with pa.memory_map(file.local_path) if file.local_path else file.open() as stream:
            yield stream
        return
    with tempfile.TemporaryFile() as copy:
        while data := inflating.read(_STEP):
            with explained(tempfile.gettempdir()):
                copy.write(data)
        yield copy


def _file_batches(reader: Any, size: int) -> Batches:
    count = reader.num_record_batches
    for index in range(count):
        yield reader.get_batch(index), size * (index + 1) // count - size * index // count


def _stream_batches(reader: Any, source: "_Watched", raw: CountingReader) -> Batches:
    used = 0
    for batch in reader:
        yield batch, raw.used - used
        used = raw.used
    # Arrow takes the end of the bytes, or any zeros, for the end of the stream.
    if source.last != _END_OF_STREAM or source.read(1):
        raise pa.ArrowInvalid("it does not end where and as an Arrow stream does")


class _Watched(io.RawIOBase):
    """Gives Arrow as many bytes as it asks for, and remembers the first and the last."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._held = self.last = b""
        self._held = self.start = self.read(len(_FILE))

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        pieces, self._held = [self._held[:size]], self._held[size:]
        missing = size - len(pieces[0])
        while missing and (piece := self._stream.read(min(missing, _STEP))):
            pieces.append(piece)
            missing -= len(piece)
        data = b"".join(pieces)
        self.last = data[:8]
        return data
