"""Plan the splits of an export, and write them in as many attempts as their features need."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import Any

from hfx.common.errors import HfxError
from hfx.common.progress import log
from hfx.common.text import fingerprint
from hfx.data.infer import is_outgrown
from hfx.format.inputs import with_digest
from hfx.format.manifest import StoredFile
from hfx.format.operations import Commit, Operation
from hfx.format.snapshot import Snapshot
from hfx.pipeline import attempts, plan, verify, write
from hfx.pipeline.attempts import Attempt, Destination, SplitState
from hfx.pipeline.journal import Journal
from hfx.pipeline.plan import ShardNamer
from hfx.pipeline.runner import Runner, run_pass
from hfx.pipeline.shards import store_attachment
from hfx.pipeline.tasks import ExportContext, Mode, Task, TaskResult, Written
from hfx.sources.base import Source, Split
from hfx.sources.parquet import ParquetPart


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
        self.states = attempts.fitted(states, self.destination)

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
        attempt = attempts.first_attempt(planned, self.destination)
        while not attempt.is_last:
            title = "Rewriting" if attempt.number else "Writing"
            results = self._write_all(attempt.tasks, title, journal)
            attempt = attempts.next_attempt(attempt, results, self.destination)
            again = {s.split.config: s for s in attempt.states if s.is_pending}
            for config, state in again.items():
                log.info("Writing %r again, now that more of its rows are known.", config)
                if state.types and not state.split.is_read_once:
                    journal.note_types(keys[config], state.types)
            attempt = self._with_shards_as_source(attempt, journal)
        states, inputs = attempt.states, self._source.inputs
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

        def reports(task: Task) -> dict[str, Any]:
            note = partial(journal.note_shard, task)
            return {"report": note, "is_outgrown": lambda: task.split[0] in outgrown}

        return run_pass(write.write, tasks, title, self._runner, prepared, done, reports)

    def _with_shards_as_source(self, attempt: Attempt, journal: Journal) -> Attempt:
        """Rows that are read only once are written again from their first shards."""
        states = list(attempt.states)
        for at, state in enumerate(states):
            if not (state.is_pending and state.split.is_read_once):
                continue
            journal.publish()
            if self._export.verifies:
                self.verify([state])
            parts = [ParquetPart(self._export.file(each), "", {}) for each in state.shards]
            split = replace(state.split, parts=parts, schema=state.schema, types=None)
            shard_names = [self.namer.names(at, attempt.number)]
            (again,) = plan.plan([split], shard_names, self._export, self._runner)
            states[at] = replace(state, split=split, tasks=again.tasks)
        return replace(attempt, states=states)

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
    return [
        replace(
            shard, sources=list(dict.fromkeys(s for path in shard.sources for s in older[path]))
        )
        for shard in shards
    ]
