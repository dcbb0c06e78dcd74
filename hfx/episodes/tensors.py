"""Neighbouring rows of integer tensors, such as frames, decoded straight into numpy.

Arrow holds a tensor as lists of lists, whose offsets are larger than the pixels themselves.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.data.compare import Vector
from hfx.data.spec import Spec, is_array
from hfx.parquet.integer_decoder import DecodedPage, IntegerDecoder, PageRows
from hfx.reader.stored import StoredSplit


class _Row(NamedTuple):
    """Where the values of one row lie in a decompressed page."""

    decoder: IntegerDecoder
    page: DecodedPage
    start: int
    stop: int


class Tensor:
    """Rows that are decompressed, and of which only what is asked for is copied."""

    def __init__(self, rows: Sequence[_Row]) -> None:
        self._rows, self._dtype = rows, rows[0].decoder.dtype
        self._item_shape = rows[0].decoder.item_shape
        self._item_size = math.prod(self._item_shape)
        # The first dimension of each row.
        self.lengths = [(row.stop - row.start) // self._item_size for row in rows]

    def items(self, wanted: range) -> Vector:
        """Part of the first row, along its first axis."""
        decoder, page, start, _ = self._rows[0]
        out = np.empty((len(wanted), *self._item_shape), self._dtype)
        start += wanted.start * self._item_size
        decoder.fill(out.reshape(-1), page.between(start, start + out.size) if wanted else ())
        return out

    def stacked(self) -> Vector | list[Vector]:
        """All rows along a new first axis, or as a list if they differ in length."""
        if len(set(self.lengths)) > 1:
            return [Tensor([row]).stacked()[0] for row in self._rows]
        out = np.empty((len(self._rows), self.lengths[0], *self._item_shape), self._dtype)
        room = out.reshape(-1)
        for _, (first, *rest) in groupby(self._rows, lambda row: id(row.page)):
            stop = (rest[-1] if rest else first).stop
            first.decoder.fill(room, first.page.between(first.start, stop))
            room = room[stop - first.start :]
        return out


def take_tensors(rows: StoredSplit, span: range, features: Spec) -> dict[str, "Tensor | pa.Array"]:
    """Those of `features` that are such tensors. Pages that hfx did not encode give Arrow."""
    tensors = {n: each for n, each in features.items() if is_array(each) and "int" in each["dtype"]}

    def is_wanted(name: str, stored: pa.DataType) -> bool:
        return name in tensors and _is_stored_as(stored, tensors[name])

    found = rows.integer_pages(span, is_wanted) if tensors else {}
    return {
        name: Tensor(list(_rows(each))) if isinstance(each, list) else each
        for name, each in found.items()
    }


def _is_stored_as(arrow_type: pa.DataType, spec: Spec) -> bool:
    """Not so in the shards from before an append that widened the column."""
    stored = list(getattr(arrow_type, "shape", ())), getattr(arrow_type, "value_type", None)
    return stored == (list(spec["shape"]), spec["dtype"])


def _rows(pages: Sequence[PageRows]) -> Iterator[_Row]:
    for decoder, page, rows in pages:
        edges = page.edges[rows[0] : rows[-1] + 2].tolist()
        yield from (_Row(decoder, page, *pair) for pair in pairwise(edges))
