"""Rows of an Arrow table that is in memory or mapped into it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data.batches import Batches, row_sizes, spans
from hfx.data.reshape import Integers
from hfx.data.schema import Schema
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.media import MediaFiles
from hfx.stores.base import File

_ROWS_MEASURED_AT_ONCE = 1 << 18


class SharedTable:
    """A table that each process opens once. Pickling sends the way to open it, not the rows."""

    def __init__(self, load: Callable[[], pa.Table], files: Sequence[File]) -> None:
        self._load = load
        # Empty for a table that lives in memory alone.
        self.files = files

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedTable, (self._load, self.files)

    @cached_property
    def batches(self) -> Batches:
        table = self._load()
        return Batches(table.to_batches(), table.schema)

    def close(self) -> None:
        vars(self).pop("batches", None)


@dataclass(repr=False, eq=False)
class TablePart(Part):
    """Some rows of a table, in any order."""

    table: SharedTable
    schema: Schema = field()  # Without the default that it would inherit.
    # Which rows, in which order.
    chosen: range | Integers
    media: MediaFiles
    name: str = ""
    # Whether the rows were read from files that may be damaged, and that alone decide them.
    from_files: bool = False
    offset: int = 0

    def __post_init__(self) -> None:
        self.rows = len(self.chosen)
        self.files = self.table.files
        versions = [file.identity for file in self.files]
        if self.from_files and not self.schema.has_media and all(versions):
            self.identity = f"{versions} {self.offset} {self.rows}"

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "weight": self.weight}
        if not self.files:  # Send these rows, not the whole table.
            own = _Packed([batch.table for batch in self._batches(ReadContext(self.schema))])
            state |= {"table": SharedTable(own, ()), "chosen": range(len(self.chosen))}
        return state

    @cached_property
    def weight(self) -> int:  # type: ignore[override]
        batches, chosen = self.table.batches, self.chosen
        if isinstance(chosen, range):
            return batches.bytes_between(chosen.start, chosen.stop)
        return sum(int(sizes.sum()) for _, sizes in batches.sizes_of(chosen))

    def slice(self, start: int, stop: int) -> "TablePart":
        return replace(self, chosen=self.chosen[start:stop], offset=self.offset + start)

    def close(self) -> None:
        self.table.close()

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        return self.media.embedded(self._batches(context), self.schema, context)

    def _batches(self, context: ReadContext) -> Iterator[Batch]:
        batches, chosen, budget = self.table.batches, self.chosen, context.batch_bytes
        if isinstance(chosen, range):
            for batch in batches.between(chosen.start, chosen.stop):
                if self.from_files and not context.is_second:
                    require_valid(batch, self.files[0])
                yield from _cut(batch, budget)
            return

        blocks = (
            (run[start:stop], int(sizes[start:stop].sum()))
            for run, sizes in batches.sizes_of(chosen)
            for start, stop in spans(sizes, 2 * budget)
        )
        yield from context.pool.map(lambda block: Batch(batches.take(block[0]), block[1]), blocks)


def _cut(batch: pa.RecordBatch, budget: int) -> Iterator[Batch]:
    if (size := batch.nbytes) <= budget:
        yield Batch(pa.Table.from_batches([batch]), size)
        return
    for first in range(0, batch.num_rows, _ROWS_MEASURED_AT_ONCE):
        run = pa.Table.from_batches([batch.slice(first, _ROWS_MEASURED_AT_ONCE)])
        for start, stop in spans(row_sizes(run), budget):
            yield Batch(run[start:stop], run[start:stop].nbytes)


def require_valid(batch: pa.RecordBatch, file: File) -> None:
    """Damaged offsets would crash the process, or be copied as data."""
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid as error:
        # Arrow's rules for the values of dates and decimals are stricter than `datasets` is.
        if not any(word in str(error) for word in ("date64", "time32", "time64", "precision")):
            raise HfxError(f"{file} is damaged. Restore it from a copy. ({error})") from error


class _Packed:
    """Tables as the bytes of a stream, which unlike a pickle hold only a slice's own rows."""

    def __init__(self, tables: list[pa.Table]) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)
        self._stream = sink.getvalue()

    def __call__(self) -> pa.Table:
        return pa.ipc.open_stream(self._stream).read_all()


def as_indices(column: pa.ChunkedArray) -> Integers:
    return np.asarray(column.to_numpy(), np.uint64).view(np.int64)
