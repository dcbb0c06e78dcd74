"""Write with the features that are known or guessed, and again where they prove too narrow."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import islice

from hfx.errors import HfxError
from hfx.features.schema import Schema
from hfx.features.shape import Shape, has_drifted
from hfx.features.spec import ConflictError, widen
from hfx.format.arrange import Arrangement
from hfx.format.layout import Layout
from hfx.format.namer import Namer
from hfx.journal import Journal
from hfx.options import Options
from hfx.pipeline.passes import Passes
from hfx.pipeline.work import Work
from hfx.runner import Runner
from hfx.shards.outgoing import store_attachment
from hfx.sources.base import Source
from hfx.sources.parquet import parquet_parts
from hfx.stages import plan
from hfx.targets.base import File, Info
from hfx.tasks import Job, Mode
from hfx.text import fingerprint

# A rare key usually shows early, when starting over is cheap. After this many restarts, all that
# is left gets read before anything more is written.
_RESTARTS = 3


class Writing:
    def __init__(
        self, source: Source, layout: Layout, options: Options, job: Job, runner: Runner
    ) -> None:
        self._source, self._layout, self._options = source, layout, options
        self._job, self._runner = job, runner
        self.works = [Work(split, split.schema) for split in source.splits]
        self.namer = Namer(layout, [split.key for split in source.splits], job.id)
        # One shape for each JSON config, so that its splits get the same features.
        self._shapes: dict[str, Shape] = {}
        self.settle()

    def plan(self, works: Sequence[Work]) -> list[plan.Plan]:
        splits = [replace(work.split, schema=work.schema) for work in works]
        surveys = [plan.Survey(split, self._job, self._options.dry_run) for split in splits]
        probes = [probe for survey in surveys for probe in survey.probes]
        samples = iter(self._runner.run(plan.take_sample, probes))
        plans = []
        for work, survey in zip(works, surveys, strict=True):
            own = list(islice(samples, len(survey.probes)))
            plans.append(survey.plan(own, self.namer.names(work.split.key), self._options))
            work.tasks = plans[-1].tasks
        self._learn((work, each.shape) for work, each in zip(works, plans, strict=True))
        return plans

    def settle(self) -> Arrangement:
        """Fit the splits in among those that stay."""
        arrivals = [work.expected() for work in self.works]
        found = Arrangement(self._layout, arrivals, self._source.whole_configs, self._job.id)
        for work, spec in zip(self.works, found.features, strict=True):
            work.schema = Schema(spec) if spec and work.own and work.rows != 0 else work.own
        return found

    def write(self, journal: Journal, *, verify: bool) -> None:
        passes = Passes(self._runner, journal)
        self._begin(journal)
        guesses, pending = dict(self._shapes), self.works
        for attempt in range(_RESTARTS + 2):
            title = "Rewriting" if attempt else "Writing"
            passes.write(pending, title, Mode.WRITE if attempt < _RESTARTS else Mode.WRITE_OR_SCAN)
            self._learn(((w, each.shape) for w in pending for each in w.outcomes), guesses)
            self._unify_streams()
            self._settle_guesses()
            if not (pending := list(filter(self._needs_rewriting, self.works))):
                break
            if verify:  # A stream's first shards are about to become its source.
                passes.verify([work for work in pending if work.split.is_stream])
            for work in pending:
                self._prepare_rewriting(work, journal)
        else:
            raise HfxError("The source changed while it was being converted. Run again.")
        if self._shapes and not any(
            each.rows or each.rejects for w in self.works for each in w.outcomes
        ):
            raise HfxError(f"{self._source.inputs[0]} is empty: the source holds no records.")
        for work in self.works:
            for attachment in work.split.attachments:
                names = self.namer.names(work.split.key)
                work.attachments.append(store_attachment(self._job, names, attachment))
                journal.add(work.attachments[-1])
        journal.publish()
        if verify:
            passes.verify(self.works)

    def _begin(self, journal: Journal) -> None:
        self.plan(self.works)
        for config, guess in self._shapes.items():
            self._shapes[config] = journal.earlier_shape(self._inputs_key(config)) or guess
        self._adopt_shapes()
        self._settle_guesses()
        for work in self.works:
            shape = self._shape_of(work)
            must_count = self._shard_count(work) and work.split.rows is None
            must_scan = (must_count or (shape and not shape.fields)) and not work.split.is_stream
            work.retask(shape=shape, mode=Mode.SCAN if must_scan else Mode.WRITE)

    def _learn(
        self, seen: Iterable[tuple[Work, Shape | None]], guesses: dict[str, Shape] | None = None
    ) -> None:
        for work, shape in seen:
            if shape:
                config = work.split.config
                self._shapes[config] = self._shapes.get(config, shape).merge(shape)
        for config, guess in (guesses or {}).items():
            if guess.fields:  # Which task meets a late key first depends on timing.
                self._shapes[config] = self._shapes[config].with_late_keys_sorted(guess)
        self._adopt_shapes()

    def _adopt_shapes(self) -> None:
        for work in self.works:
            if shape := self._shape_of(work):
                work.own = shape.schema

    def _unify_streams(self) -> None:
        """Streams without features share the widest ones in their config, where they can."""
        streams = [work for work in self.works if work.split.is_stream and not work.split.schema]
        for work in streams:
            peers = [peer for peer in streams if peer.split.config == work.split.config]
            work.own = work.outcomes[0].schema
            with suppress(ConflictError):
                specs = [schema.spec for peer in peers if (schema := peer.outcomes[0].schema)]
                work.own = Schema(reduce(widen, specs))

    def _settle_guesses(self) -> None:
        """While some rows are unread, features that do not fit may yet widen until they do."""
        try:
            self.settle()
        except HfxError:
            if all(work.rows is not None for work in self.works):
                raise
            for work in self.works:
                work.schema = work.schema if work.split.schema else work.own

    def _needs_rewriting(self, work: Work) -> bool:
        if work.split.is_stream and self._shard_count(work):
            return bool(work.rows)
        is_written = all(outcome.complete for outcome in work.outcomes)
        if work.rows == 0:  # All its lines may have been skipped, and those must be kept.
            return not is_written
        shape = self._shape_of(work)
        return (
            not is_written
            or any(shard.schema != work.schema for shard in work.shards)
            or any(has_drifted(task.shape, shape) for task in work.tasks)
        )

    def _prepare_rewriting(self, work: Work, journal: Journal) -> None:
        if work.rows and work.schema:
            work.schema.require_storable()
        if work.split.is_stream:  # Its rows are now in its shards alone.
            journal.publish()
            stored = [shard.file for shard in work.shards]
            files = [File(self._job.target, each.path, Info(each.bytes, "", "")) for each in stored]
            work.split = replace(work.split, parts=parquet_parts([(file, "") for file in files]))
            self.plan([work])
            return
        if (count := self._shard_count(work)) and work.tasks[0].mode is Mode.SCAN and work.rows:
            work.tasks = plan.in_fixed_shards(work.tasks, work.rows, count)
        if shape := self._shape_of(work):
            journal.note_shape(self._inputs_key(work.split.config), shape)
        token = self.namer.names(work.split.key).token
        work.tasks = [replace(task, names=replace(task.names, token=token)) for task in work.tasks]
        work.retask(shape=shape, mode=Mode.WRITE)

    def _shape_of(self, work: Work) -> Shape | None:
        return self._shapes.get(work.split.config) if work.split.shape else None

    def _shard_count(self, work: Work) -> int | None:
        return self._options.shards_for(work.split.name)

    def _inputs_key(self, config: str) -> str:
        parts = [part for w in self.works if w.split.config == config for part in w.split.parts]
        inputs = [part.identity or self._job.id for part in parts]
        return fingerprint(config, inputs, self._job.skip_bad_lines)
