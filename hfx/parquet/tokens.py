"""Dictionary pages for lists of small integers, such as token ids, masks and tags.

pyarrow hashes and packs such values one by one, which takes many times as long as compressing
them. A narrow range needs no hash, and indices of whole bytes need no packing.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from hfx.arrow.reshape import Integers, list_lengths
from hfx.arrow.sizes import spans
from hfx.arrow.values import Vector
from hfx.parquet import thrift
from hfx.parquet.group import PLAIN, RLE, RLE_DICTIONARY, Page
from hfx.parquet.thrift import I32, STRUCT

_FEWEST_VALUES = 4096
_WIDEST_RANGE = 1 << 20
_MOST_ENTRIES = 1 << 16
_LONGEST_ROW = 1 << 24
_FEWEST_REPEATS = 4
_PAGE_VALUES = 1 << 19
_CACHED_VALUES = 1 << 16

# From parquet.thrift: each kind of page, with the field of its header that describes it.
_DATA_PAGE, _DICTIONARY_PAGE = (0, 5), (2, 7)
# The definition level of an item that is not null, in a list that is neither null nor empty.
_PRESENT = 3


def token_pages(column: pa.ChunkedArray, codec: pa.Codec) -> list[Page] | None:
    """None for any other column, and for one with nulls or empty lists."""
    if not _is_integer_list(column.type) or column.null_count:
        return None
    items = pa.chunked_array([chunk.flatten() for chunk in column.chunks], column.type.value_type)
    if len(items) < _FEWEST_VALUES or items.null_count:
        return None
    lengths = list_lengths(column)
    if not 0 < lengths.min() <= lengths.max() <= _LONGEST_ROW or not (found := _indexed(items)):
        return None
    dictionary, indices = found
    entries = dictionary.astype("<i8" if items.type == pa.int64() else "<i4")
    first = _page(_DICTIONARY_PAGE, (len(entries), PLAIN), entries.tobytes(), 0, codec)
    return [first, *_data_pages(indices, lengths, codec)]


def _is_integer_list(arrow_type: pa.DataType) -> bool:
    if not isinstance(arrow_type, pa.ListType | pa.LargeListType):
        return False
    item = arrow_type.value_type
    return bool(pa.types.is_integer(item) and item != pa.uint64())


def _indexed(items: pa.ChunkedArray) -> tuple[Integers, Vector] | None:
    """A dictionary, and each value's place in it. None if the values repeat too little."""
    arrays = [chunk.to_numpy() for chunk in items.chunks if len(chunk)]
    low, high = min(int(each.min()) for each in arrays), max(int(each.max()) for each in arrays)
    most = min(_MOST_ENTRIES, len(items) // _FEWEST_REPEATS)
    if high - low < most:  # The whole range will do. Wrapping around keeps the differences.
        indices = np.concatenate(arrays, dtype=_index_type(high - low + 1), casting="unsafe")
        indices -= np.array(low).astype(indices.dtype)
        return low + np.arange(high - low + 1, dtype=np.int64), indices
    if high - low >= _WIDEST_RANGE:
        return None
    is_used = np.zeros(high - low + 1, bool)
    for block in _above(low, arrays):
        is_used[block] = True
    if len(used := np.flatnonzero(is_used)) > most:
        return None
    places = (np.cumsum(is_used) - 1).astype(_index_type(len(used)))
    return low + used, np.concatenate([places.take(block) for block in _above(low, arrays)])


def _index_type(entries: int) -> str:
    return "u1" if entries <= 256 else "<u2"


def _above(low: int, arrays: list[Vector]) -> Iterator[Integers]:
    for values in arrays:
        for start in range(0, len(values), _CACHED_VALUES):
            yield np.subtract(values[start : start + _CACHED_VALUES], low, dtype=np.int64)


def _data_pages(indices: Vector, lengths: Integers, codec: pa.Codec) -> Iterator[Page]:
    """Each holds whole rows: which values continue a row, that all are present, and the indices."""
    starts = np.concatenate([[0], np.cumsum(lengths)])
    for first, stop in spans(lengths, _PAGE_VALUES):
        count = int(starts[stop] - starts[first])
        continues = np.ones(count, bool)
        continues[starts[first:stop] - starts[first]] = False
        # Packed runs come in groups of eight values, and the lowest bit tells them from repeats.
        packed, repeated = thrift.varint(-(-count // 8) << 1 | 1), thrift.varint(count << 1)
        body: list[bytes | memoryview] = [
            _with_length(packed + np.packbits(continues, bitorder="little").tobytes()),
            _with_length(repeated + bytes([_PRESENT])),
            bytes([8 * indices.itemsize]) + packed,
            indices[starts[first] : starts[stop]].data,
            bytes(-count % 8 * indices.itemsize),
        ]
        yield _page(_DATA_PAGE, (count, RLE_DICTIONARY, RLE, RLE), b"".join(body), first, codec)


def _with_length(levels: bytes) -> bytes:
    return len(levels).to_bytes(4, "little") + levels


def _page(
    kind: tuple[int, int], described: tuple[int, ...], raw: bytes, first_row: int, codec: pa.Codec
) -> Page:
    """`described` is the number of values, then their encoding and those of their levels."""
    body = codec.compress(raw)
    page_type, field = kind
    header = _numbered(page_type, len(raw), body.size) | {field: (STRUCT, _numbered(*described))}
    return Page(thrift.dump(header), body, len(raw), described[0], first_row)


def _numbered(*values: int) -> thrift.Struct:
    return {field: (I32, value) for field, value in enumerate(values, start=1)}
