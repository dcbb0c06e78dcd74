"""Pick single values from a page of a flat column, which takes less than setting pyarrow up.

Any other page, one with nulls, and a damaged one give None, and are left to pyarrow.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate

import pyarrow as pa

from hfx.parquet import thrift
from hfx.parquet.pages import DATA_PAGE, DICTIONARY_PAGE, PLAIN, RLE_DICTIONARY, Leaf, checked_page

# By Parquet's numbers for them.
_CODECS = {0: None, 1: pa.Codec("snappy"), 6: pa.Codec("zstd")}
_WIDTHS = {1: 4, 2: 8, 4: 4, 5: 8, 6: 0}  # Of INT32, INT64, FLOAT, DOUBLE and BYTE_ARRAY.
_OPTIONAL = thrift.I32, 1

_length_at = struct.Struct("<I").unpack_from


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
            count, encoding, raw = _opened(page, DATA_PAGE, codec)
            # The levels must be one run that says "not null".
            levels = thrift.varint(rows << 1) + b"\1"
            start = 4 + len(levels)
            if count != rows or _length_at(raw)[0] != len(levels) or raw[4:start] != levels:
                return None
            if encoding == RLE_DICTIONARY:
                row = _index_at(raw, start, row)
                (count, encoding, raw), start = _opened(dictionary, DICTIONARY_PAGE, codec), 0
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


def _opened(data: bytes, kind: int, codec: int) -> tuple[int, int | None, bytes]:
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
