"""The pages of a column chunk: where they lie, whether they are intact, and what they hold.

Parquet's own checksum covers only the body of a page. So behind each offset index, where other
readers do not look, hfx puts a checksum of each page's header, and one of those and the index.

Readers of Parquet decode whole column chunks. To decode only some pages, they are given a footer
that makes them a small file of one leaf, which pyarrow decodes whatever its type. The leaves of a
struct end their pages at different rows, so each is decoded alone, and they are joined afterwards.
"""

import re
from array import array
from binascii import crc_hqx
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfx.data.reshape import Integers, is_list_type, items_of, null_mask, relist, storage_of
from hfx.parquet import thrift
from hfx.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, Struct, varint

try:
    from isal.isal_zlib import crc32
except ImportError:  # It has no wheel for this processor.
    from zlib import crc32

MAGIC = b"PAR1"
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, RLE, RLE_DICTIONARY = 0, 3, 8
_REPEATED, _INT96 = 2, 3

# So much of the start of a page has a checksum. No header that hfx writes is longer.
HEADER_BYTES = 48
_HEADER_SUM_BYTES, INDEX_SUM_BYTES = 2, 4

_VARINT = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
# Type, both sizes and perhaps a checksum. Then a struct that depends on the type, and begins with
# the number of values and, but for version 2, their encoding.
_HEADER = re.compile(
    rb"\x15%b\x15%b\x15%b(?:\x15%b)?[\x1c\x2c\x3c\x4c\x5c]\x15%b\x15%b" % ((_VARINT,) * 6)
)
_SMALL = {bytes([2 * number]): number for number in range(64)}

# The same headers for writing, made by hand because a shard has thousands. They have blanks for
# both sizes, the checksum and the number of values. The encodings of values and levels follow.
_BLANKS = b"\x15%c\x15%%b\x15%%b\x15%%b%c\x15%%b"
_OF_DATA = _BLANKS + b"\x15%c\x15%c\x15%c\0\0"
DICTIONARY_HEADER = (_BLANKS + b"\x15%c\0\0") % (2 * DICTIONARY_PAGE, 0x3C, 2 * PLAIN)
INDICES_HEADER = _OF_DATA % (2 * DATA_PAGE, 0x1C, 2 * RLE_DICTIONARY, 2 * RLE, 2 * RLE)
PLAIN_HEADER = _OF_DATA % (2 * DATA_PAGE, 0x1C, 2 * PLAIN, 2 * RLE, 2 * RLE)

# In Thrift, the locations of pages are a plain run of varints: a mark before each of three
# fields, and a zero. A shard has thousands, so numpy reads and writes them.
_LIST_FIELD = 16 + LIST
_MARKS = [16 + I64, 16 + I32, 16 + I64, 0]
_VARINTS_A_PAGE = 7
_SHORT_INDEX = 128  # Bytes. Up to here, plain Python is quicker than numpy.
_LONG_LIST = 15

# A RowGroup with one ColumnChunk, written by hand because each batch of rows needs dozens. It has
# blanks for type, codec, values, size twice, offset and rows, and no encodings or path.
_GROUP = (
    b"\x19\x1c\x26\x00\x1c\x15%b\x19\x05\x19\x08\x15%b\x16%b\x16%b\x16%b\x26%b\x00\x00"
    b"\x16\x00\x16%b\x00"
)


class DamageError(ValueError):
    """Bytes that cannot be what was written. The caller knows whose they are."""


# Headers


class Page(NamedTuple):
    """A compressed page with its header, on its way to a file."""

    header: bytes
    body: pa.Buffer
    # The size of the body before it was compressed.
    raw_size: int
    values: int
    first_row: int


def new_page(
    header: bytes, body: pa.Buffer, raw_size: int, values: int, row: int = 0, prefix: bytes = b""
) -> Page:
    """Fills in a header. A `prefix` of the body is kept with that, so that the body is no copy."""
    checksum = (crc32(body, crc32(prefix)) ^ 1 << 31) - (1 << 31)  # Thrift's numbers are signed.
    numbers = len(prefix) + raw_size, len(prefix) + body.size, checksum, values
    header %= tuple(varint(number << 1 ^ number >> 63) for number in numbers)
    return Page(header + prefix, body, raw_size, values, row)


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


def raw_size_of(data: bytes, position: int) -> int:
    return _number(_fields(data, position)[1])


def header_sum(page: bytes | memoryview) -> bytes:
    """A CRC of 16 bits, which in so few bytes notices any three flipped bits."""
    return crc_hqx(page[:HEADER_BYTES], 0xFFFF).to_bytes(_HEADER_SUM_BYTES, "little")


