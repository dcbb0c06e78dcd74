"""Make a commit visible in one step or not at all, and recover from those that were stopped.

docs/format.md gives the reasoning.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from hfx.common.errors import (
    ConflictError,
    HfxError,
    MissingError,
    StartAgainError,
    SupersededError,
)
from hfx.common.progress import log
from hfx.common.threads import map_io
from hfx.format import cleanup, inputs, names
from hfx.format.change import change_for, draft_card, guard_card
from hfx.format.manifest import SplitRecord
from hfx.format.operations import Append, Commit, Layout, Rewrite
from hfx.format.snapshot import Snapshot
from hfx.format.writers import (
    Intent,
    OtherWriters,
    Scope,
    is_committed,
    keeper_of_evidence,
    this_host,
)
from hfx.stores.base import Change, Removal, Store, Swap, UploadReceipt
from hfx.stores.requests import CollisionError, retried

_FILES_AT_ONCE = 50

Result = TypeVar("Result")


@dataclass(frozen=True)
class Committed:
    """All splits of the destination after a call."""

    splits: list[SplitRecord]
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The appends and edits whose intents are left for `acknowledge`.
    unacknowledged: Sequence[str] = ()


class Transaction:
    """The changes that one export makes to the card, and to files that are not its shards."""

    def __init__(
        self, store: Store, snapshot: Snapshot, planned: Commit, prefixes: Collection[str]
    ) -> None:
        """The path of each new shard starts with one of the `prefixes`."""
        self._store, self._snapshot, self._id = store, snapshot, planned.id
        self._prefixes = prefixes
        self._intent = _intent_of(planned).based_on(snapshot.splits)
        self._guard: Swap | None = None
        self._has_begun = False
        # Its own id, if its intent has to outlast the commit.
        self._evidence = [self._id] if self._intent.is_evidence else []
        # Whether it may need no commit but its last, where each one counts against a quota.
        self.may_commit_at_once = store.has_history and self._intent.appends
        # The exports, this one included, whose leftovers it has removed.
        self.ended: set[str] = set()
        store.require_acceptable(partial(draft_card, snapshot, planned))

    @property
    def scope(self) -> Scope:
        return self._intent.scope

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show other writers that this export lives. A kill lets go of the lock too."""
        with self._store.locks.held(names.lock_of(self._id)) as is_locked:
            self._intent = replace(self._intent, host=this_host(self._store) if is_locked else "")
            yield

    def begin(self, may_wait: bool = True) -> None:
        """Record the intent, and hide the shards to come from every reader."""
        if self._has_begun:
            return

        def attempt(snapshot: Snapshot) -> None:
            if may_wait and self._store.is_local:
                if other := OtherWriters(snapshot).in_the_way_of(self._intent):
                    raise StartAgainError(names.lock_of(other.id))
                if not self._intent.can_commit(snapshot.splits):
                    raise StartAgainError
            guard = guard_card(snapshot, self._prefixes)
            self._guard = None if guard is None else Swap(names.CARD, snapshot.card.raw, guard)
            record = {names.intent_of(self._id): self._intent.dump()}
            self._store.commit(Change("Begin an export", record, self._guard))

        self._in_turn(attempt, None if self._store.is_local else self._snapshot)
        self._has_begun = True

    def commit(self, commit: Commit, resumed: Collection[str]) -> Committed:
        """`resumed` are the stopped exports whose shards it has taken over."""
        return self._in_turn(lambda snapshot: self._commit(snapshot, commit, resumed, {}))

    def commit_at_once(
        self, commit: Commit, uploads: Mapping[str, UploadReceipt]
    ) -> Committed | None:
        """Publish and commit in one step. None if the files must first be hidden, or be read."""

        def is_plain(snapshot: Snapshot) -> bool:
            layout = Layout(snapshot, commit)
            return (
                guard_card(snapshot, self._prefixes) is None
                and not layout.widened
                and list(layout.features) == [each.features for each in commit.operations]
                and not OtherWriters(snapshot).interrupted(self.scope)
            )

        def attempt(snapshot: Snapshot) -> Committed | None:
            if is_committed(snapshot, self._id) or is_plain(snapshot):
                return self._commit(snapshot, commit, (), uploads)
            return None

        is_small = not self._has_begun and 0 < len(uploads) <= _FILES_AT_ONCE
        return self._in_turn(attempt) if is_small else None

    def withdraw(self, repeated: Sequence[str] = ()) -> None:
        """Remove all that this export wrote, unless it is too late: the card has flipped.

        `repeated` is the stopped export that it turned out to repeat. Its intent stays.
        """
        with self._store.turn():
            snapshot = Snapshot.read(self._store)
            if is_committed(snapshot, self._id):
                return
            self._end(snapshot, [self._id, *repeated], repeated)
            if self._evidence and self._store.has_history:
                acknowledge(self._store, self._evidence)
            # The guard also hides the shards of other unfinished exports.
            is_last = set(snapshot.unfinished) <= self.ended
            if self._guard and snapshot.card.raw == self._guard.new and is_last:
                with suppress(ConflictError):
                    undo = Swap(names.CARD, self._guard.new, self._guard.old)
                    self._store.commit(Change("Undo an export", swap=undo))
        log.info("Cleaned up all that export %s had written.", self._id)

    def set_aside(self) -> None:
        """Keep the finished shards for a later run, where no glob finds them."""
        store = self._store
        if store.is_local or store.has_history:  # There they show only once they are added.
            return
        if not is_committed(snapshot := Snapshot.read(store), self._id):
            shards = cleanup.uncommitted_shards(snapshot, self._id)
            with suppress(HfxError):  # Then the next run writes them again.
                map_io(lambda shard: store.copy(shard.path, None, names.staged(shard.path)), shards)
            store.commit(Change("Set shards aside", removals=[shards]))

    def lost_race(self) -> SupersededError | None:
        """The cause behind a failure, if it is that another writer has ended this export."""
        try:
            if self._has_begun and not is_committed(now := Snapshot.read(self._store), self._id):
                self._require_not_superseded(now)
        except HfxError as error:
            return error if isinstance(error, SupersededError) else None
        return None

    def _commit(
        self,
        snapshot: Snapshot,
        commit: Commit,
        resumed: Collection[str],
        uploads: Mapping[str, UploadReceipt],
    ) -> Committed:
        if is_committed(snapshot, self._id):
            # The write failed on our side but reached the store, so the commit stands.
            self._end(snapshot, [self._id], self._evidence)
            return Committed(snapshot.splits, unacknowledged=self._evidence)
        self._require_not_superseded(snapshot)
        self._require_inputs_still_new(snapshot, commit)
        layout, spared = Layout(snapshot, commit), self._spared(self._evidence)
        change = change_for(snapshot, commit, layout, self.scope, resumed, spared, uploads)
        committed = Committed(layout.splits, layout.warnings, unacknowledged=self._evidence)
        if self._evidence and (keeper := keeper_of_evidence(self._store)) is not self._store:
            record = {names.intent_of(self._id): self._intent.dump()}
            failed = [each for each in resumed if not is_committed(snapshot, each)]
            keeper.commit(Change("Note", record, removals=cleanup.intents(failed)))
        try:
            self._store.commit(change)
        except ConflictError:
            raise
        except HfxError as error:
            if not is_committed(now := Snapshot.read(self._store), self._id):
                raise
            committed.warnings.append(self._left_unclean(now, commit, error))
            if spared:
                committed = replace(committed, unacknowledged=())
        self.ended = set(change.abandoned)
        log.info("Committed export %s, and cleaned up after it.", self._id)
        return committed

    def _require_not_superseded(self, snapshot: Snapshot) -> None:
        is_dropped = self._has_begun and self._id not in snapshot.unfinished
        is_ended = is_dropped or (snapshot.manifest and self._id in snapshot.manifest.ended)
        if is_ended or not self._intent.can_commit(snapshot.splits):
            raise SupersededError(
                f"Another writer changed the same splits of {self._store} while this export "
                "ran. Its data stays, and this export was dropped. Run again to write after it."
            )

    def _require_inputs_still_new(self, snapshot: Snapshot, commit: Commit) -> None:
        """Another writer may just have appended the same files."""
        known = {split.key: split.details.inputs for split in self._snapshot.splits}
        now = {split.key: split.details.inputs for split in snapshot.splits}
        for new in commit.operations:
            if isinstance(new, Append) and new.details.inputs:
                arrived = set(now.get(new.key, ())).difference(known.get(new.key, ()))
                if inputs.overlap(arrived, new.details.inputs):
                    raise StartAgainError

    def _left_unclean(self, snapshot: Snapshot, commit: Commit, error: HfxError) -> str:
        message = (
            "The new data is in place, but the old files could not all be removed. "
            f"Running again finishes that. {error}"
        )
        if commit.retired and commit.retired[0].applies_to(snapshot.files):
            raise HfxError(message) from error  # Readers would still get the saved directory.
        _mark_as_finished(self._store, self._id)
        return message

    def _end(self, snapshot: Snapshot, ended: Sequence[str], evidence: Sequence[str]) -> None:
        self.ended = set(ended)
        needed = {*snapshot.in_use, *self._spared(evidence)}
        removals = cleanup.pending(snapshot) + cleanup.of_exports(snapshot, ended, needed)
        self._store.commit(Change("Undo an export", removals=removals, abandoned=self.ended))

    def _spared(self, evidence: Sequence[str]) -> list[str]:
        return [] if self._store.has_history else list(map(names.intent_of, evidence))

    def _in_turn(
        self, attempt: Callable[[Snapshot], Result], snapshot: Snapshot | None = None
    ) -> Result:
        """Writers that share no lock meet at the card instead, and the loser tries again."""
        unused = iter([snapshot])

        def in_turn() -> Result:
            try:
                with self._store.turn():
                    return attempt(next(unused, None) or Snapshot.read(self._store))
            except ConflictError:
                raise CollisionError(self._store.locate(names.CARD)) from None

        return retried(in_turn)


