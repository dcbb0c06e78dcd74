"""The source of `hfx.map`: parts whose rows a transform makes of those of a dataset."""

import inspect
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from hfx.common.text import fingerprint
from hfx.data.reshape import Integers
from hfx.reader.groups import StoredGroup
from hfx.reader.mixing import as_lazy
from hfx.sources.arrow import Packed
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.mapped.calls import CALLS_AT_ONCE
from hfx.sources.mapped.identity import identity_of
from hfx.sources.mapped.pieces import Piece, as_batches
from hfx.sources.mapped.processes import Caller
from hfx.sources.mapped.transform import Result, Transform
from hfx.sources.stored import LazyPart

# The most that is sent to a function's process, or comes back from it, at once.
_PIECE_BYTES = 8 << 20
_FIRST_ROWS, _SAMPLE_ROWS, _GROWTH = 16, 256, 8
_LONG_ENOUGH = 0.25  # Seconds. Longer pieces gain nothing.
_COMPARED = ("filter", "function", "arguments", "keywords", "removed", "columns", "features")


@dataclass
class Pace:
    """What the parts of a split hand on to each other, where they run one after the other."""

    caller: Caller = field(default_factory=Caller)
    # Of the next piece.
    rows: int = _FIRST_ROWS
    # The last piece, which holds a batch that may reach into the next part.
    last: Piece | None = None
    # The identity that the transform had after the last part. None if nobody will ask.
    state: str | None = None


