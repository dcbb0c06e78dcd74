"""Find the pages that hold some rows, fetch them, and decode them."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.threads import map_io
from hfx.parquet.decode import Column, Leaf, PageRun
from hfx.parquet.integer_decoder import DecodedPage, IntegerDecoder, take
from hfx.parquet.pages import DamageError, contents_of
from hfx.parquet.read import exact_unit, is_leaf
from hfx.reader.shard import GROUPS, METADATA, Pages, Range, Shard

_PIECE_BYTES = 4 << 20
_MOST_PIECE_ROWS = 1 << 14  # A dictionary hides how large rows are.
_READ_BUFFER = 4 << 20


def take_from_group(shard: Shard, group: int, name: str, rows: Sequence[int]) -> list[pa.Array]:
    """`rows` ascend. The chunk is decoded in pieces, so that its size does not matter."""
    footer = shard.footer()
    size = sum(footer.chunks[group][number].raw_size for number in footer.columns[name].numbers)
    count = footer.starts[group + 1] - footer.starts[group]
    step = max(1, min(_MOST_PIECE_ROWS, _PIECE_BYTES * count // max(1, size)))
    taken, done = [], 0
    while done < len(rows):
        first = rows[done] // step * step
        after = bisect_left(rows, first + step, done)
        piece = _piece(shard, group, name, first, step)
        if len(piece) != min(step, count - first):
            raise DamageError("a row group holds other rows than its footer says")
        taken.append(piece.take([row - first for row in rows[done:after]]))
        done = after
    return taken


def _piece(shard: Shard, group: int, name: str, first: int, step: int) -> pa.Array:
    chunk = shard.key, group, name
    if (piece := GROUPS.get((chunk, first))) is not None:
        return piece
    # Go on from where the last read stopped. While it is out of the cache, no other thread has it.
    position, pieces = GROUPS.pop(chunk) or (0, None)
    if pieces is None or position > first:
        position, pieces = 0, _pieces(shard, group, name, step)
    while position <= first:
        if (piece := next(pieces, None)) is None:
            raise DamageError("a row group holds fewer rows than its footer says")
        GROUPS.put((chunk, position), piece, piece.get_total_buffer_size())
        position += step
    starts = shard.footer().starts
    if position < starts[group + 1] - starts[group]:
        GROUPS.put(chunk, (position, pieces), _READ_BUFFER + _PIECE_BYTES)
    return piece


def _pieces(shard: Shard, group: int, name: str, step: int) -> Iterator[pa.Array]:
    footer, reader, stream = shard.footer(), pq.ParquetReader(), _Stream(shard)
    leaves = list(footer.columns[name].numbers)
    times = [leaf for leaf in leaves if is_leaf(footer.metadata, leaf)]
    reader.open(
        stream,
        metadata=footer.metadata,
        buffer_size=_READ_BUFFER,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=exact_unit(stream, footer.metadata, group, times),
    )
    for batch in reader.iter_batches(step, [group], leaves, use_threads=False):
        yield batch.column(0)


class _Stream(io.RawIOBase):
    """A shard as a file that holds nothing open."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._position = shard, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.file.info.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._shard.file.info.size
        self._position = end if size < 0 else min(end, start + size)
        return self._shard.read([(start, self._position)])[0]


_LONG_RUN = 8  # Pages.
_NUMPY = Lock()

_PageRows = tuple[IntegerDecoder, DecodedPage, list[int]]


class IntegerColumn:
    """Made before its selections are fetched: a decoder that is kept spares them the dictionary."""

    def __init__(self, column: Column, selections: Sequence["Selection"]) -> None:
        self._column, self._selections = column, selections
        self._decoders = [METADATA.get((each.dictionary_key, "decoder")) for each in selections]
        for each, decoder in zip(selections, self._decoders, strict=True):
            each.is_decodable = bool(decoder)

    def decode(self) -> pa.Array:
        """numpy takes short steps under the GIL, so beside it, long runs are left to pyarrow."""
        if _NUMPY.acquire(blocking=False):
            try:
                return self._decode_quickly()
            finally:
                _NUMPY.release()
        first, after = self._selections[0].runs[0]
        return self._decode_slowly() if after - first >= _LONG_RUN else self._decode_quickly()

    def _decode_quickly(self) -> pa.Array:
        """Other pages, and damaged ones, are left to pyarrow."""
        wanted: list[_PageRows] = []
        for each, known in zip(self._selections, self._decoders, strict=True):
            decoder = self._decoder(each) if known is None else known
            if not (decoder and (pages := _pages(decoder, each))):
                return self._decode_slowly()
            wanted += pages
        return take(wanted) or self._decode_slowly()

    def _decoder(self, selection: "Selection") -> IntegerDecoder | None:
        codec, key = selection.pages.chunk.codec, selection.dictionary_key
        decoder = IntegerDecoder.of(self._column.type, codec, selection.dictionary)
        METADATA.put((key, "decoder"), decoder or False, 1000 + (decoder.nbytes if decoder else 0))
        if decoder:
            METADATA.pop(key)
        return decoder

    def _decode_slowly(self) -> pa.Array:
        spared = [each for each in self._selections if each.is_decodable]
        for each in spared:
            each.is_decodable = False
        fetch(spared)
        return decode(self._column.leaves[0], self._selections)


def _pages(decoder: IntegerDecoder, selection: "Selection") -> list[_PageRows] | None:
    wanted = []
    (_, offsets, first_rows), rows, done = selection.pages, selection.wanted.rows, 0
    for (first, after), data in zip(selection.runs, selection.data, strict=True):
        view, origin = memoryview(data), offsets[first]
        for number in range(first, after):
            page = decoder.decode(view[offsets[number] - origin : offsets[number + 1] - origin])
            start, stop = first_rows[number], first_rows[number + 1]
            if page is None or page.rows != stop - start:
                return None
            reached = bisect_left(rows, stop, done)
            wanted.append((decoder, page, [row - start for row in rows[done:reached]]))
            done = reached
    return wanted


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