def _fields(data: bytes | memoryview, position: int) -> tuple[bytes, ...]:
    if not (match := _HEADER.match(data, position)):
        raise DamageError("a page has no header")
    return match.groups()


def _number(varint: bytes) -> int:
    if (small := _SMALL.get(varint)) is not None:
        return small
    n = int.from_bytes(varint, "little")  # Close the gap after each seven bits.
    zigzag = (
        n & 0x7F | n >> 1 & 0x7F << 7 | n >> 2 & 0x7F << 14 | n >> 3 & 0x7F << 21 | n >> 32 << 28
    )
    return (zigzag >> 1) ^ -(zigzag & 1)


# Offset indexes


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
        if len(data) < 3 or data[0] != _LIST_FIELD or data[1] % 16 != STRUCT:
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
        head = bytes([_LIST_FIELD, min(count, _LONG_LIST) * 16 + STRUCT])
        length = varint(count) if count >= _LONG_LIST else b""
        return head + length + _varints(fields.ravel()) + self.rest


def page_offsets(index: bytes) -> list[int]:
    if len(index) > _SHORT_INDEX:
        return list(OffsetIndex.load(index).offsets.tolist())
    return [page[1][1] for page in thrift.items(thrift.load(index), 1)]


def moved(index: bytes, distance: int) -> bytes:
    """The index of the same pages, `distance` bytes further on."""
    if len(index) > _SHORT_INDEX:
        pages = OffsetIndex.load(index)
        return replace(pages, offsets=pages.offsets + distance).dump()
    struct = thrift.load(index)
    for page in thrift.items(struct, 1):
        page[1] = I64, page[1][1] + distance
    return thrift.dump(struct)


def with_checksums(index: bytes, header_sums: bytes) -> bytes:
    """An offset index as it lies in a shard."""
    return index + header_sums + crc32(index + header_sums).to_bytes(INDEX_SUM_BYTES, "little")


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


class ChunkPlace(NamedTuple):
    """Where one leaf of one row group lies."""

    start: int
    stop: int
    raw_size: int
    values: int
    # Parquet's number for it.
    codec: int
    # The start and stop of its offset index.
    offset_index: tuple[int, int] | None


class Pages(NamedTuple):
    """The data pages of one column chunk. A dictionary page lies between its start and them."""

    chunk: ChunkPlace
    # Both have one more entry than there are pages. Rows count from the start of the row group.
    offsets: Sequence[int]
    first_rows: Sequence[int]
    # Of the dictionary page, even if there is none, and of each data page. Empty if not sealed.
    header_sums: bytes

    @classmethod
    def load(cls, data: bytes, chunk: ChunkPlace, rows: int, is_sealed: bool) -> "Pages | None":
        """From an offset index. None unless the pages fill the chunk, and their rows the group."""
        if is_sealed and with_checksums(data[:-INDEX_SUM_BYTES], b"") != data:
            raise DamageError("a page index does not match its checksum")
        try:
            index = OffsetIndex.load(data)
        except ValueError:
            return None
        offsets = np.append(index.offsets, chunk.stop)
        first_rows = np.append(index.first_rows, rows)
        if offsets[0] < chunk.start or np.any(np.diff(offsets) != index.sizes):
            return None
        # pyarrow may put an empty page before a last list. In other files, a row may span pages.
        if first_rows[0] or np.any(np.diff(first_rows) < (0 if is_sealed else 1)):
            return None
        sums = data[:-INDEX_SUM_BYTES][-_HEADER_SUM_BYTES * len(offsets) :] if is_sealed else b""
        return cls(chunk, array("q", offsets.tobytes()), array("q", first_rows.tobytes()), sums)

    def check_headers(self, data: bytes, start: int, stop: int) -> None:
        """Of the pages that begin between two places of the file. `data` lies at the first."""
        chunk, offsets, _, sums = self
        number = 0 if start <= chunk.start else bisect_left(offsets, start, hi=len(offsets) - 1) + 1
        begin = offsets[number - 1] if number else chunk.start
        while begin < stop and 2 * number < len(sums):
            end = offsets[number]
            header = data[begin - start : min(end, begin + HEADER_BYTES) - start]
            if crc_hqx(header, 0xFFFF) != sums[2 * number] | sums[2 * number + 1] << 8:
                raise DamageError("the header of a page does not match its checksum")
            number, begin = number + 1, end


# Decoding


