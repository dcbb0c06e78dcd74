"""Source, plan, write, verify, commit: the one place that runs the stages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import islice
from typing import Any

from hfx import summary
from hfx.crew import Result
from hfx.errors import DiskFullError, HfxError, MissingError, OutageError
from hfx.export import Export
from hfx.features.schema import Schema
from hfx.features.shape import Shape
from hfx.features.spec import ConflictError, widen
from hfx.format import names
from hfx.format.arrange import Arrangement, Arrival
from hfx.format.layout import Layout
from hfx.format.namer import Namer
from hfx.journal import Journal
from hfx.options import Options
from hfx.parquet.encode import Encoder
from hfx.progress import progress
from hfx.runner import Context, Runner
from hfx.shards import store_attachment
from hfx.sources.base import Source, Split
from hfx.sources.parquet import parquet_parts
from hfx.sources.takeover import Takeover, take_over
from hfx.stages import commit, plan, verify, write
from hfx.targets.base import File, Info, Target
from hfx.tasks import Finished, Job, Outcome, Task
from hfx.text import fingerprint, listed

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
        if not options.dry_run:
            commit.sweep(layout)
        return summary.of_layout(layout, notes=["Already migrated."])
    _require_storable(takeover.source)
    _require_acceptable(takeover, layout, options)
    runner = Runner(options)
    with closing(runner.crew):
        export = _Export(takeover, layout, options, runner)
        return export.estimate() if options.dry_run else export.carry_out()


@dataclass
class _Work:
    """One split of the source on its way through the stages."""

    split: Split
    # What its own rows need, and what it must be written with to fit in.
    own: Schema | None
    schema: Schema | None = None
    tasks: list[Task] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    attachments: list[Finished] = field(default_factory=list)

    @property
    def shards(self) -> list[Finished]:
        return [shard for outcome in self.outcomes for shard in outcome.shards]

    @property
    def rows(self) -> int | None:
        return sum(outcome.rows for outcome in self.outcomes) if self.outcomes else self.split.rows

    def expected(self) -> Arrival:
        patterns = [] if self.rows == 0 else ["not written yet"]
        features = self.own.spec if self.own else None
        return Arrival(*self.split.key, self.split.append, features, patterns)

    def written(self) -> Arrival:
        rejects = [file for outcome in self.outcomes for file in outcome.rejects]
        return replace(
            self.expected(),
            patterns=names.patterns_for(shard.file.path for shard in self.shards),
            shards=[shard.file for shard in self.shards],
            attachments=[each.file for each in (*self.attachments, *rejects)],
        )


class _Export:
    def __init__(self, takeover: Takeover, layout: Layout, options: Options, runner: Runner):
        self._takeover, self._source = takeover, takeover.source
        self._layout, self._options, self._runner = layout, options, runner
        target = layout.target
        encoder = Encoder(options.codec, target.deduplicates)
        skip = options.on_error == "skip"
        self._job = Job(names.new_id(), target, encoder, skip, runner.is_remote)
        self._works = [_Work(split, split.schema) for split in self._source.splits]
        self._namer = Namer(layout, [split.key for split in self._source.splits], self._job.id)
        self._settle()

    def estimate(self) -> Export:
        plans = self._plan(self._works)
        self._infer([(work, each.shape) for work, each in zip(self._works, plans, strict=True)])
        return summary.of_plan(self._takeover, self._layout, self._settle(), plans)

    def carry_out(self) -> Export:
        source, job = self._source, self._job
        scope = [(config, None) for config in sorted(source.whole_configs)]
        transaction = commit.Transaction(self._layout, job.id, [*scope, *self._namer.splits])
        self._journal = Journal(self._layout, job.id)
        previous = summary.previous_rows(self._takeover, self._layout)
        with self._undone_on_failure(transaction):
            transaction.begin(self._layout, self._namer.prefixes)
            self._require_shared_storage()
            self._write()
            self._verify(self._works)
            for split in source.splits:
                for part in split.parts:
                    part.close()
            root = f"{job.target.address.rstrip('/')}/"
            committed = transaction.commit(
                commit.Delivery(
                    [work.written() for work in self._works],
                    source.whole_configs,
                    source.about,
                    self._takeover.removals,
                    protected={file.address.removeprefix(root) for file in source.inputs},
                )
            )
        self._journal.clear(transaction.ended, consulted=True)
        outcomes = [(work.split, outcome) for work in self._works for outcome in work.outcomes]
        return summary.of_commit(
            self._takeover, self._layout, previous, committed, outcomes, self._options
        )

    def _write(self) -> None:
        """Write with the features that are known or guessed, then again what proved wider."""
        works = self._works
        plans = self._plan(works)
        guesses = self._infer([(w, each.shape) for w, each in zip(works, plans, strict=True)], True)
        for work in works:
            work.schema = work.schema or work.own
        with suppress(HfxError):  # A guess that does not fit what stays may yet widen.
            self._settle()
        for work in works:
            shape = guesses.get(work.split.config) if work.split.shape else None
            must_count = self._shard_count(work) and work.split.rows is None
            scan_only = (
                bool(must_count or (shape and not shape.fields)) and not work.split.is_stream
            )
            self._retask(work, shape=shape, scan_only=scan_only)
        self._run(works, "Writing")

        shapes = self._infer([(work, each.shape) for work in works for each in work.outcomes])
        self._unify_streams()
        self._settle()
        again = [work for work in works if self._needs_rewriting(work, shapes)]
        self._verify([work for work in again if work.split.is_stream])
        for work in again:
            self._prepare_rewriting(work, shapes.get(work.split.config))
        self._run(again, "Rewriting")
        if any(work.rows and not all(each.complete for each in work.outcomes) for work in again):
            raise HfxError("The source changed while it was being converted. Run again.")

        for work in works:
            work.attachments = [
                store_attachment(self._job, self._namer.names(work.split.key), attachment)
                for attachment in work.split.attachments
            ]
            for attachment in work.attachments:
                self._journal.add(attachment)
        self._journal.publish()

    def _plan(self, works: Sequence[_Work]) -> list[plan.Plan]:
        splits = [replace(work.split, schema=work.schema) for work in works]
        surveys = [plan.Survey(split, self._job, self._options.dry_run) for split in splits]
        probes = [probe for survey in surveys for probe in survey.probes]
        samples = iter(self._runner.run(plan.take_sample, probes))
        plans = []
        for work, survey in zip(works, surveys, strict=True):
            own = list(islice(samples, len(survey.probes)))
            plans.append(survey.plan(own, self._namer.names(work.split.key), self._options))
            work.tasks = plans[-1].tasks
        return plans

    def _infer(
        self, seen: Sequence[tuple[_Work, Shape | None]], recall: bool = False
    ) -> dict[str, Shape]:
        """One shape for each config, so that its splits get the same features."""
        shapes: dict[str, Shape] = {}
        for work, shape in seen:
            if shape:
                shapes[work.split.config] = shapes.get(work.split.config, shape).merge(shape)
        for config in shapes if recall else ():
            shapes[config] = self._journal.earlier_shape(self._inputs_key(config)) or shapes[config]
        for work in self._works:
            if work.split.shape and work.split.config in shapes:
                work.own = shapes[work.split.config].schema
        return shapes

    def _inputs_key(self, config: str) -> str:
        parts = [part for w in self._works if w.split.config == config for part in w.split.parts]
        inputs = [part.identity or self._job.id for part in parts]
        return fingerprint(config, inputs, self._job.skip_bad_lines)

    def _unify_streams(self) -> None:
        """Streams without features share the widest ones in their config, where they can."""
        streams = [work for work in self._works if work.split.is_stream and not work.split.schema]
        for work in streams:
            peers = [peer for peer in streams if peer.split.config == work.split.config]
            work.own = work.outcomes[0].schema
            with suppress(ConflictError):
                specs = [schema.spec for peer in peers if (schema := peer.outcomes[0].schema)]
                work.own = Schema(reduce(widen, specs))

    def _settle(self) -> Arrangement:
        """Fit the splits in among those that stay."""
        arrivals = [work.expected() for work in self._works]
        found = Arrangement(self._layout, arrivals, self._source.whole_configs, self._job.id)
        for work, spec in zip(self._works, found.features, strict=True):
            work.schema = Schema(spec) if spec and work.own and work.rows != 0 else work.own
        return found

    def _needs_rewriting(self, work: _Work, shapes: Mapping[str, Shape]) -> bool:
        if not work.rows:
            return False
        if work.split.is_stream and self._shard_count(work):
            return True
        shape = shapes.get(work.split.config)
        return (
            not all(outcome.complete for outcome in work.outcomes)
            or any(shard.schema != work.schema for shard in work.shards)
            or any(
                task.shape and shape and task.shape.recipe != shape.recipe for task in work.tasks
            )
        )

    def _prepare_rewriting(self, work: _Work, shape: Shape | None) -> None:
        if work.split.is_stream:  # Its rows are now in its shards alone.
            self._journal.publish()
            parts = parquet_parts([(self._file(shard), "") for shard in work.shards])
            work.split = replace(work.split, parts=parts)
            self._plan([work])
            return
        if (count := self._shard_count(work)) and work.split.rows is None:
            work.tasks = plan.in_fixed_shards(work.tasks, work.rows or 0, count)
        if shape and work.split.shape:
            self._journal.note_shape(self._inputs_key(work.split.config), shape)
        token = self._namer.names(work.split.key).token
        work.tasks = [replace(task, names=replace(task.names, token=token)) for task in work.tasks]
        self._retask(work, shape=shape if work.split.shape else None, scan_only=False)

    def _retask(self, work: _Work, **changes: Any) -> None:
        schema = work.schema or Schema({})
        work.tasks = [replace(task, schema=schema, **changes) for task in work.tasks]

    def _run(self, works: Sequence[_Work], title: str) -> None:
        drifted: set[str] = set()

        def prepared(task: Task) -> Task:
            if task.split[0] in drifted:  # It would only be written again.
                return replace(task, scan_only=True)
            return replace(task, earlier=self._journal.earlier(task))

        def done(task: Task, outcome: Outcome) -> None:
            self._journal.note_outcome(task, outcome)
            if task.shape and not outcome.complete:
                drifted.add(task.split[0])

        tasks = [task for work in works for task in work.tasks]
        outcomes = iter(self._each(write.write, tasks, title, prepared, done))
        for work in works:
            work.outcomes = list(islice(outcomes, len(work.tasks)))

    def _verify(self, works: Sequence[_Work]) -> None:
        if self._options.verify or self._takeover.removals:
            self._journal.publish()
            pairs = [pair for work in works for pair in zip(work.tasks, work.outcomes, strict=True)]
            tasks = [replace(task, earlier=outcome) for task, outcome in pairs if outcome.shards]
            self._each(verify.compare, tasks, "Verifying")

    def _each(
        self,
        stage: Callable[[Task, Context], Result],
        tasks: Sequence[Task],
        title: str,
        prepared: Callable[[Task], Task] = lambda task: task,
        done: Callable[[Task, Result], None] = lambda task, result: None,
    ) -> list[Result]:
        """Run a stage under one progress bar: streams on this thread, the rest on the runner."""
        if not tasks:
            return []
        has_stream = any(task.is_stream for task in tasks)
        with progress(title, None if has_stream else sum(task.size for task in tasks)) as advance:

            def context(task: Task) -> dict[str, Any]:
                return {"advance": advance, "report": partial(self._journal.note_shard, task)}

            def ended(task: Task, result: Result) -> None:
                done(task, result)
                advance(task.size if self._runner.is_remote else 0)

            results = {
                here: iter(
                    self._runner.run(
                        stage,
                        (prepared(task) for task in tasks if task.is_stream == here),
                        context=context,
                        done=ended,
                        here=here,
                    )
                )
                for here in (False, True)
            }
        return [next(results[task.is_stream]) for task in tasks]

    def _require_shared_storage(self) -> None:
        if self._runner.is_remote:
            parts = [part for split in self._source.splits for part in split.parts]
            self._runner.require_visible([file for part in parts for file in part.files], "source")
            record = names.intent_of(self._job.id)
            info = self._job.target.info(record) or Info(0, "", "")
            self._runner.require_visible([File(self._job.target, record, info)], "destination")

    def _shard_count(self, work: _Work) -> int | None:
        return self._options.shards_for(work.split.name)

    def _file(self, shard: Finished) -> File:
        target = self._job.target
        return File(target, shard.file.path, target.info(shard.file.path) or Info(0, "", ""))

    @contextmanager
    def _undone_on_failure(self, transaction: commit.Transaction) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            finished = self._journal.finished_bytes
            if isinstance(error, Exception):
                keep = finished >= _WORTH_KEEPING and not isinstance(error, DiskFullError)
            else:
                keep = finished > 0
            undone = True
            if self._runner.is_quiet and not keep and not isinstance(error, OutageError):
                with suppress(HfxError):
                    undone = transaction.roll_back()
                    self._journal.clear(transaction.ended, consulted=False)
            if not undone and isinstance(error, HfxError):
                raise HfxError(
                    f"The new data is in place, but the old files could not all be removed. "
                    f"Running again finishes that. {error}"
                ) from error
            raise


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
                f"{listed(others)}. Both halves of train_test_split call themselves 'train', so "
                f"say which split is meant: split={name!r}, or another name."
            )
