"""A `datasets` table whose rows stay where they are stored until they are asked for."""

import operator
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import xxhash
from datasets.fingerprint import Hasher
from datasets.table import InMemoryTable, MemoryMappedTable, cast_array_to_feature, table_flatten

from hfx.common.errors import HfxError, explained
from hfx.common.progress import log
from hfx.common.text import counted, fingerprint
from hfx.data.batches import Rows
from hfx.data.build import without_columns
from hfx.data.cast import cast_array
from hfx.data.compat import spec_of
from hfx.data.reshape import Integers, is_list_type, items_of
from hfx.data.spec import MEDIA, Spec, has_media, is_list, is_struct, kind
from hfx.reader import ahead, compat
from hfx.reader.shard import StoredGroup
from hfx.reader.stored import RowSource, StoredSplit
from hfx.stores.base import Locks, Store

# One request for more than this, such as that of `Dataset.sort`, is unpacked and mapped.
_MOST_IN_MEMORY = 1 << 30
# A pass over scattered rows asks for so much at a time, and leaves it to its walk to read ahead.
_STEP_BYTES = 128 << 10
# A file on a server, or a member of an archive there.
REMOTE_PATH = re.compile(r"((zip|tar)://((?!::).)*::)*(https?|hf|s3|gs)://((?!::).)*", re.DOTALL)


class Derivation(NamedTuple):
    """How a column is made from one of the source."""

    stored: pa.Field
    # The casts, and the choices of a struct's field, in order.
    steps: tuple[Callable[[pa.ChunkedArray], pa.ChunkedArray], ...] = ()


