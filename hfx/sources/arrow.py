"""Rows that are Arrow already: tables in memory or mapped into it, and IPC and Feather files."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError, explained
from hfx.common.threads import map_io
from hfx.data import compat
from hfx.data.batches import Batches, row_sizes, spans
from hfx.data.cast import with_json_parsed
from hfx.data.infer import widest
from hfx.data.reshape import Integers
from hfx.data.schema import Schema, schema_of
from hfx.data.spec import Spec, kind, transform
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Batch, Part, ReadContext, Source, Split
from hfx.sources.columns import require_columns
from hfx.sources.formats import Description, Format, Groups, Request
from hfx.sources.lines import ARCHIVE_ERRORS, COMPRESSED, CountingReader, content_of, inflated
from hfx.sources.media import MediaFiles
from hfx.stores.base import File

_ROWS_MEASURED_AT_ONCE = 1 << 18
_FILE, _FIRST_FEATHER = b"ARROW1", b"FEA1"
_END_OF_STREAM = b"\0\0\0\0"
_STEP = 1 << 20

# Each with the bytes of the stored file that it took.
_FileBatches = Iterator[tuple[pa.RecordBatch, int]]


class SharedTable:
    """A table that each process opens once. Pickling sends the way to open it, not the rows."""

    def __init__(self, load: Callable[[], pa.Table], files: Sequence[File]) -> None:
        self._load = load
        # Empty for a table that lives in memory alone.
        self.files = files

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedTable, (self._load, self.files)

    @cached_property
    def batches(self) -> Batches:
        table = self._load()
        return Batches(table.to_batches(), table.schema)

    def close(self) -> None:
        vars(self).pop("batches", None)


@dataclass(repr=False, eq=False)
class TablePart(Part):
    """Some rows of a table, in any order."""

    table: SharedTable
    schema: Schema = field()  # Without the default that it would inherit.
    # Which rows, in which order.
    chosen: range | Integers
    media: MediaFiles
    name: str = ""
    # Whether the rows were read from files that may be damaged, and that alone decide them.
    from_files: bool = False
    offset: int = 0

    def __post_init__(self) -> None:
        self.rows = len(self.chosen)
        self.files = self.table.files
        versions = [file.identity for file in self.files]
        if self.from_files and not self.schema.has_media and all(versions):
            self.identity = f"{versions} {self.offset} {self.rows}"

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "weight": self.weight}
        if not self.files:  # Send these rows, not the whole table.
            own = Packed([batch.table for batch in self._batches(ReadContext(self.schema))])
            state |= {"table": SharedTable(own, ()), "chosen": range(len(self.chosen))}
        return state

    @cached_property
    def weight(self) -> int:  # type: ignore[override]
        batches, chosen = self.table.batches, self.chosen
        if isinstance(chosen, range):
            return batches.bytes_between(chosen.start, chosen.stop)
        return sum(int(sizes.sum()) for _, sizes in batches.sizes_of(chosen))

    def slice(self, start: int, stop: int) -> "TablePart":
        return replace(self, chosen=self.chosen[start:stop], offset=self.offset + start)

    def close(self) -> None:
        self.table.close()

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        return self.media.embedded(self._batches(context), self.schema, context)

    def _batches(self, context: ReadContext) -> Iterator[Batch]:
        batches, chosen, budget = self.table.batches, self.chosen, context.batch_bytes
        if isinstance(chosen, range):
            for batch in batches.between(chosen.start, chosen.stop):
                if self.from_files and not context.is_second:
                    require_valid(batch, self.files[0])
                yield from _cut(batch, budget)
            return

        blocks = (
            (run[start:stop], int(sizes[start:stop].sum()))
            for run, sizes in batches.sizes_of(chosen)
            for start, stop in spans(sizes, 2 * budget)
        )
        yield from context.pool.map(lambda block: Batch(batches.take(block[0]), block[1]), blocks)


def _cut(batch: pa.RecordBatch, budget: int) -> Iterator[Batch]:
    if (size := batch.nbytes) <= budget:
        yield Batch(pa.Table.from_batches([batch]), size)
        return
    for first in range(0, batch.num_rows, _ROWS_MEASURED_AT_ONCE):
        run = batch.slice(first, _ROWS_MEASURED_AT_ONCE)
        yield from bounded(pa.Table.from_batches([run]), budget, run.nbytes)


def require_valid(batch: pa.RecordBatch, file: File) -> None:
    """Damaged offsets would crash the process, or be copied as data."""
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid as error:
        # Arrow's rules for the values of dates and decimals are stricter than `datasets` is.
        if not any(word in str(error) for word in ("date64", "time32", "time64", "precision")):
            raise HfxError(f"{file} is damaged. Restore it from a copy. ({error})") from error


class Packed:
    """Tables as the bytes of a stream, which unlike a pickle hold only a slice's own rows."""

    def __init__(self, tables: list[pa.Table]) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)
        self._stream = sink.getvalue()

    def __call__(self) -> pa.Table:
        return pa.ipc.open_stream(self._stream).read_all()


