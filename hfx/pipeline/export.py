"""Run the steps of one export: plan, write, verify, commit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.constants import HF_HOME

from hfx.common.errors import (
    BadLineError,
    DiskFullError,
    HfxError,
    OutageError,
    StartAgainError,
    SupersededError,
)
from hfx.common.options import Options
from hfx.common.progress import log
from hfx.common.text import fingerprint, listed
from hfx.common.threads import map_io
from hfx.data.schema import Schema
from hfx.data.spec import Spec
from hfx.format import names
from hfx.format.change import require_card_in_charge
from hfx.format.commit import Committed, Transaction, acknowledge, sweep
from hfx.format.inputs import InputFiles
from hfx.format.losses import Loss, losses, require_no_loss
from hfx.format.manifest import InputRecord, Settings, SplitRecord
from hfx.format.operations import Commit, Layout, Replace
from hfx.format.snapshot import Snapshot
from hfx.format.writers import Intent
from hfx.parquet.encode import Encoder
from hfx.pipeline import shuffle
from hfx.pipeline.journal import Journal, drop_notes
from hfx.pipeline.plan import Plan
from hfx.pipeline.rerun import Rerun, repeated_append, stopped_edits
from hfx.pipeline.runner import Runner, Worker
from hfx.pipeline.splits import SplitState, SplitWriter, with_shared_features, with_shared_types
from hfx.pipeline.tasks import ExportContext
from hfx.sources.base import ROW_GROUP_BYTES, Source, Split
from hfx.sources.parquet import ParquetPart
from hfx.stores.base import File, FileInfo, Store

_UNCHANGED = "The destination already holds these rows, so nothing was changed."
_REPEATED = "An interrupted call had already appended these rows, so none were added."
_EDITED = "An interrupted call had already made this edit, so nothing was changed."
# After an error, this much finished work is kept for the next run rather than rolled back.
_WORTH_KEEPING = 1 << 30


class Outcome(NamedTuple):
    """What an export has committed, or in a dry run would commit."""

    states: Sequence[SplitState]
    committed: Committed
    # What went because of `overwrite`.
    losses: Sequence[Loss] = ()
    # Only in a dry run.
    plans: Sequence[Plan] = ()


def run(source: Source, snapshot: Snapshot, options: Options, may_wait: bool = True) -> Outcome:
    if options.executor and snapshot.store.has_history and shuffle.is_needed(source):
        log.warning("This machine shuffles alone: a repository would keep the workers' files.")
        options = replace(options, executor=None, num_proc=None)
    with closing(Runner(options)) as runner:
        export = _Export(source, snapshot, options, runner)
        return export.estimate() if options.dry_run else export.run(may_wait)


def require_storable(source: Source) -> None:
    for split in source.splits:
        names.require_config_name(split.config)
        if split.schema and (split.rows != 0 or not split.schema.spec) and split.parts:
            split.schema.require_storable()


def rewritten(
    snapshot: Snapshot, records: Sequence[SplitRecord], features: Spec | None = None
) -> Source:
    """The source that stores these splits anew, with wider `features` if they are given."""
    splits = [
        Split(
            *record.key,
            map_io(lambda file: ParquetPart(file, file.name, {}), snapshot.shards_of(record)),
            Schema(features or snapshot.features_of(record)),
            group_bytes=record.details.group_bytes or ROW_GROUP_BYTES,
            rewrites=record,
        )
        for record in records
    ]
    size = sum(shard.bytes for record in records for shard in record.shards)
    return Source(splits, stored_bytes=size)


def keeps_shards(split: Split, snapshot: Snapshot, options: Options) -> bool:
    """An edit in place leaves the shards as they are cut, unless the call asks for another cut.

    A count always does, since shards that lose their rows go.
    """
    if not (old := _edited(split, snapshot)) or options.shards_for(split.name):
        return False
    settings = old.details.settings or Settings()
    return options.size_cap in (None, settings.max_shard_size) and not options.one_to_one


def _edited(split: Split, snapshot: Snapshot) -> SplitRecord | None:
    """The stored split that it replaces, if its rows are made from that one's."""
    if split.append or not split.reads_itself(snapshot):
        return None
    return next(old for old in snapshot.splits if old.key == split.key)


