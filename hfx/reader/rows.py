"""Any rows of some shards: find the pages that hold them, fetch those, and decode them."""

import pickle
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, pairwise
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfx.common.errors import HfxError
from hfx.data.batches import Ascending, Rows, by_run, counted_from, in_any_order, take_from_array
from hfx.data.reshape import conform, null_mask
from hfx.parquet.decoders import FlatDecoder, IntegerDecoder, PageRows, take
from hfx.parquet.pages import DamageError, Leaf, PageRun, Pages, contents_of, joined, storage_type
from hfx.parquet.read import (
    MOST_BATCH_ROWS,
    READ_BUFFER,
    Column,
    ExactFile,
    Footer,
    damage_explained,
    damaged,
)
from hfx.reader.shard import METADATA, ROWS, Range, Shard, for_each
from hfx.stores.base import File, FileInfo, Store

# The most that is decoded at once, counting the other rows of the same pages.
_ROUND_BYTES = 12 << 20
_PAGE_GUESS = 128 << 10
# The pages of a remote column chunk up to this size are kept: each holds many rows for its bytes.
_SMALL_CHUNK_BYTES = 64 << 10
# What is decoded at once of a column chunk that has no page index.
_PIECE_BYTES = 4 << 20
# numpy takes short steps under the GIL. While a thread holds this, long runs are left to pyarrow.
_NUMPY = Lock()
_LONG_RUN = 8  # Pages.
_FEW_ROWS = 1024
# Beyond these, pyarrow is quicker than picking values from their pages.
_MOST_PICKED, _MOST_STEPS, _MOST_PICKED_DICTIONARY = 8, 2000, 4 << 10
_LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray

# The columns of a file.
Layout = dict[str, Column]
# Whether to read a column, given its name and its stored type.
ColumnFilter = Callable[[str, pa.DataType], bool]


