"""Parquet's levels, which say where lists begin, for lists without nulls or empty lists."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.data.arrow.reshape import Integers, storage_of
from hfx.data.arrow.sizes import offsets_of
from hfx.data.arrow.values import Vector
from hfx.parquet.thrift import varint

# Some readers unpack a whole run at once. A multiple of eight, since only the last may be padded.
_LONGEST_RUN = 1 << 19

Shape = tuple[int, ...]


class Unnested(NamedTuple):
    """Nested lists without their nesting."""

    # The innermost values, by chunk.
    values: list[Vector]
    # For each row, its number of those.
    lengths: Integers
    # The shape that all items of all rows have, if they have one.
    item_shape: Shape | None


def nesting(arrow_type: pa.DataType) -> tuple[int, pa.DataType]:
    """How many lists lie around the innermost values, and the type of those."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return nesting(arrow_type.storage_type)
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


def repetition(column: pa.ChunkedArray, depth: int) -> Vector:
    """For each innermost value, how many of the lists around it have begun before it."""
    chunks = [_repetition(chunk, depth) for chunk in filter(len, column.chunks)]
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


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


def _repetition(array: pa.Array, depth: int) -> Vector:
    *lists, innermost = _layers(array, depth)
    begun, starts = np.full(len(innermost), depth, np.uint8), None
    for level in reversed(range(depth)):
        edges = offsets_of(lists[level])
        firsts = np.subtract(edges[:-1], edges[0], dtype=np.int64)
        starts = firsts if starts is None else starts[firsts]
        begun[starts] = level
    return begun
