"""A `datasets` table whose rows stay in their shards until they are asked for."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import cached_property, reduce
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from datasets.table import InMemoryTable, MemoryMappedTable, cast_array_to_feature

from hfx.common.errors import HfxError
from hfx.data.compat import spec_of
from hfx.data.reshape import items_of
from hfx.data.spec import MEDIA, Spec, has_media, is_struct, kind
from hfx.reader import compat
from hfx.reader.stored import Rows, StoredSplit
from hfx.stores.base import Store

# One request for more than this, such as that of `Dataset.sort`, is unpacked and mapped.
_MOST_IN_MEMORY = 1 << 30
# A file on a server, or a member of an archive there.
REMOTE_PATH = re.compile(r"((zip|tar)://((?!::).)*::)*(https?|hf|s3|gs)://((?!::).)*", re.DOTALL)


class Origin(NamedTuple):
    """Where a column comes from."""

    stored: pa.Field
    # The features that it was cast to since, in order.
    casts: tuple[Any, ...] = ()


class LazyTable(MemoryMappedTable):  # type: ignore[misc]
    """Some neighbouring rows and some columns of a split. It never changes.

    `datasets` caches what it derives on disk only for a `MemoryMappedTable`, beside its `path`.
    What is not overridden here goes through `table`, and so unpacks the rows.
    """

    def __init__(
        self, split: StoredSplit, span: range, schema: pa.Schema, origins: Sequence[Origin]
    ) -> None:
        self.split, self.span, self._schema, self._origins = split, span, schema, tuple(origins)
        self._read = pa.schema({each.stored.name: each.stored for each in origins}.values())
        self._names: list[str] = schema.names
        is_cast = any(each.casts for each in origins)
        self._is_plain = self._names == self._read.names and not is_cast

    @classmethod
    def of(cls, split: StoredSplit, schema: pa.Schema) -> "LazyTable":
        return cls(split, range(len(split)), schema, list(map(Origin, schema)))

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTable, (self.split, self.span, self._schema, self._origins)

    def __deepcopy__(self, memo: object) -> "LazyTable":
        return self

    def __len__(self) -> int:
        return len(self.span)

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
        return len(self.span)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_columns

    @cached_property
    def nbytes(self) -> int:
        """An estimate."""
        return int(len(self) * self.split.row_bytes * self.split.share_of(self._read))

    @property
    def path(self) -> str:
        """An empty file: `datasets` wants its folder and the time at which it was changed."""
        path = self.split.cache_folder / "rows-are-in-parquet"
        with suppress(OSError):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        return str(path)

    @property
    def splits(self) -> list[StoredSplit]:
        """Those that its rows come from."""
        return [self.split]

    def field(self, key: int | str) -> pa.Field:
        return self._schema.field(key)

    # Reading

    def fast_slice(self, offset: int = 0, length: int | None = None) -> pa.Table:
        return self._take(self._part(offset, length))

    def fast_gather(self, indices: Sequence[int]) -> pa.Table:
        rows = np.asarray(indices, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"There are only {len(self):,} rows.")
        return self._take(rows + self.span.start)

    def column(self, key: int | str) -> pa.ChunkedArray:
        return self.select([key]).fast_slice().column(0)

    def __getitem__(self, key: Any) -> Any:
        return self.column(key) if isinstance(key, int | str) else self.table[key]

    def to_reader(self, max_chunksize: int | None = None) -> pa.RecordBatchReader:
        tables = map(self._presented, self.split.runs_ahead(self.span, self._read))
        batches = (batch for table in tables for batch in table.to_batches(max_chunksize))
        return pa.RecordBatchReader.from_batches(self._schema, batches)

    def read(self, rows: Rows) -> pa.Table:
        """Any of its rows, in any order. Nothing is read ahead or kept. Threads may call it."""
        return self._presented(self.split.read(self._stored(rows), self._read))

    def runs(self, rows: Rows, budget: int) -> Iterator[pa.Table]:
        """Like `read`, in tables of about `budget` bytes."""
        return map(self._presented, self.split.runs(self._stored(rows), self._read, budget))

    @cached_property
    def table(self) -> pa.Table:
        return self._unpacked(self.span)

    # New tables

    def slice(self, offset: int = 0, length: int | None = None) -> Any:
        if not (span := self._part(offset, length)):
            return InMemoryTable(self._take(span))
        return LazyTable(self.split, span, self._schema, self._origins)

    def select(self, columns: Iterable[int | str]) -> Any:
        places = [self._place(key) for key in columns]
        if not places:
            return InMemoryTable(pa.table({"": pa.nulls(len(self))}).select([]))
        schema = pa.schema(map(self._schema.field, places), self._schema.metadata)
        return LazyTable(self.split, self.span, schema, [self._origins[n] for n in places])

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
        features, origins = datasets.Features.from_arrow_schema(schema), []
        for member in schema:
            stored, casts = self._origins[place := self._place(member.name)]
            if member.type != self._schema.field(place).type:
                casts += (features[member.name],)
            origins.append(Origin(stored, casts))
        cast = LazyTable(self.split, self.span, schema, origins)
        if [each.casts for each in origins] != [each.casts for each in self._origins]:
            cast.fast_slice(0, 1)  # Most casts that cannot work fail on the first row.
        return cast

    def combine_chunks(self) -> "LazyTable":
        return self

    def flatten(self, *arguments: Any, **options: Any) -> Any:
        return self._mapped().flatten(*arguments, **options)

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

    def _with(self, schema: pa.Schema) -> "LazyTable":
        return LazyTable(self.split, self.span, schema, self._origins)

    def _place(self, key: int | str) -> int:
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"Column {key!r} not found")
        return self._names.index(key) if isinstance(key, str) else operator.index(key)

    def _part(self, offset: int, length: int | None) -> range:
        if offset < 0:
            raise IndexError("Offset must be non-negative")
        return self.span[offset : None if length is None else offset + max(0, length)]

    def _stored(self, rows: Rows) -> Rows:
        if isinstance(rows, range):
            return self.span[rows.start : rows.stop]
        return rows + self.span.start

    def _take(self, rows: Rows) -> pa.Table:
        """`rows` count from the start of the split."""
        if not len(rows):
            return self._no_rows
        is_large = len(rows) * self.split.row_bytes > _MOST_IN_MEMORY
        if is_large and self.nbytes * len(rows) / len(self) > _MOST_IN_MEMORY:
            return self._unpacked(rows)
        return self._presented(self.split.take(rows, self._read))

    def _presented(self, stored: pa.Table) -> pa.Table:
        columns = stored.columns
        if not self._is_plain:
            columns = [
                reduce(cast_array_to_feature, origin.casts, stored[origin.stored.name])
                for origin in self._origins
            ]
        table = pa.Table.from_arrays(columns, schema=self._schema)
        if self._remote_media:
            require_no_local_paths(table, self._remote_media, self.split.store)
        return table

    @cached_property
    def _remote_media(self) -> Spec:
        """The columns whose paths `datasets` would open, if the rows are from elsewhere."""
        return {} if self.split.rows.shards[0].is_local else media_columns(self._schema)

    def _unpacked(self, rows: Rows) -> pa.Table:
        path, first = self.split.unpacked(rows, self._read)
        stored = MemoryMappedTable.from_file(str(path)).fast_slice(first, len(rows))
        return self._presented(stored.select(self._read.names))

    def _mapped(self) -> Any:
        """The same rows as a table of `datasets`' own, which pickles as a path and some changes."""
        path, first = self.split.unpacked(self.span, self._read)
        table = MemoryMappedTable.from_file(str(path)).slice(first, len(self))
        if self._remote_media:
            self._unpacked(self.span)  # Refuses local paths.
        names = [each.stored.name for each in self._origins]
        return table.select(names).rename_columns(self._names).cast(self._schema)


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


def _answer(table: LazyTable, key: object) -> pa.Table | None:
    if isinstance(key, str):
        return table.select([key]).fast_slice()
    return table.fast_slice(0, 0) if isinstance(key, Sized) and not len(key) else None


compat.answer_queries(LazyTable, _answer)
