"""Run one task: read its rows, encode them, and store them as shards."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

import pyarrow as pa

from hfx.arrow.values import Digest
from hfx.errors import explained
from hfx.runner import Context
from hfx.shards.outgoing import RejectsFile, renamed
from hfx.shards.readback import digest_of
from hfx.shards.series import ShardSeries
from hfx.sources.rows import Cursor, DriftError, Flow, Rows, row_groups
from hfx.tasks import Finished, Mode, Outcome, Task


def write(task: Task, context: Context) -> Outcome:
    if task.mode is Mode.SKIP:
        return Outcome()
    if task.mode is Mode.SCAN:
        return _scan(task, context)
    if task.earlier.complete and task.is_provable:
        return _reuse_all(task, context)
    return _write(task, context)


def _scan(task: Task, context: Context) -> Outcome:
    reading = task.reading(context)
    with context.crew.core():
        (flow := Flow(task.parts, reading)).drain()
    return Outcome(rows=flow.rows, shape=reading.shape)


def _write(task: Task, context: Context) -> Outcome:
    rejects = RejectsFile(task.job, task.names.rejects)
    reading = task.reading(context, **({"reject": rejects.add} if task.job.skip_bad_lines else {}))
    flow = Flow(task.parts, reading)
    with closing(ShardSeries(task, context, flow)) as series, closing(rejects):
        with context.crew.core():
            try:
                groups = row_groups(_until_stale(flow, context), task.group_bytes)
                fresh = _after_reused(groups, task, context, series)
                for rows, group in context.crew.map(
                    lambda rows: (rows, series.encode(rows)), fresh
                ):
                    series.add(rows, group)
                    del rows, group  # Or they stay in memory while the next are read.
            except DriftError:
                if task.mode is Mode.WRITE:
                    return Outcome(shape=reading.shape)
                flow.drain()
                return Outcome(rows=flow.rows, shape=reading.shape)
            except KeyboardInterrupt:  # Only a stream, on the calling thread, gets this.
                context.crew.stop.set()
                raise
        return Outcome(
            series.finish(),
            rejects.finish(context.crew.stop),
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


def _reuse_all(task: Task, context: Context) -> Outcome:
    earlier, shards = task.earlier, []
    for index, old in enumerate(earlier.shards):
        context.crew.check()
        shards.append(renamed(task.job, old, task.names.shard(index)))
    rejects = [renamed(task.job, old, task.names.rejects) for old in earlier.rejects]
    context.advance(task.size)
    return replace(earlier, shards=shards, rejects=rejects, reused=len(shards), schema=task.schema)


def _after_reused(
    groups: Iterable[Rows], task: Task, context: Context, series: ShardSeries
) -> Iterator[Rows]:
    """Reuse an earlier run's shards while their rows are the same; yield the rows after them."""
    cursor = Cursor(groups)
    for old in task.earlier.shards:
        count = old.file.rows or 0
        if task.is_provable:
            for _ in cursor.take(count):
                pass
        else:
            digest = old.digest or digest_of(task.job.target, old, context)
            if differing := _unless_same(cursor.take(count), replace(old, digest=digest)):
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
