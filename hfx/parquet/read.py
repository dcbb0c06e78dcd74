"""Read Parquet files of any writer: the footer, and row groups in bounded memory.

A file that hfx wrote is sealed: just before its footer lie a checksum of that and a mark. The
footer says where the offset indexes are, and those have checksums too. All of them are checked.
"""

import io
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.schema import Schema, schema_of
from hfx.parquet import thrift
from hfx.parquet.decoders import FlatDecoder, IntegerDecoder, item_shape_of, take
from hfx.parquet.pages import HEADER_BYTES, MAGIC, ChunkPlace, DamageError, Leaf, Pages, leaves_of
from hfx.parquet.thrift import Struct
from hfx.stores.base import File

TAIL_BYTES = 8  # The length of the footer, and the magic bytes.
_SEAL_MARK = b"\x89hfx\r\n\x1a\x01"
SEAL_BYTES = 8 + len(_SEAL_MARK)
META_DEPTH = 4  # File, row group, chunk, its metadata. Nothing further down holds an offset.
_FIRST_GUESS = 16 << 10  # Of a footer's size.
READ_BUFFER = 4 << 20
_FIRST_BATCH_ROWS = 64
MOST_BATCH_ROWS = 16384  # A dictionary hides how large rows are.

# Gives the bytes of a file from a start to a stop.
ReadRange = Callable[[int, int], bytes]


class EncryptedError(Exception):
    """A file that needs keys. The caller knows which it is."""


def sealed(footer: bytes) -> bytes:
    """The end of a file that has this footer."""
    rest = footer + len(footer).to_bytes(4, "little") + MAGIC
    return xxhash.xxh3_64_digest(rest) + _SEAL_MARK + rest


def digest_of(end: bytes) -> str:
    """For the manifest. It holds the size too, so that no more than the footer is read."""
    return f"{len(end)}-{xxhash.xxh3_64_hexdigest(end)}"


def damaged(file: File, reason: object) -> HfxError:
    return HfxError(
        f"{file} is cut short, damaged or not Parquet. Restore it from a copy. ({reason})"
    )


@contextmanager
def damage_explained(file: File) -> Iterator[None]:
    try:
        yield
    except EncryptedError:
        raise HfxError(
            f"{file} is encrypted, wholly or in some columns. Read it with pyarrow and its keys, "
            "and pass the table to `hfx.save`."
        ) from None
    except (DamageError, pa.ArrowException, OSError, UnicodeDecodeError) as error:
        file.refuse_lfs_pointer()
        raise damaged(file, error) from error


# The footer


class Column(NamedTuple):
    """A column as Arrow sees it. A struct has a leaf for each of its fields."""

    type: pa.DataType
    # The places of its leaves among the chunks of a row group.
    numbers: range
    # Empty if its pages cannot be decoded apart.
    leaves: tuple[Leaf, ...]
    may_have_integer_pages: bool
    flat_decoder: FlatDecoder | None


