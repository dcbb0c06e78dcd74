"""The source of `hfx.map`: parts that join a transform's results with the columns that it left."""

import inspect
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from hfx.common.text import fingerprint
from hfx.data.build import without_columns
from hfx.data.cast import cast_table, with_json_parsed
from hfx.data.compare import first_difference
from hfx.data.infer import InferredTypes
from hfx.data.reshape import Integers
from hfx.data.schema import Schema
from hfx.data.spec import TypeConflictError, has_media
from hfx.reader.mixing import as_lazy
from hfx.reader.shard import StoredGroup
from hfx.reader.table import require_no_local_paths
from hfx.sources.arrow import Packed
from hfx.sources.base import ROW_GROUP_BYTES, Batch, Part, ReadContext
from hfx.sources.mapped.calls import CALLS_AT_ONCE, named_rows
from hfx.sources.mapped.identity import identity_of
from hfx.sources.mapped.transform import Caller, MappedTypes, Result, Transform, misfit
from hfx.sources.media import MediaFiles
from hfx.sources.stored import LazyPart

# A stored group is written anew where its other columns would take more.
_MOST_HELD = 2 * ROW_GROUP_BYTES

# The most that is sent to a function's process, or comes back from it, at once.
_PIECE_BYTES = 8 << 20
_FIRST_ROWS, _SAMPLE_ROWS, _GROWTH = 16, 256, 8
_LONG_ENOUGH = 0.25  # Seconds. Longer pieces gain nothing.
_COMPARED = ("filter", "function", "arguments", "keywords", "removed", "columns", "features")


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


@dataclass
class Pace:
    """What the parts of a split hand on to each other, where they run one after the other."""

    caller: Caller = field(default_factory=Caller)
    # Of the next piece.
    rows: int = _FIRST_ROWS
    # The last piece, which holds a batch that may reach into the next part.
    last: Piece | None = None
    # The identity that the transform had after the last part. None if nobody will ask.
    state: str | None = None


