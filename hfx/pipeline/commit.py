"""Make an export visible in one step, or not at all. docs/format.md gives the reasoning."""

import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from hfx.common.errors import (
    ConflictError,
    HfxError,
    OutageError,
    StartAgainError,
    SupersededError,
)
from hfx.common.progress import log
from hfx.format import cleanup, names
from hfx.format.card_edits import guard_card
from hfx.format.intent import Intent, Scope, is_committed, state_of, unfinished_in
from hfx.format.manifest import SplitRecord
from hfx.format.names import CARD
from hfx.format.snapshot import Snapshot
from hfx.format.writers import OtherWriters, this_host
from hfx.pipeline.change import CommitRequest, prepare
from hfx.stores.base import Change, Store, Swap

_ATTEMPTS = 60

Result = TypeVar("Result")


@dataclass(frozen=True)
class Committed:
    """All splits of the destination after a call."""

    splits: list[SplitRecord]
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Transaction:
    """The changes that one export makes to the card, and to files that are not its shards."""

    def __init__(
        self, store: Store, snapshot: Snapshot, export_id: str, scope: Scope, appends: bool
    ) -> None:
        self._store, self._snapshot = store, snapshot
        base = state_of(snapshot.splits, scope)
        self._intent = Intent(export_id, scope, base, appends, began=time.time())
        self._guard: Swap | None = None
        self._has_begun = False
        # The exports, this one included, whose leftovers it has removed.
        self.ended: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show other writers that this export lives. A kill lets go of the lock too."""
        with self._store.locks.held(names.lock_of(self._intent.id)) as is_locked:
            self._intent = replace(self._intent, host=this_host() if is_locked else "")
            yield

    def begin(self, prefixes: Collection[str], may_wait: bool = True) -> None:
        """Record the intent, and hide the shards to come from every reader."""
        if self._has_begun:
            return

        def attempt(snapshot: Snapshot) -> None:
            if may_wait and self._store.is_local:
                if other := OtherWriters(snapshot).in_the_way_of(self._intent):
                    raise StartAgainError(names.lock_of(other.id))
                if not self._intent.can_commit(snapshot.splits):
                    raise StartAgainError
            guard = guard_card(snapshot, prefixes)
            self._guard = None if guard is None else Swap(CARD, snapshot.card.raw, guard)
            record = {names.intent_of(self._intent.id): self._intent.dump()}
            self._store.commit(Change("Begin an export", record, self._guard))

        self._in_turn(attempt, None if self._store.is_local else self._snapshot)
        self._has_begun = True

    def commit(self, request: CommitRequest) -> Committed:
        return self._in_turn(lambda snapshot: self._commit(snapshot, request))

    def withdraw(self, also: Sequence[Intent] = ()) -> None:
        """Remove all that this export wrote, unless it is too late: the card has flipped."""
        with self._store.turn():
            snapshot = Snapshot.read(self._store)
            if is_committed(snapshot, self._intent.id):
                return
            self._end(snapshot, [self._intent, *also])
            # The guard also hides the shards of other unfinished exports.
            is_last = set(unfinished_in(snapshot)) <= self.ended
            if self._guard and snapshot.card.raw == self._guard.new and is_last:
                with suppress(ConflictError):
                    undo = Swap(CARD, self._guard.new, self._guard.old)
                    self._store.commit(Change("Undo an export", swap=undo))
        log.info("Cleaned up all that export %s had written.", self._intent.id)

    def lost_race(self) -> SupersededError | None:
        """The cause behind a failure, if it is that another writer has ended this export."""
        try:
            if self._has_begun and not is_committed(
                now := Snapshot.read(self._store), self._intent.id
            ):
                self._require_not_superseded(now)
        except HfxError as error:
            return error if isinstance(error, SupersededError) else None
        return None

    def _require_not_superseded(self, snapshot: Snapshot) -> None:
        intent, manifest = self._intent, snapshot.manifest
        is_dropped = names.intent_of(intent.id) not in snapshot.files
        is_ended = is_dropped or (manifest and intent.id in manifest.ended)
        if is_ended or not intent.can_commit(snapshot.splits):
            raise SupersededError(
                f"Another writer changed the same splits of {self._store} while this export "
                "ran. Its data stays, and this export was dropped. Run again to write after it."
            )

    def _commit(self, snapshot: Snapshot, request: CommitRequest) -> Committed:
        export_id = self._intent.id
        if is_committed(snapshot, export_id):  # The store said no, and had taken it.
            self._end(snapshot, [self._intent])
            return Committed(snapshot.splits)
        self._require_not_superseded(snapshot)
        change, splits, warnings = prepare(snapshot, self._intent, request)
        try:
            self._store.commit(change)
        except ConflictError:
            raise
        except HfxError as error:
            if not is_committed(now := Snapshot.read(self._store), export_id):
                raise
            warnings.append(self._left_unclean(now, request, error))
        self.ended = set(change.abandoned)
        log.info("Committed export %s, and cleaned up after it.", export_id)
        return Committed(splits, warnings)

    def _left_unclean(self, snapshot: Snapshot, request: CommitRequest, error: HfxError) -> str:
        message = (
            "The new data is in place, but the old files could not all be removed. "
            f"Running again finishes that. {error}"
        )
        if request.retired and request.retired[0].applies_to(snapshot.files):
            raise HfxError(message) from error  # Readers would still get the saved directory.
        # The caller learns of the commit, so the same append after it is a second one.
        finished = Intent(self._intent.id, (), "finished")
        with suppress(HfxError):
            self._store.commit(Change("Finish", {names.intent_of(finished.id): finished.dump()}))
        return message

    def _end(self, snapshot: Snapshot, intents: Sequence[Intent]) -> None:
        self.ended = {intent.id for intent in intents}
        removals = cleanup.of_exports(snapshot, intents, snapshot.in_use)
        removals = cleanup.pending(snapshot) + removals
        self._store.commit(Change("Undo an export", removals=removals, abandoned=self.ended))

    def _in_turn(
        self, attempt: Callable[[Snapshot], Result], snapshot: Snapshot | None = None
    ) -> Result:
        """Writers that share no lock meet at the card instead, and the loser tries again."""
        for count in range(_ATTEMPTS):
            try:
                with self._store.turn():
                    return attempt(snapshot or Snapshot.read(self._store))
            except ConflictError:
                log.info("Another writer has changed the card: trying again.")
                time.sleep(random.uniform(0, 0.05 * count))
                snapshot = None
        raise OutageError(f"Other writers keep changing {self._store.locate(CARD)}. Run again.")