@dataclass(frozen=True)
class Footer:
    """A parsed footer. Files of the same schema share one `columns`."""

    # With its length and the magic bytes.
    data: bytes
    # Where the seal begins, if the file has one.
    seal: int | None

    @classmethod
    def read(cls, read: ReadRange, size: int, digest: str | None = None) -> "Footer":
        end = read(max(0, size - (int(digest.split("-")[0]) if digest else _FIRST_GUESS)), size)
        if digest and digest_of(end) != digest:
            raise DamageError("its footer does not match the checksum in the manifest")
        if end.endswith(b"PARE"):
            raise EncryptedError
        if len(end) < TAIL_BYTES or not end.endswith(MAGIC):
            raise DamageError("it does not end as Parquet does")
        length = int.from_bytes(end[-TAIL_BYTES : -len(MAGIC)], "little") + TAIL_BYTES
        if length > size:
            raise DamageError("its footer is larger than it")
        if (start := max(0, size - length - SEAL_BYTES)) < size - len(end):
            end = read(start, size - len(end)) + end
        data, is_sealed = end[-length:], end.endswith(_SEAL_MARK, 0, -length)
        if is_sealed and not end.endswith(sealed(data[:-TAIL_BYTES])):
            raise DamageError("its footer does not match its checksum")
        footer = cls(data, start if is_sealed else None)
        # A signature follows such a footer. pyarrow would abort the process at an encrypted column.
        is_signed = footer.metadata.serialized_size < length - TAIL_BYTES
        if is_signed and thrift.FILE_ENCRYPTION in thrift.load(data):
            raise EncryptedError
        return footer

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        return pq.read_metadata(pa.BufferReader(MAGIC + self.data))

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
    def chunk_structs(self) -> list[list[Struct]]:
        """The same as they are written."""
        groups = thrift.items(thrift.load(self.data, META_DEPTH), thrift.FILE_GROUPS)
        return [thrift.items(group, thrift.GROUP_CHUNKS) for group in groups]

    @cached_property
    def schema(self) -> Schema:
        """The features in which its rows are stored."""
        return schema_of(self._arrow)

    @property
    def _arrow(self) -> pa.Schema:
        return pq.ParquetFile(pa.BufferReader(b""), metadata=self.metadata).schema_arrow

    @cached_property
    def sizes(self) -> dict[str, int]:
        """For each column, the bytes of its values before compression."""
        return {
            name: sum(chunks[n].raw_size for chunks in self.chunks for n in column.numbers)
            for name, column in self.columns.items()
        }

    @cached_property
    def group_sizes(self) -> list[int]:
        return [self.size_in(group, self.columns) for group in range(len(self.chunks))]

    def size_in(self, group: int, names: Iterable[str]) -> int:
        """About what some columns of a row group take once decoded. A dictionary hides much."""
        columns, chunks = self.columns, self.chunks[group]
        own = (chunks[n] for name in names if name in columns for n in columns[name].numbers)
        return sum(max(chunk.raw_size, 4 * chunk.values) for chunk in own)

    def pages(self, read: ReadRange, group: int, numbers: Sequence[int]) -> dict[int, Pages]:
        """By the number of the leaf. Those without a usable page index are left out."""
        chunks, rows = self.chunks[group], self.starts[group + 1] - self.starts[group]
        if not (places := {n: place for n in numbers if (place := chunks[n].offset_index)}):
            return {}
        start, stop = min(places.values())[0], max(places.values())[1]
        data, is_sealed = read(start, stop), self.seal is not None
        return {
            number: pages
            for number, (a, b) in places.items()
            if (pages := Pages.load(data[a - start : b - start], chunks[number], rows, is_sealed))
        }

    @cached_property
    def _parsed(self) -> tuple[dict[str, Column], list[list[ChunkPlace]]]:
        schema = self._arrow
        try:
            footer = thrift.load(self.data)
            elements = thrift.dump({thrift.FILE_SCHEMA: footer[thrift.FILE_SCHEMA]})
            columns = _columns(elements, tuple(zip(schema.names, schema.types, strict=True)))
            groups = thrift.items(footer, thrift.FILE_GROUPS)
            chunks = [chunk for each in groups for chunk in thrift.items(each, thrift.GROUP_CHUNKS)]
            places = list(map(_place, chunks))
        except (LookupError, TypeError, AttributeError) as error:
            raise DamageError("its footer is invalid") from error
        if len(places) != len(groups) * (width := self.metadata.num_columns):
            raise DamageError("its footer is invalid")
        if self.seal is not None:  # The checksums of an index fill the gap before the next one.
            starts = [chunk[thrift.CHUNK_OFFSET_INDEX][1] for chunk in chunks]
            indexes = zip(starts, [*starts[1:], self.seal], strict=True)
            places = [p._replace(offset_index=i) for p, i in zip(places, indexes, strict=True)]
        return columns, [places[n * width : (n + 1) * width] for n in range(len(groups))]