class _Export:
    """One export of a source to a destination."""

    def __init__(
        self, source: Source, snapshot: Snapshot, options: Options, runner: Runner
    ) -> None:
        require_storable(source)
        require_card_in_charge(snapshot)
        counted = options.num_shards if isinstance(options.num_shards, Mapping) else {}
        if unknown := sorted(set(map(str, counted)) - {split.name for split in source.splits}):
            raise HfxError(f"num_shards names splits that are not there: {listed(unknown)}.")
        self._parts = [part for split in source.splits for part in split.parts]
        files = [file for part in self._parts for file in part.files]
        runner.require_visible(files, "source")
        source = with_shared_features(source)
        self._source = source = _with_details(source, snapshot, options, runner)
        self._snapshot, self._options, self._runner = snapshot, options, runner
        store = _private_enough(snapshot, source, files)
        encoder = Encoder(options.codec, content_defined=store.deduplicates)
        rejects = Path(HF_HOME, "hfx", "rejects", fingerprint(store.address))
        rejects_folder = rejects if options.on_error == "skip" else None
        verifies = options.verify or bool(source.retired)
        self._export = ExportContext(
            names.new_id(), store, encoder, rejects_folder, runner.is_remote, verifies
        )
        self._writer = SplitWriter(source, snapshot, self._export, runner)
        # What is known of the commit so far.
        self._commit = self._writer.destination.commit_of(self._writer.states)
        self._is_written = False
        self._transaction = Transaction(store, snapshot, self._commit, self._writer.namer.prefixes)

    def estimate(self) -> Outcome:
        lost = losses(self._snapshot, self._commit)
        lost = self._losses() if lost and not self._is_stored_in(self._snapshot) else []
        plans, states = self._writer.planned(dry_run=True)
        states = with_shared_types(states)
        layout = self._writer.destination.layout_of(states)
        return Outcome(states, Committed(layout.splits, layout.warnings), lost, plans)

    def run(self, may_wait: bool) -> Outcome:
        # Rows that lie apart are compared once they are written, which is quicker.
        is_stored = not shuffle.is_needed(self._source) and self._is_stored_in(self._snapshot)
        if stopped := stopped_edits(self._snapshot, self._commit):
            return self._after_edits(stopped, is_stored)
        if is_stored:
            return self._unchanged(self._snapshot)
        self._losses()
        try:
            with self._transaction.running():
                return self._write(may_wait)
        except SupersededError:  # As all ranks of a job but one are, when each saves the same.
            if not self._is_stored_in(now := Snapshot.read(self._export.store)):
                raise
            return self._unchanged(now)

    def _write(self, may_wait: bool) -> Outcome:
        export, writer = self._export, self._writer
        begin = partial(self._transaction.begin, may_wait)
        rerun = Rerun(self._source, self._snapshot, export, self._options)
        with self._undone_on_failure():
            # A repository would keep the intent's commit, even if the rows prove to be the same.
            may_be_needless = rerun.is_possible or self._transaction.may_commit_at_once
            if not (may_be_needless and export.store.has_history) or export.detached:
                begin()
            journal = Journal(self._snapshot, export, begin, rerun.checksums)
        with self._undone_on_failure(journal), closing(shuffle.spill_for(export)) as spill:
            self._require_shared_destination()
            writer.states = shuffle.merged(writer.states, spill, self._runner)
            states = writer.write(journal)
            operations = [writer.finished(at, each, journal) for at, each in enumerate(states)]
            self._commit, self._is_written = replace(self._commit, operations=operations), True
            if self._is_stored_in(self._snapshot):
                outcome = Outcome(states, self._withdrawn(_UNCHANGED))
            else:
                lost = self._losses()
                committed = self._committed_at_once(states, journal)
                if committed is None:
                    begin()
                    committed = self._committed(states, journal, rerun)
                outcome = Outcome(states, committed, lost)
        drop_notes(export.store, self._transaction.ended | journal.consulted)
        return outcome

    def _committed_at_once(
        self, states: Sequence[SplitState], journal: Journal
    ) -> Committed | None:
        must_publish = self._export.verifies or any(state.reused_shards for state in states)
        if must_publish or not self._transaction.may_commit_at_once:
            return None
        for part in self._parts:
            part.close()
        return self._transaction.commit_at_once(self._commit, journal.unpublished)

    def _committed(self, states: Sequence[SplitState], journal: Journal, rerun: Rerun) -> Committed:
        journal.publish()
        if self._export.verifies:
            self._writer.verify(states)
        for part in self._parts:
            part.close()
        if stopped := repeated_append(self._snapshot, self._export, self._commit, states):
            return self._withdrawn(_REPEATED, [stopped])
        operations = [
            replace(new, keeps_rows=rerun.keeps_rows(new, state))
            if isinstance(new, Replace)
            else new
            for new, state in zip(self._commit.operations, states, strict=True)
        ]
        commit = replace(self._commit, operations=operations)
        rewrites = list(self._rewrite_narrow_shards(commit))
        reused = [shard.file for state in states for shard in state.reused_shards]
        committed = self._transaction.commit(commit, journal.resumed_runs(reused))
        return replace(committed, warnings=[*rewrites, *committed.warnings])

    def _losses(self) -> list[Loss]:
        """Raises if there are any, unless the caller has allowed them."""
        if self._options.overwrite:
            return losses(self._snapshot, self._commit)
        require_no_loss(self._snapshot, self._commit)
        return []

    def _rewrite_narrow_shards(self, commit: Commit) -> Iterator[str]:
        """Where stock cannot widen the older rows, they get their own commit first."""
        for config, widening in Layout(self._snapshot, commit).widened.items():
            if widening.needs_rewrite:
                log.info("Rewriting %r with wider features.", config)
                now = Snapshot.read(self._export.store)
                records = [s for s in now.splits if s.card_config == config and s.shards]
                options = replace(self._options, num_shards=None, one_to_one=False, verify=True)
                run(rewritten(now, records, widening.wide), now, options, may_wait=False)
                yield (
                    f"Rewrote the older shards of {listed(names.label(s.key) for s in records)}, "
                    f"because load_dataset cannot widen {listed(map(str, widening.steps))}."
                )

    def _is_stored_in(self, snapshot: Snapshot) -> bool:
        rerun = Rerun(self._source, snapshot, self._export, self._options)
        return (rerun.has_same_bytes if self._is_written else rerun.has_same_values)(self._commit)

    def _unchanged(self, snapshot: Snapshot) -> Outcome:
        log.info(_UNCHANGED)
        sweep(snapshot, self._transaction.scope)
        return Outcome((), Committed(snapshot.splits, notes=[_UNCHANGED]))

    def _after_edits(self, stopped: Sequence[Intent], is_stored: bool) -> Outcome:
        """An edit reads what it has written, so a repetition would change the rows twice."""
        ids = [each.id for each in stopped]
        outcome = Outcome((), self._withdrawn(_UNCHANGED if is_stored else _EDITED, ids))
        drop_notes(self._export.store, self._transaction.ended)
        if is_stored or any(each.edit and each.edit == self._commit.edit for each in stopped):
            return outcome
        acknowledge(self._export.store, ids)
        raise HfxError(
            f"An edit of {self._export.store} was interrupted just after it had landed, so this "
            "call changed nothing. If it repeats that edit, all is done. If not, run it again."
        )

    def _withdrawn(self, note: str, repeated: Sequence[str] = ()) -> Committed:
        self._transaction.withdraw(repeated)
        sweep(snapshot := Snapshot.read(self._export.store), self._transaction.scope)
        return Committed(snapshot.splits, notes=[note], unacknowledged=repeated)

    def _require_shared_destination(self) -> None:
        """Only this export has its intent, so a worker that sees it sees the same folder."""
        if self._runner.is_remote:
            store, intent = self._export.store, names.intent_of(self._export.id)
            file = File(store, intent, store.info(intent) or FileInfo(0, "", ""))
            self._runner.require_visible([file], "destination")

    @contextmanager
    def _undone_on_failure(self, journal: Journal | None = None) -> Iterator[None]:
        """Roll back, unless running again can use what is finished, or a task may still write."""
        try:
            yield
        except BaseException as error:
            transaction = self._transaction
            lost = transaction.lost_race() if isinstance(error, HfxError) else None
            finished_bytes = journal.finished_bytes if journal else 0
            is_kept = not lost and _is_worth_keeping(finished_bytes, error)
            with suppress(HfxError):
                if is_kept or not self._runner.is_quiet:
                    transaction.set_aside()
                else:
                    transaction.withdraw()
                    if journal:
                        drop_notes(self._export.store, transaction.ended)
            if lost and not isinstance(error, StartAgainError):
                raise lost from None
            raise


