"""Measure and cut tables by the bytes of their rows."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from hfx.data.arrow.reshape import Integers, decoded, storage_of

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
    if isinstance(arrow_type, pa.ListType | pa.LargeListType):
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