@dataclass(repr=False, eq=False)
class MappedPart(Part):
    """What some rows of a dataset become."""

    transform: Transform
    # Its own rows, with the rest of the batches in which they lie.
    input: LazyPart
    # The number that the input's first row has in the dataset, and its own rows among the input's.
    offset: int
    own: range
    pace: Pace
    identity: str | None = None
    is_computed = True

    def __post_init__(self) -> None:
        self.weight, self.files = self.input.weight_of(self.own), self.input.files

    def __getstate__(self) -> dict[str, Any]:
        state, source = {**vars(self), "pace": Pace()}, self.input.table.source
        if not (source.splits or source.mapped_files):  # Send these rows, not the whole table.
            rows = range(len(self.input.chosen))
            table = Packed([self.input.read(rows, list(self.input.schema.spec))])()
            state["input"] = LazyPart(as_lazy(table), self.input.schema, rows)
        return state

    @property
    def groups(self) -> list[StoredGroup]:
        start, stop = self.own.start, self.own.stop
        return [g for g in self.input.groups if start <= g.rows.start and g.rows.stop <= stop]

    def for_sampling(self) -> "MappedPart":
        """Rows from all over it, since a filter may keep only those at one end."""
        own, pace = self.own, Pace(rows=_SAMPLE_ROWS)
        if self.transform.arguments.with_indices or len(own) <= _SAMPLE_ROWS:
            return replace(self, pace=pace)
        places = np.linspace(own.start, own.stop - 1, _SAMPLE_ROWS).astype(np.int64)
        chosen = np.array([self.input.chosen[place] for place in places.tolist()])
        spread = replace(self.input, chosen=chosen)
        return replace(self, input=spread, own=range(_SAMPLE_ROWS), pace=pace)

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        groups = self.groups if context.may_copy else []
        pieces = (piece.within(self.own) for piece in self._pieces(context))
        yield from as_batches(pieces, groups, context)
        if (before := self.pace.state) is not None:
            # Skipping rows would keep them from a function that remembers them.
            after = identity_of_transform(self.transform)
            self.identity, self.pace.state = self.identity if after == before else None, after or ""

    def kept_rows(self, context: ReadContext) -> Integers:
        """The numbers of those that pass the filter."""
        pieces = (piece.within(self.own) for piece in self._pieces(context))
        return np.concatenate([piece.kept_rows + self.offset for piece in pieces])

    def _pieces(self, context: ReadContext) -> Iterator[Piece]:
        pace, transform = self.pace, self.transform
        running: deque[tuple[range, pa.Table, Future[Result]]] = deque()
        start, stop = 0, len(self.input.chosen)
        if (last := pace.last) and last.numbers.start == self.offset:
            yield replace(last, input=self.input, rows=range(start := len(last.numbers)))
        try:
            while start < stop or running:
                while start < stop and len(running) < pace.caller.depth:
                    context.pool.check()
                    rows = range(start, start := self._end_of_piece(start))
                    table = self.input.read(rows, transform.inputs)
                    future = pace.caller.submit(transform, table, self._numbers(rows))
                    running.append((rows, table, future))
                rows, table, future = running.popleft()
                result = future.result()
                piece = Piece.of(transform, self.input, rows, self._numbers(rows), table, result)
                pace.rows = _next_size(piece, result.seconds)
                pace.last = piece if rows.stop > self.own.stop else None
                yield piece
        finally:
            for *_, future in running:
                future.cancel()

    def _numbers(self, rows: range) -> range:
        return range(rows.start + self.offset, rows.stop + self.offset)

    def _end_of_piece(self, start: int) -> int:
        """Pieces are whole batches. One that reaches into another part is a piece of its own."""
        transform, total = self.transform, len(self.input.chosen)
        step = transform.arguments.batch_size or 1
        fitting = int(_PIECE_BYTES / self.input.table.row_bytes)
        count = min(self.pace.rows, fitting, total // self.pace.caller.depth) // step
        if any(map(inspect.iscoroutinefunction, (transform.filter, transform.function))):
            count = min(CALLS_AT_ONCE, fitting // step)
        if start < self.own.start:
            count = 1
        stop, last = min(total, start + max(1, count) * step), self.own.stop // step * step
        return min(stop, last) if start < last and self.own.stop < total else stop


def _next_size(piece: Piece, seconds: float) -> int:
    rows = len(piece.rows)
    fitting = _PIECE_BYTES * rows // max(1, piece.table.nbytes, piece.decoded.nbytes)
    return min(fitting, int(rows * min(_GROWTH, _LONG_ENOUGH / max(seconds, 1e-6))))


def identity_of_transform(transform: Transform) -> str | None:
    return identity_of([getattr(transform, name) for name in _COMPARED])


def mapped_parts(
    transform: Transform, rows: LazyPart, edges: Sequence[int], caller: Caller, resumes: bool
) -> list[MappedPart]:
    """`edges` cut the rows into parts. Batches lie where they would in one pass over all."""
    # Media that is given by path may change while its rows do not.
    is_fixed = not rows.schema.has_media or bool(rows.table.splits)
    state = identity_of_transform(transform) if resumes and is_fixed else None
    chosen = repr(rows.chosen).encode() if isinstance(rows.chosen, range) else rows.chosen.tobytes()
    whole = state and fingerprint(state, rows.table.fingerprint, xxhash.xxh3_128_hexdigest(chosen))
    pace, step, parts = Pace(caller, state=state), transform.arguments.batch_size or 1, []
    for start, stop in pairwise(edges):
        low, high = start // step * step, min(edges[-1], -(-stop // step) * step)
        own, identity = range(start - low, stop - low), whole and f"{whole} {start} {stop}"
        parts.append(MappedPart(transform, rows.slice(low, high), low, own, pace, identity))
    return parts


def edges_by_size(transform: Transform, rows: LazyPart, count: int) -> list[int]:
    """Of about `count` parts. They end with a row group where columns may be copied from it."""
    total, step = len(rows.chosen), transform.arguments.batch_size or 1
    cuts = [total * number // count // step * step for number in range(1, count)]
    if cuts and len(transform.removed) < len(rows.schema.spec):
        groups = [group.rows for group in rows.groups]
        for place, cut in enumerate(cuts):
            at = bisect_left(groups, cut, key=lambda group: group.stop)
            if at < len(groups) and cut in groups[at] and len(groups[at]) <= total // count:
                cuts[place] = groups[at].start
    return sorted({0, *cuts, total})


def edges_by_shard(rows: LazyPart) -> list[int] | None:
    """None unless the rows are those of one split, in its order."""
    origin = rows.table.origin_of(rows.chosen)
    if origin is None or len(origin[1]) != len(rows.chosen):
        return None
    split, numbers = origin
    if isinstance(numbers, range):
        starts = np.clip(np.array(split.rows.starts) - numbers.start, 0, len(numbers))
    elif np.all(np.diff(numbers) > 0):
        starts = np.searchsorted(numbers, split.rows.starts)
    else:
        return None
    return sorted({0, *starts.tolist(), len(numbers)})
