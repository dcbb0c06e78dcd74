"""One Parquet file as a part."""

import copy
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.data.from_arrow import schema_of
from hfx.data.schema import Schema
from hfx.parquet.read import open_parquet, read_group
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.media import MediaFiles
from hfx.stores.base import File


class ParquetPart(Part):
    """A range of a file's rows."""

    schema: Schema

    def __init__(self, file: File, name: str, constants: Mapping[str, pa.Scalar]) -> None:
        self.name, self.files = name, [file]
        with open_parquet(file) as parquet:
            groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
            arrow = parquet.schema_arrow
        # The columns that its folders' names hold, unless the file has them too.
        self.constants = {key: given for key, given in constants.items() if key not in arrow.names}
        for key, given in self.constants.items():
            arrow = arrow.append(pa.field(key, given.type))
        try:
            self.schema = schema_of(arrow)
        except HfxError as error:
            raise HfxError(f"{file}: {error}") from error
        self.blank_columns = _blank_columns(groups)
        self.group_rows = [group.num_rows for group in groups]
        self.largest_group = max((group.total_byte_size for group in groups), default=0)
        self._starts = [0, *accumulate(self.group_rows)]
        self._weights = [0, *accumulate(group.total_byte_size for group in groups)]
        self._choose(0, self._starts[-1])

    def slice(self, start: int, stop: int) -> "ParquetPart":
        part = copy.copy(self)
        part._choose(self._start + start, self._start + stop)
        return part

    def for_sampling(self) -> "ParquetPart":
        """From the start of the row group, which may be very long."""
        return self.slice(self._starts[self._first_group] - self._start, self._stop - self._start)

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        media = MediaFiles.beside(self.files[0])
        return media.embedded(self._batches(context), context.schema, context)

    @property
    def _first_group(self) -> int:
        return bisect_right(self._starts, self._start) - 1

    def _choose(self, start: int, stop: int) -> None:
        self._start, self._stop, self.rows = start, stop, stop - start
        self.weight = self._weight_between(start, stop)
        version = None if self.schema.has_media else self.files[0].identity
        self.identity = version and " ".join([f"{version} {start} {stop}", *self.constants])

    def _weight_between(self, start: int, stop: int) -> int:
        low, high = np.interp([start, stop], self._starts, self._weights)
        return int(high) - int(low)

    def _batches(self, context: ReadContext) -> Iterator[Batch]:
        with open_parquet(self.files[0]) as parquet:
            there = set(parquet.schema_arrow.names)
            wanted = [name for name in context.columns or () if name in there] or None
            for index in range(self._first_group, parquet.num_row_groups):
                row = self._starts[index]
                for table in read_group(parquet, index, context.batch_bytes, wanted):
                    for key, given in self.constants.items():
                        table = table.append_column(key, pa.repeat(given, table.num_rows))
                    low, high = max(row, self._start), min(row + table.num_rows, self._stop)
                    if low < high:
                        yield Batch(table[low - row : high - row], self._weight_between(low, high))
                    row += table.num_rows
                    if row >= self._stop:
                        return
                if row != self._starts[index + 1]:
                    raise pa.ArrowInvalid(f"row group {index} has fewer rows than its footer says")


def _blank_columns(groups: list[pq.RowGroupMetaData]) -> set[str]:
    """The columns that hold nothing but nulls, as far as the statistics tell."""
    chunks = map(groups[0].column, range(groups[0].num_columns)) if groups else ()
    return {
        chunk.path_in_schema
        for place, chunk in enumerate(chunks)
        if all(_is_blank(group.column(place)) for group in groups)
    }


def _is_blank(chunk: pq.ColumnChunkMetaData) -> bool:
    return bool(chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values)