class LazyTable(MemoryMappedTable):  # type: ignore[misc]
    """Some neighbouring rows and some columns of a source. It never changes.

    `datasets` caches what it derives on disk only for a `MemoryMappedTable`, beside its `path`.
    What is not overridden here goes through `table`, and so unpacks the rows.
    """

    def __init__(
        self,
        source: RowSource,
        span: range,
        schema: pa.Schema,
        columns: Sequence[Derivation],
        source_width: int,
    ) -> None:
        self.source, self._span, self._schema, self._columns = source, span, schema, tuple(columns)
        self._source_width, self.is_scattered = source_width, source.is_scattered
        self._read = pa.schema({each.stored.name: each.stored for each in columns}.values())
        self._names: list[str] = schema.names
        self._is_plain = self._names == self._read.names and not any(c.steps for c in columns)
        if self._is_plain:
            self._read = schema
        self._ahead = ahead.ReadAhead()

    @classmethod
    def of(cls, source: RowSource, schema: pa.Schema) -> "LazyTable":
        return cls(source, range(len(source)), schema, list(map(Derivation, schema)), len(schema))

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTable, (self.source, self._span, self._schema, self._columns, self._source_width)

    def __deepcopy__(self, memo: object) -> "LazyTable":
        return self

    def __len__(self) -> int:
        return len(self._span)

    def __repr__(self) -> str:
        return f"LazyTable of {len(self):,} rows\n{self._schema.remove_metadata()}"

    __str__ = __repr__

    # What is known without reading

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @property
    def column_names(self) -> list[str]:
        return list(self._names)

    @property
    def num_columns(self) -> int:
        return len(self._names)

    @property
    def num_rows(self) -> int:
        return len(self._span)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_columns

    @cached_property
    def nbytes(self) -> int:
        """An estimate."""
        return self.source.bytes_of(self._read.names) * len(self) // len(self.source)

    @cached_property
    def row_bytes(self) -> float:
        return max(1, self.nbytes / len(self))

    @property
    def path(self) -> str:
        """An empty file: `datasets` wants its folder and the time at which it was changed."""
        path = self.splits[0].cache_folder / "rows-are-in-parquet"
        with suppress(OSError):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        return str(path)

    @cached_property
    def splits(self) -> list[StoredSplit]:
        """Those that its rows come from."""
        return self.source.splits

    @property
    def is_whole(self) -> bool:
        """Whether it shows all of its source, as that is."""
        return self._is_plain and self.shape == (len(self.source), self._source_width)

    def field(self, key: int | str) -> pa.Field:
        return self._schema.field(key)

    def is_remote(self, name: str) -> bool:
        return self.source.is_remote(self._columns[self._place(name)].stored.name)

    def origin_of(self, rows: Rows) -> tuple[StoredSplit, Rows] | None:
        """The one split that these rows come from, and their numbers there."""
        return self.source.origin_of(self._in_source(rows))

    def addresses(self, rows: Integers, starts: Mapping[StoredSplit, int]) -> Integers:
        """Numbers that ascend as the rows are stored, given one for the start of each split."""
        return self.source.addresses(np.asarray(self._in_source(rows)), starts)

    def groups(self, rows: range) -> list[StoredGroup]:
        """The stored row groups that lie wholly within these rows, and show any column as it is."""
        columns = zip(self._names, self._columns, strict=True)
        plain = {name: each.stored.name for name, each in columns if not each.steps}
        found = []
        for group in self.source.groups(self._span[rows.start : rows.stop], list(plain.values())):
            if names := {n: group.names[own] for n, own in plain.items() if own in group.names}:
                found.append(replace(group.moved(-self._span.start), names=names))
        return found

    @cached_property
    def fingerprint(self) -> str:
        """Equal only for equal rows."""
        return str(Hasher.hash([self.source.fingerprint, self._span, self._schema, self._columns]))

    # Reading

    def read(self, rows: Rows, may_keep: bool = False) -> pa.Table:
        """Any rows, in any order, from any thread. By default, nothing is kept or read ahead."""
        if not len(rows):
            return self._no_rows
        return self._derived(self.source.read(self._in_source(rows), self._read, may_keep))

    def runs(self, rows: Rows, budget: int) -> Iterator[pa.Table]:
        """Like `read`, in tables of about `budget` bytes."""
        return ahead.runs(self.read, rows, self.row_bytes, budget)

    def query(self, key: Any, order: Any = None) -> pa.Table:
        """What a dataset gives for `key`. `order` is its table of row numbers, if it has one."""
        count = len(self if order is None else order)
        if isinstance(key, int):
            return self._between(order, key % count, key % count + 1)
        if isinstance(key, str):
            return self.select([key])._between(order, 0, count)
        key = range(*key.indices(count)) if isinstance(key, slice) else key
        if isinstance(key, range) and key.step == 1 and key.start >= 0:
            return self._between(order, key.start, min(count, key.stop))
        if not len(places := np.fromiter(key, np.int64) % max(1, count)):
            return self._no_rows
        low, high = int(places[0]), int(places[-1]) + 1
        if high - low == len(places) and (len(places) < 3 or np.all(np.diff(places) == 1)):
            return self._between(order, low, high)
        if order is not None:
            places = order.fast_gather(places).column(0).to_numpy().astype(np.int64)
        return self._take(places)

    def fast_slice(self, offset: int = 0, length: int | None = None) -> pa.Table:
        rows = self._part(offset, length)
        return self._between(None, rows.start, rows.stop)

    def fast_gather(self, indices: Sequence[int]) -> pa.Table:
        rows = np.asarray(indices, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"There are only {len(self):,} rows.")
        return self._take(rows)

    def column(self, key: int | str) -> pa.ChunkedArray:
        return self.select([key]).fast_slice().column(0)

    def __getitem__(self, key: Any) -> Any:
        return self.column(key) if isinstance(key, int | str) else self.table[key]

    def to_reader(self, max_chunksize: int | None = None) -> pa.RecordBatchReader:
        if self.is_scattered:
            tables = ahead.runs(self.query, range(len(self)), self.row_bytes, _STEP_BYTES)
        else:
            tables = ahead.runs_ahead(self)
        batches = (batch for table in tables for batch in table.to_batches(max_chunksize))
        return pa.RecordBatchReader.from_batches(self._schema, batches)

    @cached_property
    def table(self) -> pa.Table:
        return self._unpacked(range(len(self)))

    # New tables

    def slice(self, offset: int = 0, length: int | None = None) -> Any:
        if not (rows := self._part(offset, length)):
            return InMemoryTable(self._no_rows)
        span = self._span[rows.start : rows.stop]
        return LazyTable(self.source, span, self._schema, self._columns, self._source_width)

    def select(self, columns: Iterable[int | str]) -> Any:
        places = [self._place(key) for key in columns]
        if not places:
            return InMemoryTable(without_columns(len(self)))
        schema = pa.schema(map(self._schema.field, places), self._schema.metadata)
        return self._with(schema, [self._columns[n] for n in places])

    def drop(self, columns: str | Iterable[str]) -> Any:
        gone = set(map(self._place, [columns] if isinstance(columns, str) else columns))
        return self.select(n for n in range(self.num_columns) if n not in gone)

    def remove_column(self, index: int) -> Any:
        return self.drop([self._names[index]])

    def rename_columns(self, names: Any) -> "LazyTable":
        return self._with(self._no_rows.rename_columns(names).schema)

    def replace_schema_metadata(self, metadata: Any = None) -> "LazyTable":
        return self._with(self._schema.with_metadata(metadata or {}))

    def cast(self, schema: pa.Schema) -> Any:
        if sorted(schema.names) != sorted(self._names):
            return self._mapped().cast(schema)
        features, columns = datasets.Features.from_arrow_schema(schema), []
        for member in schema:
            stored, steps = self._columns[place := self._place(member.name)]
            if member.type != self._schema.field(place).type:
                steps += (_caster(self._schema.field(place).type, member, features[member.name]),)
            columns.append(Derivation(stored, steps))
        cast = self._with(schema, columns)
        if sum(len(each.steps) for each in columns) > sum(len(c.steps) for c in self._columns):
            cast.read(range(1))  # Most casts that cannot work fail on the first row.
        return cast

    def flatten(self) -> "LazyTable":
        schema, columns = table_flatten(self._no_rows).schema, list[Derivation]()
        for member, (stored, steps) in zip(self._schema, self._columns, strict=True):
            if schema.field(len(columns)).name == member.name:
                columns.append(Derivation(stored, steps))
            else:
                places = range(member.type.num_fields)
                columns += [Derivation(stored, (*steps, partial(_field, n))) for n in places]
        return self._with(schema, columns)

    def combine_chunks(self) -> "LazyTable":
        return self

    def filter(self, *arguments: Any, **options: Any) -> Any:
        return self._mapped().filter(*arguments, **options)

    def add_column(self, *arguments: Any) -> Any:
        return self._mapped().add_column(*arguments)

    def append_column(self, *arguments: Any) -> Any:
        return self._mapped().append_column(*arguments)

    def set_column(self, *arguments: Any) -> Any:
        return self._mapped().set_column(*arguments)

    @property
    def _no_rows(self) -> pa.Table:
        return pa.Table.from_batches([], self._schema)

    def _with(self, schema: pa.Schema, columns: Sequence[Derivation] = ()) -> "LazyTable":
        columns = columns or self._columns
        return LazyTable(self.source, self._span, schema, columns, self._source_width)

    def _place(self, key: int | str) -> int:
        if isinstance(key, str) and key not in self._places:
            raise KeyError(f"Column {key!r} not found")
        return self._places[key] if isinstance(key, str) else operator.index(key)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self._names)}

    def _part(self, offset: int, length: int | None) -> range:
        if offset < 0:
            raise IndexError("Offset must be non-negative")
        return range(len(self))[offset : None if length is None else offset + max(0, length)]

    def _in_source(self, rows: Rows) -> Rows:
        if isinstance(rows, range):
            return self._span[rows.start : rows.stop]
        return rows + self._span.start if self._span.start else rows

    def _between(self, order: Any, low: int, high: int) -> pa.Table:
        if low >= high:
            return self._no_rows
        if (table := self._ahead.take(self, order, low, high)) is None:
            return self._take(ahead.numbers_in(order, low, high))
        for split in self.splits:
            split.note_reading()
        return table

    def _take(self, rows: Rows) -> pa.Table:
        if len(rows) > 1 and len(rows) * self.row_bytes > _MOST_IN_MEMORY:
            return self._unpacked(rows)
        return self.read(rows, may_keep=True)

    def _derived(self, stored: pa.Table) -> pa.Table:
        table = stored
        if not self._is_plain:
            columns = []
            for each in self._columns:
                columns.append(stored[each.stored.name])
                for step in each.steps:
                    columns[-1] = step(columns[-1])
            table = pa.Table.from_arrays(columns, schema=self._schema)
        elif not stored.schema.equals(self._schema, check_metadata=True):
            table = pa.Table.from_arrays(stored.columns, schema=self._schema)
        if self._remote_media:
            remote = next(split.store for split in self.splits if not split.store.is_local)
            require_no_local_paths(table, self._remote_media, remote)
        return table

    @cached_property
    def _remote_media(self) -> Spec:
        """The columns from elsewhere whose paths `datasets` would open."""
        if all(split.store.is_local for split in self.splits):
            return {}
        media = media_columns(self._schema)
        if not isinstance(self.source, StoredSplit):  # The members of a mix check their own.
            media = {n: each for n, each in media.items() if self._columns[self._place(n)].steps}
        return {name: each for name, each in media.items() if self.is_remote(name)}

    # Unpacking

    def _unpacked(self, rows: Rows) -> pa.Table:
        path, first = self._unpacked_file(self._in_source(rows))
        stored = MemoryMappedTable.from_file(str(path)).fast_slice(first, len(rows))
        return self._derived(stored.select(self._read.names))

    def _mapped(self) -> Any:
        """The same rows as a table of `datasets`' own."""
        return InMemoryTable(self.table)

    def _unpacked_file(self, rows: Rows) -> tuple[Path, int]:
        """An Arrow file in the cache with these rows of the source, and where they begin in it."""
        folder, prefix = self.splits[0].cache_folder, f"cache-{self.source.fingerprint}"
        if isinstance(rows, range):
            name = f"rows-{rows.start}-{rows.stop}"
            for path in folder.glob(f"{prefix}-rows-*-whole.arrow"):
                start, stop = map(int, path.name.split("-")[3:5])
                if start <= rows.start and rows.stop <= stop:
                    with pa.OSFile(str(path)) as file:
                        if set(self._read.names) <= set(pa.ipc.open_stream(file).schema.names):
                            return path, rows.start - start
        else:
            name = f"chosen-{xxhash.xxh3_128_hexdigest(rows.tobytes())}"
        path = folder / f"{prefix}-{name}-{fingerprint(self._read.names)}-whole.arrow"
        with explained(path):
            folder.mkdir(parents=True, exist_ok=True)
            with Locks(folder).held("unpacking.lock"):
                if not path.exists():
                    self._unpack(rows, path)
        return path, 0

    def _unpack(self, rows: Rows, path: Path) -> None:
        log.warning(
            "This needs whole Arrow data, so hfx unpacks %s of %s into %s, once.",
            *(counted(len(rows), "row"), self.splits[0].store, path),
        )
        # A name of its own, since a mount may have no locks.
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}.arrow")
        read = partial(self.source.read, schema=self._read)
        try:
            with unfinished.open("wb") as file:
                with pa.ipc.new_stream(file, self._read) as writer:
                    for table in ahead.runs(read, rows, self.row_bytes, 4 * ahead.RUN_BYTES):
                        writer.write_table(table)
                file.flush()
                os.fsync(file.fileno())  # A stream that is cut short reads without an error.
            unfinished.replace(path)
        finally:
            with suppress(OSError):
                unfinished.unlink()


