"""Row groups that belong to no file yet, and joining them into one.

pyarrow encodes each row group as a small file of its own, in memory. Joining those means only
moving the offsets in their metadata. So one shard can use many cores, and the exact size of a
row group is known before it is given to a shard.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeAlias

import pyarrow as pa

from hfx.parquet import thrift
from hfx.parquet.pages import (
    HEADER_BYTES,
    INDEX_SUM_BYTES,
    MAGIC,
    PLAIN,
    RLE,
    RLE_DICTIONARY,
    OffsetIndex,
    Page,
    Pages,
    checked_page,
    header_sum,
    moved,
    page_offsets,
    raw_size_of,
    with_checksums,
)
from hfx.parquet.read import META_DEPTH, SEAL_BYTES, TAIL_BYTES, digest_of, sealed
from hfx.parquet.thrift import I32, I64, LIST, STRUCT, Struct

_OFFSET_GROWTH = 6  # The most bytes that a varint gains when its row group moves within a file.
_SMALL_PAGE = 256 << 10

Bytes: TypeAlias = "bytes | pa.Buffer"


@dataclass
class Chunk:
    """One column of a row group."""

    struct: Struct
    pieces: list[Bytes]
    offset_index: bytes
    column_index: bytes = b""
    header_sums: bytes = b""

    @classmethod
    def cut_from(cls, file: pa.Buffer, struct: Struct) -> "Chunk":
        def index(field: int) -> bytes:
            return bytes(file.slice(struct[field][1], struct[field + 1][1]))

        chunk = cls(struct, [], index(thrift.CHUNK_OFFSET_INDEX))
        chunk.pieces.append(file.slice(chunk.start, chunk.size))
        edges = [chunk.start, *page_offsets(chunk.offset_index), chunk.start + chunk.size]
        view = memoryview(file)
        chunk.header_sums = b"".join(header_sum(view[a:b]) for a, b in pairwise(edges))
        if thrift.CHUNK_COLUMN_INDEX in struct:
            chunk.column_index = index(thrift.CHUNK_COLUMN_INDEX)
        return chunk

    @classmethod
    def copied(cls, struct: Struct, pages: Pages, data: bytes) -> "Chunk":
        """Of a sealed shard. Its column index has no checksum, and so stays behind."""
        start, offsets, view = pages.chunk.start, pages.offsets, memoryview(data)
        pages.check_headers(data, start, pages.chunk.stop)
        for low, high in pairwise(sorted({start, *offsets})):
            checked_page(view[low - start : high - start])
        places = zip(pairwise(offsets), pages.first_rows, strict=False)
        index = OffsetIndex.of((low, high - low, row) for (low, high), row in places)
        own = {
            thrift.CHUNK_OFFSET: struct[thrift.CHUNK_OFFSET],
            thrift.CHUNK_META: (STRUCT, dict(struct[thrift.CHUNK_META][1])),
        }
        return cls(own, [data], index.dump(), header_sums=pages.header_sums)

    def in_place_of(self, other: "Chunk") -> "Chunk":
        """Its column may have another name now."""
        self._meta[thrift.META_PATH] = other._meta[thrift.META_PATH]
        for field in (thrift.CHUNK_OFFSET_INDEX, thrift.CHUNK_OFFSET_INDEX + 1):
            self.struct[field] = other.struct[field]
        return self

    @property
    def start(self) -> int:
        return int(
            self._meta.get(thrift.META_DICTIONARY_OFFSET, self._meta[thrift.META_DATA_OFFSET])[1]
        )

    @property
    def size(self) -> int:
        return int(self._meta[thrift.META_SIZE][1])

    @property
    def raw_size(self) -> int:
        return int(self._meta[thrift.META_RAW_SIZE][1])

    def refill(self, pages: Sequence[Page]) -> None:
        """Hold other pages: a dictionary page and the data pages after it, or one plain page."""
        first = int(len(pages) > 1)
        sizes = [len(page.header) + page.body.size for page in pages]
        starts = list(accumulate(sizes, initial=self.start))
        meta: Struct = {
            thrift.META_TYPE: self._meta[thrift.META_TYPE],
            thrift.META_ENCODINGS: (LIST, (I32, [PLAIN, RLE, RLE_DICTIONARY][: 2 + first])),
            thrift.META_PATH: self._meta[thrift.META_PATH],
            thrift.META_CODEC: self._meta[thrift.META_CODEC],
            thrift.META_VALUES: (I64, sum(page.values for page in pages[first:])),
            thrift.META_RAW_SIZE: (I64, sum(len(page.header) + page.raw_size for page in pages)),
            thrift.META_SIZE: (I64, sum(sizes)),
            thrift.META_DATA_OFFSET: (I64, starts[first]),
        }
        if first:
            meta[thrift.META_DICTIONARY_OFFSET] = I64, starts[0]
        places = zip(starts, sizes, (page.first_row for page in pages), strict=False)
        self.struct[thrift.CHUNK_META] = STRUCT, meta
        self.offset_index = OffsetIndex.of(list(places)[first:]).dump()
        headers = [page.header + page.body[:HEADER_BYTES].to_pybytes() for page in pages]
        self.header_sums = b"".join(map(header_sum, headers if first else [b"", *headers]))
        self.pieces = [piece for page in pages for piece in (page.header, page.body)]
        if max(sizes) < _SMALL_PAGE:  # Copying them costs less than a system call for each.
            self.pieces = [b"".join(self.pieces)]

    def largest_page(self) -> int:
        """Before compression."""
        data, offsets = b"".join(self.pieces), [self.start, *page_offsets(self.offset_index)]
        return max(raw_size_of(data, offset - self.start) for offset in offsets)

    def move_to(self, position: int) -> None:
        distance = position - self.start
        _shift(self.struct, thrift.CHUNK_OFFSET, distance)
        _shift(self._meta, thrift.META_DATA_OFFSET, distance)
        _shift(self._meta, thrift.META_DICTIONARY_OFFSET, distance)
        self.offset_index = moved(self.offset_index, distance)

    @property
    def _meta(self) -> Struct:
        meta: Struct = self.struct[thrift.CHUNK_META][1]
        return meta


class RowGroup:
    """The one row group of `file`, with other pages or whole chunks for the numbered leaves."""

    def __init__(
        self, file: pa.Buffer, refills: Mapping[int, Sequence[Page]], copies: Mapping[int, Chunk]
    ) -> None:
        footer_size = int.from_bytes(bytes(file[-8:-4]), "little")
        self.footer = thrift.load(bytes(file[-8 - footer_size : -8]), META_DEPTH)
        self.rows: int = self.footer[thrift.FILE_ROWS][1]
        (self.meta,) = thrift.items(self.footer, thrift.FILE_GROUPS)
        self.footer[thrift.FILE_GROUPS] = LIST, (STRUCT, [])
        self.meta.pop(thrift.GROUP_ORDINAL, None)
        self.chunks = [
            Chunk.cut_from(file, each) for each in thrift.items(self.meta, thrift.GROUP_CHUNKS)
        ]
        for number, pages in refills.items():
            self.chunks[number].refill(pages)
        for number, chunk in copies.items():
            self.chunks[number] = chunk.in_place_of(self.chunks[number])
        self.meta[thrift.GROUP_CHUNKS] = LIST, (STRUCT, [chunk.struct for chunk in self.chunks])
        self.page_bytes = sum(chunk.size for chunk in self.chunks)
        self.meta[thrift.GROUP_SIZE] = I64, self.page_bytes
        self.meta[thrift.GROUP_RAW_SIZE] = I64, sum(chunk.raw_size for chunk in self.chunks)

        indexes = sum(
            len(chunk.offset_index + chunk.header_sums + chunk.column_index) + INDEX_SUM_BYTES
            for chunk in self.chunks
        )
        self.metadata_bytes = len(thrift.dump(self.meta)) + indexes
        offsets = 1 + sum(6 + len(chunk.header_sums) // 2 for chunk in self.chunks)
        # At most what the group adds to any file, and what a file needs besides its groups.
        self.size = self.page_bytes + self.metadata_bytes + _OFFSET_GROWTH * offsets
        frame = len(MAGIC) + SEAL_BYTES + len(thrift.dump(self.footer)) + TAIL_BYTES
        self.frame_size = frame + 2 * _OFFSET_GROWTH

    def release_at(self, position: int) -> list[Bytes]:
        """Hand out the pages, and point the metadata at where they will lie."""
        self.meta[thrift.GROUP_OFFSET] = I64, position
        pieces: list[Bytes] = []
        for chunk in self.chunks:
            chunk.move_to(position)
            position += chunk.size
            pieces += chunk.pieces
            chunk.pieces = []
        return pieces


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

        chunks = [chunk for group in self._groups for chunk in group.chunks]
        for chunk in chunks:
            if chunk.column_index:
                place(chunk.struct, thrift.CHUNK_COLUMN_INDEX, chunk.column_index)
                indexes += chunk.column_index
        for chunk in chunks:
            place(chunk.struct, thrift.CHUNK_OFFSET_INDEX, chunk.offset_index)
            indexes += with_checksums(chunk.offset_index, chunk.header_sums)
        footer = thrift.dump(
            {
                **self._groups[0].footer,
                thrift.FILE_ROWS: (I64, self.rows),
                thrift.FILE_GROUPS: (LIST, (STRUCT, [group.meta for group in self._groups])),
            }
        )
        self._write([bytes(indexes), end := sealed(footer)])
        return digest_of(end)

    @property
    def _position(self) -> int:
        return len(MAGIC) + self.page_bytes