def _place(chunk: Struct) -> ChunkPlace:
    meta = {number: given for number, (_, given) in chunk[thrift.CHUNK_META][1].items()}
    start = min(meta[thrift.META_DATA_OFFSET], meta.get(thrift.META_DICTIONARY_OFFSET) or 1 << 63)
    index = None
    if thrift.CHUNK_OFFSET_INDEX in chunk and thrift.CHUNK_OFFSET_INDEX + 1 in chunk:
        offset = chunk[thrift.CHUNK_OFFSET_INDEX][1]
        index = offset, offset + chunk[thrift.CHUNK_OFFSET_INDEX + 1][1]
    stop = start + meta[thrift.META_SIZE]
    sizes = meta[thrift.META_RAW_SIZE], meta[thrift.META_VALUES]
    return ChunkPlace(start, stop, *sizes, meta[thrift.META_CODEC], index)


@lru_cache(64)
def _columns(schema: bytes, types: tuple[tuple[str, pa.DataType], ...]) -> dict[str, Column]:
    _root, *below = thrift.items(thrift.load(schema), thrift.FILE_SCHEMA)
    elements = iter(below)
    columns, first = {}, 0
    for name, arrow_type in types:
        paths = list(_paths(elements))
        numbers = range(first, first := first + len(paths))
        leaves = leaves_of(paths, arrow_type)
        is_integers = item_shape_of(arrow_type) is not None
        columns[name] = Column(arrow_type, numbers, leaves, is_integers, FlatDecoder.of(leaves))
    return columns


def _paths(elements: Iterator[Struct]) -> Iterator[list[Struct]]:
    """From the next element to each leaf below it. The schema lists its tree depth first."""
    element = next(elements)
    children = element.get(thrift.ELEMENT_CHILDREN, (0, 0))[1]
    if not children:
        yield [element]
    for _ in range(children):
        yield from ([element, *path] for path in _paths(elements))


# Whole row groups


class _CheckedStream(io.RawIOBase):
    """A file for pyarrow, in which the headers of pages are checked as they are read."""

    def __init__(self, read: ReadRange, size: int, footer: Footer) -> None:
        self._read, self._size, self._footer, self._position = read, size, footer, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start = self._position
        stop = self._position = self._size if size < 0 else min(self._size, start + size)
        if self._footer.seal is None:
            return self._read(start, stop)
        chunks = self._chunks
        data = self._read(start, min(self._size, stop + HEADER_BYTES))
        first = bisect_right(chunks, start, key=lambda pages: pages.chunk.stop)
        after = bisect_right(chunks, stop - 1, key=lambda pages: pages.chunk.start)
        for pages in chunks[first:after]:
            pages.check_headers(data, start, stop)
        return memoryview(data)[: stop - start]

    @cached_property
    def _chunks(self) -> list[Pages]:
        """All indexes come in one request."""
        footer, leaves = self._footer, range(self._footer.metadata.num_columns)
        first = min(chunk.offset_index[0] for chunk in footer.chunks[0] if chunk.offset_index)
        data = self._read(first, footer.seal or first)
        return [
            pages
            for group in range(len(footer.chunks))
            for pages in footer.pages(
                lambda start, stop: data[start - first : stop - first], group, leaves
            ).values()
        ]


