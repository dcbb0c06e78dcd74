"""Decode the pages of `integers` straight into numpy or Arrow.

Their values are whole bytes and their levels predictable, so little is left to do once they are
decompressed. Whatever is not exactly such a page, a damaged one too, gives None, and is left to
pyarrow.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.data.compare import Vector
from hfx.data.reshape import Integers
from hfx.parquet.integers import Shape, definition, nesting, regular_edges
from hfx.parquet.pages import (
    DATA_PAGE,
    DICTIONARY_PAGE,
    PLAIN,
    RLE_DICTIONARY,
    DamageError,
    checked_page,
)
from hfx.parquet.thrift import read_varint

_ZSTD = pa.Codec("zstd")
_ZSTD_NUMBER = 6
_INDEX_TYPES = {8: "u1", 16: "<u2"}
_MOST_VALUES = 2**31 - 1


class DecodedPage(NamedTuple):
    """The rows of a data page, as places in the dictionary."""

    # The number of values before each row, and then the number of all.
    edges: Integers
    # The indices, in the pieces that they lie in. The last may be padded.
    runs: list[Vector]

    @property
    def rows(self) -> int:
        return len(self.edges) - 1

    def between(self, start: int, stop: int) -> list[Vector]:
        """The indices from one value to another."""
        pieces = []
        for run in self.runs:
            if stop > 0 and start < len(run):
                pieces.append(run[max(0, start) : stop])
            start, stop = start - len(run), stop - len(run)
        return pieces


class IntegerDecoder:
    """Decodes the data pages of one column chunk. Threads may share it."""

    def __init__(self, arrow_type: pa.DataType, item_shape: Shape, entries: Vector) -> None:
        self.type, self.item_shape, self.dtype = arrow_type, item_shape, entries.dtype
        self._size, self._low = len(entries), entries[0]
        is_range = np.array_equal(entries, int(entries[0]) + np.arange(len(entries)))
        self._entries = None if is_range else entries
        # What it keeps in memory.
        self.nbytes = 0 if is_range else entries.nbytes

    @classmethod
    def of(
        cls, arrow_type: pa.DataType, codec: int, dictionary_page: bytes | memoryview
    ) -> "IntegerDecoder | None":
        """For a top-level column that was written with this type. `codec` is Parquet's number."""
        if codec != _ZSTD_NUMBER or (shape := item_shape_of(arrow_type)) is None:
            return None
        count, raw = _opened(dictionary_page, DICTIONARY_PAGE, PLAIN)
        item = nesting(arrow_type)[1]
        stored = np.dtype("<i8" if item == pa.int64() else "<i4")
        if not 0 < len(raw) == count * stored.itemsize:
            return None
        entries = np.frombuffer(raw, stored).astype(item.to_pandas_dtype())
        return cls(arrow_type, shape, entries)

    def decode(self, page: bytes | memoryview) -> DecodedPage | None:
        """`page` is the bytes of one data page with its header, as the offset index places it."""
        (values, raw), depth = _opened(page, DATA_PAGE, RLE_DICTIONARY), len(self.item_shape) + 1
        end = 4 + int.from_bytes(raw[:4], "little")
        levels = definition(max(0, values), depth)
        start = end + len(levels) + 1
        if values < 1 or start > len(raw) or raw[end : start - 1] != levels:
            return None
        index_type = _INDEX_TYPES.get(width := raw[start - 1])
        repeated = _runs(raw[4:end], depth.bit_length(), values)
        runs = _runs(raw[start:], width, values)
        if index_type is None or not repeated or not runs:
            return None
        if (edges := self._edges(repeated, values)) is None:
            return None
        indices = [np.frombuffer(run, index_type) for run in runs]
        if self._size < 1 << width and any(run.max() >= self._size for run in indices):
            return None
        return DecodedPage(edges, indices)

    def fill(self, out: Vector, indices: Iterable[Vector]) -> None:
        """Write the values that `indices` stand for into a flat array of `dtype`."""
        start = 0
        for piece in indices:
            room = out[start : (start := start + len(piece))]
            if self._entries is not None:
                self._entries.take(piece, out=room, mode="clip")
            elif self._low:  # Wrapping around gives the right value.
                np.add(piece, self._low, out=room, dtype=self.dtype, casting="unsafe")
            else:
                room[:] = piece

    def _edges(self, repeated: list[memoryview], values: int) -> Integers | None:
        """Where the rows begin, if the levels are those of items that have the type's shape."""
        packed = bytearray().join(repeated)
        if self.item_shape:
            return regular_edges(self.item_shape, packed, values)
        octets = np.frombuffer(packed, np.uint8)
        (marked,) = (octets != 255).nonzero()  # Rows are few, so unpack only their bytes.
        (bits,) = np.unpackbits(~octets[marked], bitorder="little").view(bool).nonzero()
        firsts = 8 * marked[bits >> 3] + (bits & 7)
        return None if packed[0] & 1 else np.concatenate([firsts[firsts < values], [values]])


