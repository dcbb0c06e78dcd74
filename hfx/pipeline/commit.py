"""Make an export visible in one step, or not at all. docs/format.md gives the reasoning."""

import random
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import yaml

from hfx.common.errors import CardChangedError, HfxError, OutageError
from hfx.common.progress import log
from hfx.common.text import listed
from hfx.format import cleanup, names
from hfx.format.assignment import NewSplit, SplitAssignment
from hfx.format.card_edits import final_card, guard_card
from hfx.format.intent import Intent, Scope, intents_in, is_committed, state_of
from hfx.format.manifest import Manifest, SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.stores.base import CARD, CardSwap, Change, Locking, Removal, Store

_ATTEMPTS = 30
_OVERRIDING_FILE = ".huggingface.yaml"

Result = TypeVar("Result")


@dataclass(frozen=True)
class CommitRequest:
    """Everything that a commit brings."""

    new_splits: Sequence[NewSplit]
    whole_configs: Collection[str]
    about: Mapping[str, Mapping[str, str]]
    # Files of another form that it replaces, first the one that makes them look loadable.
    retired: list[Removal]
    protected: Collection[str]


@dataclass(frozen=True)
class Committed:
    """All splits of the destination after a commit."""

    splits: list[SplitRecord]
    warnings: list[str] = field(default_factory=list)
    # Whether an earlier call had committed these very rows.
    was_repeat: bool = False


def recover(store: Store) -> Snapshot:
    """Finish the removals of an export that was stopped after its commit."""
    snapshot = Snapshot.read(store)
    removals = _pending(snapshot)
    if not snapshot.marker:
        # With its card lost, an export that got as far as its manifest may have been committed.
        removals = [
            [Removal(names.intent_of(intent.id))]
            for intent in intents_in(snapshot)
            if names.manifest_of(intent.id) in snapshot.files
        ]
    if not any(removals):
        return snapshot
    log.info("Cleaning up after an export that was stopped.")
    store.commit(Change("Clean up", removals=removals))
    return Snapshot.read(store)


def sweep(snapshot: Snapshot, also: Sequence[Removal] = ()) -> None:
    """Remove what is left of the exports that can no longer commit."""
    ended = [intent for intent in intents_in(snapshot) if not intent.can_commit(snapshot.splits)]
    if ended or also:
        removals = [also, *cleanup.of_exports(snapshot, ended, snapshot.in_use)]
        abandoned = [intent.id for intent in ended]
        snapshot.store.commit(Change("Clean up", removals=removals, abandoned=abandoned))


def require_card_in_charge(snapshot: Snapshot) -> None:
    if _OVERRIDING_FILE not in snapshot.files:
        return
    try:
        overrides = yaml.safe_load(snapshot.store.read(_OVERRIDING_FILE) or b"") or {}
    except yaml.YAMLError:
        overrides = {"configs": None}
    if "configs" in overrides or "dataset_info" in overrides:
        raise HfxError(
            f"{snapshot.store.locate(_OVERRIDING_FILE)} overrides the card, so load_dataset would "
            f"not see the export. Move its settings to {CARD}."
        )


