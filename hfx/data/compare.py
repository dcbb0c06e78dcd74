"""Compare and hash Arrow data by value, bit for bit, however it lies in memory.

NaN equals NaN, -0.0 differs from 0.0, and what hides under a null does not count.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from hfx.data.batches import is_bytes_type, is_view_type, offsets_of
from hfx.data.reshape import is_list_type, items_of, list_lengths, storage_of

Vector = npt.NDArray[Any]
_NOTHING = np.empty(0, np.int64)


class Channel(NamedTuple):
    """One level of a nested array, as flat vectors."""

    path: tuple[int, ...]
    slots: int
    nulls: Vector
    lengths: Vector = _NOTHING
    data: Vector = _NOTHING


class Digest:
    """A hash of rows that does not depend on how they are cut into batches."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, ...], int] = defaultdict(int)
        self._hashes: dict[tuple[int, ...], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def update(self, table: pa.Table) -> None:
        for index, column in enumerate(table.columns):
            for chunk in column.chunks:
                for channel in _channels(chunk, (index,)):
                    nulls = channel.nulls + self._slots[channel.path]
                    for role, vector in enumerate((nulls, channel.lengths, channel.data)):
                        self._hashes[(*channel.path, role)].update(vector.data)
                    self._slots[channel.path] += channel.slots

    def hexdigest(self) -> str:
        hashes = sorted((path, state.hexdigest()) for path, state in self._hashes.items())
        return xxhash.xxh3_128_hexdigest(repr((sorted(self._slots.items()), hashes)).encode())


def first_difference(one: pa.Table, other: pa.Table) -> tuple[str, int] | None:
    """The column and row at which two tables of one schema and length differ."""
    for name, left, right in zip(one.column_names, one.columns, other.columns, strict=True):
        if not _equal(left, right):
            low, high = 0, len(left)
            while high - low > 1:
                middle = (low + high) // 2
                same = _equal(left[low:middle], right[low:middle])
                low, high = (middle, high) if same else (low, middle)
            return name, low
    return None


def _equal(left: pa.ChunkedArray, right: pa.ChunkedArray) -> bool:
    aligned = pa.table([left, right], names=["left", "right"]).to_batches()
    return all(
        ours.slots == theirs.slots and all(map(_same_bytes, ours[2:], theirs[2:]))
        for batch in aligned
        for ours, theirs in zip(_channels(batch[0], ()), _channels(batch[1], ()), strict=False)
    )


def _same_bytes(one: Vector, other: Vector) -> bool:
    return bool(pa.py_buffer(one).equals(pa.py_buffer(other)))


def _channels(array: pa.Array, path: tuple[int, ...]) -> Iterator[Channel]:
    array = storage_of(array)
    if not len(array):
        return
    if is_view_type(array.type):
        array = array.cast(pa.large_string() if array.type == pa.string_view() else "large_binary")
    nulls = np.flatnonzero(np.asarray(array.is_null())) if array.null_count else _NOTHING
    channel = Channel(path, len(array), nulls)
    if pa.types.is_struct(array.type):
        yield channel
        for index, child in enumerate(array.flatten()):
            yield from _channels(child, (*path, index))
    elif is_list_type(array.type):
        yield channel._replace(lengths=list_lengths(array))
        yield from _channels(items_of(array), (*path, 0))
    elif len(nulls) == len(array):
        yield channel
    else:
        lengths, data = _leaf_vectors(array.drop_null() if len(nulls) else array)
        yield channel._replace(lengths=lengths, data=data)


def _leaf_vectors(array: pa.Array) -> tuple[Vector, Vector]:
    if pa.types.is_boolean(array.type):
        return _NOTHING, np.asarray(array).view(np.uint8)
    if is_bytes_type(array.type):
        offsets = offsets_of(array).astype(np.int64)
        data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
        return np.diff(offsets), data[offsets[0] : offsets[-1]]
    width = array.type.byte_width
    return _NOTHING, np.frombuffer(
        array.buffers()[1], np.uint8, len(array) * width, array.offset * width
    )
