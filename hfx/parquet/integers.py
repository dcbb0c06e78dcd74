"""Dictionary pages for lists of small integers, such as token ids, masks and pixels.

pyarrow hashes and packs such values one by one, which takes many times as long as compressing
them. A narrow range needs no hash, and indices of whole bytes need no packing.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from hfx.data.arrow.reshape import Integers
from hfx.data.arrow.sizes import spans
from hfx.data.arrow.values import Vector
from hfx.parquet import thrift
from hfx.parquet.group import PLAIN, RLE, RLE_DICTIONARY, Page
from hfx.parquet.levels import levels, nesting, packed_runs, unnested
from hfx.parquet.thrift import I32, STRUCT

_DEEPEST = 7
_FEWEST_VALUES = 4096
_WIDEST_RANGE = 1 << 20
_MOST_ENTRIES = 1 << 16
_FEWEST_REPEATS = 4
_PAGE_VALUES = 1 << 19
_LONGEST_ROW = 1 << 28  # A row lies in one page, whose size has 31 bits.
_CACHED_VALUES = 1 << 16

# From parquet.thrift: each kind of page, with the field of its header that describes it.
_DATA_PAGE, _DICTIONARY_PAGE = (0, 5), (2, 7)


def integer_pages(column: pa.ChunkedArray, codec: pa.Codec) -> list[Page] | None:
    """None for any other column, and for one with nulls or empty lists."""
    depth, item = nesting(column.type)
    if not (0 < depth <= _DEEPEST and pa.types.is_integer(item)) or item == pa.uint64():
        return None
    if not (lists := unnested(column, depth)):
        return None
    is_sized = lists.lengths.sum() >= _FEWEST_VALUES and lists.lengths.max() <= _LONGEST_ROW
    if not (is_sized and (found := _indexed(lists.items))):
        return None
    dictionary, indices = found
    entries = dictionary.astype("<i8" if item == pa.int64() else "<i4")
    first = _page(_DICTIONARY_PAGE, (len(entries), PLAIN), entries.tobytes(), 0, codec)
    return [first, *_data_pages(column, lists.lengths, indices, codec)]


def _indexed(arrays: list[Vector]) -> tuple[Integers, Vector] | None:
    """A dictionary, and each value's place in it. None if the values repeat too little."""
    low, high = min(int(each.min()) for each in arrays), max(int(each.max()) for each in arrays)
    most = min(_MOST_ENTRIES, sum(map(len, arrays)) // _FEWEST_REPEATS)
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


def _data_pages(
    column: pa.ChunkedArray, lengths: Integers, indices: Vector, codec: pa.Codec
) -> Iterator[Page]:
    """Each holds whole rows, as the page index requires."""
    (depth, _), width = nesting(column.type), 8 * indices.itemsize
    starts = np.concatenate([[0], np.cumsum(lengths)])
    for first, after in spans(lengths, _PAGE_VALUES):
        start, stop = int(starts[first]), int(starts[after])
        runs = packed_runs(indices[start:stop], width)
        body = b"".join([*levels(column[first:after], depth), bytes([width]), *runs])
        yield _page(_DATA_PAGE, (stop - start, RLE_DICTIONARY, RLE, RLE), body, first, codec)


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
