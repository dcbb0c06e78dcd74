"""Measure, cut and take the rows of Arrow tables, with few copies and in bounded memory.

It pays most for short rows, where a call to `take` for each batch costs more than the copying.
"""

import os
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise
from threading import Semaphore
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfx.data.reshape import Integers, decoded, storage_of

_SMALLEST, _LARGEST = 4 << 20, 64 << 20

# A range has the step 1.
Rows = range | Integers
# Row numbers, none of them twice.
Ascending = Sequence[int] | Integers
Kind = TypeVar("Kind", bound=Ascending)

_PORTION_BYTES = 8 << 20
_FEW_ROWS = 64
_TAKE = pc.get_function("take")  # Without the wrappers, which cost more than taking a few rows.


class Buffers:
    """Arrow's own pool reuses memory too, but at other offsets each time, and so touches all of
    it even where each buffer is only half filled.
    """

    def __init__(self) -> None:
        self._spare: list[pa.Buffer] = []

    def lend(self, size: int) -> pa.Buffer:
        """It comes back by itself, once neither it nor a slice of it is in use."""
        if not _SMALLEST <= size <= _LARGEST:
            return pa.allocate_buffer(size)
        room = self._take(size)
        loan = np.frombuffer(room, np.uint8, size)
        weakref.finalize(loan, self._spare.append, room)
        return pa.py_buffer(loan)

    def _take(self, size: int) -> pa.Buffer:
        try:
            while (room := self._spare.pop()).size < size:
                pass
        except IndexError:  # Asking first whether there is one would race with other threads.
            # The next may be a little larger, and the system maps only the part that gets filled.
            return pa.allocate_buffer(size + _SMALLEST, pa.system_memory_pool())
        return room


