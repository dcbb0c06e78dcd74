"""Join what a function has returned with the columns that it left, unread where they can be."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from hfx.data.build import without_columns
from hfx.data.cast import cast_table, with_json_parsed
from hfx.data.compare import first_difference
from hfx.data.infer import InferredTypes
from hfx.data.reshape import Integers
from hfx.data.schema import Schema
from hfx.data.spec import TypeConflictError, has_media
from hfx.reader.groups import StoredGroup
from hfx.reader.table import require_no_local_paths
from hfx.sources.base import ROW_GROUP_BYTES, Batch, ReadContext
from hfx.sources.mapped.calls import named_rows
from hfx.sources.mapped.transform import MappedTypes, Result, Transform, misfit
from hfx.sources.media import MediaFiles
from hfx.sources.stored import LazyPart

# A stored group is written anew where its other columns would take more.
_MOST_HELD = 2 * ROW_GROUP_BYTES


@dataclass(frozen=True, eq=False)
class Piece:
    """Some rows of a part's input, and what they have become."""

    transform: Transform
    input: LazyPart
    # Among the input's rows, and in the dataset.
    rows: range
    numbers: range
    # The input's columns that were read.
    decoded: pa.Table
    # The rows that passed the filter, counted from its first. None for all.
    kept: Integers | None
    # The new columns, and the names of those that are the input's.
    table: pa.Table
    passed: Sequence[str]
    types: MappedTypes | None

    @classmethod
    def of(
        cls,
        transform: Transform,
        input: LazyPart,
        rows: range,
        numbers: range,
        decoded: pa.Table,
        result: Result,
    ) -> "Piece":
        passed = [n for n, each in result.columns.items() if each.values is each.sources is None]
        table = without_columns(result.rows)
        piece = cls(
            transform, input, rows, numbers, decoded, result.kept, table, passed, result.types
        )
        new = {}
        for name, (values, sources) in result.columns.items() if result.rows else ():
            if values is not None:
                new[name] = piece._cast(pa.table({name: values}), piece.schema.only([name]))[name]
            if sources is not None:
                old = piece._cast(piece._from_input([name]), input.schema)[name]
                is_new = sources < 0
                order = np.where(is_new, len(old) + np.cumsum(is_new) - 1, sources)
                fresh = new[name].chunks if name in new else []
                new[name] = pa.chunked_array([*old.chunks, *fresh]).take(order)
        return replace(piece, table=pa.table(new) if new else table)

    @property
    def schema(self) -> Schema:
        return self.types.schema if self.types else self.transform.of_no_rows

    @property
    def kept_rows(self) -> Integers:
        """Among the input's rows."""
        return (np.arange(len(self.rows)) if self.kept is None else self.kept) + self.rows.start

    def within(self, rows: range, is_row_for_row: bool = False) -> "Piece":
        """Where no column tells which row became which, all belong with the first."""
        start, stop = (
            min(max(edge - self.rows.start, 0), len(self.rows)) for edge in (rows.start, rows.stop)
        )
        if (start, stop) == (0, len(self.rows)):
            return self
        low, high, kept = start, stop, None
        if self.kept is not None:
            low, high = self.kept.searchsorted([start, stop]).tolist()
            kept = self.kept[low:high] - start if high - low < stop - start else None
        if not (self.passed or is_row_for_row):
            low, high = 0, len(self.table) if start == 0 < stop else 0
        return replace(
            self,
            rows=self.rows[start:stop],
            numbers=self.numbers[start:stop],
            decoded=self.decoded[start:stop],
            kept=kept,
            table=self.table[low:high] if self.table.num_columns else without_columns(high - low),
            types=self.types if low < high else None,
        )

    def intact(self, names: Iterable[str]) -> list[str]:
        """Those of the columns that hold the input's values, all of them and bit for bit."""
        if self.kept is not None or len(self.table) != len(self.rows):
            return []
        both = set(self.table.column_names) & set(self.decoded.column_names)

        def is_same(name: str) -> bool:
            if self.schema.spec.get(name) != self.input.schema.spec[name]:
                return False
            pair = (each.select([name]) for each in (self.table, self.decoded))
            return name in self.passed or (name in both and not first_difference(*pair))

        return list(filter(is_same, names))

    def completed(self, without: Iterable[str] = ()) -> pa.Table:
        """All columns in its features, but for nulls in some."""
        left_out = set(without)
        old = self._from_input([name for name in self.passed if name not in left_out])
        tables = self._cast(old, self.input.schema), self.table
        columns = {n: each[n] for each in tables for n in each.column_names if n not in left_out}
        table = pa.table(columns) if columns else without_columns(len(self.table))
        assert len(table) == len(self.table)
        return cast_table(table, self.schema, self.schema)

    def _from_input(self, names: Sequence[str]) -> pa.Table:
        there = set(self.decoded.column_names)
        read = self.input.read(self.rows, [name for name in names if name not in there])
        table = pa.table({name: (self.decoded if name in there else read)[name] for name in names})
        return table if self.kept is None or not names else table.take(self.kept)

    def _cast(self, table: pa.Table, own: Schema) -> pa.Table:
        """Some columns in its features. Text may become the paths of media."""
        if not table.num_columns:
            return table
        names = [name for name in table.column_names if name in self.schema.spec]
        schema, lazy = self.schema.only(names), self.input.table
        if self.transform.features and own is self.input.schema:
            table = with_json_parsed(table, schema)
        table = cast_table(table, schema, own)
        if own is self.input.schema and schema.has_media:
            remote = {n: s for n, s in schema.spec.items() if has_media(s) and lazy.is_remote(n)}
            for split in (each for each in lazy.splits if not each.store.is_local):
                require_no_local_paths(table, remote, split.store)
        return table


