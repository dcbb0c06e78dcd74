"""Read Parquet files of any writer in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.stores.base import File

_READ_BUFFER = 4 << 20
_FIRST_BATCH_ROWS = 64
_MOST_BATCH_ROWS = 16384


@contextmanager
def open_parquet(file: File) -> Iterator[pq.ParquetFile]:
    with file.open() as stream:
        try:
            yield pq.ParquetFile(stream, buffer_size=_READ_BUFFER, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            file.refuse_lfs_pointer()
            raise HfxError(
                f"{file} is cut short, damaged or not Parquet. Restore it from a copy. ({error})"
            ) from error


def read_group(
    parquet: pq.ParquetFile, index: int, budget: int, columns: list[str] | None = None
) -> Iterator[pa.Table]:
    """A row group in tables of about `budget` bytes, however large the group is."""
    group = parquet.metadata.row_group(index)
    if not group.num_rows:
        return
    # A dictionary hides how large rows are until some are decoded, so start small and adapt.
    stated = group.total_byte_size / group.num_rows
    rows = max(1, min(_FIRST_BATCH_ROWS, int(budget / max(1, stated))))
    for batch in parquet.iter_batches(rows, row_groups=[index], columns=columns, use_threads=False):
        yield pa.Table.from_batches([batch])
        measured = batch.nbytes / batch.num_rows
        rows = max(1, min(8 * rows, _MOST_BATCH_ROWS, int(budget / max(1, stated, measured))))
        parquet.reader.set_batch_size(rows)