class GroupRows(NamedTuple):
    """Ascending rows of one row group, counted from its start."""

    shard: Shard
    group: int
    rows: Ascending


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
    # For a chunk of hfx's integer pages. It is kept and used in place of the dictionary.
    decoder: IntegerDecoder | None = None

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
        return has_one and not (self.dictionary or self.decoder)

    @property
    def dictionary_key(self) -> tuple[object, int]:
        return self.wanted.shard.key, self.pages.chunk.start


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

    def take(self, rows: Rows, schema: pa.Schema, keep_pages: bool = False) -> pa.Table:
        """The columns and types of `schema`. Rows may repeat, and come in any order."""

        def read(ascending: Rows) -> list[pa.RecordBatch]:
            if ascending[0] < 0 or ascending[-1] >= len(self):
                raise IndexError(f"There are only {len(self):,} rows.")
            rounds = self._rounds(ascending, schema.names)
            return [b for layout, own in rounds for b in _read(own, layout, schema, keep_pages)]

        return in_any_order(read, rows, schema)

    def integer_pages(
        self, span: range, is_wanted: ColumnFilter
    ) -> dict[str, "list[PageRows] | pa.Array"]:
        """For callers that fill numpy arrays themselves: the decompressed pages of some rows.

        For lists of integers. A column whose pages hfx did not encode comes as Arrow, and one that
        cannot be read by pages is left out.
        """
        footers, wanted = zip(*self.locate(span), strict=True)
        layout = footers[0].columns
        if any(footer.columns is not layout for footer in footers):
            return {}
        columns = {name: each for name, each in layout.items() if is_wanted(name, each.type)}
        found = {}
        for name, (own,) in _fetched(wanted, columns).items():
            column, plain = columns[name], storage_type(columns[name].type)
            pages = _integer_pages(column, own)
            found[name] = pages or conform(_decode(column.leaves[0], own), plain)
        return found

    def locate(self, rows: Ascending) -> Iterator[tuple[Footer, GroupRows]]:
        """Ascending rows, by row group."""
        owners = [(self.shards[n], own) for n, own in by_run(rows, self.starts)]
        footers = for_each(self.shards[0], lambda owner: owner[0].footer(), owners)
        for (shard, own), footer in zip(owners, footers, strict=True):
            for group, inside in by_run(own, footer.starts):
                yield footer, GroupRows(shard, group, inside)

    def _rounds(
        self, rows: Ascending, names: list[str]
    ) -> Iterator[tuple[Layout, list[GroupRows]]]:
        """Rows of files that have the same schema, and few enough to decode at once."""
        layout: Layout = {}
        wanted: list[GroupRows] = []
        size, are_few = 0, len(rows) <= _FEW_ROWS
        for footer, each in self.locate(_listed(rows) if are_few else rows):
            group_rows = footer.starts[each.group + 1] - footer.starts[each.group]
            whole = footer.group_sizes[each.group]
            # For many rows, unread columns count too: a dictionary hides how large the others are.
            if are_few and len(names) < len(footer.columns):
                whole = footer.size_in(each.group, names)
            row_bytes, parts = whole // group_rows, [each.rows]
            if min(whole, _cost(each.rows, row_bytes)) > _ROUND_BYTES:
                whole, step = _ROUND_BYTES, max(1, _ROUND_BYTES * group_rows // whole)
                parts = _by_span(each.rows, step)
            for part in parts:
                if wanted and (footer.columns is not layout or size >= _ROUND_BYTES):
                    yield layout, wanted
                    wanted, size = [], 0
                layout = footer.columns
                wanted.append(GroupRows(each.shard, each.group, _listed(part)))
                size += min(whole, _cost(part, row_bytes))
        yield layout, wanted


def _unpickled(folders: list[Store], packed: bytes) -> ShardRows:
    pairs = zip(folders, pickle.loads(zlib.decompress(packed)), strict=True)
    return ShardRows(
        [Shard(File(folder, name, FileInfo(*info)), *rest) for folder, (name, info, *rest) in pairs]
    )


def _listed(rows: Ascending) -> Sequence[int]:
    """Plain Python is quicker at finding pages, and a range needs no memory."""
    return rows.tolist() if isinstance(rows, np.ndarray) else rows


def _cost(rows: Ascending, row_bytes: int) -> int:
    """About what is decoded for them: each run of neighbours brings the rest of a page."""
    runs = 1 if isinstance(rows, range) else len(rows)
    if isinstance(rows, np.ndarray):
        runs = 1 + int(np.count_nonzero(np.diff(rows) > 1))
    return len(rows) * row_bytes + runs * _PAGE_GUESS


def _by_span(rows: Ascending, step: int) -> list[Ascending]:
    starts = range(rows[0], rows[-1] + step + 1, step)
    edges = dict.fromkeys(bisect_left(rows, start) for start in starts)
    return [rows[start:stop] for start, stop in pairwise(edges)]


def _read(
    wanted: list[GroupRows], layout: Layout, schema: pa.Schema, keep_pages: bool
) -> list[pa.RecordBatch]:
    names, columns = schema.names, []
    fetched = _fetched(wanted, {name: layout[name] for name in names if name in layout}, keep_pages)
    for name, target in zip(names, schema.types, strict=True):
        if name in fetched:
            chunks = [_decode_column(layout[name], fetched.pop(name))]
        elif name in layout:
            chunks = [chunk for each in wanted for chunk in _take_from_pieces(each, name)]
        else:  # A later append may have added it.
            chunks = [pa.repeat(each.shard.constants.get(name), len(each.rows)) for each in wanted]
        try:
            chunks = [_with_integers_kept(conform(chunk, target)) for chunk in chunks]
        except pa.ArrowException as error:
            raise HfxError(
                f"Column {name!r} of {wanted[0].shard.file} does not fit the type "
                f"{target}. Open that file alone, or correct the features. ({error})"
            ) from error
        columns.append(pa.chunked_array(chunks, target) if chunks[1:] else chunks[0])
    batches: list[pa.RecordBatch] = pa.Table.from_arrays(columns, schema=schema).to_batches()
    return batches


def _with_integers_kept(array: pa.Array) -> pa.Array:
    """The fields of a null struct are read as nulls, for which pandas makes all integers floats."""
    if isinstance(array, pa.StructArray):
        children = [_with_integers_kept(array.field(n)) for n in range(array.type.num_fields)]
        if (mask := null_mask(array)) is not None:
            children = [
                pc.if_else(mask, pa.scalar(0, each.type), each)
                if pa.types.is_integer(each.type)
                else each
                for each in children
            ]
        return pa.StructArray.from_arrays(children, fields=list(array.type), mask=mask)
    if isinstance(array, _LISTS) and (items := array.values).type.num_fields:
        own, children = array.buffers()[: array.type.num_buffers], [_with_integers_kept(items)]
        return pa.Array.from_buffers(array.type, len(array), own, -1, array.offset, children)
    return array


# Fetching pages


def _fetched(
    wanted: Sequence[GroupRows], columns: Mapping[str, Column], keep_pages: bool = False
) -> dict[str, list[list[Selection]]]:
    """For each column that can be read by pages, the selections of each of its leaves."""
    numbers = tuple(n for column in columns.values() if column.leaves for n in column.numbers)
    indexes = _indexes(wanted, numbers)
    found = {
        name: [
            [Selection(each, pages[number]) for each, pages in zip(wanted, indexes, strict=True)]
            for number in column.numbers
        ]
        for name, column in columns.items()
        if all(number in pages for pages in indexes for number in column.numbers)
    }
    selections = [each for leaves in found.values() for leaf in leaves for each in leaf]
    for each in selections:
        if each.lacks_dictionary and (kept := METADATA.get(each.dictionary_key)):
            if isinstance(kept, bytes):
                each.dictionary = kept
            else:
                each.decoder = kept
    _fetch(selections, keep_pages)
    return found


def _indexes(wanted: Sequence[GroupRows], numbers: tuple[int, ...]) -> list[dict[int, Pages]]:
    known = [each.shard.known_pages(each.group, numbers) for each in wanted]
    missing = [each for each, pages in zip(wanted, known, strict=True) if pages is None]
    found = for_each(wanted[0].shard, lambda each: each.shard.pages(each.group, numbers), missing)
    read = iter(found)
    return [next(read) if pages is None else pages for pages in known]


def _fetch(selections: Sequence[Selection], keep_pages: bool) -> None:
    """Fill in their bytes."""
    by_shard: dict[Shard, list[Selection]] = {}
    for each in selections:
        by_shard.setdefault(each.wanted.shard, []).append(each)
    if selections:
        fetch = partial(_fetch_from_shard, keep_pages)
        for_each(selections[0].wanted.shard, fetch, by_shard.values())


def _fetch_from_shard(keep_pages: bool, selections: Sequence[Selection]) -> None:
    shard, ranges, owners = selections[0].wanted.shard, [], []
    for each in selections:
        offsets = each.pages.offsets
        own = [(each.pages.chunk.start, offsets[0])] if each.lacks_dictionary else []
        own += [(offsets[first], offsets[after]) for first, after in each.runs]
        ranges += own
        owners += [each.pages] * len(own)
    is_local = shard.is_local
    pieces = shard.read(ranges) if is_local else _read_keeping(shard, ranges, owners, keep_pages)
    try:
        for pages, piece, (start, stop) in zip(owners, pieces, ranges, strict=True):
            pages.check_headers(piece, start, stop)
    except DamageError as error:
        raise damaged(shard.file, error) from error
    fetched = iter(pieces)
    for each in selections:
        if each.lacks_dictionary:
            each.dictionary = next(fetched)
            METADATA.put(each.dictionary_key, each.dictionary, 200 + len(each.dictionary))
        each.data = [next(fetched) for _ in each.runs]


def _read_keeping(
    shard: Shard, ranges: Sequence[Range], owners: Sequence[Pages], keep_all: bool
) -> list[bytes]:
    """Like `shard.read`, but it keeps all pages while there is room, or those of small chunks."""
    runs, kept = [], set()
    for (start, stop), (chunk, offsets, *_) in zip(ranges, owners, strict=True):
        runs.append([(start, stop)])
        if keep_all or offsets[-1] - chunk.start <= _SMALL_CHUNK_BYTES:
            inner = offsets[bisect_right(offsets, start) : bisect_left(offsets, stop)]
            runs[-1] = list(pairwise([start, *inner, stop]))
            kept.update(runs[-1])
    known = {page: ROWS.get((shard.key, page)) for run in runs for page in run}
    if missing := [page for page, data in known.items() if data is None]:
        for page, data in zip(missing, shard.read(missing), strict=True):
            known[page] = data
            if page in kept:
                ROWS.put((shard.key, page), data, 200 + len(data))
    return [b"".join(map(known.__getitem__, run)) for run in runs]


# Decoding pages


def _decode_column(column: Column, leaves: list[list[Selection]]) -> pa.Array:
    if column.flat_decoder and (array := _picked(column.flat_decoder, leaves[0])):
        return array
    if column.may_have_integer_pages:
        first, after = leaves[0][0].runs[0]
        is_alone = _NUMPY.acquire(blocking=False)
        try:
            pages = (is_alone or after - first < _LONG_RUN) and _integer_pages(column, leaves[0])
            if pages and (array := take(pages)):
                return array
        finally:
            if is_alone:
                _NUMPY.release()
    return joined(list(map(_decode, column.leaves, leaves)), column.type)


def _picked(decoder: FlatDecoder, selections: Sequence[Selection]) -> pa.Array | None:
    """None unless the rows are few, and each is alone in its page."""
    values: list[bytes] = []
    for each in selections[: _MOST_PICKED + 1]:
        first_rows, rows = each.pages.first_rows, each.wanted.rows
        if len(selections) + len(rows) > _MOST_PICKED or len(each.runs) < len(rows):
            return None
        if len(each.dictionary) > _MOST_PICKED_DICTIONARY:
            return None
        for row, (page, after), data in zip(rows, each.runs, each.data, strict=True):
            start, count = first_rows[page], first_rows[after] - first_rows[page]
            if decoder.must_step and not each.dictionary and row - start > _MOST_STEPS:
                return None
            value = decoder.value(data, each.dictionary, each.pages.chunk.codec, count, row - start)
            if value is None:
                return None
            values.append(value)
    return decoder.as_array(values)


def _integer_pages(column: Column, selections: Sequence[Selection]) -> list[PageRows] | None:
    """None if any page is not one of hfx's integer pages, or is damaged."""
    found: list[PageRows] = []
    for each in selections:
        (chunk, offsets, first_rows, _), rows, done = each.pages, each.wanted.rows, 0
        decoder = each.decoder or IntegerDecoder.of(column.type, chunk.codec, each.dictionary)
        if decoder is None:
            return None
        for (first, after), data in zip(each.runs, each.data, strict=True):
            view, origin = memoryview(data), offsets[first]
            for number in range(first, after):
                page = decoder.decode(view[offsets[number] - origin : offsets[number + 1] - origin])
                start, stop = first_rows[number], first_rows[number + 1]
                if page is None or page.rows != stop - start:
                    return None
                reached = bisect_left(rows, stop, done)
                found.append((decoder, page, _listed(counted_from(rows[done:reached], start))))
                done = reached
        if not each.decoder:
            METADATA.put(each.dictionary_key, decoder, 1000 + decoder.nbytes)
    return found


def _decode(leaf: Leaf, selections: Sequence[Selection]) -> pa.Array:
    """The wanted rows of fetched selections."""
    if spared := [each for each in selections if each.decoder]:
        for each in spared:
            each.decoder = None
        _fetch(spared, keep_pages=False)
    try:
        return _decode_pages(leaf, selections)
    except (DamageError, pa.ArrowException, OSError):
        for each in selections:  # Find the file to blame.
            with damage_explained(each.wanted.shard.file):
                _decode_pages(leaf, [each])
        raise


def _decode_pages(leaf: Leaf, selections: Sequence[Selection]) -> pa.Array:
    runs: list[PageRun] = []
    shifts, counts, decoded = [], [], 0
    is_open = False  # Whether the last run has no dictionary, so that any pages can follow.
    for each in selections:
        (chunk, offsets, first_rows, _), rows, values, dictionary = each.pages, 0, 0, b""
        for (first, after), data in zip(each.runs, each.data, strict=True):
            shifts.append(decoded + rows - first_rows[first])
            rows += first_rows[after] - first_rows[first]
            for offset in offsets[first:after]:
                count, needs_dictionary = contents_of(data, offset - offsets[first])
                values += count
                dictionary = each.dictionary if needs_dictionary else dictionary
        if values != rows and not leaf.is_repeated:  # Only a sealed file has checksums for these.
            raise DamageError("its pages hold other rows than its page index says")
        counts += each.counts
        decoded += rows
        if is_open and not dictionary and runs[-1].codec == chunk.codec:
            last = runs[-1]
            last.pieces.extend(each.data)
            runs[-1] = PageRun(last.pieces, chunk.codec, last.rows + rows, last.values + values)
        else:
            runs.append(PageRun([dictionary, *each.data], chunk.codec, rows, values))
            is_open = not dictionary
    array = leaf.decode(runs)
    total, first = sum(counts), selections[0].wanted.rows[0] + shifts[0]
    # Two selections of one chunk may both bring the page between them, which leaves a gap.
    has_no_gap = selections[-1].wanted.rows[-1] + shifts[-1] == first + total - 1
    # A slice would keep all that was decoded alive, which is worth it only if that is little more.
    if has_no_gap and 2 * total > decoded:
        return array.slice(first, total)
    wanted = np.fromiter(chain(*(each.wanted.rows for each in selections)), np.int64, total)
    return take_from_array(array, wanted + np.array(shifts).repeat(counts))


# Column chunks without a page index


def _take_from_pieces(wanted: GroupRows, name: str) -> list[pa.Array]:
    """The chunk is decoded in pieces, so that its size does not matter."""
    (shard, group, rows), footer = wanted, wanted.shard.footer()
    size = sum(footer.chunks[group][number].raw_size for number in footer.columns[name].numbers)
    count = footer.starts[group + 1] - footer.starts[group]
    step = max(1, min(MOST_BATCH_ROWS, _PIECE_BYTES * count // max(1, size)))
    taken = []
    with damage_explained(shard.file):
        for number, inside in by_run(rows, range(0, count + step, step)):
            piece = _piece(shard, group, name, number * step, step)
            if len(piece) != min(step, count - number * step):
                raise DamageError("a row group holds other rows than its footer says")
            taken.append(take_from_array(piece, np.asarray(inside)))
    return taken


def _piece(shard: Shard, group: int, name: str, first: int, step: int) -> pa.Array:
    chunk = shard.key, group, name
    if (piece := ROWS.get((chunk, first))) is not None:
        return piece
    # Go on from where the last read stopped. While it is out of the cache, no other thread has it.
    position, pieces = ROWS.pop(chunk) or (0, None)
    if pieces is None or position > first:
        position, pieces = 0, _pieces(shard, group, name, step)
    while position <= first:
        if (piece := next(pieces, None)) is None:
            raise DamageError("a row group holds fewer rows than its footer says")
        ROWS.put((chunk, position), piece, piece.get_total_buffer_size())
        position += step
    starts = shard.footer().starts
    if position < starts[group + 1] - starts[group]:
        ROWS.put(chunk, (position, pieces), READ_BUFFER + _PIECE_BYTES)
    return piece


def _pieces(shard: Shard, group: int, name: str, step: int) -> Iterator[pa.Array]:
    footer = shard.footer()
    column, rows = footer.columns[name], footer.starts[group + 1] - footer.starts[group]
    if column.leaves and rows <= step:  # Opening the file takes time for each of its columns.
        chunks = [footer.chunks[group][number] for number in column.numbers]
        runs = [
            PageRun([shard.read_range(c.start, c.stop)], c.codec, rows, c.values) for c in chunks
        ]
        pairs = zip(column.leaves, runs, strict=True)
        yield joined([leaf.decode([run]) for leaf, run in pairs], column.type)
        return
    file = ExactFile(shard.read_range, shard.file.info.size, footer).for_group(group, [name])
    for batch in file.reader.iter_batches(step, [group], list(column.numbers), use_threads=False):
        yield batch.column(0)
