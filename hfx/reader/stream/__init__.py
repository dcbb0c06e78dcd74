"""A shuffled stream, whose blocks are fetched ahead, shared out by lanes, and taken up anywhere."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint
from hfx.data.reshape import Integers, conform_table
from hfx.reader.stored import StoredSplit
from hfx.reader.stream.order import Block, Epoch, Mix, Window
from hfx.reader.table import LazyTable

# Each reads a group of blocks, with many requests in flight.
_LOCAL_THREADS, _REMOTE_THREADS, _BLOCKS_AT_ONCE = 2, 3, 4
# The blocks that are fetched before they are needed. At first they are few, for one who only peeks.
_MOST_AHEAD = 48
_MOST_WINDOWS_AHEAD = 64
_PARTS = 4

_BLOCK_BYTES = 1_000_000
# The sources of a mix share the memory of a lane. A smaller block would be less than a page.
_SMALLEST_SHARE = 1 / 32
# A source of up to this size is kept in memory if it repeats.
_SMALL_SOURCE_BYTES = 16_000_000
_BATCH_BYTES, _BATCH_ROWS = 4_000_000, 4096
# One who only peeks at a row, as trainers do, need not wait for a block of every lane.
_FIRST_BATCH_ROWS = 32


@dataclass(frozen=True, eq=False)
class Member:
    """The rows of one open dataset, in the order in which they are stored."""

    table: Any
    # Ascending, if it has only some rows of its table.
    chosen: Integers | None

    def __len__(self) -> int:
        return len(self.table if self.chosen is None else self.chosen)

    @property
    def nbytes(self) -> float:
        """With the columns that it leaves out, so that those do not change the order."""
        whole = self.table.splits if isinstance(self.table, LazyTable) else [self.table]
        return float(len(self) * sum(t.nbytes for t in whole) / max(1, sum(map(len, whole))))

    def read(self, rows: Integers) -> pa.Table:
        rows = rows if self.chosen is None else self.chosen[rows]
        if isinstance(self.table, LazyTable):
            return self.table.read(rows)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return pa.concat_tables(self.table.fast_slice(int(run[0]), len(run)) for run in runs)


@dataclass(frozen=True, eq=False)
class Chain:
    """Datasets as one run of rows, in the stream's features."""

    members: Sequence[Member]
    schema: pa.Schema

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def nbytes(self) -> float:
        return sum(member.nbytes for member in self.members)

    @property
    def splits(self) -> list[StoredSplit]:
        tables = (each.table for each in self.members if isinstance(each.table, LazyTable))
        return [split for table in tables for split in table.splits]

    def read(self, rows: Integers) -> pa.Table:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        return pa.concat_tables(
            conform_table(self.members[n].read(own - self._starts[n]), self.schema)
            for n, own in zip(owners[firsts], np.split(rows, firsts[1:]), strict=True)
        )

    @cached_property
    def _starts(self) -> Integers:
        return np.cumsum([0, *map(len, self.members)])


