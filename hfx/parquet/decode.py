"""Find the pages of a Parquet file of any writer by its footer, and decode only chosen ones.

Readers of Parquet decode whole column chunks. So the pages are given a footer that makes them a
small file of one leaf, which pyarrow decodes whatever its type. The leaves of a struct end their
pages at different rows, so each is decoded alone, and they are put together afterwards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.data.reshape import is_list_type, items_of, null_mask, relist, storage_of
from hfx.parquet import thrift
from hfx.parquet.integer_decoder import IntegerDecoder
from hfx.parquet.join import FILE_GROUPS, MAGIC, OFFSET_INDEX
from hfx.parquet.pages import DamageError
from hfx.parquet.thrift import BINARY, I32, LIST, STRUCT, Struct, varint

_FILE_VERSION, _FILE_SCHEMA = 1, 2
_ELEMENT_TYPE, _ELEMENT_REPETITION, _ELEMENT_NAME, _ELEMENT_CHILDREN = 1, 3, 4, 5
_REPEATED, _INT96 = 2, 3

# A RowGroup with one ColumnChunk, written by hand because each batch of rows needs dozens. It has
# blanks for type, codec, values, size twice, offset and rows, and no encodings or path.
_GROUP = (
    b"\x19\x1c\x26\x00\x1c\x15%b\x19\x05\x19\x08\x15%b\x16%b\x16%b\x16%b\x26%b\x00\x00"
    b"\x16\x00\x16%b\x00"
)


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
        return any(each.get(_ELEMENT_REPETITION, (0, 0))[1] == _REPEATED for each in self.path)

    @cached_property
    def type(self) -> pa.DataType:
        """What `decode` gives: the column's type with one field left in each struct."""
        return self._open([]).schema_arrow.field(0).type

    def decode(self, runs: Sequence[PageRun]) -> pa.ChunkedArray:
        """Checks the checksums of the pages that have one."""
        column = self._open(runs).read_all(use_threads=False).column(0)
        if len(column) != sum(run.rows for run in runs):
            raise DamageError("its pages hold other rows than its page index says")
        return column

    def _open(self, runs: Sequence[PageRun]) -> pq.ParquetReader:
        pieces: list[bytes | memoryview] = [MAGIC]
        groups, position = [], len(MAGIC)
        for run in runs:
            size = sum(map(len, run.pieces))
            physical = self.path[-1][_ELEMENT_TYPE][1]
            numbers = physical, run.codec, run.values, size, size, position, run.rows
            groups.append(_GROUP % tuple(varint(number << 1) for number in numbers))
            pieces += run.pieces
            position += size
        rows = varint(sum(run.rows for run in runs) << 1)
        footer = b"%b\x16%b\x19\xfc%b%b\0" % (
            self._schema,
            rows,
            varint(len(runs)),
            b"".join(groups),
        )
        pieces += footer, len(footer).to_bytes(4, "little"), MAGIC
        reader = pq.ParquetReader()
        reader.open(pa.BufferReader(b"".join(pieces)), page_checksum_verification=True)
        return reader

    @cached_property
    def _schema(self) -> bytes:
        """The first fields of the footer."""
        root: Struct = {_ELEMENT_NAME: (BINARY, b"schema")}
        groups = [{**each, _ELEMENT_CHILDREN: (I32, 1)} for each in (root, *self.path[:-1])]
        elements = LIST, (STRUCT, [*groups, self.path[-1]])
        return thrift.dump({_FILE_VERSION: (I32, 1), _FILE_SCHEMA: elements})[:-1]


def leaves_of(paths: Sequence[Sequence[Struct]], whole: pa.DataType) -> tuple[Leaf, ...]:
    """Empty where a leaf means something else alone, as in maps and lists of an early form."""
    if any(path[-1].get(_ELEMENT_TYPE) == (I32, _INT96) for path in paths):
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
    whole = _bare(whole)
    if is_list_type(whole):
        items = joined([items_of(leaf) for leaf in leaves], whole.value_type)
        return relist(leaves[0], items, pa.list_(items.type))
    inner = (storage_of(leaf).field(0) for leaf in leaves)
    children = [
        joined(list(islice(inner, len(list(_outlines(member.type))))), member.type)
        for member in whole
    ]
    return pa.StructArray.from_arrays(children, whole.names, mask=null_mask(leaves[0]))


def _bare(arrow_type: pa.DataType) -> pa.DataType:
    return arrow_type.storage_type if isinstance(arrow_type, pa.BaseExtensionType) else arrow_type


def _outlines(arrow_type: pa.DataType) -> Iterator[tuple[str | None, ...]]:
    """For each leaf, the way to it: the name of a field, or None for a list."""
    arrow_type = _bare(arrow_type)
    if pa.types.is_struct(arrow_type):
        for member in arrow_type:
            yield from ((member.name, *way) for way in _outlines(member.type))
    elif is_list_type(arrow_type) and not pa.types.is_map(arrow_type):
        yield from ((None, *way) for way in _outlines(arrow_type.value_type))
    elif not pa.types.is_nested(arrow_type):
        yield ()


TAIL = 8  # The length of the footer, and the magic bytes.
_GROUP_CHUNKS, _CHUNK_META = 1, 3
_META_CODEC, _META_RAW_SIZE, _META_SIZE, _META_DATA_OFFSET, _META_DICTIONARY_OFFSET = 4, 6, 7, 9, 11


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
            for group in footer[FILE_GROUPS][1][1]
        ]
        return _columns(elements, types), chunks


def _place(chunk: Struct) -> ChunkPlace:
    meta = {number: given for number, (_, given) in chunk[_CHUNK_META][1].items()}
    start = min(meta[_META_DATA_OFFSET], meta.get(_META_DICTIONARY_OFFSET) or 1 << 63)
    index = None
    if OFFSET_INDEX in chunk and OFFSET_INDEX + 1 in chunk:
        offset = chunk[OFFSET_INDEX][1]
        index = offset, offset + chunk[OFFSET_INDEX + 1][1]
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
