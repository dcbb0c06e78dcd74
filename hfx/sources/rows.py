"""The rows of some parts as one sequence, which can be cut by count or by bytes."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data.batches import row_sizes
from hfx.data.cast import cast_table
from hfx.data.infer import is_outgrown
from hfx.data.schema import Schema
from hfx.reader.shard import StoredGroup
from hfx.sources.base import Batch, Part, ReadContext, Unread

_MAX_GROUP_ROWS = 1 << 20


class Rows(NamedTuple):
    """A table with its features."""

    schema: Schema
    table: pa.Table
    # Only where the reader `may_copy`: the columns for which the table has only nulls.
    unread: Unread | None = None

    @property
    def length(self) -> int:
        return int(self.table.num_rows)

    @property
    def nbytes(self) -> int:
        return int(self.table.nbytes) + (self.unread.nbytes if self.unread else 0)

    def decoded(self, names: Sequence[str] | None = None) -> "Rows":
        """With these unread columns in the table. By default, all."""
        if not self.unread or names == []:
            return self
        group, read, nbytes = self.unread
        found = read(list(group.names) if names is None else names, self.schema)
        columns = dict(zip(self.table.column_names, self.table.columns, strict=True))
        columns |= zip(found.column_names, found.columns, strict=True)
        table = pa.Table.from_arrays(list(columns.values()), schema=self.schema.arrow)
        left = [name for name in group.names if name not in found.column_names]
        unread = Unread(group.only(left), read, max(0, nbytes - found.nbytes)) if left else None
        return Rows(self.schema, table, unread)

    def cut(self, count: int) -> tuple["Rows", "Rows"]:
        table = self.decoded().table
        return Rows(self.schema, table[:count]), Rows(self.schema, table[count:])


class RowReader:
    """Reads parts in order, and gathers what their batches tell."""

    def __init__(
        self,
        parts: Sequence[Part],
        context: ReadContext,
        advance: Callable[[int], None] = lambda weight: None,
        reject: Callable[[bytes], None] = lambda line: None,
    ) -> None:
        self.rows = self.weight = 0
        self.types, self.schema = context.types, context.schema
        if self.types and not self.schema.spec:  # A header tells the columns before any row.
            self.schema = self.types.schema
        # By name, the digests of the compressed inputs that were read to their end.
        self.contents: dict[str, str] = {}
        self._context, self._advance, self._reject = context, advance, reject
        self._origins: list[tuple[str, int, int]] = []
        self._runs = self._read(parts)

    def __iter__(self) -> Iterator[Rows]:
        for rows in self._runs:
            yield rows
            del rows

    def drain(self) -> None:
        """Read what is left, only to count it and learn its types."""
        deque(self._runs, maxlen=0)

    def sample(self) -> Rows | None:
        """About one batch from the start."""
        held, size = [], 0
        for rows in self._runs:
            held.append(rows)
            size += rows.nbytes
            if size >= self._context.batch_bytes // 2 or (self.types and size):
                break
        self._runs.close()  # Or its file stays open until the garbage is collected.
        return _joined(held) if held else None

    def origins(self, start: int, stop: int) -> list[str]:
        """The input files that these rows came from."""
        names = (name for name, low, high in self._origins if name and low < stop and start < high)
        return list(dict.fromkeys(names))

    def _read(self, parts: Sequence[Part]) -> Generator[Rows, None, None]:
        for part in parts:
            start = self.rows
            self._origins.append(("", start, start))
            for batch in part.batches(replace(self._context, types=self.types)):
                self._context.pool.check()
                self._note(batch)
                if batch.content:
                    self.contents[part.name] = batch.content
                if batch.table.num_rows:
                    self.rows += batch.table.num_rows
                    self._origins[-1] = (part.name, start, self.rows)
                    yield Rows(self.schema, self._cast(batch.table, part), batch.unread)
                del batch  # Or it stays in memory while the next is read.

    def _cast(self, table: pa.Table, part: Part) -> pa.Table:
        try:
            return cast_table(table, self.schema, self.types.schema if self.types else part.schema)
        except HfxError as error:
            if not part.name:
                raise
            raise HfxError(f"{part.name}: {error}") from error

    def _note(self, batch: Batch) -> None:
        self.weight += batch.weight
        self._advance(batch.weight)
        for line in batch.rejects:
            self._reject(line)
        if batch.types and batch.types is not self.types:
            if is_outgrown(self.types, batch.types):
                self.schema = batch.types.schema
            self.types = batch.types


class Cursor:
    """Hands out rows in portions of any number of rows."""

    def __init__(self, tables: Iterable[Rows]) -> None:
        self._tables = iter(tables)
        self._held: Rows | None = None

    def __iter__(self) -> Iterator[Rows]:
        if self._held:
            held, self._held = self._held, None
            yield held
        yield from self._tables

    def take(self, count: int) -> Iterator[Rows]:
        while count and (rows := self._held or next(self._tables, None)):
            head, rest = rows.cut(count)
            self._held = rest if rest.length else None
            count -= head.length
            yield head


def row_groups(tables: Iterable[Rows], budget: int) -> Iterator[Rows]:
    """Runs of at most `budget` bytes. A larger row is a run of its own, as is a stored group."""
    held: list[Rows] = []
    size = count = 0
    for rows in tables:
        if rows.unread:
            yield from [_joined(held), rows] if held else [rows]
            held, size, count = [], 0, 0
            continue
        whole = rows.table.nbytes
        if size + whole <= budget and count + rows.length <= _MAX_GROUP_ROWS:
            held.append(rows)
            size, count = size + whole, count + rows.length
            continue
        ends = np.concatenate([[0], np.cumsum(row_sizes(rows.table))])
        start = 0
        while start < rows.length:
            fitting = int(np.searchsorted(ends, ends[start] + budget - size, side="right")) - 1
            stop = min(max(fitting, start + (not held)), start + _MAX_GROUP_ROWS - count)
            if stop > start:
                held.append(Rows(rows.schema, rows.table[start:stop]))
                size, count = size + int(ends[stop] - ends[start]), count + stop - start
            if stop < rows.length or size > budget:
                yield _joined(held)
                held, size, count = [], 0, 0
            start = stop
        del rows
    if held:
        yield _joined(held)


class RowRanges:
    """Sliceable parts, seen as one run of rows."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(part.rows or 0 for part in parts)]

    @property
    def groups(self) -> list[StoredGroup]:
        pairs = zip(self._parts, self._starts, strict=False)
        return [group.moved(start) for part, start in pairs for group in part.groups]

    def between(self, start: int, stop: int) -> list[Part]:
        first = bisect_right(self._starts, start) - 1
        found = []
        for index, part in islice(enumerate(self._parts), first, None):
            low, high = self._starts[index], self._starts[index + 1]
            if low >= stop:
                break
            if start <= low and high <= stop:
                found.append(part)
            else:
                found.append(part.slice(max(start, low) - low, min(stop, high) - low))
        return [part for part in found if part.rows]


def _joined(held: list[Rows]) -> Rows:
    """A stream's schema only ever widens, so the last one holds them all."""
    schema = held[-1].schema
    return Rows(
        schema, pa.concat_tables(cast_table(rows.table, schema, rows.schema) for rows in held)
    )
