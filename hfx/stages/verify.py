"""Read shards back, and compare them with the rows that they were made from."""

from collections.abc import Iterator

import pyarrow as pa

from hfx import compat
from hfx.arrow.values import Digest, first_difference
from hfx.errors import HfxError
from hfx.features.schema import Schema
from hfx.format.manifest import Stored, checksum
from hfx.parquet.read import open_parquet
from hfx.runner import Context
from hfx.sources.rows import Cursor, Flow
from hfx.targets.base import File, Info, Target
from hfx.tasks import Finished, Task


def compare(task: Task, context: Context) -> None:
    """Compare the shards in `task.earlier` with the task's rows, value by value."""
    target, outcome = task.job.target, task.earlier
    with context.crew.core():
        if task.is_stream:
            for shard in outcome.shards:
                _compare_digest(target, shard, context)
            return
        source = Cursor(Flow(task.parts, task.reading(context)))
        for shard in outcome.shards:
            row = 0
            for table in _read_back(target, shard.file, task.schema, context):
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


def _compare_digest(target: Target, shard: Finished, context: Context) -> None:
    """A stream is gone once it is read. The hash of its values was taken on the way."""
    assert shard.schema
    digest = Digest()
    for table in _read_back(target, shard.file, shard.schema, context):
        digest.update(table)
        context.advance(table.nbytes)
    if digest.hexdigest() != shard.digest:
        raise _mismatch(target, shard, "its values differ")


def _read_back(
    target: Target, shard: Stored, schema: Schema, context: Context
) -> Iterator[pa.Table]:
    """The rows that stock `load_dataset` will give."""
    with open_parquet(File(target, shard.path, Info(shard.bytes, "", ""))) as parquet:
        for index in range(parquet.num_row_groups):
            context.crew.check()
            table = parquet.read_row_group(index, use_threads=False)
            try:
                table = compat.cast_as_stock_does(table, schema.features)
            except (ValueError, TypeError, pa.ArrowException) as error:
                raise HfxError(
                    f"load_dataset could not read {target.locate(shard.path)}, so nothing was "
                    f"committed. ({error})"
                ) from error
            yield table


def _mismatch(target: Target, shard: Finished, how: str) -> HfxError:
    return HfxError(
        f"{target.locate(shard.file.path)} is not the same as its source: {how}. Nothing was "
        "committed. Check that the source is not being changed, and run again."
    )
