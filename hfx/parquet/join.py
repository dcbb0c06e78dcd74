"""Join row groups into one Parquet file."""

from collections.abc import Callable, Sequence

from hfx.parquet import group as fields
from hfx.parquet import thrift
from hfx.parquet.group import MAGIC, Bytes, RowGroup
from hfx.parquet.thrift import I32, I64, LIST, STRUCT, Struct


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

    def finish(self) -> None:
        indexes = bytearray()

        def place(chunk: Struct, field: int, index: bytes) -> None:
            chunk[field], chunk[field + 1] = (I64, self._position + len(indexes)), (I32, len(index))
            indexes.extend(index)

        chunks = [chunk for group in self._groups for chunk in group.chunks]
        for chunk in chunks:
            if chunk.column_index:
                place(chunk.struct, fields.COLUMN_INDEX, chunk.column_index)
        for chunk in chunks:
            place(chunk.struct, fields.OFFSET_INDEX, chunk.offset_index)
        footer = thrift.dump(
            {
                **self._groups[0].footer,
                fields.FILE_ROWS: (I64, self.rows),
                fields.FILE_GROUPS: (LIST, (STRUCT, [group.meta for group in self._groups])),
            }
        )
        self._write([bytes(indexes), footer, len(footer).to_bytes(4, "little"), MAGIC])

    @property
    def _position(self) -> int:
        return len(MAGIC) + self.page_bytes
