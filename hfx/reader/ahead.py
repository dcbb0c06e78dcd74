"""Read ahead of whatever walks a table from front to back, in its own order or a shuffled one.

A row alone costs a page of each column. Many rows of a shuffled order share their pages, so a walk
gets its coming rows together, in a window that starts small and grows.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from itertools import count
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError, OutageError
from hfx.common.threads import io_pool
from hfx.data.batches import Rows
from hfx.reader.shard import ROWS

# For rows that lie apart. All walks that are under way share it.
_WINDOW_BYTES = 96 << 20
_WINDOW_ROWS = 1 << 19
# Rows that ascend gain nothing from more.
_ASCENDING_BYTES = 4 << 20
_GROWTH = 8
_PAGE_BYTES = 64 << 10  # About what is decoded for a row alone.
_GAP_BYTES = 128 << 10  # Between two requests for stored rows that still make one walk.
_MOST_WALKS = 8  # Of one table.
_SAMPLE_ROWS = 16

RUN_BYTES = 8 << 20
_FIRST_RUN_BYTES = 128 << 10
_RUNS_AHEAD = 2

_clock = count(1)
# Those of all tables that have read a window lately.
_RECENT: deque["_Walk"] = deque(maxlen=256)


class Readable(Protocol):
    """What reading ahead needs of a table."""

    # Whether rows with neighbouring numbers lie apart.
    is_scattered: bool

    @property
    def row_bytes(self) -> float: ...

    def __len__(self) -> int: ...

    def read(self, rows: Rows) -> pa.Table: ...


class _Walk:
    """Requests that follow each other. Its window lies in `ROWS`, and may be gone from there."""

    def __init__(self, order: Any, low: int, high: int) -> None:
        # The table of row numbers, which it must not keep alive.
        self._order = None if order is None else weakref.ref(order)
        # Where it began, and its last request.
        self.first, self.low, self.high = low, low, high
        # Of its last window. Zero if it has had none.
        self.row_bytes = 0.0
        # By `_clock`: its last request, and its start or its last window.
        self.asked = self.filled = next(_clock)

    def goes_through(self, order: Any) -> bool:
        if order is None or self._order is None:
            return order is self._order
        return self._order() is order

    def start_again(self) -> None:
        """With small windows."""
        self.first, self.row_bytes = self.low, 0


class ReadAhead:
    """The walks over one table. Threads need no lock: at worst, they read a window twice."""

    def __init__(self) -> None:
        self._walks: list[_Walk] = []

    def take(self, table: Readable, order: Any, low: int, high: int) -> pa.Table | None:
        """Some places of `order`, a table of row numbers, or else of the table's own order.

        None unless the request goes on with a walk, and reading ahead of it pays.
        """
        is_dense = order is None and not table.is_scattered
        gap = _GAP_BYTES / table.row_bytes if is_dense and self._walks else 0
        for walk in self._walks:
            if walk.low <= low <= walk.high + gap and walk.goes_through(order):
                break
        else:
            longest = sorted(self._walks, key=lambda walk: walk.first - walk.high)
            self._walks = [_Walk(order, low, high), *longest[: _MOST_WALKS - 1]]
            return None
        walk.low, walk.high, walk.asked = low, high, next(_clock)
        start, window = ROWS.get(walk) or (0, None)
        if window is None and walk.row_bytes:  # The cache was short of room.
            walk.start_again()
        if window is None or not start <= low < high <= start + window.num_rows:
            del window  # Before the next is read.
            ROWS.pop(walk)
            start, window = low, _next_window(table, order, walk, low, high)
        if high == len(table if order is None else order):
            ROWS.pop(walk)
        return None if window is None else window.slice(low - start, high - low)


def numbers_in(order: Any, low: int, high: int) -> Rows:
    """The rows at some places of an order."""
    if order is None:
        return range(low, high)
    numbers: Rows = order.fast_slice(low, high - low).column(0).to_numpy().astype(np.int64)
    return numbers


def _next_window(table: Readable, order: Any, walk: _Walk, low: int, high: int) -> pa.Table | None:
    """From `low` on. Another thread may have moved the walk since."""
    wanted = min(_WINDOW_ROWS, _GROWTH * (high - walk.first))
    is_dense = order is None and not table.is_scattered
    if not is_dense and wanted * _PAGE_BYTES > len(table) * table.row_bytes / 4:
        wanted = _WINDOW_ROWS  # These would take much of all pages, so more cost little more.
    row_bytes = max(table.row_bytes, walk.row_bytes)
    others = {each for each in list(_RECENT) if each.asked > walk.filled} - {walk}
    budget = _WINDOW_BYTES / (1 + len(others))
    stop = min(len(table if order is None else order), low + min(wanted, int(budget / row_bytes)))
    if stop <= high:
        return None
    rows = numbers_in(order, low, stop)
    # An error of a later row must wait until that is asked for.
    try:
        if not table.is_scattered and (isinstance(rows, range) or np.all(rows[1:] > rows[:-1])):
            budget = min(budget, _ASCENDING_BYTES)
        elif len(rows) * row_bytes > RUN_BYTES:  # After a sort by length, rows keep growing.
            places = np.linspace(0, len(rows) - 1, _SAMPLE_ROWS).astype(np.int64)
            sample = places + low if isinstance(rows, range) else rows[places]
            row_bytes = max(row_bytes, table.read(sample).nbytes / _SAMPLE_ROWS)
        window = table.read(rows[: max(high - low, int(budget / row_bytes))])
    except OutageError:
        raise
    except (HfxError, pa.ArrowException):
        walk.start_again()
        return None
    walk.row_bytes, walk.filled = 1 + window.nbytes / len(window), next(_clock)
    _RECENT.append(walk)
    ROWS.put(walk, (low, window), window.get_total_buffer_size())
    return window


def runs(
    read: Callable[[Rows], pa.Table], rows: Rows, row_bytes: float, budget: int
) -> Iterator[pa.Table]:
    """The rows in tables of about `budget` bytes. The first are smaller, and come at once."""
    done, size = 0, max(1, int(min(budget, _FIRST_RUN_BYTES) / row_bytes))
    while done < len(rows):
        table = read(rows[done : (done := done + size)])
        size = max(1, min(8 * size, budget * len(table) // max(1, table.nbytes)))
        yield table


def runs_ahead(table: Readable) -> Iterator[pa.Table]:
    """All rows. Once the caller is under way, threads read what it will want next."""
    rows, done, size = range(len(table)), 0, 1
    for run in runs(table.read, rows, table.row_bytes, RUN_BYTES):
        yield run
        done, size = done + len(run), len(run)
        if run.nbytes > RUN_BYTES // 2:
            break
    pending: deque[Future[pa.Table]] = deque()
    try:
        while pending or done < len(rows):
            while done < len(rows) and len(pending) <= _RUNS_AHEAD:
                pending.append(io_pool().submit(table.read, rows[done : (done := done + size)]))
            run = pending.popleft().result()
            size = max(1, min(2 * size, RUN_BYTES * len(run) // max(1, run.nbytes)))
            yield run
    finally:
        wait(pending)  # A fork must not find them holding a lock.