@dataclass(repr=False, eq=False)
class MappedPart(Part):
    """What some rows of a dataset become."""

    transform: Transform
    # Its own rows, with the rest of the batches in which they lie.
    input: LazyPart
    # The number that the input's first row has in the dataset, and its own rows among the input's.
    offset: int
    own: range
    pace: Pace
    identity: str | None = None
    is_computed = True

    def __post_init__(self) -> None:
        self.weight, self.files = self.input.weight_of(self.own), self.input.files

    def __getstate__(self) -> dict[str, Any]:
        state, source = {**vars(self), "pace": Pace()}, self.input.table.source
        if not (source.splits or source.mapped_files):  # Send these rows, not the whole table.
            rows = range(len(self.input.chosen))
            table = Packed([self.input.read(rows, list(self.input.schema.spec))])()
            state["input"] = LazyPart(as_lazy(table), self.input.schema, rows)
        return state

    @property
    def groups(self) -> list[StoredGroup]:
        start, stop = self.own.start, self.own.stop
        return [g for g in self.input.groups if start <= g.rows.start and g.rows.stop <= stop]

    def for_sampling(self) -> "MappedPart":
        """Rows from all over it, since a filter may keep only those at one end."""
        own, pace = self.own, Pace(rows=_SAMPLE_ROWS)
        if self.transform.arguments.with_indices or len(own) <= _SAMPLE_ROWS:
            return replace(self, pace=pace)
        places = np.linspace(own.start, own.stop - 1, _SAMPLE_ROWS).astype(np.int64)
        chosen = np.array([self.input.chosen[place] for place in places.tolist()])
        spread = replace(self.input, chosen=chosen)
        return replace(self, input=spread, own=range(_SAMPLE_ROWS), pace=pace)

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        groups = self.groups if context.may_copy else []
        pieces = (piece.within(self.own) for piece in self._pieces(context))
        yield from as_batches(pieces, groups, context)
        if (before := self.pace.state) is not None:
            # Skipping rows would keep them from a function that remembers them.
            after = identity_of_transform(self.transform)
            self.identity, self.pace.state = self.identity if after == before else None, after or ""

    def kept_rows(self, context: ReadContext) -> Integers:
        """The numbers of those that pass the filter."""
        pieces = (piece.within(self.own) for piece in self._pieces(context))
        return np.concatenate([piece.kept_rows + self.offset for piece in pieces])

    def _pieces(self, context: ReadContext) -> Iterator[Piece]:
        pace, transform = self.pace, self.transform
        running: deque[tuple[range, pa.Table, Future[Result]]] = deque()
        start, stop = 0, len(self.input.chosen)
        if (last := pace.last) and last.numbers.start == self.offset:
            yield replace(last, input=self.input, rows=range(start := len(last.numbers)))
        try:
            while start < stop or running:
                while start < stop and len(running) < pace.caller.depth:
                    context.pool.check()
                    rows = range(start, start := self._end_of_piece(start))
                    table = self.input.read(rows, transform.inputs)
                    future = pace.caller.submit(transform, table, self._numbers(rows))
                    running.append((rows, table, future))
                rows, table, future = running.popleft()
                result = future.result()
                piece = Piece.of(transform, self.input, rows, self._numbers(rows), table, result)
                pace.rows = _next_size(piece, result.seconds)
                pace.last = piece if rows.stop > self.own.stop else None
                yield piece
        finally:
            for *_, future in running:
                future.cancel()

    def _numbers(self, rows: range) -> range:
        return range(rows.start + self.offset, rows.stop + self.offset)

    def _end_of_piece(self, start: int) -> int:
        """Pieces are whole batches. One that reaches into another part is a piece of its own."""
        transform, total = self.transform, len(self.input.chosen)
        step = transform.arguments.batch_size or 1
        fitting = int(_PIECE_BYTES / self.input.table.row_bytes)
        count = min(self.pace.rows, fitting, total // self.pace.caller.depth) // step
        if any(map(inspect.iscoroutinefunction, (transform.filter, transform.function))):
            count = min(CALLS_AT_ONCE, fitting // step)
        if start < self.own.start:
            count = 1
        stop, last = min(total, start + max(1, count) * step), self.own.stop // step * step
        return min(stop, last) if start < last and self.own.stop < total else stop


def _next_size(piece: Piece, seconds: float) -> int:
    rows = len(piece.rows)
    fitting = _PIECE_BYTES * rows // max(1, piece.table.nbytes, piece.decoded.nbytes)
    return min(fitting, int(rows * min(_GROWTH, _LONG_ENOUGH / max(seconds, 1e-6))))


def identity_of_transform(transform: Transform) -> str | None:
    return identity_of([getattr(transform, name) for name in _COMPARED])


def mapped_parts(
    transform: Transform, rows: LazyPart, edges: Sequence[int], caller: Caller, resumes: bool
) -> list[MappedPart]:
    """`edges` cut the rows into parts. Batches lie where they would in one pass over all."""
    # Media that is given by path may change while its rows do not.
    is_fixed = not rows.schema.has_media or bool(rows.table.splits)
    state = identity_of_transform(transform) if resumes and is_fixed else None
    chosen = repr(rows.chosen).encode() if isinstance(rows.chosen, range) else rows.chosen.tobytes()
    whole = state and fingerprint(state, rows.table.fingerprint, xxhash.xxh3_128_hexdigest(chosen))
    pace, step, parts = Pace(caller, state=state), transform.arguments.batch_size or 1, []
    for start, stop in pairwise(edges):
        low, high = start // step * step, min(edges[-1], -(-stop // step) * step)
        own, identity = range(start - low, stop - low), whole and f"{whole} {start} {stop}"
        parts.append(MappedPart(transform, rows.slice(low, high), low, own, pace, identity))
    return parts


def edges_by_size(transform: Transform, rows: LazyPart, count: int) -> list[int]:
    """Of about `count` parts. They end with a row group where columns may be copied from it."""
    total, step = len(rows.chosen), transform.arguments.batch_size or 1
    cuts = [total * number // count // step * step for number in range(1, count)]
    if cuts and len(transform.removed) < len(rows.schema.spec):
        groups = [group.rows for group in rows.groups]
        for place, cut in enumerate(cuts):
            at = bisect_left(groups, cut, key=lambda group: group.stop)
            if at < len(groups) and cut in groups[at] and len(groups[at]) <= total // count:
                cuts[place] = groups[at].start
    return sorted({0, *cuts, total})


def edges_by_shard(rows: LazyPart) -> list[int] | None:
    """None unless the rows are those of one split, in its order."""
    origin = rows.table.origin_of(rows.chosen)
    if origin is None or len(origin[1]) != len(rows.chosen):
        return None
    split, numbers = origin
    if isinstance(numbers, range):
        starts = np.clip(np.array(split.rows.starts) - numbers.start, 0, len(numbers))
    elif np.all(np.diff(numbers) > 0):
        starts = np.searchsorted(numbers, split.rows.starts)
    else:
        return None
    return sorted({0, *starts.tolist(), len(numbers)})
