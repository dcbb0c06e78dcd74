"""Parquet's levels, which say where lists begin, for lists without nulls or empty lists."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.data.arrow.reshape import Integers, storage_of
from hfx.data.arrow.sizes import offsets_of
from hfx.data.arrow.values import Vector
from hfx.parquet import thrift

# Some readers unpack a whole run at once. A multiple of eight, since only the last may be padded.
_LONGEST_RUN = 1 << 19


class Unnested(NamedTuple):
    """Nested lists without their nesting."""

    # The innermost items, by chunk.
    items: list[Vector]
    # For each row, its number of items.
    lengths: Integers


def nesting(arrow_type: pa.DataType) -> tuple[int, pa.DataType]:
    """How many lists lie around the innermost items, and the type of those."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return nesting(arrow_type.storage_type)
    if not isinstance(arrow_type, pa.ListType | pa.LargeListType):
        return 0, arrow_type
    depth, item = nesting(arrow_type.value_type)
    return depth + 1, item


def unnested(column: pa.ChunkedArray, depth: int) -> Unnested | None:
    """None if anything in these lists of numbers is null or empty."""
    items, lengths = [], []
    for chunk in filter(len, column.chunks):
        layers, row_edges = _layers(chunk, depth), np.arange(len(chunk) + 1)
        for lists in islice(layers, depth):
            edges = offsets_of(lists)
            if lists.null_count or np.any(edges[1:] == edges[:-1]):
                return None
            row_edges = edges[row_edges] - edges[0]
        if (innermost := next(layers)).null_count:
            return None
        items.append(innermost.to_numpy())
        lengths.append(np.diff(row_edges).astype(np.int64))
    return Unnested(items, np.concatenate(lengths))


def levels(rows: pa.ChunkedArray, depth: int) -> list[bytes]:
    """What a data page begins with, for rows that `unnested` accepts."""
    repeated = np.concatenate([_repetition(chunk, depth) for chunk in filter(len, rows.chunks)])
    present = 2 * depth + 1  # Each list is neither null nor empty, and the item not null.
    repetition = b"".join(packed_runs(repeated, depth.bit_length()))
    definition = thrift.varint(len(repeated) << 1) + bytes([present])
    return [len(each).to_bytes(4, "little") + each for each in (repetition, definition)]


def packed_runs(values: Vector, width: int) -> Iterator[bytes | memoryview]:
    """Unsigned values of `width` bits: either fewer than eight, or all that their type has."""
    whole = len(values) // 8 * 8
    runs = [values[at : min(at + _LONGEST_RUN, whole)] for at in range(0, whole, _LONGEST_RUN)]
    if len(rest := values[whole:]):
        runs.append(np.concatenate([rest, np.zeros(8 - len(rest), rest.dtype)]))
    for run in runs:
        # A run counts in groups of eight values, and its lowest bit tells it from a repeat.
        yield thrift.varint(len(run) // 8 << 1 | 1)
        yield _packed(run, width).data


def _layers(array: pa.Array, depth: int) -> Iterator[pa.Array]:
    """The array, its items, their items, and so on."""
    for _ in range(depth):
        yield (array := storage_of(array))
        edges = offsets_of(array)
        array = array.values[edges[0] : edges[-1]]
    yield array


def _repetition(array: pa.Array, depth: int) -> Vector:
    """For each innermost item, how many of the lists around it have begun before it."""
    *lists, innermost = _layers(array, depth)
    begun, starts = np.full(len(innermost), depth, np.uint8), None
    for level in reversed(range(depth)):
        edges = offsets_of(lists[level])
        firsts = np.subtract(edges[:-1], edges[0], dtype=np.int64)
        starts = firsts if starts is None else starts[firsts]
        begun[starts] = level
    return begun


def _packed(values: Vector, width: int) -> Vector:
    if width >= 8:
        return values
    if width == 1:
        return np.packbits(values, bitorder="little")
    words = values.view("<u8")
    for lane in (8, 16, 32):  # Close the gap within each pair of lanes, until one lane is left.
        low = np.uint64(sum((1 << lane) - 1 << at for at in range(0, 64, 2 * lane)))
        words = words & low | (words & ~low) >> np.uint64(lane - lane // 8 * width)
    return words.astype("<u8", copy=False).view(np.uint8).reshape(-1, 8)[:, :width].ravel()
