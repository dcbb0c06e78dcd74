"""Run one task: read its rows, encode them, and store them as shards."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

import pyarrow as pa

from hfx.arrow.values import Digest
from hfx.parquet.join import RowGroup
from hfx.runner import Context
from hfx.shards import AttachmentFile, ShardSeries, renamed
from hfx.sources.rows import Cursor, DriftError, Flow, Rows, row_groups
from hfx.targets.local import explained
from hfx.tasks import Finished, Outcome, Task


def write(task: Task, context: Context) -> Outcome:
    if not task.parts:
        return Outcome()
    if task.earlier.complete and task.is_provable and not task.scan_only:
        return _reuse_all(task, context)
    if task.scan_only:
        reading = task.reading(context)
        with context.crew.core():
            (flow := Flow(task.parts, reading)).drain()
        return Outcome(rows=flow.rows, shape=reading.shape)

    rejects = AttachmentFile(task.job, task.names.rejects, context.crew.stop)
    reading = task.reading(context, **({"reject": rejects.add} if task.job.skip_bad_lines else {}))
    flow = Flow(task.parts, reading)
    with closing(ShardSeries(task, context, flow)) as series, closing(rejects):
        with context.crew.core():
            try:
                groups = _after_reused(
                    row_groups(_until_stale(flow, context), task.group_bytes), task, series
                )
                for rows, group in context.crew.map(lambda rows: _encode(rows, task), groups):
                    series.add(rows, group)
                    del rows, group  # Or they stay in memory while the next are read.
            except DriftError:
                if not task.scan_on_drift:
                    return Outcome(shape=reading.shape)
                flow.drain()
                return Outcome(rows=flow.rows, shape=reading.shape)
            except KeyboardInterrupt:  # Only a stream, on the calling thread, gets this.
                context.crew.stop.set()
                raise
        return Outcome(
            series.finish(),
            rejects.finish(),
            complete=True,
            rows=flow.rows,
            reused=series.reused,
            shape=reading.shape,
            schema=reading.schema,
            warnings=reading.warnings,
        )


def _until_stale(flow: Flow, context: Context) -> Iterator[Rows]:
    remaining = iter(flow)
    while not context.is_stale():
        if (rows := next(remaining, None)) is None:
            return
        yield rows
    raise DriftError


def _encode(rows: Rows, task: Task) -> tuple[Rows, RowGroup]:
    return rows, RowGroup(task.job.encoder.encode(rows.table, rows.schema))


def _reuse_all(task: Task, context: Context) -> Outcome:
    earlier, shards = task.earlier, []
    for index, old in enumerate(earlier.shards):
        context.crew.check()
        shards.append(renamed(task.job, old, task.names.shard(index)))
    rejects = [renamed(task.job, old, task.names.rejects) for old in earlier.rejects]
    context.advance(task.size)
    return replace(earlier, shards=shards, rejects=rejects, reused=len(shards), schema=task.schema)


def _after_reused(groups: Iterable[Rows], task: Task, series: ShardSeries) -> Iterator[Rows]:
    """Reuse an earlier run's shards while their rows are the same; yield the rows after them."""
    cursor = Cursor(groups)
    for old in task.earlier.shards:
        count = old.file.rows or 0
        if task.is_provable:
            for _ in cursor.take(count):
                pass
        elif (differing := _unless_same(cursor.take(count), old)) is not None:
            yield from differing
            break
        series.reuse(old)
    yield from cursor


def _unless_same(candidate: Iterable[Rows], old: Finished) -> Iterator[Rows] | None:
    """None if the rows are the shard's. A stream cannot be read again, so they wait on disk."""
    digest, schemas = Digest(), []
    with explained(tempfile.gettempdir()):
        spool = tempfile.TemporaryFile()  # noqa: SIM115
    for rows in candidate:
        digest.update(rows.table)
        schemas.append(rows.schema)
        with explained(tempfile.gettempdir()), pa.ipc.new_stream(spool, rows.table.schema) as out:
            out.write_table(rows.table)
    if digest.hexdigest() == old.digest and set(schemas) == {old.schema}:
        spool.close()
        return None

    def replay() -> Iterator[Rows]:
        with spool:
            spool.seek(0)
            for schema in schemas:
                yield Rows(schema, pa.ipc.open_stream(spool).read_all())

    return replay()
