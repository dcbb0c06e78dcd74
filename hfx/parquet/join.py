"""Row groups that belong to no file yet, and joining them into one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import xxhash

from hfx.parquet import thrift
from hfx.parquet.pages import OffsetIndex, most_pages, moved
from hfx.parquet.thrift import I32, I64, LIST, STRUCT, Struct

MAGIC = b"PAR1"
_OFFSET_GROWTH = 6  # The most bytes that a varint gains when its row group moves within a file.
_SMALL_PAGE = 256 << 10
_META_DEPTH = 4  # File, row group, chunk, its metadata. Nothing further down holds an offset.

# Field numbers from parquet.thrift, by the struct that they belong to.
FILE_ROWS, FILE_GROUPS = 3, 4
_GROUP_CHUNKS, _GROUP_RAW_SIZE, _GROUP_OFFSET, _GROUP_SIZE, _GROUP_ORDINAL = 1, 2, 5, 6, 7
_CHUNK_OFFSET, _CHUNK_META, OFFSET_INDEX, COLUMN_INDEX = 2, 3, 4, 6
_META_TYPE, _META_ENCODINGS, _META_PATH, _META_CODEC, _META_VALUES = 1, 2, 3, 4, 5
_META_RAW_SIZE, _META_SIZE, _META_DATA_OFFSET, _META_DICTIONARY_OFFSET = 6, 7, 9, 11

PLAIN, RLE, RLE_DICTIONARY = 0, 3, 8

Bytes: TypeAlias = "bytes | pa.Buffer"


class Page(NamedTuple):
    """A compressed page with its header."""

    header: bytes
    body: pa.Buffer
    # The size of the body before it was compressed.
    raw_size: int
    values: int
    first_row: int


@dataclass
class Chunk:
    """One column of a row group."""

    struct: Struct
    pieces: list[Bytes]
    offset_index: bytes
    column_index: bytes = b""

    @classmethod
    def cut_from(cls, file: pa.Buffer, struct: Struct) -> "Chunk":
        def index(field: int) -> bytes:
            """An index is given by two fields: its offset, then its length."""
            return bytes(file.slice(struct[field][1], struct[field + 1][1]))

        chunk = cls(struct, [], index(OFFSET_INDEX))
        chunk.pieces.append(file.slice(chunk.start, chunk.size))
        if COLUMN_INDEX in struct:
            chunk.column_index = index(COLUMN_INDEX)
        return chunk

    @property
    def start(self) -> int:
        return int(self._meta.get(_META_DICTIONARY_OFFSET, self._meta[_META_DATA_OFFSET])[1])

    @property
    def size(self) -> int:
        return int(self._meta[_META_SIZE][1])

    @property
    def raw_size(self) -> int:
        return int(self._meta[_META_RAW_SIZE][1])

    def refill(self, pages: Sequence[Page]) -> None:
        """Hold other pages: a dictionary page and the data pages after it, or one plain page."""
        first = int(len(pages) > 1)
        sizes = [len(page.header) + page.body.size for page in pages]
        starts = list(accumulate(sizes, initial=self.start))
        meta: Struct = {
            _META_TYPE: self._meta[_META_TYPE],
            _META_ENCODINGS: (LIST, (I32, [PLAIN, RLE, RLE_DICTIONARY][: 2 + first])),
            _META_PATH: self._meta[_META_PATH],
            _META_CODEC: self._meta[_META_CODEC],
            _META_VALUES: (I64, sum(page.values for page in pages[first:])),
            _META_RAW_SIZE: (I64, sum(len(page.header) + page.raw_size for page in pages)),
            _META_SIZE: (I64, sum(sizes)),
            _META_DATA_OFFSET: (I64, starts[first]),
        }
        if first:
            meta[_META_DICTIONARY_OFFSET] = I64, starts[0]
        places = zip(starts, sizes, (page.first_row for page in pages), strict=False)
        self.struct[_CHUNK_META] = STRUCT, meta
        self.offset_index = OffsetIndex.of(list(places)[first:]).dump()
        self.pieces = [piece for page in pages for piece in (page.header, page.body)]
        if max(sizes) < _SMALL_PAGE:  # Copying them costs less than a system call for each.
            self.pieces = [b"".join(self.pieces)]

    def move_to(self, position: int) -> None:
        distance = position - self.start
        _shift(self.struct, _CHUNK_OFFSET, distance)
        _shift(self._meta, _META_DATA_OFFSET, distance)
        _shift(self._meta, _META_DICTIONARY_OFFSET, distance)
        self.offset_index = moved(self.offset_index, distance)

    @property
    def _meta(self) -> Struct:
        meta: Struct = self.struct[_CHUNK_META][1]
        return meta


class RowGroup:
    """The one row group of `file`, with other pages for the columns that `refills` numbers."""

    def __init__(self, file: pa.Buffer, refills: Mapping[int, Sequence[Page]]) -> None:
        footer_size = int.from_bytes(bytes(file[-8:-4]), "little")
        self.footer = thrift.load(bytes(file[-8 - footer_size : -8]), _META_DEPTH)
        self.rows: int = self.footer[FILE_ROWS][1]
        (self.meta,) = _items(self.footer, FILE_GROUPS)
        self.footer[FILE_GROUPS] = LIST, (STRUCT, [])
        self.meta.pop(_GROUP_ORDINAL, None)
        self.chunks = [Chunk.cut_from(file, each) for each in _items(self.meta, _GROUP_CHUNKS)]
        for number, pages in refills.items():
            self.chunks[number].refill(pages)
        self.page_bytes = sum(chunk.size for chunk in self.chunks)
        self.meta[_GROUP_SIZE] = I64, self.page_bytes
        self.meta[_GROUP_RAW_SIZE] = I64, sum(chunk.raw_size for chunk in self.chunks)

        indexes = sum(len(c.offset_index) + len(c.column_index) for c in self.chunks)
        self.metadata_bytes = len(thrift.dump(self.meta)) + indexes
        offsets = 1 + sum(6 + most_pages(chunk.offset_index) for chunk in self.chunks)
        # At most what the group adds to any file, and what a file needs besides its groups.
        self.size = self.page_bytes + self.metadata_bytes + _OFFSET_GROWTH * offsets
        self.frame_size = len(thrift.dump(self.footer)) + 12 + 2 * _OFFSET_GROWTH

    def release_at(self, position: int) -> list[Bytes]:
        """Hand out the pages, and point the metadata at where they will lie."""
        self.meta[_GROUP_OFFSET] = I64, position
        pieces: list[Bytes] = []
        for chunk in self.chunks:
            chunk.move_to(position)
            position += chunk.size
            pieces += chunk.pieces
            chunk.pieces = []
        return pieces


def _items(struct: Struct, field: int) -> list[Struct]:
    items: list[Struct] = struct[field][1][1]
    return items


def _shift(struct: Struct, field: int, distance: int) -> None:
    if field in struct and struct[field][1]:  # Zero stands for "not set".
        struct[field] = (I64, struct[field][1] + distance)


class JoinedFile:
    """Writes row groups of one schema as they come, then their page indexes and the footer."""

    def __init__(self, write: Callable[[Sequence[Bytes]], None]) -> None:
        self._write = write
        self._groups: list[RowGroup] = []
        self.page_bytes = 0
        # At most what the groups so far will take in the finished file.
        self.promised = 0
        self.rows = 0

    def add(self, group: RowGroup) -> None:
        pieces = group.release_at(self._position)
        self._write(pieces if self._groups else [MAGIC, *pieces])
        self._groups.append(group)
        self.page_bytes += group.page_bytes
        self.promised += group.size
        self.rows += group.rows

    def finish(self) -> str:
        """Returns the digest of the footer."""
        indexes = bytearray()

        def place(chunk: Struct, field: int, index: bytes) -> None:
            chunk[field], chunk[field + 1] = (I64, self._position + len(indexes)), (I32, len(index))
            indexes.extend(index)

        chunks = [chunk for group in self._groups for chunk in group.chunks]
        for chunk in chunks:
            if chunk.column_index:
                place(chunk.struct, COLUMN_INDEX, chunk.column_index)
        for chunk in chunks:
            place(chunk.struct, OFFSET_INDEX, chunk.offset_index)
        footer = thrift.dump(
            {
                **self._groups[0].footer,
                FILE_ROWS: (I64, self.rows),
                FILE_GROUPS: (LIST, (STRUCT, [group.meta for group in self._groups])),
            }
        )
        self._write([bytes(indexes), footer, len(footer).to_bytes(4, "little"), MAGIC])
        return xxhash.xxh3_64_hexdigest(footer)

    @property
    def _position(self) -> int:
        return len(MAGIC) + self.page_bytes
