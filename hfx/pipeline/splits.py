"""Plan the splits of an export, and write them in as many attempts as their features need.

Features that are inferred begin as a guess. When later rows outgrow it, their config is written
again with wider ones. Only `SplitWriter` has side effects: pure functions decide what comes next.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from io import BytesIO
from typing import Any

from hfx.common.errors import HfxError
from hfx.common.progress import log
from hfx.common.text import fingerprint
from hfx.data.infer import InferredTypes, is_outgrown
from hfx.data.schema import Schema
from hfx.data.spec import Spec, TypeConflictError
from hfx.data.widening import Widening, widen
from hfx.format.inputs import with_digest
from hfx.format.manifest import StoredFile
from hfx.format.operations import Append, Commit, Layout, Operation, Replace, Rewrite
from hfx.format.snapshot import Snapshot
from hfx.pipeline import plan, verify, write
from hfx.pipeline.journal import Journal
from hfx.pipeline.plan import ShardNamer, in_fixed_shards
from hfx.pipeline.runner import Runner, run_pass
from hfx.pipeline.shards import store_attachment
from hfx.pipeline.tasks import (
    ExportContext,
    Mode,
    Outgrown,
    Task,
    TaskResult,
    UploadedFile,
    Written,
)
from hfx.sources.base import ReadContext, Source, Split
from hfx.sources.parquet import ParquetPart
from hfx.sources.rows import RowReader

# A rare key usually shows early, when starting over is cheap. After this many restarts, all that
# is left gets read before anything more is written.
_RESTARTS = 3


@dataclass(frozen=True)
class Destination:
    """What the new splits have to fit in with."""

    snapshot: Snapshot
    # All that the call commits, apart from its operations.
    planned: Commit
    namer: ShardNamer

    def commit_of(self, states: Sequence["SplitState"]) -> Commit:
        return replace(self.planned, operations=[s.operation(self.snapshot) for s in states])

    def layout_of(self, states: Sequence["SplitState"]) -> Layout:
        return Layout(self.snapshot, self.commit_of(states))


@dataclass(frozen=True)
class SplitState:
    """One split of a source on its way to the destination."""

    split: Split
    # Where its features are inferred: all that is known, and what was known before any task ran.
    types: InferredTypes | None = None
    guess: InferredTypes | None = None
    # What it must be written with, to fit among the other splits.
    schema: Schema | None = None
    tasks: Sequence[Task] = ()
    # What its tasks returned when they last ran, and whether they have to run now.
    results: Sequence[TaskResult] = ()
    is_pending: bool = True

    @property
    def own_schema(self) -> Schema | None:
        """What its own rows need."""
        is_known = self.types and (self.types.spec or self.results)
        return self.types.schema if self.types and is_known else self.split.schema

    @property
    def inferred(self) -> InferredTypes | None:
        """What was found out of its types, by its tasks or before them."""
        return self.types or self.split.inferred

    @property
    def written(self) -> list[Written]:
        return [result for result in self.results if isinstance(result, Written)]

    @property
    def shards(self) -> list[UploadedFile]:
        return [shard for result in self.written for shard in result.shards]

    @property
    def reused_shards(self) -> list[UploadedFile]:
        return [shard for result in self.written for shard in result.shards[: result.reused]]

    @property
    def skipped(self) -> int:
        return sum(result.skipped for result in self.written)

    @property
    def rows(self) -> int | None:
        counts = [result.rows for result in self.results if not isinstance(result, Outgrown)]
        return sum(counts) if counts and len(counts) == len(self.results) else self.split.rows

    def operation(self, snapshot: Snapshot) -> Operation:
        """What its commit will do, as far as that is known before its shards are named."""
        split, features = self.split, self.own_schema.spec if self.own_schema else None
        is_widened = split.schema and self.schema and split.schema.spec != self.schema.spec
        text_fields = list(self.inferred.text_fields() if self.inferred else ())
        details = replace(
            split.details,
            own_features=split.details.own_features or (features if is_widened else None),
            json_text=split.details.json_text or text_fields,
        )
        known: dict[str, Any] = {"config": split.config, "name": split.name, "details": details}
        known |= {"features": features, "rows": self.rows}
        if split.append:
            return Append(**known)
        if base := split.rewrites:
            return Rewrite(**known, base=base, widens=features != snapshot.features_of(base))
        return Replace(**known, converts=split.inputs, reads=split.origin.reads(snapshot))


def first_attempt(planned: Sequence[SplitState], destination: Destination) -> list[SplitState]:
    """Rows are scanned first where they must be counted, or no sample has shown a column."""
    states = []
    for state in fitted(with_shared_types(planned), destination):
        split = state.split
        must_count = split.settings.num_shards and split.rows is None
        must_scan = must_count or (state.types and not state.types.spec)
        must_scan = must_scan and not split.is_read_once
        state = _with_tasks(state, state.tasks, Mode.SCAN if must_scan else Mode.WRITE)
        states.append(replace(state, guess=state.types))
    return states


def next_attempt(
    last: Sequence[SplitState], results: Iterable[TaskResult], number: int, destination: Destination
) -> list[SplitState]:
    """`results` are those of the pending tasks. What is read once and pending must be reopened."""
    returned, states = iter(results), []
    for state in last:
        if state.is_pending:
            state = replace(state, results=[next(returned) for _ in state.tasks])
            seen = [result.types for result in state.results if result.types]
            try:
                state = replace(state, types=state.types and _merged([state.types, *seen]))
            except TypeConflictError as conflict:
                raise HfxError(
                    f"In split {state.split.name!r}, {conflict} as in the rows before. Make the "
                    "values one type, or give features=."
                ) from None
        states.append(state)
    states = fitted(with_shared_types(states), destination)
    states = [_next(state, at, number, destination) for at, state in enumerate(states)]
    if number > _RESTARTS + 1 and any(state.is_pending for state in states):
        raise HfxError("The source changed while it was being converted. Run again.")
    return states


def with_shared_types(states: Sequence[SplitState]) -> list[SplitState]:
    """The splits of a config get the same features, if any hold the rows of all."""
    by_config: dict[str, list[SplitState]] = {}
    for state in filter(lambda state: state.types, states):
        by_config.setdefault(state.split.config, []).append(state)
    shared = {}
    for config, members in by_config.items():
        with suppress(TypeConflictError):
            types, guess = _merged(each.types for each in members), members[0].guess
            shared[config] = types.ordered_after(guess) if guess else types
    return [replace(s, types=s.types and shared.get(s.split.config, s.types)) for s in states]


def with_shared_features(source: Source) -> Source:
    """Splits of the same columns stay in one config, where stock would else force one's types."""
    by_config: dict[str, list[Split]] = {}
    appended = {split.config for split in source.splits if split.append or split.rewrites}
    for split in source.splits:
        if split.schema and split.rows != 0 and split.config not in appended:
            by_config.setdefault(split.config, []).append(split)
    shared = {split.key: split for members in by_config.values() for split in _shared(members)}
    return replace(source, splits=[shared.get(split.key, split) for split in source.splits])