def as_batches(
    pieces: Iterable[Piece], groups: Sequence[StoredGroup], context: ReadContext
) -> Iterator[Batch]:
    """The pieces of a stored group wait for each other while any of its columns is intact."""
    types, held, size = context.types, list[Piece](), 0
    by_start = {group.rows.start: group for group in groups}
    group: StoredGroup | None = None
    for piece in _cut(pieces, sorted({e for g in groups for e in (g.rows.start, g.rows.stop)})):
        try:
            types = types.merge(piece.types) if types and piece.types else types
        except TypeConflictError as conflict:
            where = named_rows(piece.numbers[0], piece.numbers[-1], piece.transform.split)
            raise misfit(where, conflict) from None
        schema = types.schema if types else context.schema
        held.append(piece)
        size += piece.table.nbytes
        if group := group or by_start.get(piece.rows.start):
            group = group.only(piece.intact(group.names))
            others = (spec for name, spec in schema.spec.items() if name not in group.names)
            if not group.names or size > _MOST_HELD or any(map(has_media, others)):
                group = None
            elif piece.rows.stop < group.rows.stop:
                continue
        yield from _as_group(held, group, schema, types) if group else _each(held, context, types)
        held, size, group = [], 0, None


def _cut(pieces: Iterable[Piece], edges: Sequence[int]) -> Iterator[Piece]:
    """At the edges of groups, where each row has become one row."""
    for piece in pieces:
        start, stop = piece.rows.start, piece.rows.stop
        inner = edges[bisect_right(edges, start) : bisect_left(edges, stop)]
        if inner and len(piece.table) == len(piece.kept_rows):
            spans = pairwise([start, *inner, stop])
            yield from (piece.within(range(*span), is_row_for_row=True) for span in spans)
        else:
            yield piece


def _as_group(
    pieces: Sequence[Piece], group: StoredGroup, schema: Schema, types: InferredTypes | None
) -> Iterator[Batch]:
    input = pieces[0].input
    tables = (cast_table(each.completed(group.names), schema, each.schema) for each in pieces)
    table, weight = pa.concat_tables(tables), input.weight_of(group.rows)
    yield Batch(table, weight, types, unread=input.unread(group))


def _each(
    pieces: Sequence[Piece], context: ReadContext, types: InferredTypes | None
) -> Iterator[Batch]:
    schema = types.schema if types else context.schema
    for piece in pieces:
        table = schema.empty_table()
        if len(piece.table):
            table = cast_table(piece.completed(), schema, piece.schema)
        batch = Batch(table, piece.input.weight_of(piece.rows), types)
        yield from MediaFiles().embedded([batch], schema, context)