# Ascending rows of a page, counted from its first.
PageRows = tuple[IntegerDecoder, DecodedPage, Sequence[int]]


def take(wanted: Sequence[PageRows]) -> pa.Array | None:
    """None if one array cannot hold the rows."""
    spans, offsets = [], [0]
    for decoder, page, rows in wanted:
        is_run = rows[-1] - rows[0] + 1 == len(rows)
        for first, last in [(rows[0], rows[-1])] if is_run else zip(rows, rows, strict=True):
            start, *stops = page.edges[first : last + 2].tolist()
            spans.append((decoder, offsets[-1], page.between(start, stops[-1])))
            shift = offsets[-1] - start
            offsets += [stop + shift for stop in stops]
    if offsets[-1] > _MOST_VALUES:
        return None
    decoder = wanted[0][0]
    # Arrow's pool keeps its memory, where numpy's would be faulted in anew for each batch.
    values = np.frombuffer(pa.allocate_buffer(offsets[-1] * decoder.dtype.itemsize), decoder.dtype)
    for own, start, indices in spans:
        own.fill(values[start:], indices)
    edges = np.array(offsets) // math.prod(decoder.item_shape)
    return _lists(decoder.type, edges, decoder.item_shape, values)


def _opened(data: bytes | memoryview, kind: int, encoding: int) -> tuple[int, memoryview]:
    """The number of values, and the decompressed body. Nothing for any other page."""
    try:
        page = checked_page(data)
        if (page.kind, page.encoding) == (kind, encoding) and page.raw_size > 0:
            return page.values, memoryview(_ZSTD.decompress(page.body, page.raw_size)).cast("B")
    except (DamageError, OSError, pa.ArrowException):
        pass
    return 0, memoryview(b"")


def item_shape_of(arrow_type: pa.DataType) -> Shape | None:
    """None unless a column of this type may be decoded. Deeper lists must be an ArrayND."""
    depth, item = nesting(arrow_type)
    shape = tuple(getattr(arrow_type, "shape", ())[1:])
    is_known = 0 < depth == len(shape) + 1 and all(shape)
    return shape if is_known and pa.types.is_integer(item) and item != pa.uint64() else None


def _runs(data: memoryview, width: int, values: int) -> list[memoryview] | None:
    """None unless `data` is bit-packed runs alone, of this many values."""
    found, groups, position, size = [], -(-values // 8), 0, len(data)
    while position < size:
        try:
            header, position = read_varint(data[: position + 5], position)  # At most 32 bits.
        except IndexError:
            return None
        if not header & 1 or header < 2:
            return None
        found.append(data[position : (position := position + (header >> 1) * width)])
        groups -= header >> 1
    return found if position == size and not groups else None


def _lists(arrow_type: pa.DataType, edges: Vector, shape: Shape, values: Vector) -> pa.Array:
    """Rows that begin at `edges`, whose items have `shape`."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return arrow_type.wrap_array(_lists(arrow_type.storage_type, edges, shape, values))
    inner, count = arrow_type.value_type, int(edges[-1])
    if shape:
        inner_edges = np.arange(0, count * shape[0] + 1, shape[0], dtype=np.int32)
        items = _lists(inner, inner_edges, shape[1:], values)
    else:
        items = pa.Array.from_buffers(inner, count, [None, pa.py_buffer(values)])
    offsets = edges.astype(np.int64 if pa.types.is_large_list(arrow_type) else np.int32, copy=False)
    buffers = [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(arrow_type, len(edges) - 1, buffers, children=[items])
