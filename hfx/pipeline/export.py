"""Run the steps of one export: plan, write, verify, commit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace

from hfx.common.errors import BadLineError, DiskFullError, HfxError, MissingError, OutageError
from hfx.common.options import Options
from hfx.common.progress import log
from hfx.common.text import fingerprint, listed
from hfx.format import names
from hfx.format.assignment import NewSplit, SplitAssignment
from hfx.format.namer import ShardNamer
from hfx.format.snapshot import Snapshot
from hfx.parquet.encode import Encoder
from hfx.pipeline import attempts, commit, passes, plan
from hfx.pipeline.attempts import Attempt, Destination, SplitState
from hfx.pipeline.journal import Journal
from hfx.pipeline.outgoing import store_attachment
from hfx.pipeline.runner import Runner
from hfx.pipeline.tasks import ExportContext
from hfx.sources.base import Source
from hfx.sources.parquet.part import ParquetPart
from hfx.stores.base import File, FileInfo, Locking, Removal, Repository, Store

# After an error, this much finished work is kept for the next run rather than rolled back.
_WORTH_KEEPING = 1 << 30


@contextmanager
def opened(store: Store, dry_run: bool) -> Iterator[Snapshot]:
    """The destination as it is, once what an earlier export left undone is finished."""
    if dry_run:
        snapshot = Snapshot(store, {}, None)
        with suppress(MissingError):
            snapshot = Snapshot.read(store)
        yield snapshot
        return
    with store.session(), store.lock() if isinstance(store, Locking) else nullcontext():
        yield commit.recover(store)


def require_storable(source: Source) -> None:
    for split in source.splits:
        names.require_config_name(split.config)
        if split.schema and (split.rows != 0 or not split.schema.spec) and split.parts:
            split.schema.require_storable()


class Pipeline:
    """One export of a source to a destination."""

    def __init__(self, source: Source, snapshot: Snapshot, options: Options) -> None:
        require_storable(source)
        commit.require_card_in_charge(snapshot)
        counted = options.num_shards if isinstance(options.num_shards, Mapping) else {}
        if unknown := sorted(set(map(str, counted)) - {split.name for split in source.splits}):
            raise HfxError(f"num_shards names splits that are not there: {listed(unknown)}.")
        self._source, self._snapshot, self._options = source, snapshot, options
        self._runner, store = Runner(options), snapshot.store
        encoder = Encoder(options.codec, content_defined=isinstance(store, Repository))
        skip = options.on_error == "skip"
        self._export = ExportContext(names.new_id(), store, encoder, skip, self._runner.is_remote)
        self._namer = ShardNamer(snapshot, [split.key for split in source.splits], self._export.id)
        whole = source.whole_configs
        self._destination = Destination(snapshot, whole, self._export.id, self._namer, options)
        self._parts = [part for split in source.splits for part in split.parts]
        states = [SplitState(split, split.types) for split in source.splits]
        self._destination.assign(states)  # Refuse now what is already known not to fit.
        self._states = attempts.fitted(states, self._destination)

    def estimate(self) -> tuple[list[plan.Plan], list[SplitState], SplitAssignment]:
        """What a run would write."""
        with closing(self._runner):
            plans, states = self._plan()
        states = attempts.with_shared_types(states)
        return plans, states, self._destination.assign(states)

    def run(self, retired: Sequence[Removal] = ()) -> tuple[Sequence[SplitState], commit.Committed]:
        """`retired` are files that the export replaces. They go only after a comparison."""
        source, snapshot, export = self._source, self._snapshot, self._export
        scope = [(config, None) for config in sorted(source.whole_configs)]
        transaction = commit.Transaction(snapshot, export.id, [*scope, *self._namer.splits])
        journal = Journal(snapshot, export.id)
        with closing(self._runner), self._undone_on_failure(transaction, journal):
            transaction.begin(snapshot, self._namer.prefixes)
            self._require_shared_destination()
            verify = self._options.verify or bool(retired)
            states = self._write(journal, verify)
            new_splits = [self._finished(at, state, journal) for at, state in enumerate(states)]
            journal.publish()
            if verify:
                passes.verify_all(states, self._runner)
            for part in self._parts:
                part.close()
            protected = source.inputs_within(export.store)
            configs, about = source.whole_configs, source.about
            request = commit.CommitRequest(new_splits, configs, about, list(retired), protected)
            committed = transaction.commit(request)
        journal.clear(transaction.ended, consulted=True)
        return states, committed

    def _plan(self) -> tuple[list[plan.Plan], list[SplitState]]:
        self._runner.require_visible([f for part in self._parts for f in part.files], "source")
        splits = [replace(state.split, schema=state.schema) for state in self._states]
        shard_names = [self._namer.names(at) for at in range(len(splits))]
        plans = plan.plan(splits, shard_names, self._export, self._options, self._runner)
        pairs = zip(self._states, plans, strict=True)
        return plans, [replace(state, tasks=each.tasks, types=each.types) for state, each in pairs]

    def _write(self, journal: Journal, verify: bool) -> Sequence[SplitState]:
        keys = self._inputs_keys()
        planned = [
            replace(s, types=s.types and journal.earlier_types(keys[s.split.config], s.types))
            for s in self._plan()[1]
        ]
        attempt = attempts.first_attempt(planned, self._destination)
        while not attempt.is_last:
            title = "Rewriting" if attempt.number else "Writing"
            results = passes.write_all(attempt.tasks, title, self._runner, journal)
            attempt = attempts.next_attempt(attempt, results, self._destination)
            again = {s.split.config: s for s in attempt.states if s.is_pending}
            for config, state in again.items():
                log.info("Writing %r again, now that more of its rows are known.", config)
                if state.types and not state.split.is_stream:
                    journal.note_types(keys[config], state.types)
            attempt = self._with_streams_reopened(attempt, journal, verify)
        states, inputs = attempt.states, self._source.inputs
        if inputs and all(s.types and not (s.rows or s.rejects) for s in states):
            raise HfxError(f"{inputs[0]} is empty: the source holds no records.")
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
            shard_names = [self._namer.names(at, attempt.number)]
            (again,) = plan.plan([split], shard_names, self._export, self._options, self._runner)
            states[at] = replace(state, split=split, tasks=again.tasks)
        return replace(attempt, states=states)

    def _finished(self, place: int, state: SplitState, journal: Journal) -> NewSplit:
        """The split as it will be committed, with its attachments stored."""
        shard_names, shards = self._namer.names(place), [each.file for each in state.shards]
        extras = [store_attachment(self._export, shard_names, a) for a in state.split.attachments]
        for file in extras:
            journal.add(file)
        patterns = names.patterns_for(shard.path for shard in shards)
        attachments = [each.file for each in (*extras, *state.rejects)]
        return replace(state.expected, patterns=patterns, shards=shards, attachments=attachments)

    def _inputs_keys(self) -> dict[str, str]:
        """By config: equal for runs that read the same rows."""
        inputs: dict[str, list[str]] = {split.config: [] for split in self._source.splits}
        for split in self._source.splits:
            inputs[split.config] += [part.identity or self._export.id for part in split.parts]
        return {config: fingerprint(config, each) for config, each in inputs.items()}

    def _require_shared_destination(self) -> None:
        """Only this export has its intent, so a worker that sees it sees the same folder."""
        if self._runner.is_remote:
            store, intent = self._export.store, names.intent_of(self._export.id)
            file = File(store, intent, store.info(intent) or FileInfo(0, "", ""))
            self._runner.require_visible([file], "destination")

    @contextmanager
    def _undone_on_failure(
        self, transaction: commit.Transaction, journal: Journal
    ) -> Iterator[None]:
        """Roll back, unless running again can use what is finished, or a task may still write."""
        try:
            yield
        except BaseException as error:
            undone = True
            if self._runner.is_quiet and not _is_worth_keeping(journal.finished_bytes, error):
                with suppress(HfxError):
                    undone = transaction.roll_back()
                    journal.clear(transaction.ended, consulted=False)
            if not undone and isinstance(error, HfxError):
                raise HfxError(
                    "The new data is in place, but the old files could not all be removed. "
                    f"Running again finishes that. {error}"
                ) from error
            raise


def _is_worth_keeping(finished_bytes: int, error: BaseException) -> bool:
    if isinstance(error, BadLineError) or not isinstance(error, Exception):  # Or an interrupt.
        return finished_bytes > 0
    is_large = finished_bytes >= _WORTH_KEEPING and not isinstance(error, DiskFullError)
    return is_large or isinstance(error, OutageError)
