"""Take scattered rows of a table without nested columns in one step, with one copy.

It pays most for short rows, where a call to `take` for each batch costs more than the copying.
"""

import numpy as np
import pyarrow as pa

from hfx.data.arrow.reshape import Integers
from hfx.data.arrow.sizes import is_bytes_type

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