def with_destination(store: Store, dry_run: bool, call: Callable[[Snapshot], Result]) -> Result:
    """Call with the destination as it is, and again if another writer came first."""
    with store.session(names.PRIVATE, dry_run):
        if dry_run:
            snapshot = Snapshot(store, {}, None)
            with suppress(MissingError):
                snapshot = Snapshot.read(store)
            return call(snapshot)
        while True:
            with store.turn():
                snapshot = _recovered(store)
            try:
                return call(snapshot)
            except StartAgainError as error:
                if error.lock:
                    log.warning("Waiting for another hfx call that is writing to %s.", store)
                    with store.locks.held(error.lock):
                        pass
            except HfxError:
                if not _was_migrated_since(snapshot):
                    raise


def acknowledge(store: Store, export_ids: Sequence[str]) -> None:
    """A call's very last step. Until then, the same call again is taken for a repetition."""
    keeper = keeper_of_evidence(store)
    for export_id in export_ids:
        try:
            keeper.remove(names.intent_of(export_id))
        except HfxError:
            _mark_as_finished(keeper, export_id)


def sweep(snapshot: Snapshot, scope: Scope = (), also: Sequence[Removal] = ()) -> None:
    """End a call that had nothing to write in `scope`: remove what stopped exports have left."""
    store = snapshot.store
    if not (also or snapshot.unfinished):
        return
    with store.turn():
        others = OtherWriters(snapshot := Snapshot.read(store))
        landed = [each for each in others.interrupted(scope) if not each.is_evidence]
        over = [*others.ended_by(snapshot.splits), *landed]
        ended = list(dict.fromkeys(each.id for each in over))
        if ended or also:
            removals = [also, *cleanup.of_exports(snapshot, ended, snapshot.in_use)]
            _clean_up(store, Change("Clean up", removals=removals, abandoned=ended))


