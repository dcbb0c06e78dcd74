"""Read Parquet files of any writer in bounded memory.

pyarrow reads them as nanoseconds, and lets a date such as 9999-12-31 wrap around without a word.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.stores.base import File


def is_leaf(metadata: pq.FileMetaData, leaf: int) -> bool:
    return bool(metadata.schema.column(leaf).physical_type == "INT96")


def exact_unit(stream: Any, metadata: pq.FileMetaData, group: int, leaves: Iterable[int]) -> str:
    """The unit in which these leaves of a row group keep their values."""
    if not (leaves := list(leaves)):
        return "ns"

    def read(unit: str) -> pa.Table:
        reader = pq.ParquetReader()
        reader.open(stream, metadata=metadata, coerce_int96_timestamp_unit=unit)
        return reader.read_row_group(group, leaves, use_threads=False)

    fine, coarse = read("ns"), read("us")
    try:
        coarse.cast(fine.schema)
    except pa.ArrowInvalid:
        if not coarse.cast(fine.schema, safe=False).equals(fine):  # Both wrap around alike.
            raise HfxError(
                f"The INT96 timestamps in {listed(fine.column_names)} have both nanoseconds and "
                "dates before 1678 or after 2261. No type of Arrow holds both, so round them first."
            ) from None
        return "us"
    return "ns"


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
        if (unit := exact_unit(self._stream, self.metadata, index, leaves)) == "ns":
            return self
        return ExactFile(self._stream, metadata=self.metadata, coerce_int96_timestamp_unit=unit)

    @cached_property
    def _int96_leaves(self) -> list[int]:
        return [n for n in range(self.metadata.num_columns) if is_leaf(self.metadata, n)]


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