class PageRun(NamedTuple):
    """Data pages of whole rows, after their dictionary page if they have one."""

    pieces: list[bytes | memoryview]
    codec: int
    rows: int
    values: int


@dataclass(frozen=True, eq=False)
class Leaf:
    """A column as Parquet sees it: the schema elements from a top-level column to its values."""

    path: Sequence[Struct]

    @cached_property
    def is_repeated(self) -> bool:
        return any(
            each.get(thrift.ELEMENT_REPETITION, (0, 0))[1] == _REPEATED for each in self.path
        )

    @cached_property
    def type(self) -> pa.DataType:
        """What `decode` gives: the column's type with one field left in each struct."""
        return self._open([]).schema_arrow.field(0).type

    def decode(self, runs: Sequence[PageRun]) -> pa.Array:
        """Checks the checksums of the pages that have one."""
        column = self._open(runs).read_all(use_threads=False).column(0)
        if len(column) != sum(run.rows for run in runs):
            raise DamageError("its pages hold other rows than its page index says")
        return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)

    def _open(self, runs: Sequence[PageRun]) -> pq.ParquetReader:
        pieces: list[bytes | memoryview] = [MAGIC]
        groups, position = [], len(MAGIC)
        for run in runs:
            size = sum(map(len, run.pieces))
            physical = self.path[-1][thrift.ELEMENT_TYPE][1]
            numbers = physical, run.codec, run.values, size, size, position, run.rows
            groups.append(_GROUP % tuple(varint(number << 1) for number in numbers))
            pieces += run.pieces
            position += size
        rows = varint(sum(run.rows for run in runs) << 1)
        count, listed = varint(len(runs)), b"".join(groups)
        footer = b"%b\x16%b\x19\xfc%b%b\0" % (self._schema, rows, count, listed)
        pieces += footer, len(footer).to_bytes(4, "little"), MAGIC
        reader = pq.ParquetReader()
        reader.open(pa.BufferReader(b"".join(pieces)), page_checksum_verification=True)
        return reader

    @cached_property
    def _schema(self) -> bytes:
        """The first fields of the footer."""
        root: Struct = {thrift.ELEMENT_NAME: (BINARY, b"schema")}
        groups = [{**each, thrift.ELEMENT_CHILDREN: (I32, 1)} for each in (root, *self.path[:-1])]
        elements = LIST, (STRUCT, [*groups, self.path[-1]])
        return thrift.dump({thrift.FILE_VERSION: (I32, 1), thrift.FILE_SCHEMA: elements})[:-1]


def leaves_of(paths: Sequence[Sequence[Struct]], whole: pa.DataType) -> tuple[Leaf, ...]:
    """Empty where a leaf means something else alone, as in maps and lists of an early form."""
    if any(path[-1].get(thrift.ELEMENT_TYPE) == (I32, _INT96) for path in paths):
        return ()  # Only its whole chunk tells in which unit it can be read.
    leaves = tuple(map(Leaf, paths))
    try:
        alone = [outline for leaf in leaves for outline in _outlines(leaf.type)]
    except (pa.ArrowException, OSError):
        return ()
    return leaves if alone == list(_outlines(whole)) else ()


def joined(leaves: Sequence[pa.Array], whole: pa.DataType) -> pa.Array:
    """A column with the nesting of `whole`, from the same rows of each of its leaves."""
    if len(leaves) == 1:
        return leaves[0]
    whole = storage_type(whole)
    if is_list_type(whole):
        items = joined([items_of(leaf) for leaf in leaves], whole.value_type)
        return relist(leaves[0], items, pa.list_(items.type))
    inner = (storage_of(leaf).field(0) for leaf in leaves)
    children = [
        joined(list(islice(inner, len(list(_outlines(member.type))))), member.type)
        for member in whole
    ]
    return pa.StructArray.from_arrays(children, whole.names, mask=null_mask(leaves[0]))


def storage_type(arrow_type: pa.DataType) -> pa.DataType:
    return arrow_type.storage_type if isinstance(arrow_type, pa.BaseExtensionType) else arrow_type


def _outlines(arrow_type: pa.DataType) -> Iterator[tuple[str | None, ...]]:
    """For each leaf, the way to it: the name of a field, or None for a list."""
    arrow_type = storage_type(arrow_type)
    if pa.types.is_struct(arrow_type):
        for member in arrow_type:
            yield from ((member.name, *way) for way in _outlines(member.type))
    elif is_list_type(arrow_type) and not pa.types.is_map(arrow_type):
        yield from ((None, *way) for way in _outlines(arrow_type.value_type))
    elif not pa.types.is_nested(arrow_type):
        yield ()