def _caster(own: pa.DataType, member: pa.Field, feature: Any) -> Callable[[Any], Any]:
    """Where structs become Json, `datasets` would encode the Json within them twice."""
    inner = spec = spec_of({"": feature})[""]
    while is_list(inner) and is_list_type(own):
        own, inner = own.value_type, inner["feature"]
    is_json = kind(inner) == "Json" and pa.types.is_nested(own)
    return partial(_to_json, spec, member) if is_json else partial(_cast, feature)


def _to_json(spec: Spec, member: pa.Field, column: pa.ChunkedArray) -> pa.ChunkedArray:
    chunks = [cast_array(each, spec, member.type, member.name) for each in column.chunks]
    return pa.chunked_array(chunks, member.type)


def _cast(feature: Any, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The function of `datasets` itself cannot be pickled."""
    return cast_array_to_feature(column, feature)


def _field(place: int, structs: pa.ChunkedArray) -> pa.ChunkedArray:
    return structs.flatten()[place]


def media_columns(schema: pa.Schema) -> Spec:
    spec = spec_of(datasets.Features.from_arrow_schema(schema))
    return {name: each for name, each in spec.items() if has_media(each)}


def require_no_local_paths(table: pa.Table, columns: Spec, store: Store) -> None:
    """Rows from elsewhere must not make this machine open, or publish, its own files."""
    for name, spec in columns.items():
        for path in (path for chunk in table[name].chunks for path in _bare_paths(chunk, spec)):
            if not REMOTE_PATH.fullmatch(path):
                raise HfxError(
                    f"Column {name!r} of {store} names the file {path!r} without its bytes, and "
                    "remote rows may not name local files. `hfx convert` embeds files that lie "
                    "beside the rows. Or leave the column out, with columns=."
                )


def _bare_paths(array: pa.Array, spec: Spec) -> Iterator[str]:
    """The paths of the media that has no bytes."""
    if kind(spec) in MEDIA:
        fields = dict(zip(array.type.names, array.flatten(), strict=True))
        if fields["bytes"].null_count:
            yield from fields["path"].filter(fields["bytes"].is_null()).drop_null().to_pylist()
    elif is_struct(spec):
        for name, child in zip(array.type.names, array.flatten(), strict=True):
            yield from _bare_paths(child, spec[name])
    elif has_media(spec):
        yield from _bare_paths(items_of(array), spec["feature"])


compat.answer_queries(LazyTable, LazyTable.query)
compat.list_cache_files(LazyTable, lambda table: [table.path, *table.source.mapped_files])
