"""Decode the pages that need no pyarrow: those of `integers`, and single values of flat columns.

Integer pages hold whole bytes and predictable levels, so little is left to do once they are
decompressed. Picking a flat value takes less than setting pyarrow up. Any other page, one with
nulls and a damaged one give None, and are left to pyarrow.
"""

import math
import struct
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.data.compare import Vector
from hfx.data.reshape import Integers
from hfx.parquet import thrift
from hfx.parquet.integers import Shape, definition, nesting, regular_edges
from hfx.parquet.pages import (
    DATA_PAGE,
    DICTIONARY_PAGE,
    PLAIN,
    RLE_DICTIONARY,
    DamageError,
    Leaf,
    checked_page,
)
from hfx.parquet.thrift import read_varint

_ZSTD = pa.Codec("zstd")
_ZSTD_NUMBER = 6
_INDEX_TYPES = {8: "u1", 16: "<u2"}
_MOST_VALUES = 2**31 - 1

# By Parquet's numbers for them.
_CODECS = {0: None, 1: pa.Codec("snappy"), _ZSTD_NUMBER: _ZSTD}
_WIDTHS = {1: 4, 2: 8, 4: 4, 5: 8, 6: 0}  # Of INT32, INT64, FLOAT, DOUBLE and BYTE_ARRAY.
_OPTIONAL = thrift.I32, 1

_length_at = struct.Struct("<I").unpack_from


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
        count, raw = _integer_body(dictionary_page, DICTIONARY_PAGE, PLAIN)
        item = nesting(arrow_type)[1]
        stored = np.dtype("<i8" if item == pa.int64() else "<i4")
        if not 0 < len(raw) == count * stored.itemsize:
            return None
        entries = np.frombuffer(raw, stored).astype(item.to_pandas_dtype())
        return cls(arrow_type, shape, entries)

    def decode(self, page: bytes | memoryview) -> DecodedPage | None:
        """`page` is the bytes of one data page with its header, as the offset index places it."""
        values, raw = _integer_body(page, DATA_PAGE, RLE_DICTIONARY)
        depth = len(self.item_shape) + 1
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


def _integer_body(data: bytes | memoryview, kind: int, encoding: int) -> tuple[int, memoryview]:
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


class FlatDecoder:
    """Decodes numbers, times, text and bytes that are plain or lie in a dictionary."""

    def __init__(self, arrow_type: pa.DataType, stored_width: int) -> None:
        self._type, self._stored_width = arrow_type, stored_width
        # Small integers are stored in four bytes, the lowest first.
        self._width = arrow_type.byte_width if stored_width else 0
        # Values of other lengths are found only by stepping over all those before them.
        self.must_step = not stored_width

    @classmethod
    def of(cls, leaves: Sequence[Leaf]) -> "FlatDecoder | None":
        """For a column with these leaves."""
        if len(leaves) != 1 or len(leaves[0].path) != 1:
            return None
        (element,), arrow_type, types = leaves[0].path, leaves[0].type, pa.types
        width = _WIDTHS.get(element[thrift.ELEMENT_TYPE][1])
        is_number = types.is_integer(arrow_type) or types.is_floating(arrow_type)
        is_known = (
            is_number or types.is_temporal(arrow_type) or arrow_type in (pa.utf8(), pa.binary())
        )
        is_optional = element.get(thrift.ELEMENT_REPETITION) == _OPTIONAL
        return cls(arrow_type, width) if width is not None and is_known and is_optional else None

    def value(
        self, page: bytes, dictionary: bytes, codec: int, rows: int, row: int
    ) -> bytes | None:
        """The bytes of one of the `rows` values of a page."""
        try:
            count, encoding, raw = _flat_body(page, DATA_PAGE, codec)
            # The levels must be one run that says "not null".
            levels = thrift.varint(rows << 1) + b"\1"
            start = 4 + len(levels)
            if count != rows or _length_at(raw)[0] != len(levels) or raw[4:start] != levels:
                return None
            if encoding == RLE_DICTIONARY:
                row = _index_at(raw, start, row)
                (count, encoding, raw), start = _flat_body(dictionary, DICTIONARY_PAGE, codec), 0
            return self._plain_at(raw, start, row) if encoding == PLAIN and row < count else None
        except (ValueError, LookupError, OSError, struct.error, pa.ArrowException):
            return None

    def as_array(self, values: Sequence[bytes]) -> pa.Array:
        buffers = [None, pa.py_buffer(b"".join(values))]
        if self.must_step:
            buffers.insert(1, pa.py_buffer(array("i", accumulate(map(len, values), initial=0))))
        return pa.Array.from_buffers(self._type, len(values), buffers, 0)

    def _plain_at(self, raw: bytes, at: int, number: int) -> bytes | None:
        if self.must_step:
            for _ in range(number):
                at += 4 + _length_at(raw, at)[0]
            at, size = at + 4, _length_at(raw, at)[0]
        else:
            at, size = at + number * self._stored_width, self._width
        return raw[at : at + size] if at + size <= len(raw) else None


def _flat_body(data: bytes, kind: int, codec: int) -> tuple[int, int | None, bytes]:
    """The number of values, their encoding, and the decompressed body."""
    page, decompressor = checked_page(data), _CODECS[codec]
    if page.kind != kind:
        raise ValueError("it is another kind of page")
    if decompressor is None:
        return page.values, page.encoding, bytes(page.body)
    return page.values, page.encoding, decompressor.decompress(page.body, page.raw_size, True)


def _index_at(raw: bytes, at: int, number: int) -> int:
    """One of the indices that follow their width in bits, in runs that are packed or repeated."""
    width, at = raw[at], at + 1
    while True:
        header, at = thrift.read_varint(raw, at)
        is_packed, count = header & 1, header >> 1
        values, size = (8 * count, count * width) if is_packed else (count, -(-width // 8))
        if number < values:
            byte, bit = divmod(number * width * is_packed, 8)
            word = int.from_bytes(raw[at + byte : min(at + byte + 5, at + size)], "little")
            return word >> bit & (1 << width) - 1
        number, at = number - values, at + size
