"""Random access to the rows of a table that is made of many record batches."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfx.data.arrow.flat import FlatTable
from hfx.data.arrow.reshape import Integers
from hfx.data.arrow.sizes import row_sizes

_INDICES_AT_ONCE = 1 << 22
# Flattening touches every row, as the disk has nearly done once this share was taken at random.
_WORTH_FLATTENING = 1 / 64
_TAKE = pc.get_function("take")  # Without the wrappers, which cost more than taking a few rows.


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
