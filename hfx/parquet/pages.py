"""Where the pages of a column chunk lie, what their headers say, and the check of their content.

A shard has thousands of pages, so numpy reads and writes their locations. In Thrift, those are a
plain run of varints: a mark before each of three fields, and a zero.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hfx.data.reshape import Integers
from hfx.parquet import thrift

try:
    from isal.isal_zlib import crc32 as crc32
except ImportError:  # It has no wheel for this processor.
    from zlib import crc32 as crc32

DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3

_VARINT = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
# Type, both sizes and perhaps a checksum. Then a struct that depends on the type, and begins with
# the number of values and, but for version 2, their encoding.
_HEADER = re.compile(
    rb"\x15%b\x15%b\x15%b(?:\x15%b)?[\x1c\x2c\x3c\x4c\x5c]\x15%b\x15%b" % ((_VARINT,) * 6)
)
_SMALL = {bytes([2 * number]): number for number in range(64)}


class DamageError(ValueError):
    """Bytes that cannot be what was written. The caller knows whose they are."""


class StoredPage(NamedTuple):
    """A page as it lies in a file."""

    kind: int
    # With nulls and empty lists.
    values: int
    # Of the values. Not known for a page of version 2.
    encoding: int | None
    raw_size: int
    # Still compressed.
    body: memoryview


def checked_page(data: bytes | memoryview) -> StoredPage:
    """`data` is exactly one page. Raises DamageError if it has a checksum, and that is wrong."""
    kind, raw_size, size, crc, values, encoding = _fields(data, 0)
    body = memoryview(data)[len(data) - _number(size) :]
    if crc and _number(crc) & 0xFFFFFFFF != crc32(body):
        raise DamageError("a page does not match its checksum")
    number = _number(kind)
    known = None if number == DATA_PAGE_V2 else _number(encoding)
    return StoredPage(number, _number(values), known, _number(raw_size), body)


def contents_of(data: bytes | memoryview, position: int) -> tuple[int, bool]:
    """For the page that begins at `position`: its values, and whether it may need a dictionary."""
    kind, *_, values, encoding = _fields(data, position)
    return _number(values), kind != b"\0" or encoding != b"\0"  # Version 1, and plain.


def _fields(data: bytes | memoryview, position: int) -> tuple[bytes, ...]:
    if not (match := _HEADER.match(data, position)):
        raise DamageError("a page has no header")
    return match.groups()


def _number(varint: bytes) -> int:
    if (small := _SMALL.get(varint)) is not None:
        return small
    zigzag = 0
    for byte in reversed(varint):
        zigzag = zigzag << 7 | byte & 0x7F
    return (zigzag >> 1) ^ -(zigzag & 1)


_LIST_FIELD = 16 + thrift.LIST
_MARKS = [16 + thrift.I64, 16 + thrift.I32, 16 + thrift.I64, 0]
_VARINTS_A_PAGE = 7
_SHORT_INDEX = 128  # Bytes. Up to here, plain Python is quicker than numpy.
_LONG_LIST = 15


@dataclass(frozen=True)
class OffsetIndex:
    """The data pages of one column chunk."""

    offsets: Integers
    sizes: Integers
    # Counted from the start of the row group.
    first_rows: Integers
    # The fields that follow the locations, and the end of the struct.
    rest: bytes = b"\0"

    @classmethod
    def of(cls, pages: Iterable[tuple[int, int, int]]) -> "OffsetIndex":
        offsets, sizes, first_rows = np.array(list(pages), np.int64).reshape(-1, 3).T
        return cls(offsets, sizes, first_rows)

    @classmethod
    def load(cls, data: bytes) -> "OffsetIndex":
        """Raises ValueError if `data` is no such index."""
        if len(data) < 3 or data[0] != _LIST_FIELD or data[1] % 16 != thrift.STRUCT:
            raise ValueError("it does not begin with a list of pages")
        raw = np.frombuffer(data, np.uint8, offset=2)
        ends = np.flatnonzero(raw < 0x80) + 1
        count, skipped = data[1] // 16, 0
        if count == _LONG_LIST:
            count, skipped = int(_numbers(raw, ends[:1]).sum()), 1
        ends = ends[: skipped + _VARINTS_A_PAGE * count]
        fields = _numbers(raw, ends)[skipped:].reshape(count, _VARINTS_A_PAGE)
        if not count or np.any(fields[:, ::2] != _MARKS) or np.any(fields[:, 1::2] & 1):
            raise ValueError("its pages have other fields")
        offsets, sizes, first_rows = fields[:, 1::2].T >> 1
        return cls(offsets, sizes, first_rows, data[2 + ends[-1] :])

    def dump(self) -> bytes:
        count = len(self.offsets)
        fields = np.empty((count, _VARINTS_A_PAGE), np.int64)
        fields[:, ::2] = _MARKS
        fields[:, 1::2] = np.stack([self.offsets, self.sizes, self.first_rows], axis=1) << 1
        head = bytes([_LIST_FIELD, min(count, _LONG_LIST) * 16 + thrift.STRUCT])
        length = thrift.varint(count) if count >= _LONG_LIST else b""
        return head + length + _varints(fields.ravel()) + self.rest


def most_pages(index: bytes) -> int:
    return len(index) // _VARINTS_A_PAGE


def moved(index: bytes, distance: int) -> bytes:
    """The index of the same pages, `distance` bytes further on."""
    if len(index) > _SHORT_INDEX:
        pages = OffsetIndex.load(index)
        return replace(pages, offsets=pages.offsets + distance).dump()
    struct = thrift.load(index)
    for page in struct[1][1][1]:
        page[1] = thrift.I64, page[1][1] + distance
    return thrift.dump(struct)


def _numbers(raw: "np.ndarray[tuple[int, ...], np.dtype[np.uint8]]", ends: Integers) -> Integers:
    if not len(ends):
        return ends
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    shifts = 7 * (np.arange(ends[-1]) - np.repeat(starts, lengths))
    numbers: Integers = np.add.reduceat((raw[: ends[-1]] & 0x7F).astype(np.int64) << shifts, starts)
    return numbers


def _varints(numbers: Integers) -> bytes:
    longest = max(1, -(-int(numbers.max(initial=0)).bit_length() // 7))
    left = numbers[:, None] >> 7 * np.arange(longest)
    is_needed = left > 0
    is_needed[:, 0] = True
    return bytes((left & 0x7F | (left > 0x7F) << 7)[is_needed].astype(np.uint8))
