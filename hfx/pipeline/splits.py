"""Plan the splits of an export, and write them in as many attempts as their features need."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.progress import log
from hfx.common.text import fingerprint
from hfx.format import names
from hfx.format.assignment import NewSplit
from hfx.format.manifest import StoredFile
from hfx.format.namer import ShardNamer
from hfx.format.snapshot import Snapshot
from hfx.pipeline import attempts, passes, plan
from hfx.pipeline.attempts import Attempt, Destination, SplitState
from hfx.pipeline.journal import Journal
from hfx.pipeline.outgoing import store_attachment
from hfx.pipeline.runner import Runner
from hfx.pipeline.tasks import ExportContext
from hfx.sources.base import Source, Split
from hfx.sources.parquet import ParquetPart


class SplitWriter:
    """Turns a source into stored shards, which no reader sees yet."""

    def __init__(
        self,
        source: Source,
        snapshot: Snapshot,
        export: ExportContext,
        options: Options,
        runner: Runner,
    ) -> None:
        self._source, self._export, self._options, self._runner = source, export, options, runner
        keys = [split.key for split in source.splits]
        appended = {split.key for split in source.splits if split.append}
        self.namer = ShardNamer(snapshot, keys, appended, export.id)
        self.destination = Destination(
            snapshot, source.whole_configs, export.id, self.namer, options
        )
        states = [SplitState(split, split.types) for split in source.splits]
        self.destination.assign(states)  # Refuse now what is already known not to fit.
        self.states = attempts.fitted(states, self.destination)

    def planned(self) -> tuple[list[plan.Plan], list[SplitState]]:
        splits = [replace(state.split, schema=state.schema) for state in self.states]
        shard_names = [self.namer.names(at) for at in range(len(splits))]
        plans = plan.plan(splits, shard_names, self._export, self._options, self._runner)
        pairs = zip(self.states, plans, strict=True)
        return plans, [replace(state, tasks=each.tasks, types=each.types) for state, each in pairs]

    def write(self, journal: Journal, verify: bool) -> Sequence[SplitState]:
        keys = self._inputs_keys()
        planned = [
            replace(s, types=s.types and journal.earlier_types(keys[s.split.config], s.types))
            for s in self.planned()[1]
        ]
        attempt = attempts.first_attempt(planned, self.destination)
        while not attempt.is_last:
            title = "Rewriting" if attempt.number else "Writing"
            results = passes.write_all(attempt.tasks, title, self._runner, journal)
            attempt = attempts.next_attempt(attempt, results, self.destination)
            again = {s.split.config: s for s in attempt.states if s.is_pending}
            for config, state in again.items():
                log.info("Writing %r again, now that more of its rows are known.", config)
                if state.types and not state.split.is_stream:
                    journal.note_types(keys[config], state.types)
            attempt = self._with_streams_reopened(attempt, journal, verify)
        states, inputs = attempt.states, self._source.inputs
        if inputs and all(s.types and not (s.rows or s.rejects) for s in states):
            raise HfxError(f"{inputs[0]} is empty: the source holds no records.")
        self._require_rows_left(states)
        return states

    def _with_streams_reopened(self, attempt: Attempt, journal: Journal, verify: bool) -> Attempt:
        """A stream cannot be read twice, so its first shards become its source."""
        states = list(attempt.states)
        for at, state in enumerate(states):
            if not (state.is_pending and state.split.is_stream):
                continue
            journal.publish()
            if verify:
                passes.verify_all([state], self._runner)
            parts = [ParquetPart(self._export.file(each.file), "", {}) for each in state.shards]
            split = replace(state.split, parts=parts, schema=state.schema, types=None)
            shard_names = [self.namer.names(at, attempt.number)]
            (again,) = plan.plan([split], shard_names, self._export, self._options, self._runner)
            states[at] = replace(state, split=split, tasks=again.tasks)
        return replace(attempt, states=states)

    def finished(self, place: int, state: SplitState, journal: Journal) -> NewSplit:
        """The split as it will be committed, with its attachments stored."""
        shard_names, seen = self.namer.names(place), Counter[str]()
        extras = []
        for attachment in state.split.attachments:  # Each append has brought its own.
            seen[attachment.name] += 1
            folder = f"{count}/" if (count := seen[attachment.name]) > 1 else ""
            unique = attachment._replace(name=folder + attachment.name)
            extras.append(store_attachment(self._export, shard_names, unique))
            journal.add(extras[-1])
        shards = _with_first_sources([each.file for each in state.shards], state.split)
        return replace(
            state.expected,
            features=state.schema.spec if shards and state.schema else state.expected.features,
            patterns=names.patterns_for(shard.path for shard in shards),
            shards=shards,
            attachments=[each.file for each in (*extras, *state.rejects)],
        )

    def _require_rows_left(self, states: Sequence[SplitState]) -> None:
        filled = {split.key for split in self.destination.snapshot.splits if split.shards}
        for state in states:
            split = state.split
            if state.rejects and not state.rows and split.key in filled and not split.append:
                raise HfxError(
                    f"Every line for split {split.name!r} is bad, and skipping them all would "
                    "empty it, so nothing was committed. Leave on_error out to see the first fault."
                )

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
