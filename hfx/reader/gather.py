"""Find the pages that hold some rows, fetch them, and decode them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from hfx.common.threads import map_io
from hfx.parquet.decode import Leaf, PageRun
from hfx.parquet.pages import DamageError, contents_of
from hfx.reader.cache import METADATA
from hfx.reader.shard import Pages, Range, Shard

Item = TypeVar("Item")
Result = TypeVar("Result")


class GroupRows(NamedTuple):
    """Ascending rows of one row group, counted from its start."""

    shard: Shard
    group: int
    rows: list[int]


@dataclass(slots=True)
class Selection:
    """The pages of one column chunk that hold some rows."""

    wanted: GroupRows
    pages: Pages
    # Runs of neighbouring pages, each as its first page and the one after its last.
    runs: list[Range] = field(default_factory=list)
    # For each run, how many of the wanted rows it holds.
    counts: list[int] = field(default_factory=list)
    # Once fetched: the bytes of each run, and of the dictionary page if there is one.
    data: list[bytes] = field(default_factory=list)
    dictionary: bytes = b""
    # Whether the caller has the dictionary already, so that it is not fetched.
    is_decodable: bool = False

    def __post_init__(self) -> None:
        rows, first_rows, done = self.wanted.rows, self.pages.first_rows, 0
        while done < len(rows):
            first = bisect_right(first_rows, rows[done]) - 1
            after, reached = first + 1, bisect_left(rows, first_rows[first + 1], done)
            while reached < len(rows) and rows[reached] < first_rows[after + 1]:
                after += 1
                reached = bisect_left(rows, first_rows[after], reached)
            self.runs.append((first, after))
            self.counts.append(reached - done)
            done = reached

    @property
    def lacks_dictionary(self) -> bool:
        has_one = self.pages.chunk.start < self.pages.offsets[0]
        return has_one and not (self.dictionary or self.is_decodable)

    @property
    def dictionary_key(self) -> tuple[object, int]:
        return self.wanted.shard.key, self.pages.chunk.start


def for_each(
    shard: Shard, request: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Requests to the store of `shard`: all at once, unless it is a local disk."""
    items = list(items)
    return (
        list(map(request, items)) if shard.local_path or len(items) < 2 else map_io(request, items)
    )


def fetch(selections: Sequence[Selection]) -> None:
    """Fill in their bytes. Dictionary pages are kept for later."""
    ranges: dict[Shard, list[Range]] = {}
    for each in selections:
        (chunk, offsets, _), own = each.pages, ranges.setdefault(each.wanted.shard, [])
        if each.lacks_dictionary:
            each.dictionary = METADATA.get(each.dictionary_key) or b""
            if not each.dictionary:
                own.append((chunk.start, offsets[0]))
        own += [(offsets[first], offsets[after]) for first, after in each.runs]
    if all(shard.local_path for shard in ranges):
        pieces = {shard: iter(shard.read(own)) for shard, own in ranges.items()}
    else:
        requests = [(shard, each) for shard, own in ranges.items() for each in own]
        answers = iter(map_io(lambda each: each[0].read_unchecked([each[1]])[0], requests))
        map_io(Shard.require_unchanged, (shard for shard in ranges if shard.may_change))
        pieces = {shard: iter([next(answers) for _ in own]) for shard, own in ranges.items()}
    for each in selections:
        fetched = pieces[each.wanted.shard]
        if each.lacks_dictionary:
            each.dictionary = next(fetched)
            METADATA.put(each.dictionary_key, each.dictionary, 200 + len(each.dictionary))
        each.data = [next(fetched) for _ in each.runs]


def decode(leaf: Leaf, selections: Sequence[Selection]) -> pa.Array:
    """The wanted rows of fetched selections."""
    try:
        return _decode(leaf, selections)
    except (DamageError, pa.ArrowException, OSError):
        for each in selections:  # Find the file to blame.
            with each.wanted.shard.damage_explained():
                _decode(leaf, [each])
        raise


def _decode(leaf: Leaf, selections: Sequence[Selection]) -> pa.Array:
    runs: list[PageRun] = []
    wanted, shifts, counts, decoded = [], [], [], 0
    is_open = False  # Whether the last run has no dictionary, so that any pages can follow.
    for each in selections:
        (chunk, offsets, first_rows), rows, values, dictionary = each.pages, 0, 0, b""
        for (first, after), data in zip(each.runs, each.data, strict=True):
            shifts.append(decoded + rows - first_rows[first])
            rows += first_rows[after] - first_rows[first]
            for offset in offsets[first:after]:
                count, needs_dictionary = contents_of(data, offset - offsets[first])
                values += count
                dictionary = each.dictionary if needs_dictionary else dictionary
        if values != rows and not leaf.is_repeated:  # No checksum covers headers and indexes.
            raise DamageError("its pages hold other rows than its page index says")
        wanted += each.wanted.rows
        counts += each.counts
        decoded += rows
        if is_open and not dictionary and runs[-1].codec == chunk.codec:
            last = runs[-1]
            last.pieces.extend(each.data)
            runs[-1] = PageRun(last.pieces, chunk.codec, last.rows + rows, last.values + values)
        else:
            runs.append(PageRun([dictionary, *each.data], chunk.codec, rows, values))
            is_open = not dictionary
    column = leaf.decode(runs)
    array = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
    places = np.array(wanted) + np.repeat(shifts, counts)
    # A slice would keep all that was decoded alive, which is worth it only if that is little more.
    if places[-1] - places[0] + 1 == len(places) and 2 * len(places) > decoded:
        return array.slice(places[0], len(places))
    return array.take(places)