def fitted(states: Sequence[SplitState], destination: Destination) -> list[SplitState]:
    """While some rows are unread, features that do not fit may yet widen until they do."""
    try:
        specs = destination.layout_of(states).features
    except HfxError:
        if all(state.rows is not None or not state.types for state in states):
            raise
        return [s if s.split.schema else replace(s, schema=s.own_schema) for s in states]
    return [
        replace(s, schema=Schema(spec) if spec and s.own_schema and s.rows != 0 else s.own_schema)
        for s, spec in zip(states, specs, strict=True)
    ]


def _shared(splits: Sequence[Split]) -> Sequence[Split]:
    specs = [split.schema.spec for split in splits if split.schema]
    try:
        wide = reduce(widen, specs)
    except TypeConflictError:
        return []
    widened = []
    for split, own in zip(splits, specs, strict=True):
        if own != wide:
            widening = Widening(own, wide)
            details = replace(split.details, own_features=split.details.own_features or own)
            if not widening.keeps_shapes or (widening.doubtful_columns and not _fits(split, wide)):
                return []
            widened.append(replace(split, schema=Schema(wide), details=details))
    return widened


def _fits(split: Split, wide: Spec) -> bool:
    if split.is_read_once:  # It cannot be looked at first.
        return False
    try:
        deque(RowReader(split.parts, ReadContext(Schema(wide))), maxlen=0)
    except HfxError:
        return False
    return True


