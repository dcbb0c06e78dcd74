"""Join row groups into one Parquet file."""

from collections.abc import Callable

import pyarrow as pa

from hfx.parquet import thrift
from hfx.parquet.thrift import I32, I64, LIST, STRUCT, Struct

_MAGIC = b"PAR1"
_OFFSET_GROWTH = 6  # The most bytes that a varint gains when its row group moves within a file.

# Field numbers from parquet.thrift, by the struct that they belong to.
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_CHUNKS, _GROUP_OFFSET, _GROUP_ORDINAL = 1, 5, 7
_CHUNK_OFFSET, _CHUNK_META, _CHUNK_OFFSET_INDEX, _CHUNK_COLUMN_INDEX = 2, 3, 4, 6
_META_OFFSETS = (9, 10, 11)
_INDEX_PAGES = _PAGE_OFFSET = 1


class RowGroup:
    """The pieces of a Parquet file that holds exactly one row group."""

    def __init__(self, file: pa.Buffer) -> None:
        footer_size = int.from_bytes(file[-8:-4].to_pybytes(), "little")
        footer_start = file.size - 8 - footer_size
        self.footer = thrift.load(file[footer_start:-8].to_pybytes())
        self.rows: int = self.footer[_FILE_ROWS][1]
        (self.meta,) = _items(self.footer, _FILE_GROUPS)
        self.meta.pop(_GROUP_ORDINAL, None)
        self.chunks = _items(self.meta, _GROUP_CHUNKS)

        def index(chunk: Struct, field: int) -> bytes:
            """An index is given by two fields: its offset, then its length."""
            return file.slice(chunk[field][1], chunk[field + 1][1]).to_pybytes()  # type: ignore[no-any-return]

        self.column_indexes = [
            index(chunk, _CHUNK_COLUMN_INDEX) if _CHUNK_COLUMN_INDEX in chunk else b""
            for chunk in self.chunks
        ]
        self.offset_indexes = [
            thrift.load(index(chunk, _CHUNK_OFFSET_INDEX)) for chunk in self.chunks
        ]
        pages_end = min(
            chunk[field][1]
            for chunk in self.chunks
            for field in (_CHUNK_OFFSET_INDEX, _CHUNK_COLUMN_INDEX)
            if field in chunk
        )
        self.pages = file[len(_MAGIC) : pages_end]

        meta_size = len(thrift.dump(self.meta))
        pages = sum(len(_items(index, _INDEX_PAGES)) for index in self.offset_indexes)
        growth = _OFFSET_GROWTH * (1 + pages + 6 * len(self.chunks))
        # At most what the group adds to any file, and what a file needs besides its groups.
        self.size: int = footer_start - len(_MAGIC) + meta_size + growth
        self.frame_size: int = footer_size - meta_size + 12 + 2 * _OFFSET_GROWTH

    def move(self, distance: int) -> None:
        _shift(self.meta, _GROUP_OFFSET, distance)
        for chunk, index in zip(self.chunks, self.offset_indexes, strict=True):
            _shift(chunk, _CHUNK_OFFSET, distance)
            for field in _META_OFFSETS:
                _shift(chunk[_CHUNK_META][1], field, distance)
            for page in _items(index, _INDEX_PAGES):
                _shift(page, _PAGE_OFFSET, distance)


class JoinedFile:
    """Writes row groups of one schema as they come, then their page indexes and the footer."""

    def __init__(self, write: Callable[[bytes | pa.Buffer], None]) -> None:
        self._sink = write
        self._groups: list[RowGroup] = []
        # At most what the groups so far will take in the finished file.
        self.promised = 0
        self.size = 0
        self.rows = 0

    def add(self, group: RowGroup) -> None:
        if not self.size:
            self._write(_MAGIC)
        group.move(self.size - len(_MAGIC))
        self._write(group.pages)
        del group.pages
        self._groups.append(group)
        self.promised += group.size
        self.rows += group.rows

    def finish(self) -> None:
        tail = bytearray()

        def place(chunk: Struct, field: int, index: bytes) -> None:
            chunk[field], chunk[field + 1] = (I64, self.size + len(tail)), (I32, len(index))
            tail.extend(index)

        for group in self._groups:
            for chunk, column_index in zip(group.chunks, group.column_indexes, strict=True):
                if column_index:
                    place(chunk, _CHUNK_COLUMN_INDEX, column_index)
        for group in self._groups:
            for chunk, offset_index in zip(group.chunks, group.offset_indexes, strict=True):
                place(chunk, _CHUNK_OFFSET_INDEX, thrift.dump(offset_index))
        footer = thrift.dump(
            {
                **self._groups[0].footer,
                _FILE_ROWS: (I64, self.rows),
                _FILE_GROUPS: (LIST, (STRUCT, [group.meta for group in self._groups])),
            }
        )
        self._write(bytes(tail) + footer + len(footer).to_bytes(4, "little") + _MAGIC)

    def _write(self, data: bytes | pa.Buffer) -> None:
        self._sink(data)
        self.size += len(data)


def _items(struct: Struct, field: int) -> list[Struct]:
    items: list[Struct] = struct[field][1][1]
    return items


def _shift(struct: Struct, field: int, distance: int) -> None:
    if field in struct and struct[field][1]:  # Zero stands for "not set".
        struct[field] = (I64, struct[field][1] + distance)
