"""Any rows of a split, read from its shards."""

import pickle
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data.reshape import Integers, conform
from hfx.parquet.decode import Column, Footer, joined
from hfx.reader.pages import (
    GroupRows,
    IntegerColumn,
    Selection,
    decode,
    fetch,
    for_each,
    take_from_group,
)
from hfx.reader.shard import Pages, Shard
from hfx.stores.base import File, FileInfo, Store

# The most that is decoded at once, counting the other rows of the same pages.
_ROUND_BYTES = 32 << 20
_PAGE_GUESS = 128 << 10


class ShardRows:
    """Shards as one run of rows. A footer is read when its rows are, unless it must count them."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        if uncounted := [shard for shard in shards if shard.stated_rows is None]:
            for_each(shards[0], lambda shard: shard.rows, uncounted)
        self.starts = list(accumulate((shard.rows for shard in shards), initial=0))
        self._packed = b""

    def __len__(self) -> int:
        return self.starts[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Every worker is sent this, and the names of a thousand shards are nearly the same."""
        if not self._packed:
            described = [shard.described() for shard in self.shards]
            self._packed = zlib.compress(pickle.dumps(described))
        return _unpickled, ([shard.file.folder for shard in self.shards], self._packed)

    def take(self, rows: Integers | Sequence[int], schema: pa.Schema) -> pa.Table:
        """The columns and types of `schema`. Rows may repeat, and come in any order."""
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop, rows.step)
        rows = np.asarray(rows, np.int64)
        if not len(rows):
            return pa.Table.from_batches([], schema)
        order = None
        if np.any(rows[1:] <= rows[:-1]):
            rows, order = np.unique(rows, return_inverse=True)
        if rows[0] < 0 or rows[-1] >= len(self):
            raise IndexError(f"There are only {len(self):,} rows.")
        columns: list[list[pa.Array]] = [[] for _ in schema]
        for layout, wanted in self._rounds(rows.tolist()):
            for chunks, read in zip(columns, _read(wanted, layout, schema), strict=True):
                chunks += read
        arrays = map(pa.chunked_array, columns, schema.types)
        if order is not None:
            arrays = (_reordered(column, order) for column in arrays)  # type: ignore[assignment]
        return pa.Table.from_arrays(list(arrays), schema=schema)

    def locate(self, rows: list[int]) -> Iterator[tuple[Footer, GroupRows]]:
        """Ascending rows, by row group."""
        owners = [(self.shards[n], own) for n, own in _split(rows, self.starts)]
        footers = for_each(self.shards[0], lambda owner: owner[0].footer(), owners)
        for (shard, own), footer in zip(owners, footers, strict=True):
            for group, inside in _split(own, footer.starts):
                yield footer, GroupRows(shard, group, inside)

    def _rounds(self, rows: list[int]) -> Iterator[tuple[dict[str, Column], list[GroupRows]]]:
        """Rows of files that have the same schema, and few enough to decode at once."""
        layout: dict[str, Column] = {}
        wanted: list[GroupRows] = []
        size = 0
        for footer, each in self.locate(rows):
            with each.shard.damage_explained():
                columns = footer.columns
            group_rows = footer.starts[each.group + 1] - footer.starts[each.group]
            whole = sum(chunk.raw_size for chunk in footer.chunks[each.group])
            step = max(1, _ROUND_BYTES * group_rows // max(1, whole))
            # An oversized row group is cut by the span of the rows.
            parts = [each.rows] if step >= group_rows else _by_span(each.rows, step)
            for part in parts:
                if wanted and (columns is not layout or size > _ROUND_BYTES):
                    yield layout, wanted
                    wanted, size = [], 0
                layout = columns
                wanted.append(GroupRows(each.shard, each.group, part))
                size += min(whole, len(part) * (whole // group_rows + _PAGE_GUESS))
        yield layout, wanted


def _unpickled(folders: list[Store], packed: bytes) -> ShardRows:
    pairs = zip(folders, pickle.loads(zlib.decompress(packed)), strict=True)
    return ShardRows(
        [Shard(File(folder, name, FileInfo(*info)), *rest) for folder, (name, info, *rest) in pairs]
    )


def _by_span(rows: list[int], step: int) -> list[list[int]]:
    starts = range(rows[0], rows[-1] + step + 1, step)
    edges = dict.fromkeys(bisect_left(rows, start) for start in starts)
    return [rows[start:stop] for start, stop in pairwise(edges)]


def _split(rows: list[int], starts: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """Ascending rows by the run that holds them, and counted from its start."""
    done = 0
    while done < len(rows):
        number = bisect_right(starts, rows[done]) - 1
        start, after = starts[number], bisect_left(rows, starts[number + 1], done)
        yield number, [row - start for row in rows[done:after]] if start else rows[done:after]
        done = after


def _read(
    wanted: list[GroupRows], layout: dict[str, Column], schema: pa.Schema
) -> Iterator[list[pa.Array]]:
    """The chunks of each column of `schema`."""
    present = {name: layout[name] for name in schema.names if name in layout}
    numbers = tuple(n for column in present.values() if column.leaves for n in column.numbers)
    indexes = _indexes(wanted, numbers)
    selections = {
        number: [
            Selection(each, pages[number]) for each, pages in zip(wanted, indexes, strict=True)
        ]
        for column in present.values()
        if all(number in pages for pages in indexes for number in column.numbers)
        for number in column.numbers
    }
    integers = {
        name: IntegerColumn(column, selections[column.numbers[0]])
        for name, column in present.items()
        if column.numbers[0] in selections and column.may_have_integer_pages
    }
    fetch([each for leaf in selections.values() for each in leaf])
    for member in schema:
        if (column := present.get(member.name)) is None:  # A later append may have added it.
            chunks = [
                pa.repeat(each.shard.constants.get(member.name), len(each.rows)) for each in wanted
            ]
        elif member.name in integers:
            chunks = [integers.pop(member.name).decode()]
        elif column.numbers[0] in selections:
            leaves = map(decode, column.leaves, map(selections.pop, column.numbers))
            chunks = [joined(list(leaves), column.type)]
        else:
            chunks = []
            for shard, group, rows in wanted:
                with shard.damage_explained():
                    chunks += take_from_group(shard, group, member.name, rows)
        try:
            yield [conform(chunk, member.type) for chunk in chunks]
        except pa.ArrowException as error:
            raise HfxError(
                f"Column {member.name!r} of {wanted[0].shard.file} does not fit the type "
                f"{member.type}. Open that file alone, or correct the features. ({error})"
            ) from error


def _indexes(wanted: list[GroupRows], numbers: tuple[int, ...]) -> list[dict[int, Pages]]:
    known = [each.shard.known_pages(each.group, numbers) for each in wanted]
    missing = [each for each, pages in zip(wanted, known, strict=True) if pages is None]
    read = iter(
        for_each(wanted[0].shard, lambda each: each.shard.pages(each.group, numbers), missing)
    )
    return [next(read) if pages is None else pages for pages in known]


def _reordered(column: pa.ChunkedArray, order: Integers) -> pa.ChunkedArray:
    try:
        return column.take(order)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Over 2 GB, or a view of strings.
        rows = (column.slice(row, 1).chunks for row in order.tolist())
        return pa.chunked_array([chunk for row in rows for chunk in row], column.type)