def _merged(types: Iterable[InferredTypes | None]) -> InferredTypes:
    return reduce(lambda one, other: one.merge(other), filter(None, types))


def _next(state: SplitState, place: int, number: int, destination: Destination) -> SplitState:
    count = state.split.settings.num_shards
    if _is_done(state, count):
        return replace(state, is_pending=False)
    if state.rows and state.schema:
        state.schema.require_storable()
    tasks, token = state.tasks, destination.namer.names(place, number).token
    if count and tasks[0].mode is Mode.SCAN and state.rows:
        tasks = in_fixed_shards(tasks, state.rows, count)
    tasks = [replace(task, names=replace(task.names, token=token)) for task in tasks]
    return _with_tasks(state, tasks, Mode.WRITE if number < _RESTARTS else Mode.WRITE_OR_SCAN)


def _is_done(state: SplitState, shard_count: int | None) -> bool:
    # An edit in place leaves its shards as they were cut.
    if shard_count and state.rows and state.split.is_read_once and not state.split.old_shards:
        return False
    if len(state.written) < len(state.results):
        return False
    return state.rows == 0 or not (
        any(shard.schema != state.schema for shard in state.shards)
        or any(is_outgrown(result.types, state.types) for result in state.results)
    )


def _with_tasks(state: SplitState, tasks: Sequence[Task], mode: Mode) -> SplitState:
    schema = state.schema or Schema({})
    tasks = [replace(task, schema=schema, types=state.types, mode=mode) for task in tasks]
    return replace(state, tasks=tasks, is_pending=True)


