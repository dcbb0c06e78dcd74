"""Parquet's offset index, which gives the place and the first row of each page of a chunk.

A shard has thousands of pages, so numpy reads and writes their locations. In Thrift, those are a
plain run of varints: a mark before each of three fields, and a zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hfx.data.arrow.reshape import Integers
from hfx.parquet import thrift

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
