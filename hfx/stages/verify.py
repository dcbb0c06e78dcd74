"""Read shards back, and compare them with the rows that they were made from."""

import pyarrow as pa

from hfx.arrow.values import first_difference
from hfx.errors import HfxError
from hfx.format.manifest import Stored, checksum
from hfx.parquet.read import open_parquet
from hfx.runner import Context
from hfx.shards.readback import digest_of, read_back
from hfx.sources.rows import Cursor, Flow
from hfx.targets.base import File, Target
from hfx.tasks import Finished, Task


def compare(task: Task, context: Context) -> None:
    """Compare the shards in `task.earlier` with the task's rows, value by value."""
    target, outcome = task.job.target, task.earlier
    with context.crew.core():
        if task.is_stream:
            for shard in outcome.shards:  # The stream is gone, but it was hashed on the way.
                if digest_of(target, shard, context) != shard.digest:
                    raise _mismatch(target, shard, "its values differ")
                context.advance(shard.file.arrow_bytes)
            return
        source = Cursor(Flow(task.parts, task.reading(context, is_second=True)))
        for shard in outcome.shards:
            row = 0
            for table in read_back(target, shard, context):
                expected = [rows.table for rows in source.take(len(table))]
                if sum(map(len, expected)) != len(table):
                    raise _mismatch(target, shard, "it has more rows")
                if difference := first_difference(pa.concat_tables(expected), table):
                    column, index = difference
                    raise _mismatch(
                        target, shard, f"column {column!r} differs in row {row + index}"
                    )
                row += len(table)
        if any(True for _ in source.take(1)):
            raise HfxError(f"Split {task.split[1]!r} has more rows than were written. Run again.")


def check_file(job: tuple[File, Stored], context: Context) -> str | None:
    """What is wrong with a stored file, if anything."""
    file, expected = job
    if file.info.size != expected.bytes:
        return f"{file} has {file.info.size:,} bytes, not {expected.bytes:,}"
    if expected.xxh3 is None:  # Adopted from another tool.
        with open_parquet(file) as parquet:
            rows = parquet.metadata.num_rows
        return None if rows == expected.rows else f"{file} has {rows:,} rows, not {expected.rows}"

    def on_block(size: int) -> None:
        context.crew.check()
        context.advance(size)

    with file.open() as stream:
        intact = checksum(stream, on_block) == expected.xxh3
    return None if intact else f"{file} has the wrong checksum"


def _mismatch(target: Target, shard: Finished, how: str) -> HfxError:
    return HfxError(
        f"{target.locate(shard.file.path)} is not the same as its source: {how}. Nothing was "
        "committed. Check that the source is not being changed, and run again."
    )