class SplitWriter:
    """Turns a source into stored shards, which no reader sees yet."""

    def __init__(
        self, source: Source, snapshot: Snapshot, export: ExportContext, runner: Runner
    ) -> None:
        self._source, self._export, self._runner = source, export, runner
        keys = [split.key for split in source.splits]
        appended = {split.key for split in source.splits if split.append}
        self.namer = ShardNamer(snapshot, keys, appended, export.id)
        planned = Commit(
            export.id,
            (),
            source.whole_configs,
            source.retired,
            source.retired_splits,
            source.inputs_within(snapshot.store),
            source.about,
            source.card,
            source.identity if any(s.reads_itself(snapshot) for s in source.splits) else None,
        )
        self.destination = Destination(snapshot, planned, self.namer)
        states = [SplitState(split, split.types) for split in source.splits]
        self.destination.layout_of(states)  # Refuse now what is already known not to fit.
        self.states = fitted(states, self.destination)

    def planned(self, dry_run: bool = False) -> tuple[list[plan.Plan], list[SplitState]]:
        splits = [replace(state.split, schema=state.schema) for state in self.states]
        shard_names = [self.namer.names(at) for at in range(len(splits))]
        plans = plan.plan(splits, shard_names, self._export, self._runner, dry_run)
        pairs = zip(self.states, plans, strict=True)
        return plans, [replace(state, tasks=each.tasks, types=each.types) for state, each in pairs]

    def write(self, journal: Journal) -> Sequence[SplitState]:
        keys = self._inputs_keys()
        planned = [
            replace(s, types=s.types and journal.earlier_types(keys[s.split.config], s.types))
            for s in self.planned()[1]
        ]
        states, number = first_attempt(planned, self.destination), 0
        while pending := [state for state in states if state.is_pending]:
            tasks = [task for state in pending for task in state.tasks]
            results = self._write_all(tasks, "Rewriting" if number else "Writing", journal)
            number += 1
            states = next_attempt(states, results, number, self.destination)
            again = {state.split.config: state for state in states if state.is_pending}
            for config, state in again.items():
                log.info("Writing %r again, now that more of its rows are known.", config)
                if state.types and not state.split.is_read_once:
                    journal.note_types(keys[config], state.types)
            states = [self._reopened(at, each, number, journal) for at, each in enumerate(states)]
        inputs = self._source.inputs
        if inputs and all(s.types and not (s.rows or s.skipped) for s in states):
            raise HfxError(f"{inputs[0]} is empty: the source holds no records.")
        return states

    def verify(self, states: Sequence[SplitState]) -> None:
        pairs = [pair for state in states for pair in zip(state.tasks, state.written, strict=True)]
        tasks = [replace(task, earlier_shards=done.shards) for task, done in pairs if done.shards]
        verify.compare_all(tasks, "Verifying", self._runner)

    def finished(self, place: int, state: SplitState, journal: Journal) -> Operation:
        """What the commit does to the split, with its attachments stored."""
        shard_names, seen = self.namer.names(place), Counter[str]()
        operation, extras = state.operation(snapshot := self.destination.snapshot), []
        # Each append has brought its own.
        for attachment in state.split.attachments_for(snapshot, operation):
            seen[attachment.name] += 1
            folder = f"{count}/" if (count := seen[attachment.name]) > 1 else ""
            unique = attachment._replace(name=folder + attachment.name)
            extras.append(store_attachment(self._export, shard_names, unique))
            journal.add(extras[-1])
        shards = _with_first_sources([each.file for each in state.shards], state.split)
        contents = {name: text for each in state.written for name, text in each.contents.items()}
        records = [
            with_digest(record, contents[record.name]) if record.name in contents else record
            for record in operation.details.inputs
        ]
        return replace(
            operation,
            features=state.schema.spec if shards and state.schema else operation.features,
            rows=state.rows or 0,
            details=replace(operation.details, inputs=records),
            shards=shards,
            attachments=[each.file for each in extras],
        )

    def _write_all(self, tasks: Sequence[Task], title: str, journal: Journal) -> list[TaskResult]:
        """Once a task has outgrown its features, the others of its config stop writing too."""
        outgrown: set[str] = set()

        def prepared(task: Task) -> Task:
            if task.mode is not Mode.SCAN and task.split[0] in outgrown and not task.is_read_once:
                return replace(task, mode=Mode.SKIP if task.mode is Mode.WRITE else Mode.SCAN)
            return task if task.mode is Mode.SCAN else journal.resumed(task)

        def done(task: Task, result: TaskResult) -> None:
            if isinstance(result, Written):
                if result.rejects:
                    write.keep_rejects(task, BytesIO(result.rejects))
                journal.note_written(task, result)
            if is_outgrown(task.types, result.types) and not task.is_read_once:
                outgrown.add(task.split[0])

        reports = {"report": journal.note_shard, "outgrown": outgrown}
        return run_pass(write.write, tasks, title, self._runner, prepared, done, **reports)

    def _reopened(self, place: int, state: SplitState, number: int, journal: Journal) -> SplitState:
        """Rows that are read only once are written again from their first shards."""
        if not (state.is_pending and state.split.is_read_once):
            return state
        journal.publish()
        if self._export.verifies:
            self.verify([state])
        parts = [ParquetPart(self._export.file(each), "", {}) for each in state.shards]
        split = replace(state.split, parts=parts, schema=state.schema, types=None)
        (again,) = plan.plan([split], [self.namer.names(place, number)], self._export, self._runner)
        return replace(state, split=split, tasks=again.tasks)

    def _inputs_keys(self) -> dict[str, str]:
        """By config: equal for runs that read the same rows."""
        inputs: dict[str, list[str]] = {split.config: [] for split in self._source.splits}
        for split in self._source.splits:
            inputs[split.config] += [part.identity or self._export.id for part in split.parts]
        return {config: fingerprint(config, each) for config, each in inputs.items()}


def _with_first_sources(shards: list[StoredFile], split: Split) -> list[StoredFile]:
    """A shard that is made of older shards names what those were made of."""
    if not split.rewrites:
        return shards
    older = {shard.path: shard.sources for shard in split.rewrites.shards}

    def first_sources(shard: StoredFile) -> list[str]:
        return list(dict.fromkeys(name for path in shard.sources for name in older[path]))

    return [replace(shard, sources=first_sources(shard)) for shard in shards]