def _intent_of(commit: Commit) -> Intent:
    operations = commit.operations
    appends = [each for each in operations if isinstance(each, Append)]
    rewrites = [each for each in operations if isinstance(each, Rewrite)]
    is_partial = not (commit.whole_configs or commit.retired)
    # An empty split has nothing to rewrite, whatever happens to it meanwhile.
    empty = {each.key for each in rewrites if not each.base.shards}
    keys = dict.fromkeys(each.key for each in operations if each.key not in empty)
    return Intent(
        commit.id,
        [*((config, None) for config in sorted(commit.whole_configs)), *keys],
        appends=is_partial and len(appends) == len(operations),
        rewrites=len(rewrites) == len(operations),
        # A conversion knows its files again.
        is_evidence=commit.edit is not None or any(not each.details.inputs for each in appends),
        edit=commit.edit,
    )


def _mark_as_finished(store: Store, export_id: str) -> None:
    """For an intent that has to stay, although its caller learns of the commit."""
    finished = Intent(export_id, (), "finished")
    with suppress(HfxError):
        store.commit(Change("Finish", {names.intent_of(export_id): finished.dump()}))


def _recovered(store: Store) -> Snapshot:
    """Finish the removals of an export that was stopped after its commit."""
    snapshot = Snapshot.read(store)
    if snapshot.marker:
        removals = cleanup.pending(snapshot)
    else:
        removals = cleanup.intents_without_a_card(snapshot)
    if not any(removals):
        return snapshot
    log.info("Cleaning up after an export that was stopped.")
    _clean_up(store, Change("Clean up", removals=removals))
    return Snapshot.read(store)


def _clean_up(store: Store, change: Change) -> None:
    """Leftovers only cost space, so a writer without the right to delete may go on."""
    try:
        store.commit(change)
    except HfxError as error:
        if Snapshot.read(store).looks_saved:
            raise
        log.warning("Old files stay in %s. %s", store, error)


def _was_migrated_since(snapshot: Snapshot) -> bool:
    """Whether another writer has removed the saved directory that a call set out to read."""
    if not (snapshot.looks_saved and snapshot.store.is_local):
        return False
    now = Snapshot.read(snapshot.store)
    return not now.looks_saved and bool(now.marker)
