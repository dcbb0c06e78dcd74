"""Pick rows from record batches in any order, without joining the batches first."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfx.data.reshape import Integers

# A range has the step 1.
Rows = range | Integers
# Row numbers, none of them twice.
Ascending = Sequence[int] | Integers
Kind = TypeVar("Kind", bound=Ascending)

_PORTION_BYTES = 8 << 20
_FEW_ROWS = 64
_TAKE = pc.get_function("take")  # Without the wrappers, which cost more than taking a few rows.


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