class _Shuffled:
    """The rows of a block in their new order, in parts that are let go of once they are given."""

    def __init__(self, rows: pa.RecordBatch, block: Block) -> None:
        order, self._step = block.shuffle(), -(-len(rows) // _PARTS)
        starts = range(0, len(rows), self._step)
        self._parts = {start: rows.take(order[start : start + self._step]) for start in starts}

    def give(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        for first in range(start - start % self._step, stop, self._step):
            part = self._parts.pop(first) if first + self._step <= stop else self._parts[first]
            yield part[max(0, start - first) : stop - first]


class BlockReader:
    """Reads the windows of one worker. It holds a block for each lane, and some that come next."""

    def __init__(self, sources: Sequence[Chain], kept_whole: Iterable[int]) -> None:
        self._sources = sources
        self._whole: dict[int, pa.RecordBatch | None] = dict.fromkeys(kept_whole)
        is_local = all(split.store.is_local for each in sources for split in each.splits)
        threads = _LOCAL_THREADS if is_local else _REMOTE_THREADS
        self._pool = ThreadPoolExecutor(threads, "hfx-stream")
        # Each window with the number of blocks that it is the first to need.
        self._planned: deque[tuple[Window, int]] = deque()
        # Blocks are read in groups. Each leaves its group when it is first needed.
        self._coming: dict[Block, Future[dict[Block, _Shuffled]] | None] = {}
        self._in_use: dict[Block, _Shuffled] = {}

    def batches(self, windows: Iterator[Window]) -> Iterator[pa.RecordBatch]:
        """One for each window."""
        used = 0
        try:
            while True:
                wanted = min(_MOST_AHEAD, 1 + used)
                if len(self._coming) <= wanted // 2:
                    self._start_reading(self._plan(windows, wanted))
                if not self._planned:
                    return
                window, count = self._planned.popleft()
                used += count
                yield self._batch(window)
        finally:
            self._pool.shutdown(cancel_futures=True)  # No fork may find a thread holding a lock.

    def _plan(self, windows: Iterator[Window], wanted: int) -> list[Block]:
        """Look ahead until so many blocks are coming. Gives those that are new."""
        found: list[Block] = []
        while len(self._coming) < wanted and len(self._planned) < _MOST_WINDOWS_AHEAD:
            if (window := next(windows, None)) is None:
                break
            blocks = (run.block for run in window.runs)
            new = [each for each in blocks if each not in self._in_use and each not in self._coming]
            self._coming |= dict.fromkeys(new)
            self._planned.append((window, len(new)))
            found += new
        return found

    def _start_reading(self, blocks: Iterable[Block]) -> None:
        """Neighbours are read together, since they may share pages and requests."""
        ordered = sorted(blocks, key=lambda block: (block.source, block.rows.start))
        for source, own in groupby(ordered, attrgetter("source")):
            while source not in self._whole and (group := list(islice(own, _BLOCKS_AT_ONCE))):
                self._coming |= dict.fromkeys(group, self._pool.submit(self._read, group))

    def _read(self, blocks: Sequence[Block]) -> dict[Block, _Shuffled]:
        rows = np.concatenate([np.arange(each.rows.start, each.rows.stop) for each in blocks])
        table, found = self._sources[blocks[0].source].read(rows), {}
        for block in blocks:
            own, table = table.slice(0, len(block.rows)), table.slice(len(block.rows))
            found[block] = _Shuffled(_joined(own.to_batches()), block)
        return found

    def _batch(self, window: Window) -> pa.RecordBatch:
        pieces: list[pa.RecordBatch] = []
        for block, start, length in window.runs:
            if (rows := self._in_use.get(block)) is None:
                rows = self._in_use[block] = self._received(block)
            pieces += rows.give(start, start + length)
            if start + length == len(block.rows):
                del self._in_use[block]
        is_in_order = np.all(window.places[1:] > window.places[:-1])
        return _joined(pieces) if is_in_order else _joined(pieces).take(window.places)

    def _received(self, block: Block) -> _Shuffled:
        if group := self._coming.pop(block):
            return group.result().pop(block)
        if (whole := self._whole[block.source]) is None:
            source = self._sources[block.source]
            whole = _joined(source.read(np.arange(len(source))).to_batches())
            self._whole[block.source] = whole
        return _Shuffled(whole.slice(block.rows.start, len(block.rows)), block)


def _joined(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    batches = [batch for batch in batches if batch.num_rows]
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


@dataclass(frozen=True, eq=False)
class Stream:
    """All that decides the rows of every epoch. Workers count the rows of their own lanes."""

    sources: Sequence[Chain]
    # Equal only for equal rows and features.
    fingerprint: str
    mix: Mix
    drop_last: bool
    # The rows that all workers have consumed, in this epoch and those before it.
    start: int

    @property
    def length(self) -> int:
        return self.mix.length - self.drop_last * (self.mix.length % self.mix.lanes)

    def order_of(self, epoch: int, lanes: range) -> str:
        """Equal only where those lanes give the same rows in the same order."""
        settings = self.mix.shares, self.mix.lanes, self.mix.seed, self.length, self._block_rows
        return fingerprint(self.fingerprint, settings, epoch, list(lanes))

    def consumed(self, epoch: int, lanes: range) -> int:
        """The rows of these lanes that `start` passes over."""
        position = self.start - epoch * self.length
        if position > self.length:
            reached = self.start // max(1, self.length)
            raise HfxError(
                f"start={self.start:,} lies past the end of epoch {epoch}, since each has "
                f"{self.length:,} rows. Go on with set_epoch({reached}), or pass "
                f"first_epoch={reached} if a trainer counts the epochs from 0."
            )
        return self._rows_before(max(0, position), lanes)

    def batches(self, epoch: int, lanes: range, first: int, taken: int) -> Iterator[pa.RecordBatch]:
        """The rows of these lanes after the first `taken`, of which `first` were passed over."""
        for split in (each for source in self.sources for each in source.splits):
            split.note_reading()  # Other threads read it, and a save watches only this one.
        reader = BlockReader(self.sources, filter(self._is_small, range(len(self.sources))))
        return reader.batches(self._windows(epoch, lanes, first, taken))

    def _windows(self, number: int, lanes: range, first: int, taken: int) -> Iterator[Window]:
        """They double in size from `first` on. `datasets` needs the same cuts after resuming."""
        epoch = Epoch(self.mix, self._block_rows, number)
        count = self._rows_before(self.length, lanes)
        pairs = zip(self.mix.shares, self.sources, strict=True)
        row_bytes = sum(share * _row_bytes(source) for share, source in pairs)
        largest = min(_BATCH_ROWS, _power_of_two(_BATCH_BYTES / row_bytes))
        while taken < count:
            done = taken - first
            size = min(largest, 1 << (max(done, _FIRST_BATCH_ROWS).bit_length() - 1))
            stop = min(count, taken + size - done % size)
            turns, own = np.divmod(np.arange(taken, stop), len(lanes))
            yield epoch.window(turns * self.mix.lanes + lanes.start + own * lanes.step)
            taken = stop

    def _rows_before(self, position: int, lanes: range) -> int:
        turns, lane = divmod(position, self.mix.lanes)
        return turns * len(lanes) + bisect_left(lanes, lane)

    @cached_property
    def _block_rows(self) -> list[int]:
        return [
            _power_of_two(_BLOCK_BYTES * max(share, _SMALLEST_SHARE) / _row_bytes(source))
            for share, source in zip(self.mix.shares, self.sources, strict=True)
        ]

    def _is_small(self, number: int) -> bool:
        source = self.sources[number]
        repeats = self.mix.draws_before(number, self.length).sum() > len(source)
        return source.nbytes <= (_SMALL_SOURCE_BYTES if repeats else _BLOCK_BYTES)


def _row_bytes(source: Chain) -> float:
    return max(1, source.nbytes / max(1, len(source)))


def _power_of_two(about: float) -> int:
    """Sizes are estimates, which a compaction changes a little. The order must stay."""
    return 1 << max(0, round(math.log2(about)))
