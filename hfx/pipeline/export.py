"""Run the steps of one export: plan, write, verify, commit."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hfx.common.errors import (
    HfxError,
    StartAgainError,
    SupersededError,
)
from hfx.common.options import Options
from hfx.common.progress import log
from hfx.common.text import listed
from hfx.format import inputs, names
from hfx.format.assignment import NewSplit, SplitAssignment
from hfx.format.card_edits import require_card_in_charge
from hfx.format.intent import Intent
from hfx.format.snapshot import Snapshot
from hfx.parquet.encode import Encoder
from hfx.pipeline import attempts, passes, plan, widening
from hfx.pipeline.attempts import SplitState
from hfx.pipeline.change import CommitRequest
from hfx.pipeline.commit import Committed, Transaction
from hfx.pipeline.details import with_details
from hfx.pipeline.journal import Journal
from hfx.pipeline.recovery import sweep
from hfx.pipeline.rerun import Rerun, repeated_append, rewritten
from hfx.pipeline.runner import Runner
from hfx.pipeline.splits import SplitWriter
from hfx.pipeline.tasks import ExportContext
from hfx.pipeline.undo import undone_on_failure
from hfx.sources.base import Source
from hfx.stores.base import File, FileInfo, Removal, Store

_UNCHANGED = "The destination already holds these rows, so nothing was changed."
_REPEATED = "An interrupted call had already appended these rows, so none were added."


class Outcome(NamedTuple):
    """What an export has committed. It has no states if it found nothing to change."""

    states: Sequence[SplitState]
    committed: Committed


def require_storable(source: Source) -> None:
    for split in source.splits:
        names.require_config_name(split.config)
        if split.schema and (split.rows != 0 or not split.schema.spec) and split.parts:
            split.schema.require_storable()


def estimate(
    source: Source, snapshot: Snapshot, options: Options
) -> tuple[list[plan.Plan], list[SplitState], SplitAssignment]:
    """What an export would write."""
    with closing(Runner(options)) as runner:
        writer = _Export(source, snapshot, options, runner, ()).writer
        plans, states = writer.planned()
    states = attempts.with_shared_types(states)
    return plans, states, writer.destination.assign(states)


def run(
    source: Source,
    snapshot: Snapshot,
    options: Options,
    retired: Sequence[Removal] = (),
    may_wait: bool = True,
) -> Outcome:
    """`retired` are files that the export replaces. They go only after a comparison."""
    with closing(Runner(options)) as runner:
        return _Export(source, snapshot, options, runner, retired).run(may_wait)


class _Export:
    """One export of a source to a destination."""

    def __init__(
        self,
        source: Source,
        snapshot: Snapshot,
        options: Options,
        runner: Runner,
        retired: Sequence[Removal],
    ) -> None:
        require_storable(source)
        require_card_in_charge(snapshot)
        counted = options.num_shards if isinstance(options.num_shards, Mapping) else {}
        if unknown := sorted(set(map(str, counted)) - {split.name for split in source.splits}):
            raise HfxError(f"num_shards names splits that are not there: {listed(unknown)}.")
        self._parts = [part for split in source.splits for part in split.parts]
        runner.require_visible([file for part in self._parts for file in part.files], "source")
        source = widening.with_shared_features(source)
        self._source = source = source if options.dry_run else with_details(source, options, runner)
        self._snapshot, self._options, self._runner = snapshot, options, runner
        self._retired, store = list(retired), _private_enough(snapshot, source, retired)
        encoder = Encoder(options.codec, content_defined=store.deduplicates)
        skip = options.on_error == "skip"
        self._export = ExportContext(names.new_id(), store, encoder, skip, runner.is_remote)
        self.writer = SplitWriter(source, snapshot, self._export, options, runner)
        whole = [(config, None) for config in sorted(source.whole_configs)]
        self._scope = [*whole, *self.writer.namer.splits]
        appends = not (whole or retired) and all(split.append for split in source.splits)
        self._transaction = Transaction(store, snapshot, self._export.id, self._scope, appends)
        self._written: list[NewSplit] = []

    def run(self, may_wait: bool) -> Outcome:
        if self._is_stored_in(self._snapshot):
            return self._unchanged(self._snapshot)
        try:
            with self._transaction.running():
                return self._write(may_wait)
        except SupersededError:  # As all ranks of a job but one are, when each saves the same.
            if not self._is_stored_in(now := Snapshot.read(self._export.store)):
                raise
            return self._unchanged(now)

    def _write(self, may_wait: bool) -> Outcome:
        export, transaction, writer = self._export, self._transaction, self.writer
        begin = partial(transaction.begin, writer.namer.prefixes, may_wait)
        rerun = Rerun(self._source, self._snapshot, export, self._options)
        with undone_on_failure(transaction, self._runner):
            # A repository would keep the intent's commit, even if the rows prove to be the same.
            if not (rerun.is_possible and export.store.has_history) or export.detached:
                begin()
            journal = Journal(self._snapshot, export)
        journal.before_publishing, journal.held_back = begin, rerun.checksums
        with undone_on_failure(transaction, self._runner, journal):
            self._require_shared_destination()
            verify = self._options.verify or bool(self._retired)
            states = writer.write(journal, verify)
            self._written = [writer.finished(at, each, journal) for at, each in enumerate(states)]
            if self._is_stored_in(self._snapshot):
                outcome = self._withdrawn(_UNCHANGED)
            else:
                begin()
                journal.publish()
                if verify:
                    passes.verify_all(states, self._runner)
                outcome = self._commit(states, journal)
        journal.clear(transaction.ended, consulted=True)
        return outcome

    def _commit(self, states: Sequence[SplitState], journal: Journal) -> Outcome:
        for part in self._parts:
            part.close()
        if not self._retired and (
            stopped := repeated_append(self._snapshot, self._export, self._written)
        ):
            return self._withdrawn(_REPEATED, stopped)
        rewrites = self._rewrite_narrow_shards()
        reused = [shard.file for state in states for shard in state.reused_shards]
        request = CommitRequest(
            self._source, self._written, self._retired, journal.resumed_runs(reused), self._check
        )
        committed = self._transaction.commit(request)
        return Outcome(states, replace(committed, warnings=[*rewrites, *committed.warnings]))

    def _check(self, snapshot: Snapshot, assignment: SplitAssignment) -> None:
        widening.require_exact(self._export, self._written, snapshot, assignment)
        known = {s.key: s.details.inputs for s in self._snapshot.splits}
        now = {split.key: split for split in snapshot.splits}
        for new in self._written:
            if new.append and new.key in now and (own := new.details.inputs):
                arrived = set(now[new.key].details.inputs).difference(known.get(new.key, ()))
                if inputs.match(list(arrived), own):
                    raise StartAgainError  # Another writer has just appended the same files.

    def _rewrite_narrow_shards(self) -> list[str]:
        """Where stock cannot widen the older rows, they get their own commit first."""
        whole, export_id = self._source.whole_configs, self._export.id
        widened = SplitAssignment(self._snapshot, self._written, whole, export_id).widened
        warnings = []
        for config, each in widened.items():
            if each.needs_rewrite:
                log.info("Rewriting %r with wider features.", config)
                now = Snapshot.read(self._export.store)
                records = [s for s in now.splits if s.card_config == config and s.shards]
                options = replace(self._options, num_shards=None, one_to_one=False, verify=True)
                run(rewritten(now, records, each.wide), now, options, may_wait=False)
                warnings.append(
                    f"Rewrote the older shards of {listed(names.label(s.key) for s in records)}, "
                    f"because load_dataset cannot widen {listed(map(str, each.steps))}."
                )
        return warnings

    def _is_stored_in(self, snapshot: Snapshot) -> bool:
        if self._retired:
            return False
        rerun = Rerun(self._source, snapshot, self._export, self._options)
        if self._written:
            return rerun.has_same_bytes(self._written)
        return rerun.has_same_values([state.expected for state in self.writer.states])

    def _unchanged(self, snapshot: Snapshot) -> Outcome:
        log.info(_UNCHANGED)
        sweep(snapshot, self._scope)
        return Outcome((), Committed(snapshot.splits, notes=[_UNCHANGED]))

    def _withdrawn(self, note: str, *also: Intent) -> Outcome:
        self._transaction.withdraw(also)
        sweep(snapshot := Snapshot.read(self._export.store))
        return Outcome((), Committed(snapshot.splits, notes=[note]))

    def _require_shared_destination(self) -> None:
        """Only this export has its intent, so a worker that sees it sees the same folder."""
        if self._runner.is_remote:
            store, intent = self._export.store, names.intent_of(self._export.id)
            file = File(store, intent, store.info(intent) or FileInfo(0, "", ""))
            self._runner.require_visible([file], "destination")


def _private_enough(snapshot: Snapshot, source: Source, retired: Sequence[Removal]) -> Store:
    """New files are no more open than those they join or replace, or else than their source."""
    shards = (shard.path for split in snapshot.splits for shard in split.shards[:1])
    paths = [*(removal.path for removal in retired), *shards]
    files = [snapshot.file(path) for path in paths if path in snapshot.files]
    return snapshot.store.as_private_as(files or source.inputs)