def as_indices(column: pa.ChunkedArray) -> Integers:
    return np.asarray(column.to_numpy(), np.uint64).view(np.int64)


def chosen_rows(dataset: Any) -> range | Integers:
    """Those of `dataset.data` that the dataset shows, in its order."""
    indices = compat.row_indices(dataset)
    return range(len(dataset)) if indices is None else as_indices(indices)


def features_of(arrow: pa.Schema, places: Sequence[int] | None = None) -> Schema:
    """Polars hands out strings as views, a type that most releases of `datasets` lack."""

    def plain(node: Spec) -> Spec:
        is_value = kind(node) == "Value"
        return {**node, "dtype": node["dtype"].removesuffix("_view")} if is_value else node

    if places is not None:
        arrow = pa.schema(map(arrow.field, places), arrow.metadata)
    return Schema(transform(schema_of(arrow).spec, plain))


def bounded(table: pa.Table, budget: int, weight: int | None = None) -> Iterator[Batch]:
    """A producer may put all its rows into one batch. By default, rows weigh their bytes."""
    sizes = row_sizes(table)  # Older releases of Arrow cannot measure views.
    total = max(1, int(sizes.sum()))
    for start, stop in spans(sizes, budget):
        size = int(sizes[start:stop].sum())
        yield Batch(table[start:stop], size if weight is None else size * weight // total)


def held_part(table: pa.Table, schema: Schema, media: MediaFiles) -> Part:
    return TablePart(
        SharedTable(partial(pa.concat_tables, [table]), ()), schema, range(len(table)), media
    )


class ArrowPart(Part):
    """Read one record batch at a time."""

    schema: Schema

    def __init__(self, file: File, name: str, request: Request) -> None:
        columns, self._given = request.columns, request.schema
        self._file, self.name, self.files, self.weight = file, name, [file], file.info.size
        with _opened(file) as (arrow, _):
            self.all_columns: list[str] = arrow.names
        self._places = [at for at, name in enumerate(arrow.names) if name in (columns or [name])]
        try:
            self.schema = features_of(arrow, self._places)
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
                table = pa.Table.from_batches([batch])
                if self._given:
                    table = with_json_parsed(table, self._given)
                yield from bounded(table, context.batch_bytes, weight)
        if re.search(f"(?i){COMPRESSED}$", self._file.name):  # For a later append to know it.
            yield Batch(pa.table({}), 0, content=content_of(self._file))


@contextmanager
def _opened(file: File) -> Iterator[tuple[pa.Schema, _FileBatches]]:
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


def _file_batches(reader: Any, size: int) -> _FileBatches:
    count = reader.num_record_batches
    for index in range(count):
        yield reader.get_batch(index), size * (index + 1) // count - size * index // count


def _stream_batches(reader: Any, source: "_Watched", raw: CountingReader) -> _FileBatches:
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


def _source(groups: Groups, request: Request) -> Source:
    splits, names = [], list[str]()
    for key, inputs in groups.items():
        parts = map_io(lambda each: ArrowPart(each.files[0], each.name, request), inputs)
        names += [name for part in parts for name in part.all_columns]
        if request.schema:
            splits.append(Split(*key, parts, request.schema))
        else:
            types = widest((part.files[0], part.schema.spec) for part in parts)
            splits.append(Split(*key, parts, types.schema, inferred=types))
    require_columns(() if request.schema else request.columns or (), names)
    return Source(splits)


def _describe(splits: Sequence[Split], formats: set[str], _: Snapshot) -> Description:
    is_mixed = len({part.schema for split in splits for part in split.parts}) > 1
    return Description(
        "Arrow dataset",
        ["The files differ in their features, and it forces the first one's on all."] * is_mixed,
        "It lacks some of Arrow's types, and takes a stream that is cut short for whole.",
    )


ARROW = Format(
    "arrow",
    _source,
    _describe,
    aliases=("feather", "ipc"),
    suffix=rf"\.(arrows?|feather|ipc)({COMPRESSED})?",
    signature=rb"ARROW1|FEA1|\xff\xff\xff\xff",
    options=("features",),
    stock_builder="arrow",
)