class ExactFile(pq.ParquetFile):  # type: ignore[misc]
    """A Parquet file that checks its checksums, and knows how to read INT96 timestamps.

    pyarrow reads those as nanoseconds, and lets a date such as 9999-12-31 wrap around.
    """

    def __init__(self, read: ReadRange, size: int, footer: Footer, unit: str = "ns") -> None:
        super().__init__(
            _CheckedStream(read, size, footer),
            metadata=footer.metadata,
            buffer_size=READ_BUFFER,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=unit,
        )
        self._source = read, size, footer

    @property
    def exact_schema(self) -> pa.Schema:
        """With INT96 timestamps as microseconds, which hold every date, unless they are finer."""
        schema, names = self.schema_arrow, {name for _, name in self._int96_leaves}
        if not names:
            return schema
        coarse = ExactFile(*self._source, "us")
        if not any(key.startswith(b"org.apache.spark") for key in schema.metadata or ()):
            names = {name for name in names if not self._has_nanoseconds(name, coarse)}
        pairs = zip(schema, coarse.schema_arrow, strict=True)
        return pa.schema([b if a.name in names else a for a, b in pairs], schema.metadata)

    def _has_nanoseconds(self, column: str, coarse: "ExactFile") -> bool:
        leaves = [leaf for leaf, name in self._int96_leaves if name == column]
        for index in range(self.num_row_groups):
            fine = self.reader.read_row_group(index, leaves, use_threads=False)
            rounded = coarse.reader.read_row_group(index, leaves, use_threads=False)
            if not rounded.cast(fine.schema, safe=False).equals(fine):  # Both wrap around alike.
                return True
        return False

    def for_group(self, index: int, columns: Sequence[str] | None) -> "ExactFile":
        """The file in the unit in which these columns of a row group keep their values."""
        leaves = [leaf for leaf, name in self._int96_leaves if columns is None or name in columns]
        if not leaves:
            return self
        in_microseconds = ExactFile(*self._source, "us")
        fine, coarse = (
            file.reader.read_row_group(index, leaves, use_threads=False)
            for file in (self, in_microseconds)
        )
        try:
            coarse.cast(fine.schema)
        except pa.ArrowInvalid:
            if coarse.cast(fine.schema, safe=False).equals(fine):  # Both wrap around alike.
                return in_microseconds
            raise HfxError(
                f"The INT96 timestamps in {listed(fine.column_names)} have both nanoseconds and "
                "dates before 1678 or after 2261. No type of Arrow holds both, so round them first."
            ) from None
        return self

    def read_long_rows(self, index: int) -> pa.Table:
        """A row group, with hfx's pages of integers decoded in less memory than pyarrow takes."""
        columns = []
        for column in self._source[2].columns.values():
            array = self._integers(index, column) if column.may_have_integer_pages else None
            if array is None:
                array = self.reader.read_row_group(index, column.numbers, use_threads=False)[0]
            columns.append(array)
        return pa.table(columns, schema=self.schema_arrow)

    def _integers(self, index: int, column: Column) -> pa.ChunkedArray | None:
        read, _, footer = self._source
        if not (pages := footer.pages(read, index, column.numbers).get(column.numbers[0])):
            return None
        dictionary = read(pages.chunk.start, pages.offsets[0])
        decoder, arrays = IntegerDecoder.of(column.type, pages.chunk.codec, dictionary), []
        for start, stop in pairwise(pages.offsets):
            if not (decoder and (page := decoder.decode(read(start, stop)))):
                return None
            arrays.append(take([(decoder, page, range(page.rows))]))
        return pa.chunked_array(arrays, column.type)

    @cached_property
    def _int96_leaves(self) -> list[tuple[int, str]]:
        """Their numbers, and the names of their columns."""
        return [
            (leaf, path[0])
            for leaf, path in enumerate(self.reader.column_paths)
            if self.schema.column(leaf).physical_type == "INT96"
        ]


@contextmanager
def open_parquet(file: File, digest: str | None = None) -> Iterator[ExactFile]:
    """`digest` is that of the footer, where a manifest has one."""
    with file.open() as stream, damage_explained(file):

        def read(start: int, stop: int) -> bytes:
            stream.seek(start)
            return stream.read(stop - start)

        size = stream.seek(0, io.SEEK_END)
        yield ExactFile(read, size, Footer.read(read, size, digest))


def read_group(
    file: ExactFile, index: int, budget: int, columns: list[str] | None = None
) -> Iterator[pa.Table]:
    """A row group in tables of about `budget` bytes, however large the group is."""
    group = file.metadata.row_group(index)
    if not group.num_rows:
        return
    parquet = file.for_group(index, columns)
    # A dictionary hides how large rows are until some are decoded, so start small and adapt.
    stated = group.total_byte_size / group.num_rows
    rows = max(1, min(_FIRST_BATCH_ROWS, int(budget / max(1, stated))))
    for batch in parquet.iter_batches(rows, row_groups=[index], columns=columns, use_threads=False):
        yield pa.Table.from_batches([batch])
        measured = batch.nbytes / batch.num_rows
        rows = max(1, min(8 * rows, MOST_BATCH_ROWS, int(budget / max(1, stated, measured))))
        parquet.reader.set_batch_size(rows)
