"""The Arrow streams of a `save_to_disk` directory, checked for being whole."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from hfx.common.errors import HfxError, explained
from hfx.data.schema import Schema
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.media import MediaFiles
from hfx.sources.table import SharedTable, TablePart, as_indices, require_valid
from hfx.stores.base import File, FileInfo, OnDisk
from hfx.stores.local import LocalStore

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_schema(file: File) -> pa.Schema:
    """Also checks the end: a stream cut between two batches reads without an error."""
    file.refuse_lfs_pointer()
    with file.open() as stream, _damage_explained(file):
        stream.seek(max(0, file.info.size - len(_END_OF_STREAM)))
        if stream.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise pa.ArrowInvalid("it does not end as an Arrow stream does")
        stream.seek(0)
        return pa.ipc.open_stream(stream).schema


def parts_of(data: Sequence[File], indices: Sequence[File], schema: Schema) -> list[Part]:
    media = MediaFiles.beside(data[0])
    if not isinstance(data[0].folder, OnDisk):
        if indices:
            return [_FetchedPart(data, indices, schema, media)]
        return [_StreamedPart(file, schema, media) for file in data]
    if indices:
        return [_indexed_part(data, indices, schema, media)]
    tables = [SharedTable(_Mapped([file]), [file]) for file in data]
    return [
        TablePart(table, schema, range(table.batches.rows), media, file.name, from_files=True)
        for file, table in zip(data, tables, strict=True)
    ]


def _indexed_part(
    data: Sequence[File], indices: Sequence[File], schema: Schema, media: MediaFiles
) -> TablePart:
    table = SharedTable(_Mapped(data, validate=True), [*data, *indices])
    chosen = as_indices(_Mapped(indices, validate=True)().column(0))
    if len(chosen) and not 0 <= chosen.min() <= chosen.max() < table.batches.rows:
        raise HfxError(f"{indices[0]} names rows that {data[0]} lacks. Restore both from a copy.")
    return TablePart(table, schema, chosen, media, data[0].name, from_files=True)


@dataclass(frozen=True)
class _Mapped:
    """Maps files into memory when it is called."""

    files: Sequence[File]
    validate: bool = False

    def __call__(self) -> pa.Table:
        tables = []
        for file in self.files:
            with _damage_explained(file), pa.memory_map(file.local_path) as stream:
                tables.append(pa.ipc.open_stream(stream).read_all())
                _require_all_read(stream.tell(), file)
                tables[-1].validate()
            for batch in tables[-1].to_batches() if self.validate else ():
                require_valid(batch, file)
        return pa.concat_tables(tables)


class _StreamedPart(Part):
    """A remote file, read from its start to its end."""

    def __init__(self, file: File, schema: Schema, media: MediaFiles) -> None:
        self._file, self._schema, self._media = file, schema, media
        self.name, self.files, self.weight = file.name, [file], file.info.size
        self.identity = None if schema.has_media else file.identity

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        return self._media.embedded(self._batches(), self._schema, context)

    def _batches(self) -> Iterator[Batch]:
        with self._file.open() as stream, _damage_explained(self._file):
            position = 0
            for batch in pa.ipc.open_stream(stream):
                require_valid(batch, self._file)
                yield Batch(pa.Table.from_batches([batch]), stream.tell() - position)
                position = stream.tell()
            _require_all_read(stream.tell(), self._file)


class _FetchedPart(Part):
    """A remote table of `datasets` 1.6 or older whose rows are picked by index.

    Any row may come next, so this one table is copied to a temporary file.
    """

    def __init__(
        self, data: Sequence[File], indices: Sequence[File], schema: Schema, media: MediaFiles
    ) -> None:
        self._data, self._indices, self._schema, self._media = data, indices, schema, media
        self.name, self.files = data[0].name, [*data, *indices]
        self.weight = sum(file.info.size for file in data)

    def for_sampling(self) -> Part:
        return _StreamedPart(self._data[0], self._schema, self._media)

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            copies = [fetched(file, Path(scratch, str(n))) for n, file in enumerate(self.files)]
            data, indices = copies[: len(self._data)], copies[len(self._data) :]
            yield from _indexed_part(data, indices, self._schema, self._media).batches(context)


def fetched(file: File, path: Path) -> File:
    with file.open() as stream, explained(path), path.open("wb") as copy:
        shutil.copyfileobj(stream, copy, 1 << 24)
    return File(LocalStore(path.parent), path.name, FileInfo(file.info.size, "", ""))


def _require_all_read(position: int, file: File) -> None:
    if position != file.info.size:
        raise pa.ArrowInvalid(f"its rows end at byte {position:,} of {file.info.size:,}")


@contextmanager
def _damage_explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise HfxError(
            f"{file} is cut short or damaged. Restore it from a copy, or save the dataset again. "
            f"({error})"
        ) from error