# Above an ordinary batch of 16 MB. Smaller rows take about the memory that any row group does.
HUGE_ROW_BYTES = 20_000_000
_CORES_FOR_EACH = 4
_TURNS = Semaphore(max(1, (os.cpu_count() or 1) // _CORES_FOR_EACH))


def is_huge(size: int) -> bool:
    return size >= HUGE_ROW_BYTES


@contextmanager
def in_turn(size: int, rows: int = 1) -> Iterator[None]:
    """Few threads work on a huge row at once. They must not wait for other threads meanwhile."""
    if rows > 1 or not is_huge(size):
        yield
        return
    with _TURNS:
        pa.default_memory_pool().release_unused()  # Each thread's pool keeps what it has freed.
        yield
        pa.default_memory_pool().release_unused()


# Gives each row of a struct the bytes that it stands for but does not hold, or None.
Unseen = Callable[[pa.StructArray], Integers | None]


def row_sizes(table: pa.Table | pa.RecordBatch, unseen: Unseen | None = None) -> Integers:
    """The bytes of each row. Only offsets are read, never values."""
    sizes = np.zeros(table.num_rows, np.int64)
    for column in table.columns:
        start = 0
        for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            before = _bytes_before(chunk, np.arange(len(chunk) + 1), unseen)
            sizes[start : start + len(chunk)] += np.diff(before)
            start += len(chunk)
    return sizes


def spans(sizes: Integers, budget: int) -> Iterator[tuple[int, int]]:
    """Runs of rows within `budget` bytes. A larger row is a run of its own."""
    ends = np.cumsum(sizes, dtype=np.int64)
    start = 0
    while start < len(sizes):
        spent = ends[start - 1] if start else 0
        stop = max(start + 1, int(np.searchsorted(ends, spent + budget, side="right")))
        yield start, stop
        start = stop


def offsets_of(array: pa.Array) -> Integers:
    """The offsets of a list, string or binary array, without a copy."""
    dtype = np.dtype(np.int64 if str(array.type).startswith("large_") else np.int32)
    return np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)


def is_bytes_type(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())


def is_view_type(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string_view(), pa.binary_view())


def _bytes_before(array: pa.Array, rows: Integers, unseen: Unseen | None) -> Integers:
    """The bytes in front of each of the ascending `rows`, up to a constant."""
    array = storage_of(array)
    arrow_type = array.type
    if not len(array) or pa.types.is_null(arrow_type):
        return rows
    if pa.types.is_struct(arrow_type):
        total = np.zeros_like(rows)
        for index in range(arrow_type.num_fields):
            total += _bytes_before(array.field(index), rows, unseen)
        extra = unseen(array.slice(rows[0], rows[-1] - rows[0])) if unseen else None
        return total if extra is None else total + _running(extra)[rows - rows[0]]
    if pa.types.is_fixed_size_list(arrow_type):
        return _bytes_before(array.values, (rows + array.offset) * arrow_type.list_size, unseen)
    if isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.MapType):
        items = offsets_of(array)[rows].astype(np.int64)
        return 4 * rows + _bytes_before(array.values, items, unseen)
    if is_bytes_type(arrow_type):
        return 4 * rows + offsets_of(array)[rows]
    if is_view_type(arrow_type):
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return 4 * rows + _running(views[::4].astype(np.int64))[rows]
    if pa.types.is_dictionary(arrow_type):
        return _bytes_before(decoded(array), rows, unseen)
    return rows * int(max(1, arrow_type.bit_width // 8))


def _running(counts: Integers) -> Integers:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


_VIEW = np.dtype("V16")
_MOST_BYTES = 128 << 20
_LARGEST_VIEWED_BUFFER = 2**31 - 1


class FlatTable:
    """Each column in one piece. Text and bytes stay where they are, behind a view for each row."""

    def __init__(self, table: pa.Table) -> None:
        self._schema = table.schema
        self._columns = [
            _Views(column) if is_bytes_type(column.type) else column.combine_chunks()
            for column in table.columns
        ]

    @staticmethod
    def can_hold(table: pa.Table) -> bool:
        def is_flat(column: pa.ChunkedArray) -> bool:
            if not is_bytes_type(column.type):
                return bool(pa.types.is_primitive(column.type))
            return all(c.get_total_buffer_size() <= _LARGEST_VIEWED_BUFFER for c in column.chunks)

        cells = table.num_rows * table.num_columns
        return cells * _VIEW.itemsize <= _MOST_BYTES and all(map(is_flat, table.columns))

    def take(self, rows: Integers) -> pa.Table:
        columns = [column.take(rows) for column in self._columns]
        return pa.Table.from_arrays(columns, schema=self._schema)


class _Views:
    """Arrow has no `take` for views, so numpy picks them."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._type = column.type
        is_text = column.type in (pa.string(), pa.large_string())
        self._view_type = pa.string_view() if is_text else pa.binary_view()
        _, views, *self._data = pa.concat_arrays(column.cast(self._view_type).chunks).buffers()
        self._views = np.frombuffer(views, _VIEW, len(column))
        self._is_valid = column.is_valid().combine_chunks() if column.null_count else None

    def take(self, rows: Integers) -> pa.Array:
        validity = None if self._is_valid is None else self._is_valid.take(rows).buffers()[1]
        buffers = [validity, pa.py_buffer(self._views[rows].view(np.uint8)), *self._data]
        return pa.Array.from_buffers(self._view_type, len(rows), buffers).cast(self._type)


_INDICES_AT_ONCE = 1 << 22
# Flattening touches every row, as the disk has nearly done once this share was taken at random.
_WORTH_FLATTENING = 1 / 64


class Batches:
    """`Table.slice` walks all batches and `Table.take` joins them first. This does neither."""

    def __init__(self, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
        self.schema = schema
        self._batches = [batch for batch in batches if batch.num_rows]
        self._starts = np.cumsum([0, *(batch.num_rows for batch in self._batches)])
        self.rows = int(self._starts[-1])
        self._measured: set[int] = set()
        self._scattered = 0

    def between(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        index = self._batch_of(start)
        while start < stop:
            batch = self._batches[index].slice(start - self._starts[index], stop - start)
            yield batch
            start, index = start + batch.num_rows, index + 1

    def bytes_between(self, start: int, stop: int) -> int:
        return self._bytes_before(stop) - self._bytes_before(start)

    def sizes_of(self, rows: Integers) -> Iterator[tuple[Integers, Integers]]:
        """Runs of `rows`, each with its sizes. Only the batches that they touch are measured."""
        for start in range(0, len(rows), _INDICES_AT_ONCE):
            run = rows[start : start + _INDICES_AT_ONCE]
            if len(self._measured) < len(self._batches):
                touched = np.bincount(np.searchsorted(self._starts, run, side="right") - 1)
                for index in set(np.flatnonzero(touched).tolist()) - self._measured:
                    sizes = np.minimum(row_sizes(self._batches[index]), np.iinfo(np.uint32).max)
                    self._sizes[self._starts[index] : self._starts[index + 1]] = sizes
                    self._measured.add(index)
            yield run, self._sizes[run].astype(np.int64)

    def take(self, rows: Integers) -> pa.Table:
        is_ascending = bool(np.all(rows[:-1] <= rows[1:]))
        if not is_ascending:
            self._scattered += len(rows)
            if self._scattered >= _WORTH_FLATTENING * self.rows and self._flat:
                return self._flat.take(rows)
        order = np.argsort(rows)
        try:
            table = self._take_ascending(rows[order])
        except pa.ArrowNotImplementedError:  # String and binary views have no `take`.
            singles = [next(self.between(row, row + 1)) for row in rows.tolist()]
            return pa.Table.from_batches(singles, self.schema)
        if is_ascending:
            return table
        table = table.combine_chunks()  # `take` would too, but while the pieces are still held.
        return table.take(np.argsort(order))

    def _take_ascending(self, rows: Integers) -> pa.Table:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        inside = pa.array(rows - self._starts[owners])
        edges = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(rows)]
        pieces = [
            _TAKE.call([self._batches[owners[start]], inside.slice(start, stop - start)])
            for start, stop in pairwise(edges)
        ]
        return pa.Table.from_batches(pieces, self.schema)

    @cached_property
    def _flat(self) -> FlatTable | None:
        table = pa.Table.from_batches(self._batches, self.schema)
        return FlatTable(table) if FlatTable.can_hold(table) else None

    @cached_property
    def _sizes(self) -> Integers:
        return np.zeros(self.rows, np.uint32)

    @cached_property
    def _byte_starts(self) -> Integers:
        return np.cumsum([0, *(batch.nbytes for batch in self._batches)])

    def _batch_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, side="right")) - 1

    def _bytes_before(self, row: int) -> int:
        index = self._batch_of(row)
        inside = row - self._starts[index]
        head = self._batches[index].slice(0, inside).nbytes if inside else 0
        return int(self._byte_starts[index] + head)


class HeldRows:
    """Rows that are in memory or mapped."""

    def __init__(self, batches: Sequence[pa.RecordBatch], schema: pa.Schema) -> None:
        self._batches, self._schema = list(filter(len, batches)), schema
        self._starts = list(accumulate(map(len, self._batches), initial=0))

    def take(self, rows: Rows) -> pa.Table:
        if isinstance(rows, range):
            first = bisect_right(self._starts, rows.start) - 1
            batches = self._batches[first : bisect_right(self._starts, rows.stop - 1)]
            table = pa.Table.from_batches(batches, self._schema)
            return table.slice(rows.start - self._starts[first], len(rows))
        if len(rows) > _FEW_ROWS:
            return gathered(list(self._batches), rows, self._schema)
        return pa.Table.from_batches(_one_by_one(self._batches, self._starts, rows), self._schema)


def by_run(rows: Kind, starts: Sequence[int]) -> Iterator[tuple[int, Kind]]:
    """Ascending rows by the number of the run that holds them, and counted from its start."""
    done = 0
    while done < len(rows):
        number = bisect_right(starts, rows[done]) - 1
        after = bisect_left(rows, starts[number + 1], done)
        yield number, counted_from(rows[done:after], starts[number])
        done = after


def counted_from(rows: Ascending, start: int) -> Any:
    if isinstance(rows, range):
        return range(rows.start - start, rows.stop - start)
    return rows - start if isinstance(rows, np.ndarray) else [row - start for row in rows]


def in_any_order(
    read: Callable[[Rows], list[pa.RecordBatch]], rows: Rows, schema: pa.Schema
) -> pa.Table:
    """Any rows, where `read` takes only ascending ones, and at least one."""
    if len(rows) == 1:
        rows = range(rows[0], rows[0] + 1)
    if isinstance(rows, range) or np.all(rows[1:] > rows[:-1]):
        return pa.Table.from_batches(read(rows) if len(rows) else [], schema)
    rows, order = np.unique(rows, return_inverse=True)
    return gathered(read(rows), order, schema)


def gathered(batches: list[pa.RecordBatch], rows: Integers, schema: pa.Schema) -> pa.Table:
    """It empties `batches` as it goes, so that reordering all of them takes little more memory."""
    starts = list(accumulate(map(len, batches), initial=0))
    try:
        if len(batches) == 1:
            return pa.Table.from_batches([take(batches[0], rows)], schema)
        take(batches[0], rows[:0])
    except pa.ArrowNotImplementedError:  # Views of strings have no `take`.
        return pa.Table.from_batches(_one_by_one(batches, starts, rows), schema)
    size = sum(batch.nbytes for batch in batches) * len(rows) // starts[-1]
    portions = np.array_split(rows, min(len(rows), 1 + size // _PORTION_BYTES))
    orders = [np.argsort(portion) for portion in portions]
    ascending = [portion[order] for portion, order in zip(portions, orders, strict=True)]
    pieces: list[list[pa.RecordBatch]] = [[] for _ in portions]
    for start, stop in pairwise(starts):
        batch = batches.pop(0)
        for own, taken in zip(ascending, pieces, strict=True):
            low, high = own.searchsorted((start, stop))
            if low < high:
                taken.append(take(batch, own[low:high] - start))
    tables = [take(pa.Table.from_batches(pieces.pop(0), schema), np.argsort(o)) for o in orders]
    return pa.concat_tables(tables)


def take(data: "pa.Array | pa.RecordBatch | pa.Table", rows: Integers) -> pa.Array:
    rows = np.ascontiguousarray(rows, np.int64)
    indices = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)])
    return _TAKE.call([data, indices])


def take_from_array(array: pa.Array, rows: Integers) -> pa.Array:
    try:
        return take(array, rows)
    except pa.ArrowNotImplementedError:
        return pa.concat_arrays([array.slice(row, 1) for row in rows.tolist()])


def _one_by_one(
    batches: Sequence[pa.RecordBatch], starts: Sequence[int], rows: Integers
) -> list[pa.RecordBatch]:
    owners = ((row, bisect_right(starts, row) - 1) for row in rows.tolist())
    return [batches[owner].slice(row - starts[owner], 1) for row, owner in owners]
