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
from hfx.data.reshape import conform
from hfx.data.spec import Spec, is_array
from hfx.parquet.decode import Column
from hfx.parquet.integer_decoder import DecodedPage, IntegerDecoder
from hfx.reader.pages import Selection, decode, fetch, for_each
from hfx.reader.rows import ShardRows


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


def take_tensors(rows: ShardRows, span: range, features: Spec) -> dict[str, "Tensor | pa.Array"]:
    """Those of `features` that are such tensors. Pages that hfx did not encode give Arrow."""
    tensors = {n: each for n, each in features.items() if is_array(each) and "int" in each["dtype"]}
    located = list(rows.locate(list(span))) if tensors else []
    layouts = []
    for footer, wanted in located:
        with wanted.shard.damage_explained():
            layouts.append(footer.columns)
    columns = {
        name: column
        for name, spec in tensors.items()
        if (column := layouts[0].get(name)) and column.leaves and _is_stored_as(column.type, spec)
        if all(layout is layouts[0] for layout in layouts)
    }
    if not columns:
        return {}
    groups = [wanted for _, wanted in located]
    numbers = tuple(column.numbers[0] for column in columns.values())
    indexes = for_each(groups[0].shard, lambda each: each.shard.pages(each.group, numbers), groups)
    selections = {
        name: [Selection(each, pages[number]) for each, pages in zip(groups, indexes, strict=True)]
        for name, number in zip(columns, numbers, strict=True)
        if all(number in pages for pages in indexes)
    }
    fetch([each for own in selections.values() for each in own])
    return {name: _decoded(columns[name], own) for name, own in selections.items()}


def _is_stored_as(arrow_type: pa.DataType, spec: Spec) -> bool:
    """Not so in the shards from before an append that widened the column."""
    stored = list(getattr(arrow_type, "shape", ())), getattr(arrow_type, "value_type", None)
    return stored == (list(spec["shape"]), spec["dtype"])


def _decoded(column: Column, selections: Sequence[Selection]) -> "Tensor | pa.Array":
    found = []
    for row in (row for each in selections for row in _rows(column.type, each)):
        if row is None:
            return conform(decode(column.leaves[0], selections), column.type.storage_type)
        found.append(row)
    return Tensor(found)


def _rows(arrow_type: pa.DataType, selection: Selection) -> Iterator[_Row | None]:
    chunk, offsets, first_rows = selection.pages
    decoder = IntegerDecoder.of(arrow_type, chunk.codec, selection.dictionary)
    ((first, after),), (data,), wanted = selection.runs, selection.data, selection.wanted.rows
    for number in range(first, after):
        start, stop = (offsets[each] - offsets[first] for each in (number, number + 1))
        page = decoder and decoder.decode(memoryview(data)[start:stop])
        if not (decoder and page and page.rows == first_rows[number + 1] - first_rows[number]):
            yield None
            return
        low, high = max(0, wanted[0] - first_rows[number]), wanted[-1] + 1 - first_rows[number]
        edges = page.edges[low : high + 1].tolist()
        yield from (_Row(decoder, page, *pair) for pair in pairwise(edges))
