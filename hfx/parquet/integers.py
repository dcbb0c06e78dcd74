"""Dictionary pages for lists of small integers, such as token ids, masks and pixels.

pyarrow hashes and packs such values one by one, which takes many times as long as compressing
them. A narrow range needs no hash, and indices of whole bytes need no packing.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from hfx.data.arrow.reshape import Integers
from hfx.data.arrow.values import Vector
from hfx.parquet import levels
from hfx.parquet.group import PLAIN, RLE, RLE_DICTIONARY, Page
from hfx.parquet.integer_layout import layout_of
from hfx.parquet.levels import Unnested, nesting, unnested
from hfx.parquet.pages import DATA_PAGE, DICTIONARY_PAGE, crc32
from hfx.parquet.thrift import varint

_DEEPEST = 7
_FEWEST_VALUES = 4096
_WIDEST_RANGE = 1 << 20
_MOST_ENTRIES = 1 << 16
_FEWEST_REPEATS = 4
_LONGEST_ROW = 1 << 29  # A row lies in one page, whose size has 31 bits.
_CACHED_VALUES = 1 << 16

# PageHeaders in Thrift, written by hand because a shard has thousands. They have blanks for both
# sizes, the checksum and the number of values. The encodings of values and levels follow.
_BLANKS = b"\x15%c\x15%%b\x15%%b\x15%%b%c\x15%%b"
_DICTIONARY_HEADER = (_BLANKS + b"\x15%c\0\0") % (2 * DICTIONARY_PAGE, 0x3C, 2 * PLAIN)
_DATA_HEADER = (_BLANKS + b"\x15%c\x15%c\x15%c\0\0") % (
    2 * DATA_PAGE,
    0x1C,
    *(2 * encoding for encoding in (RLE_DICTIONARY, RLE, RLE)),
)


def integer_pages(column: pa.ChunkedArray, codec: pa.Codec) -> list[Page] | None:
    """None for any other column, and for one with nulls or empty lists."""
    depth, item = nesting(column.type)
    if not (0 < depth <= _DEEPEST and pa.types.is_integer(item)) or item == pa.uint64():
        return None
    if not (lists := unnested(column, depth)):
        return None
    is_sized = lists.lengths.sum() >= _FEWEST_VALUES and lists.lengths.max() <= _LONGEST_ROW
    if not (is_sized and (found := _indexed(lists.values))):
        return None
    dictionary, indices = found
    entries = dictionary.astype("<i8" if item == pa.int64() else "<i4")
    first = _page(_DICTIONARY_HEADER, codec.compress(entries), entries.nbytes, len(entries), 0)
    return [first, *_data_pages(column, lists, indices, codec)]


def _indexed(arrays: list[Vector]) -> tuple[Integers, Vector] | None:
    """A dictionary, and each value's place in it. None if the values repeat too little."""
    if arrays[0].dtype == np.uint8:  # Pixels are their own places, which spares a reader a pass.
        return np.arange(256), arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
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
    column: pa.ChunkedArray, lists: Unnested, indices: Vector, codec: pa.Codec
) -> Iterator[Page]:
    """Each holds whole rows, as the page index requires."""
    (depth, _), width = nesting(column.type), 8 * indices.itemsize
    layout = layout_of(lists, indices, codec)
    edges = np.concatenate([[0], np.cumsum(lists.lengths)])
    spans = pairwise(edges[layout.edges].tolist())
    repetition = _repetition(column, lists, edges, layout.edges)
    for first, (start, stop), packed in zip(layout.edges, spans, repetition, strict=False):
        repeated = levels.runs(packed.data, depth.bit_length())
        pieces = [
            sum(map(len, repeated)).to_bytes(4, "little"),
            *repeated,
            levels.definition(stop - start, depth),
            bytes([width]),
            *levels.runs(indices[start:stop].data.cast("B"), width),
        ]
        raw = b"".join(pieces)
        yield _page(_DATA_HEADER, layout.compress(raw), len(raw), stop - start, first)


def _repetition(
    column: pa.ChunkedArray, lists: Unnested, edges: Integers, pages: list[int]
) -> Iterable[Vector]:
    """The packed repetition levels of each page."""
    if (shape := lists.item_shape) == ():
        return levels.packed_flat(edges, pages)
    if shape:
        rows = (edges[first : after + 1] - edges[first] for first, after in pairwise(pages))
        return (levels.packed_regular(shape, each) for each in rows)
    depth, _ = nesting(column.type)
    whole = levels.repetition(column, depth)
    return (levels.packed(whole[start:stop], depth) for start, stop in pairwise(edges[pages]))


def _page(template: bytes, body: pa.Buffer, raw_size: int, values: int, first_row: int) -> Page:
    checksum = (crc32(body) ^ 1 << 31) - (1 << 31)  # Thrift has only signed numbers.
    numbers = raw_size, body.size, checksum, values
    header = template % tuple(varint(number << 1 ^ number >> 63) for number in numbers)
    return Page(header, body, raw_size, values, first_row)