def _is_worth_keeping(finished_bytes: int, error: BaseException) -> bool:
    if isinstance(error, BadLineError) or not isinstance(error, Exception):  # Or an interrupt.
        return finished_bytes > 0
    is_large = finished_bytes >= _WORTH_KEEPING
    is_useless = isinstance(error, DiskFullError | StartAgainError)
    return (is_large and not is_useless) or isinstance(error, OutageError)


def _with_details(source: Source, snapshot: Snapshot, options: Options, runner: Runner) -> Source:
    """Inputs are hashed before they are read, so one that changes meanwhile counts as changed."""
    files = [each for split in source.splits for each in split.inputs]
    records = map(InputFiles.listed, files) if options.dry_run else iter(runner.run(_record, files))

    def described(split: Split) -> Split:
        sizes, group_bytes = (options.size_cap, options.shards_for(split.name)), split.group_bytes
        old_shards = {}
        if old := _edited(split, snapshot):
            group_bytes = old.details.group_bytes or group_bytes
            if (settings := old.details.settings) and keeps_shards(split, snapshot, options):
                sizes = settings.max_shard_size, settings.num_shards
                old_shards = {} if split.is_stream else {shard.path: shard for shard in old.shards}
        details = replace(
            split.details,
            settings=Settings(options.codec.name, options.codec.level, *sizes, options.one_to_one),
            is_appended=False,
            group_bytes=None if group_bytes == ROW_GROUP_BYTES else group_bytes,
            inputs=split.details.inputs + [next(records) for _ in split.inputs],
            is_converted=bool(split.inputs),
        )
        return replace(split, group_bytes=group_bytes, details=details, old_shards=old_shards)

    return replace(source, splits=list(map(described, source.splits)))


def _record(files: InputFiles, worker: Worker) -> InputRecord:
    return files.record()


def _private_enough(snapshot: Snapshot, source: Source, read: Sequence[File]) -> Store:
    """New files are no more open than their sources, and than those they join or replace."""
    shards = (shard.path for split in snapshot.splits for shard in split.shards[:1])
    paths = [*(removal.path for removal in source.retired), *shards]
    files = [snapshot.file(path) for path in paths if path in snapshot.files]
    origins = [file for split in source.splits for file in split.origin.files]
    return snapshot.store.as_private_as([*files, *source.inputs, *read, *origins])
