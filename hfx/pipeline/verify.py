"""Read shards back, and compare them with their rows or with their manifest."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.progress import progress
from hfx.data import compat
from hfx.data.batches import in_turn
from hfx.data.compare import Digest, first_difference
from hfx.format.manifest import StoredFile, checksum
from hfx.format.snapshot import Snapshot
from hfx.parquet.read import ExactFile, open_parquet
from hfx.pipeline.runner import Runner, Worker, run_pass, task_reader
from hfx.pipeline.tasks import ExportContext, Task, UploadedFile
from hfx.sources.rows import Cursor
from hfx.stores.base import File

# pyarrow takes over ten bytes for each item of a list that it reads, even for a single byte.
_VALUES_AT_ONCE = 5_000_000


def read_back(export: ExportContext, shard: UploadedFile, worker: Worker) -> Iterator[pa.Table]:
    assert shard.schema
    file = export.file(shard)
    with open_parquet(file) as parquet:
        for index in range(parquet.num_row_groups):
            for table in _read_group(parquet, index):
                worker.pool.check()
                try:
                    table = compat.cast_as_stock_does(table, shard.schema.features)
                except (ValueError, TypeError, pa.ArrowException) as error:
                    raise HfxError(
                        f"load_dataset could not read {file}, so nothing was committed. ({error})"
                    ) from error
                yield table
                del table
            # Or a large export fills the page cache, and pushes out the source it is compared with.
            if file.folder.is_local:
                file.folder.uncache(file.name, _end_of(parquet.metadata.row_group(index)))


def digest_of(tables: Iterable[pa.Table]) -> str:
    digest = Digest()
    for table in tables:
        digest.update(table)
    return digest.hexdigest()


def _read_group(parquet: ExactFile, index: int) -> Iterator[pa.Table]:
    """With pyarrow, as stock does, except for lists of integers that are too long for it."""
    group = parquet.metadata.row_group(index)
    most = max(group.column(leaf).num_values for leaf in range(group.num_columns))
    if 0 < (rows := group.num_rows * _VALUES_AT_ONCE // most) < group.num_rows:
        batches = parquet.iter_batches(rows, [index], use_threads=False)
        yield from (pa.Table.from_batches([batch]) for batch in batches)
    else:
        yield _whole_group(parquet, index, by_pyarrow=rows > 0)


def _whole_group(parquet: ExactFile, index: int, by_pyarrow: bool) -> pa.Table:
    group = parquet.metadata.row_group(index)
    with in_turn(group.total_byte_size, group.num_rows):
        if by_pyarrow:
            return parquet.read_row_group(index, use_threads=False)
        return parquet.read_long_rows(index)


def _end_of(group: pq.RowGroupMetaData) -> int:
    last = group.column(group.num_columns - 1)
    return int((last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size)


def compare_all(tasks: Sequence[Task], title: str, runner: Runner) -> None:
    run_pass(_compare, tasks, title, runner)


def _compare(task: Task, worker: Worker) -> None:
    """Compare the shards in `task.earlier_shards` with the task's rows, value by value."""
    export = task.export
    with worker.pool.core():
        if task.is_read_once:
            for shard in task.earlier_shards:  # The rows are gone, but were hashed on the way.
                if digest_of(read_back(export, shard, worker)) != shard.digest:
                    raise _mismatch(export, shard, "its values differ")
                worker.advance(shard.file.arrow_bytes)
            return
        source = Cursor(task_reader(task, worker, is_second=True))
        for shard in task.earlier_shards:
            row = 0
            for table in read_back(export, shard, worker):
                expected = [rows.table for rows in source.take(len(table))]
                if sum(map(len, expected)) != len(table):
                    raise _mismatch(export, shard, "it has more rows")
                if difference := first_difference(pa.concat_tables(expected), table):
                    column, index = difference
                    how = f"column {column!r} differs in row {row + index}"
                    raise _mismatch(export, shard, how)
                row += len(table)
                del table, expected  # Or they stay in memory while the next are read.
        if any(True for _ in source.take(1)):
            raise HfxError(f"Split {task.split[1]!r} has more rows than were written. Run again.")


def _mismatch(export: ExportContext, shard: UploadedFile, how: str) -> HfxError:
    return HfxError(
        f"{export.file(shard)} is not the same as its source: {how}. Nothing was "
        "committed. Check that the source is not being changed, and run again."
    )


def damaged(snapshot: Snapshot, files: Sequence[StoredFile]) -> list[str]:
    """What is wrong with each file that differs."""
    pairs = [(snapshot.file(file.path), file) for file in files]
    runner = Runner(Options())
    with closing(runner), progress("Verifying", sum(file.bytes for file in files)) as advance:
        problems = runner.run(_check_file, pairs, advance=advance)
    return list(filter(None, problems))


def _check_file(pair: tuple[File, StoredFile], worker: Worker) -> str | None:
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
