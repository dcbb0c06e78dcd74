"""Read Parquet files of any writer in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.parquet import int96
from hfx.stores.base import File

_READ_BUFFER = 4 << 20
_FIRST_BATCH_ROWS = 64
_MOST_BATCH_ROWS = 16384


class ExactFile(pq.ParquetFile):  # type: ignore[misc]
    """A Parquet file that also knows in which unit to read the timestamps of each row group."""

    def __init__(self, stream: Any, **options: Any) -> None:
        super().__init__(stream, buffer_size=_READ_BUFFER, pre_buffer=False, **options)
        self._stream = stream

    def for_group(self, index: int, columns: list[str] | None) -> pq.ParquetFile:
        leaves = [
            leaf
            for leaf in self._int96_leaves
            if columns is None or self.reader.column_paths[leaf][0] in columns
        ]
        if (unit := int96.exact_unit(self._stream, self.metadata, index, leaves)) == "ns":
            return self
        return ExactFile(self._stream, metadata=self.metadata, coerce_int96_timestamp_unit=unit)

    @cached_property
    def _int96_leaves(self) -> list[int]:
        return [n for n in range(self.metadata.num_columns) if int96.is_leaf(self.metadata, n)]


@contextmanager
def open_parquet(file: File) -> Iterator[ExactFile]:
    with file.open() as stream:
        try:
            yield ExactFile(stream)
        except (pa.ArrowException, OSError) as error:
            file.refuse_lfs_pointer()
            raise HfxError(
                f"{file} is cut short, damaged or not Parquet. Restore it from a copy. ({error})"
            ) from error


def read_group(
    file: ExactFile, index: int, budget: int, columns: list[str] | None = None
) -> Iterator[pa.Table]:
    """A row group in tables of about `budget` bytes, however large the group is."""
    group = file.metadata.row_group(index)
    if not group.num_rows:
        return
    parquet = file.for_group(index, columns)
    # A dictionary hides how large rows are until some are decoded, so start small and adapt.
    stated = group.total_byte_size / group.num_rows
    rows = max(1, min(_FIRST_BATCH_ROWS, int(budget / max(1, stated))))
    for batch in parquet.iter_batches(rows, row_groups=[index], columns=columns, use_threads=False):
        yield pa.Table.from_batches([batch])
        measured = batch.nbytes / batch.num_rows
        rows = max(1, min(8 * rows, _MOST_BATCH_ROWS, int(budget / max(1, stated, measured))))
        parquet.reader.set_batch_size(rows)
