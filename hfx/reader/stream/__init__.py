"""Rows in a shuffled order that workers share out by lanes, and can take up at any position."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint
from hfx.reader.stream.blocks import BlockReader, Chain
from hfx.reader.stream.order import Epoch, Mix, Window

_BLOCK_BYTES = 1_000_000
# The sources of a mix share the memory of a lane. A smaller block would be less than a page.
_SMALLEST_SHARE = 1 / 32
# A source of up to this size is kept in memory if it repeats.
_SMALL_SOURCE_BYTES = 16_000_000
_BATCH_BYTES, _BATCH_ROWS = 4_000_000, 4096
# One who only peeks at a row, as trainers do, need not wait for a block of every lane.
_FIRST_BATCH_ROWS = 32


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
