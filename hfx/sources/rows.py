"""The rows of some parts as one flow, which can be cut by count or by bytes."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.arrow.reshape import conform_table
from hfx.arrow.sizes import row_sizes
from hfx.features.schema import Schema
from hfx.features.shape import has_drifted
from hfx.sources.base import Part, Reading

_MAX_GROUP_ROWS = 1 << 20


class Rows(NamedTuple):
    schema: Schema
    table: pa.Table

    @property
    def length(self) -> int:
        return int(self.table.num_rows)

    def cut(self, count: int) -> tuple["Rows", "Rows"]:
        return Rows(self.schema, self.table[:count]), Rows(self.schema, self.table[count:])


class DriftError(Exception):
    """The rows do not fit the schema that was guessed for them. The reading has the wider one."""


class Flow:
    """Reads parts in order, and remembers which rows came from which."""

    def __init__(self, parts: Sequence[Part], reading: Reading) -> None:
        self.rows = 0
        self._reading = reading
        self._origins: list[tuple[str, int, int]] = []
        self._tables = self._read(parts)

    def __iter__(self) -> Iterator[Rows]:
        reading, guess = self._reading, self._reading.shape
        for table in self._tables:
            if has_drifted(guess, reading.shape):
                raise DriftError
            yield Rows(reading.schema, conform_table(table, reading.schema.arrow))

    def drain(self) -> None:
        """Read what is left, only to count it and learn its shape."""
        deque(self._tables, maxlen=0)

    def origins(self, start: int, stop: int) -> list[str]:
        names = (name for name, low, high in self._origins if name and low < stop and start < high)
        return list(dict.fromkeys(names))

    def _read(self, parts: Sequence[Part]) -> Iterator[pa.Table]:
        for part in parts:
            start = self.rows
            self._origins.append(("", start, start))
            for table in part.tables(self._reading):
                self._reading.crew.check()
                if table.num_rows:
                    self.rows += table.num_rows
                    self._origins[-1] = (part.name, start, self.rows)
                    yield table


class Cursor:
    """Hands out a flow in portions of any number of rows."""

    def __init__(self, flow: Iterable[Rows]) -> None:
        self._flow = iter(flow)
        self._held: Rows | None = None

    def __iter__(self) -> Iterator[Rows]:
        if self._held:
            held, self._held = self._held, None
            yield held
        yield from self._flow

    def take(self, count: int) -> Iterator[Rows]:
        while count and (rows := self._held or next(self._flow, None)):
            head, rest = rows.cut(count)
            self._held = rest if rest.length else None
            count -= head.length
            yield head


def first_rows(part: Part, reading: Reading) -> tuple[Rows | None, int]:
    """About one batch from the start of a part, and the weight that it stands for."""
    weights: list[int] = []
    reading.advance = weights.append
    tables, size = [], 0
    for table in part.tables(reading):
        tables.append(Rows(reading.schema, table))
        size += table.nbytes
        if size >= reading.batch_bytes // 2 or (reading.shape and size):
            break
    tables = [rows for rows in tables if rows.length]
    return _joined(tables) if tables else None, sum(weights)


def row_groups(flow: Iterable[Rows], budget: int) -> Iterator[Rows]:
    """Runs of at most `budget` bytes. A larger row is a run of its own."""
    held: list[Rows] = []
    size = count = 0
    for rows in flow:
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
            if stop < rows.length:
                yield _joined(held)
                held, size, count = [], 0, 0
            start = stop
    if held:
        yield _joined(held)


class RowRanges:
    """Sliceable parts, seen as one run of rows."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(part.rows or 0 for part in parts)]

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
    return Rows(schema, pa.concat_tables(conform_table(rows.table, schema.arrow) for rows in held))
