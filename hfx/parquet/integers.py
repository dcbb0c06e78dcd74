"""Dictionary pages for lists of small integers, such as token ids, masks and pixels.

A reader decompresses a whole page for one row, so pages are small. The exception is video with a
still background: no codec looks across pages, so a page holds several frames.

pyarrow hashes and packs such values one by one, which takes many times as long as compressing
them. A narrow range needs no hash, and indices of whole bytes need no packing.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.data.batches import offsets_of
from hfx.data.compare import Vector
from hfx.data.reshape import Integers, storage_of
from hfx.parquet.pages import DICTIONARY_HEADER, INDICES_HEADER, Page, new_page, storage_type
from hfx.parquet.thrift import varint

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

_DEEPEST = 7
_FEWEST_VALUES = 4096
_WIDEST_RANGE = 1 << 20
_MOST_ENTRIES = 1 << 16
_FEWEST_REPEATS = 4
_LONGEST_ROW = 1 << 29  # A row lies in one page, whose size has 31 bits.
_CACHED_VALUES = 1 << 16

_PAGE_BYTES = 64 << 10  # Smaller pages are faster to read at random, and slower to write.
_PAGE_FRAMES = 8
_VIDEO_PAGE_BYTES = 512 << 10
_SMALLEST_FRAME = 4 << 10
# Below this, zstd finds the previous frame by itself.
_DISTANT_FRAME = 64 << 10
_LARGEST_WINDOW_LOG = 23  # The most that the zstd format asks every reader to support.
_PROBES, _STILL_SHARE = 512, 0.25
# Some readers unpack a whole run at once. A multiple of eight, since only the last may be padded.
_LONGEST_RUN = 1 << 19

Shape = tuple[int, ...]
Compress = Callable[[bytes], pa.Buffer]


class Unnested(NamedTuple):
    """Nested lists without their nesting."""

    # The innermost values, by chunk.
    values: list[Vector]
    # For each row, its number of those.
    lengths: Integers
    # The shape that all items of all rows have, if they have one.
    item_shape: Shape | None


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
    first = new_page(DICTIONARY_HEADER, codec.compress(entries), entries.nbytes, len(entries))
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
    pages, compress = _layout(lists, indices, codec)
    edges = np.concatenate([[0], np.cumsum(lists.lengths)])
    spans = pairwise(edges[pages].tolist())
    repetition = _repetition(column, lists, edges, pages)
    for first, (start, stop), packed in zip(pages, spans, repetition, strict=False):
        repeated = runs(packed.data, depth.bit_length())
        pieces = [
            sum(map(len, repeated)).to_bytes(4, "little"),
            *repeated,
            definition(stop - start, depth),
            bytes([width]),
            *runs(indices[start:stop].data.cast("B"), width),
        ]
        raw = b"".join(pieces)
        yield new_page(INDICES_HEADER, compress(raw), len(raw), stop - start, first)


def _repetition(
    column: pa.ChunkedArray, lists: Unnested, edges: Integers, pages: list[int]
) -> Iterable[Vector]:
    """The packed repetition levels of each page."""
    if (shape := lists.item_shape) == ():
        return packed_flat(edges, pages)
    if shape:
        rows = (edges[first : after + 1] - edges[first] for first, after in pairwise(pages))
        return (packed_regular(shape, each) for each in rows)
    depth, _ = nesting(column.type)
    chunks = [_repetition_levels(chunk, depth) for chunk in filter(len, column.chunks)]
    whole = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
    return (packed(whole[start:stop], depth) for start, stop in pairwise(edges[pages]))


# The size of pages


def _layout(lists: Unnested, indices: Vector, codec: pa.Codec) -> tuple[list[int], Compress]:
    """The first row of each page and then the number of rows, and how to compress the pages."""
    sizes, data = lists.lengths * indices.itemsize, indices.view(np.uint8)
    shape, rows = lists.item_shape or (), len(sizes)
    # A row with one or two more axes may be a frame. One with two or more may be a clip.
    if len(shape) in (1, 2) and sizes.min() == sizes.max() and _is_still(data, int(sizes[0])):
        frame = int(sizes[0])
        pages = max(1, rows // max(_PAGE_FRAMES, _VIDEO_PAGE_BYTES // frame))
        return [rows * n // pages for n in range(pages + 1)], _reaching(frame, codec)
    edges, ends = [0], [0, *np.cumsum(sizes).tolist()]
    while (first := edges[-1]) < rows:
        edges.append(max(first + 1, bisect_right(ends, ends[first] + _PAGE_BYTES, first) - 1))
    frame = math.prod(shape) * indices.itemsize
    is_clip = len(shape) >= 2 and _is_still(data, frame)
    return edges, _reaching(frame, codec) if is_clip else codec.compress


def _is_still(data: Vector, frame: int) -> bool:
    """Whether much of each `frame` bytes is as it was in the frame before."""
    if not _SMALLEST_FRAME <= frame < 1 << _LARGEST_WINDOW_LOG or len(data) < 2 * frame:
        return False
    starts = np.random.default_rng(0).integers(0, len(data) - frame - 16, _PROBES)
    probes = starts[:, None] + np.arange(16)
    return bool((data[probes] == data[probes + frame]).all(axis=1).mean() >= _STILL_SHARE)


def _reaching(frame: int, codec: pa.Codec) -> Compress:
    """Compression that looks back as far as the frame before."""
    if frame < _DISTANT_FRAME:
        return lambda raw: codec.compress(raw)
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {
        parameter.compression_level: codec.compression_level,
        parameter.window_log: min(_LARGEST_WINDOW_LOG, frame.bit_length() + 1),
        parameter.enable_long_distance_matching: True,
    }
    return lambda raw: pa.py_buffer(zstd.compress(raw, options=options))


# Levels


def nesting(arrow_type: pa.DataType) -> tuple[int, pa.DataType]:
    """How many lists lie around the innermost values, and the type of those."""
    arrow_type = storage_type(arrow_type)
    if not isinstance(arrow_type, pa.ListType | pa.LargeListType):
        return 0, arrow_type
    depth, item = nesting(arrow_type.value_type)
    return depth + 1, item


def unnested(column: pa.ChunkedArray, depth: int) -> Unnested | None:
    """None if anything in these lists of numbers is null or empty."""
    values, lengths = [], []
    sizes: list[set[int]] = [set() for _ in range(depth)]
    for chunk in filter(len, column.chunks):
        layers, row_edges = _layers(chunk, depth), np.arange(len(chunk) + 1)
        for seen, lists in zip(sizes, islice(layers, depth), strict=True):
            edges = offsets_of(lists)
            counts = np.diff(edges)
            seen |= {int(counts.min()), int(counts.max())}
            if lists.null_count or 0 in seen:
                return None
            row_edges = edges[row_edges] - edges[0]
        if (innermost := next(layers)).null_count:
            return None
        values.append(innermost.to_numpy())
        lengths.append(np.diff(row_edges).astype(np.int64))
    is_regular = all(len(seen) == 1 for seen in sizes[1:])
    shape = tuple(min(seen) for seen in sizes[1:]) if is_regular else None
    return Unnested(values, np.concatenate(lengths), shape)


def packed(levels: Vector, depth: int) -> Vector:
    """Repetition levels in as few bits as they need, padded with zeros to a multiple of eight."""
    if (width := depth.bit_length()) == 1:
        return np.packbits(levels, bitorder="little")
    words = np.concatenate([levels, np.zeros(-len(levels) % 8, np.uint8)]).view("<u8")
    for lane in (8, 16, 32):  # Close the gap within each pair of lanes, until one lane is left.
        low = np.uint64(sum((1 << lane) - 1 << at for at in range(0, 64, 2 * lane)))
        words = words & low | (words & ~low) >> np.uint64(lane - lane // 8 * width)
    return words.astype("<u8", copy=False).view(np.uint8).reshape(-1, 8)[:, :width].ravel()


def packed_regular(item_shape: Shape, edges: Integers) -> Vector:
    """What `packed` gives for rows of equal items. `edges` counts the values before each row."""
    width, values = (len(item_shape) + 1).bit_length(), int(edges[-1])
    period, size = _period(item_shape), -(-values // 8) * width
    levels = np.tile(period, -(-size // len(period)))[:size]
    _flip_firsts(levels, edges[:-1], width)
    if values % 8:
        last = int.from_bytes(levels[-width:].tobytes(), "little") & (1 << values % 8 * width) - 1
        levels[-width:] = list(last.to_bytes(width, "little"))
    return levels


def packed_flat(edges: Integers, pages: list[int]) -> list[Vector]:
    """What `packed` gives for each page of flat lists, all at once. `pages` are rows' edges."""
    starts = edges[pages]
    counts = np.diff(starts)
    places = np.concatenate([[0], np.cumsum(-(-counts // 8))])
    levels = np.full(places[-1], 255, np.uint8)
    _flip_firsts(levels, edges[:-1] + np.repeat(8 * places[:-1] - starts[:-1], np.diff(pages)), 1)
    levels[places[1:] - 1] &= (255 >> -counts % 8).astype(np.uint8)
    return [levels[start:stop] for start, stop in pairwise(places.tolist())]


def regular_edges(item_shape: Shape, levels: bytearray, values: int) -> Integers | None:
    """The reverse of `packed_regular`, or None for other levels. It changes `levels`."""
    size, width = math.prod(item_shape), (len(item_shape) + 1).bit_length()
    array, bits = np.frombuffer(levels, np.uint8), np.arange(0, values, size) * width
    edges = np.append(np.flatnonzero(array[bits >> 3] >> (bits & 7) & 1 == 0) * size, values)
    if values % size or edges[0]:
        return None
    _flip_firsts(array, edges[:-1], width)
    # Now they should repeat. They are a third as large as the pixels, so this makes no copy.
    period, whole = _period(item_shape).tobytes(), values // 8 * width
    rest = int.from_bytes(levels[whole:], "little")
    rest ^= int.from_bytes(period[whole % len(period) :][:width], "little")
    repeats = whole <= len(period) or levels.startswith(array[len(period) : whole].data)
    is_regular = repeats and levels.startswith(period[:whole])
    return edges if is_regular and not rest % (1 << values % 8 * width) else None


def definition(values: int, depth: int) -> bytes:
    """One run, after its size, which says that no list is null or empty, and no value null."""
    run = varint(values << 1) + bytes([2 * depth + 1])
    return len(run).to_bytes(4, "little") + run


def runs(data: memoryview, width: int) -> list[bytes | memoryview]:
    """The bytes of values that have `width` bits each, as bit-packed runs."""
    pieces: list[bytes | memoryview] = []
    for start in range(0, len(data), step := _LONGEST_RUN // 8 * width):
        run = data[start : start + step]
        # A run counts in groups of eight values, and its lowest bit tells it from a repeat.
        pieces += varint(-(-len(run) // width) << 1 | 1), run
    pieces.append(bytes(-len(data) % width))
    return pieces


def _flip_firsts(levels: Vector, firsts: Integers, width: int) -> None:
    """The first item of a row has level 0, where the others have 1."""
    bits = firsts * width
    np.bitwise_xor.at(levels, bits >> 3, (1 << (bits & 7)).astype(np.uint8))


@lru_cache(16)
def _period(item_shape: Shape) -> Vector:
    """The packed levels of the fewest items that fill whole bytes, in the middle of a row."""
    depth = len(item_shape) + 1
    item = np.full(item_shape, depth, np.uint8)
    for level in reversed(range(1, depth)):
        item.reshape(-1, math.prod(item_shape[level - 1 :]))[:, 0] = level
    return packed(np.tile(item.ravel(), 8 // math.gcd(8, item.size)), depth)


def _layers(array: pa.Array, depth: int) -> Iterator[pa.Array]:
    """The array, its items, their items, and so on."""
    for _ in range(depth):
        yield (array := storage_of(array))
        edges = offsets_of(array)
        array = array.values[edges[0] : edges[-1]]
    yield array


def _repetition_levels(array: pa.Array, depth: int) -> Vector:
    """For each innermost value, how many of the lists around it have begun before it."""
    *lists, innermost = _layers(array, depth)
    begun, starts = np.full(len(innermost), depth, np.uint8), None
    for level in reversed(range(depth)):
        edges = offsets_of(lists[level])
        firsts = np.subtract(edges[:-1], edges[0], dtype=np.int64)
        starts = firsts if starts is None else starts[firsts]
        begun[starts] = level
    return begun