class Transaction:
    """The changes that one export makes to the card, and to files that are not its shards."""

    def __init__(self, snapshot: Snapshot, export_id: str, scope: Scope) -> None:
        self._store = snapshot.store
        self._intent = Intent(export_id, scope, state_of(snapshot.splits, scope))
        self._guard: CardSwap | None = None
        # The exports, this one included, whose leftovers it has removed.
        self.ended: set[str] = set()

    def begin(self, snapshot: Snapshot, prefixes: Collection[str]) -> None:
        """Record the intent, and hide the shards to come from every reader."""

        def attempt(snapshot: Snapshot) -> None:
            guard = guard_card(snapshot, prefixes)
            self._guard = None if guard is None else CardSwap(snapshot.card.raw, guard)
            record = {names.intent_of(self._intent.id): self._intent.dump()}
            self._store.commit(Change("Begin an export", record, self._guard))

        self._retried(attempt, snapshot)

    def commit(self, request: CommitRequest) -> Committed:
        return self._retried(lambda now: self._commit(now, request), Snapshot.read(self._store))

    def roll_back(self) -> bool:
        """Remove all that this export wrote. False if it is too late: the card has flipped."""
        snapshot = Snapshot.read(self._store)
        if is_committed(snapshot, self._intent.id):
            return False
        self._remove_own(snapshot)
        # The guard also hides the shards of other unfinished exports.
        if self._guard and snapshot.card.raw == self._guard.new and not self._others(snapshot):
            with suppress(CardChangedError):
                undo = CardSwap(self._guard.new, self._guard.old)
                self._store.commit(Change("Undo an export", card=undo))
        return True

    def _commit(self, snapshot: Snapshot, request: CommitRequest) -> Committed:
        export_id = self._intent.id
        if is_committed(snapshot, export_id):  # The store said no, and had taken it.
            sweep(recover(self._store))
            return Committed(snapshot.splits)
        if not self._intent.can_commit(snapshot.splits):
            raise HfxError(
                f"Another writer changed the same splits of {self._store} while this export "
                "ran. Its data stays, and this export was dropped. Run again to write after it."
            )
        if not request.retired and self._repeats_an_append(snapshot, request.new_splits):
            self._remove_own(snapshot)
            sweep(Snapshot.read(self._store))
            return Committed(snapshot.splits, was_repeat=True)

        assignment = SplitAssignment(snapshot, request.new_splits, request.whole_configs, export_id)
        splits = assignment.splits
        _require_as_written(snapshot, request)
        replaced, left = cleanup.replaced_files(snapshot, splits, request.protected)
        inherited = [removal for group in _pending(snapshot) for removal in group]
        own = [split for split in splits if not split.foreign]
        manifest = Manifest(export_id, own, inherited + replaced, request.retired)
        before = {split.key: split for split in snapshot.splits}
        after = {split.key: split for split in splits}
        touched = {
            split.card_config
            for split in (*before.values(), *splits)
            if before.get(split.key) is not after.get(split.key)
        }
        card = final_card(snapshot, splits, export_id, touched, request.about)

        ended = [
            other
            for other in self._others(snapshot)
            if isinstance(self._store, Locking) or not other.can_commit(splits)
        ] + [self._intent]
        needed = {file.path for split in splits for file in split.files}
        needed.add(names.manifest_of(export_id))
        self._store.commit(
            Change(
                "Save the dataset",
                {names.manifest_of(export_id): manifest.dump()},
                CardSwap(snapshot.card.raw, card),
                cleanup.after_commit(snapshot, manifest, needed)
                + cleanup.of_exports(snapshot, ended, needed),
                abandoned=[intent.id for intent in ended],
            )
        )
        self.ended = {intent.id for intent in ended}
        log.info("Committed export %s, and cleaned up %d old files.", export_id, len(replaced))
        warnings = assignment.warnings
        if left:
            warnings.append(
                f"load_dataset no longer reads these files, and they stay in {self._store}: "
                f"{listed(left)}."
            )
        return Committed(splits, warnings)

    def _repeats_an_append(self, snapshot: Snapshot, new_splits: Sequence[NewSplit]) -> bool:
        """Whether a call that was stopped just after its commit has added these same shards."""
        unfinished = {intent.id for intent in self._others(snapshot)}
        splits = {split.key: split for split in snapshot.splits}

        def is_repeat(new_split: NewSplit) -> bool:
            split = splits.get(new_split.key)
            if not (new_split.append and split and split.export in unfinished):
                return False
            tail = split.shards[len(split.shards) - len(new_split.shards) :]
            theirs = [
                shard.xxh3 for shard in tail if names.was_written_by(shard.path, split.export)
            ]
            return theirs == [shard.xxh3 for shard in new_split.shards]

        return all(map(is_repeat, new_splits))

    def _remove_own(self, snapshot: Snapshot) -> None:
        removals = cleanup.of_exports(snapshot, [self._intent], snapshot.in_use)
        self._store.commit(Change("Undo an export", removals=removals, abandoned=[self._intent.id]))
        self.ended = {self._intent.id}
        log.info("Cleaned up all that export %s had written.", self._intent.id)

    def _others(self, snapshot: Snapshot) -> list[Intent]:
        return [intent for intent in intents_in(snapshot) if intent.id != self._intent.id]

    def _retried(self, attempt: Callable[[Snapshot], Result], snapshot: Snapshot) -> Result:
        for count in range(_ATTEMPTS):
            try:
                return attempt(snapshot)
            except CardChangedError:
                log.info("Another writer has changed the card: trying again.")
                time.sleep(random.uniform(0, 0.05 * count))
                snapshot = Snapshot.read(self._store)
        raise OutageError(f"Other writers keep changing {self._store.locate(CARD)}. Run again.")


def _pending(snapshot: Snapshot) -> cleanup.Removals:
    manifest = snapshot.manifest
    if manifest is None or names.intent_of(manifest.id) not in snapshot.files:
        return []
    return cleanup.after_commit(snapshot, manifest, snapshot.in_use)


def _require_as_written(snapshot: Snapshot, request: CommitRequest) -> None:
    """Each pattern must match exactly its shards, and the source must be the one that was read."""
    for new_split in request.new_splits:
        matched = snapshot.resolver.data_files(new_split.patterns)
        found = [(path, snapshot.files[path].size) for path in matched]
        expected = [(shard.path, shard.bytes) for shard in new_split.shards]
        if found != expected:
            odd = sorted({path for path, _ in {*found} ^ {*expected}})
            raise HfxError(
                f"Something else changed the new shards in {snapshot.store}, so nothing was "
                f"committed: {listed(odd)}. Run again."
            )
    for removal in request.retired:
        if not removal.applies_to(snapshot.files):
            raise HfxError(
                f"{snapshot.store.locate(removal.path)} changed while it was being migrated, so "
                "nothing was committed. Run again."
            )
