"""Read shards back, and compare them with the rows that they were made from."""

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data.compare import first_difference
from hfx.format.manifest import StoredFile, checksum
from hfx.parquet.read import open_parquet
from hfx.pipeline.readback import digest_of, read_back
from hfx.pipeline.runner import Worker
from hfx.pipeline.tasks import ExportContext, Task, UploadedFile
from hfx.pipeline.write import reader_for
from hfx.sources.rows import Cursor
from hfx.stores.base import File


def compare(task: Task, worker: Worker) -> None:
    """Compare the shards in `task.earlier_shards` with the task's rows, value by value."""
    export = task.export
    with worker.pool.core():
        if task.is_stream:
            for shard in task.earlier_shards:  # The stream is gone, but it was hashed on the way.
                if digest_of(export, shard, worker) != shard.digest:
                    raise _mismatch(export, shard, "its values differ")
                worker.advance(shard.file.arrow_bytes)
            return
        source = Cursor(reader_for(task, worker, is_second=True))
        for shard in task.earlier_shards:
            row = 0
            for table in read_back(export, shard, worker):
                expected = [rows.table for rows in source.take(len(table))]
                if sum(map(len, expected)) != len(table):
                    raise _mismatch(export, shard, "it has more rows")
                if difference := first_difference(pa.concat_tables(expected), table):
                    column, index = difference
                    raise _mismatch(
                        export, shard, f"column {column!r} differs in row {row + index}"
                    )
                row += len(table)
                del table, expected  # Or they stay in memory while the next are read.
        if any(True for _ in source.take(1)):
            raise HfxError(f"Split {task.split[1]!r} has more rows than were written. Run again.")


def _mismatch(export: ExportContext, shard: UploadedFile, how: str) -> HfxError:
    return HfxError(
        f"{export.file(shard.file)} is not the same as its source: {how}. Nothing was "
        "committed. Check that the source is not being changed, and run again."
    )


def check_file(pair: tuple[File, StoredFile], worker: Worker) -> str | None:
    """What is wrong with a stored file, if anything."""
    file, expected = pair
    if file.info.size != expected.bytes:
        return f"{file} has {file.info.size:,} bytes, not {expected.bytes:,}"
    if expected.xxh3 is None:  # Adopted from another tool.
        with open_parquet(file) as parquet:
            rows = parquet.metadata.num_rows
        return None if rows == expected.rows else f"{file} has {rows:,} rows, not {expected.rows}"

    def on_block(size: int) -> None:
        worker.pool.check()
        worker.advance(size)

    with file.open() as stream:
        intact = checksum(stream, on_block) == expected.xxh3
    return None if intact else f"{file} has the wrong checksum"
