"""What the footer of a Parquet file, of any writer, says about where its rows lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.parquet import group as fields
from hfx.parquet import thrift
from hfx.parquet.decode import Leaf, leaves_of
from hfx.parquet.group import MAGIC
from hfx.parquet.integer_decoder import IntegerDecoder
from hfx.parquet.pages import DamageError
from hfx.parquet.thrift import Struct

TAIL = 8  # The length of the footer, and the magic bytes.
_FILE_SCHEMA, _GROUP_CHUNKS, _CHUNK_META = 2, 1, 3
_META_CODEC, _META_RAW_SIZE, _META_SIZE, _META_DATA_OFFSET, _META_DICTIONARY_OFFSET = 4, 6, 7, 9, 11
_ELEMENT_CHILDREN = 5


class ChunkPlace(NamedTuple):
    """Where one leaf of one row group lies."""

    start: int
    stop: int
    raw_size: int
    # Parquet's number for it.
    codec: int
    # The start and stop of its offset index.
    offset_index: tuple[int, int] | None


class Column(NamedTuple):
    """A column as Arrow sees it. A struct has a leaf for each of its fields."""

    type: pa.DataType
    # The places of its leaves among the chunks of a row group.
    numbers: range
    # Empty if its pages cannot be decoded apart.
    leaves: tuple[Leaf, ...]
    may_have_integer_pages: bool


@dataclass(frozen=True)
class Footer:
    """A parsed footer. Files of the same schema share one `columns`."""

    # With its length and the magic bytes.
    data: bytes

    @staticmethod
    def size_from(tail: bytes) -> int:
        """How many bytes at the end of a file `data` takes."""
        if len(tail) < TAIL or not tail.endswith(MAGIC):
            raise DamageError("it does not end as Parquet does")
        return int.from_bytes(tail[-TAIL : -len(MAGIC)], "little") + TAIL

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        return pq.read_metadata(pa.BufferReader(MAGIC + self.data))

    @cached_property
    def schema(self) -> pa.Schema:
        return pq.ParquetFile(pa.BufferReader(MAGIC + self.data)).schema_arrow

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each row group, and then the number of rows."""
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        return list(accumulate((group.num_rows for group in groups), initial=0))

    @property
    def columns(self) -> dict[str, Column]:
        return self._parsed[0]

    @property
    def chunks(self) -> list[list[ChunkPlace]]:
        """By row group, then by leaf."""
        return self._parsed[1]

    @cached_property
    def _parsed(self) -> tuple[dict[str, Column], list[list[ChunkPlace]]]:
        types = tuple((member.name, member.type) for member in self.schema)
        footer = thrift.load(self.data)
        elements = thrift.dump({_FILE_SCHEMA: footer[_FILE_SCHEMA]})
        chunks = [
            [_place(chunk) for chunk in group[_GROUP_CHUNKS][1][1]]
            for group in footer[fields.FILE_GROUPS][1][1]
        ]
        return _columns(elements, types), chunks


def _place(chunk: Struct) -> ChunkPlace:
    meta = {number: given for number, (_, given) in chunk[_CHUNK_META][1].items()}
    start = min(meta[_META_DATA_OFFSET], meta.get(_META_DICTIONARY_OFFSET) or 1 << 63)
    index = None
    if fields.OFFSET_INDEX in chunk and fields.OFFSET_INDEX + 1 in chunk:
        offset = chunk[fields.OFFSET_INDEX][1]
        index = offset, offset + chunk[fields.OFFSET_INDEX + 1][1]
    stop = start + meta[_META_SIZE]
    return ChunkPlace(start, stop, meta[_META_RAW_SIZE], meta[_META_CODEC], index)


@lru_cache(64)
def _columns(schema: bytes, types: tuple[tuple[str, pa.DataType], ...]) -> dict[str, Column]:
    elements = islice(thrift.load(schema)[_FILE_SCHEMA][1][1], 1, None)  # Without the root.
    columns, first = {}, 0
    for name, arrow_type in types:
        paths = list(_paths(elements))
        numbers = range(first, first := first + len(paths))
        leaves = leaves_of(paths, arrow_type)
        columns[name] = Column(arrow_type, numbers, leaves, IntegerDecoder.suits(arrow_type))
    return columns


def _paths(elements: Iterator[Struct]) -> Iterator[list[Struct]]:
    """From the next element to each leaf below it. The schema lists its tree depth first."""
    element = next(elements)
    children = element.get(_ELEMENT_CHILDREN, (0, 0))[1]
    if not children:
        yield [element]
    for _ in range(children):
        yield from ([element, *path] for path in _paths(elements))
