"""Source, plan, write, verify, commit: the one package that runs the stages."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from hfx import summary
from hfx.errors import DiskFullError, HfxError, MissingError, OutageError
from hfx.export import ALREADY_MIGRATED, Export
from hfx.format import names
from hfx.format.layout import Layout
from hfx.journal import Journal
from hfx.options import Codec, Options
from hfx.parquet.encode import Encoder
from hfx.pipeline.writing import Writing
from hfx.runner import Runner
from hfx.sources.base import Source
from hfx.sources.takeover import Takeover, leftover_caches, take_over
from hfx.stages import commit
from hfx.targets.base import File, Info, Target
from hfx.tasks import Job
from hfx.text import listed

# After an error, this much finished work is kept for the next run rather than rolled back.
_WORTH_KEEPING = 1 << 30


def run(source: Source, target: Target, options: Options) -> Export:
    _require_storable(source)
    if options.dry_run:
        try:
            layout = Layout.read(target)
        except MissingError:
            layout = Layout(target, {}, None)
        return _export(source, layout, options)
    with target.session():
        return _export(source, commit.recover(target), options)


def _export(source: Source, layout: Layout, options: Options) -> Export:
    takeover = take_over(source, layout, options)
    if not takeover.source.splits:
        caches, notes = leftover_caches(layout, options)
        if not options.dry_run:
            commit.sweep(layout, caches)
        if options.codec != Codec() or options.size_cap or options.num_shards:
            notes.append("To reshard or recompress it, use `hfx convert`.")
        return summary.of_layout(layout, [ALREADY_MIGRATED, *notes])
    _require_storable(takeover.source)
    _require_acceptable(takeover, layout, options)
    source, target, runner = takeover.source, layout.target, Runner(options)
    with closing(runner):
        parts = [part for split in source.splits for part in split.parts]
        runner.require_visible([file for part in parts for file in part.files], "source")
        encoder = Encoder(options.codec, target.deduplicates)
        job = Job(names.new_id(), target, encoder, options.on_error == "skip", runner.is_remote)
        writing = Writing(source, layout, options, job, runner)
        if options.dry_run:
            plans = writing.plan(writing.works)
            return summary.of_plan(takeover, layout, writing.settle(), plans)

        previous = summary.previous_rows(takeover, layout)
        scope = [(config, None) for config in sorted(source.whole_configs)]
        transaction = commit.Transaction(layout, job.id, [*scope, *writing.namer.splits])
        journal = Journal(layout, job.id)
        with _undone_on_failure(transaction, journal, runner):
            transaction.begin(layout, writing.namer.prefixes)
            _require_shared_destination(job, runner)
            writing.write(journal, verify=options.verify or bool(takeover.removals))
            for part in parts:
                part.close()
            committed = transaction.commit(_delivery(takeover, writing, target))
    journal.clear(transaction.ended, consulted=True)
    outcomes = [(work.split, outcome) for work in writing.works for outcome in work.outcomes]
    return summary.of_commit(takeover, layout, previous, committed, outcomes, options)


def _delivery(takeover: Takeover, writing: Writing, target: Target) -> commit.Delivery:
    source = takeover.source
    return commit.Delivery(
        [work.written() for work in writing.works],
        source.whole_configs,
        source.about,
        takeover.removals,
        protected=source.inputs_within(target),
    )


@contextmanager
def _undone_on_failure(
    transaction: commit.Transaction, journal: Journal, runner: Runner
) -> Iterator[None]:
    """Roll back, unless running again can use what is finished, or a task may still write."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception):
            is_large = journal.finished_bytes >= _WORTH_KEEPING
            keep = isinstance(error, OutageError) or (
                is_large and not isinstance(error, DiskFullError)
            )
        else:
            keep = journal.finished_bytes > 0
        undone = True
        if runner.is_quiet and not keep:
            with suppress(HfxError):
                undone = transaction.roll_back()
                journal.clear(transaction.ended, consulted=False)
        if not undone and isinstance(error, HfxError):
            raise HfxError(
                "The new data is in place, but the old files could not all be removed. Running "
                f"again finishes that. {error}"
            ) from error
        raise


def _require_shared_destination(job: Job, runner: Runner) -> None:
    """Only this export has its intent record, so a worker that sees it sees the same folder."""
    if runner.is_remote:
        record = names.intent_of(job.id)
        info = job.target.info(record) or Info(0, "", "")
        runner.require_visible([File(job.target, record, info)], "destination")


def _require_storable(source: Source) -> None:
    for split in source.splits:
        names.require_config_name(split.config)
        if split.schema and (split.rows != 0 or not split.schema.spec) and split.parts:
            split.schema.require_storable()


def _require_acceptable(takeover: Takeover, layout: Layout, options: Options) -> None:
    commit.require_card_in_charge(layout)
    source = takeover.source
    counted = options.num_shards if isinstance(options.num_shards, Mapping) else {}
    if unknown := set(map(str, counted)) - {split.name for split in source.splits}:
        raise HfxError(f"num_shards names splits that are not there: {listed(sorted(unknown))}.")
    if source.is_unnamed and not any(split.append for split in source.splits):
        config, name = source.splits[0].key
        there = {split.key for split in layout.splits} | takeover.previous_rows.keys()
        others = sorted(repr(split) for owner, split in there if owner == config and split != name)
        if others and (config, name) in there:
            raise HfxError(
                f"This would replace the split {name!r} in {layout.target}, beside "
                f"{listed(others)}. A dataset's own name can mislead, so say which split is meant: "
                f"split={name!r} (--split), or another name."
            )
