"""Parquet's levels, which say where lists begin, for lists without nulls or empty lists."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.arrow.reshape import Integers, storage_of
from hfx.arrow.sizes import offsets_of
from hfx.arrow.values import Vector
from hfx.parquet import thrift

# Some readers unpack a whole run at once. A multiple of eight, since only the last may be padded.
_LONGEST_RUN = 1 << 19


class Unnested(NamedTuple):
    depth: int
    # The innermost items, by chunk.
    items: list[Vector]
    # For each item, how many of the lists around it have begun before it.
    repetition: Vector
    # For each row, its number of items.
    lengths: Integers

    def levels(self, start: int, stop: int) -> list[bytes]:
        """What a data page of these items begins with."""
        present = 2 * self.depth + 1  # Each list is neither null nor empty, and the item not null.
        repetition = b"".join(packed_runs(self.repetition[start:stop], self.depth.bit_length()))
        definition = thrift.varint((stop - start) << 1) + bytes([present])
        return [len(each).to_bytes(4, "little") + each for each in (repetition, definition)]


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
    items, repetition, lengths = [], [], []
    for array in filter(len, column.chunks):
        offsets = []
        for _ in range(depth):
            array = storage_of(array)
            edges = offsets_of(array)
            if array.null_count or np.any(edges[1:] == edges[:-1]):
                return None
            offsets.append(np.subtract(edges, edges[0], dtype=np.int64))
            array = array.values[edges[0] : edges[-1]]
        if array.null_count:
            return None
        levels, starts = np.full(len(array), depth, np.uint8), offsets.pop()
        levels[starts[:-1]] = len(offsets)
        while offsets:
            starts = starts[offsets.pop()]
            levels[starts[:-1]] = len(offsets)
        items.append(array.to_numpy())
        repetition.append(levels)
        lengths.append(np.diff(starts))
    return Unnested(depth, items, np.concatenate(repetition), np.concatenate(lengths))


def packed_runs(values: Vector, width: int) -> list[bytes | memoryview]:
    """Unsigned values of `width` bits: either fewer than eight, or all that their type has."""
    runs: list[bytes | memoryview] = []
    for start in range(0, len(values), _LONGEST_RUN):
        run = values[start : start + _LONGEST_RUN]
        if len(run) % 8:
            run = np.concatenate([run, np.zeros(-len(run) % 8, run.dtype)])
        # A run counts in groups of eight values, and its lowest bit tells it from a repeat.
        runs += thrift.varint(len(run) // 8 << 1 | 1), _packed(run, width).data
    return runs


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
