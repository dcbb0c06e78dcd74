"""The rows of a stored shard, as stock `load_dataset` will give them."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.arrow.values import Digest
from hfx.parquet.read import open_parquet
from hfx.pipeline.runner import Worker
from hfx.pipeline.tasks import ExportContext, UploadedFile
from hfx.stores.base import OnDisk


def read_back(export: ExportContext, shard: UploadedFile, worker: Worker) -> Iterator[pa.Table]:
    assert shard.schema
    file = export.file(shard.file)
    with open_parquet(file) as parquet:
        for index in range(parquet.num_row_groups):
            worker.pool.check()
            table = parquet.read_row_group(index, use_threads=False)
            # Or a large export fills the page cache, and pushes out the source it is compared with.
            if isinstance(file.folder, OnDisk):
                file.folder.uncache(file.name, _end_of(parquet.metadata.row_group(index)))
            try:
                table = compat.cast_as_stock_does(table, shard.schema.features)
            except (ValueError, TypeError, pa.ArrowException) as error:
                raise HfxError(
                    f"load_dataset could not read {file}, so nothing was committed. ({error})"
                ) from error
            yield table


def digest_of(export: ExportContext, shard: UploadedFile, worker: Worker) -> str:
    digest = Digest()
    for table in read_back(export, shard, worker):
        digest.update(table)
    return digest.hexdigest()


def _end_of(group: pq.RowGroupMetaData) -> int:
    last = group.column(group.num_columns - 1)
    return int((last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size)
