"""Open a destination for writing, and clean up after the exports that were stopped there."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from hfx.common.errors import HfxError, MissingError, StartAgainError
from hfx.common.progress import log
from hfx.format import cleanup, names
from hfx.format.intent import Scope, unfinished_in
from hfx.format.snapshot import Snapshot
from hfx.format.writers import OtherWriters
from hfx.stores.base import Change, Removal, Store

Result = TypeVar("Result")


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


def sweep(snapshot: Snapshot, scope: Scope = (), also: Sequence[Removal] = ()) -> None:
    """End a call that had nothing to write in `scope`: remove what stopped exports have left."""
    store = snapshot.store
    if not (also or unfinished_in(snapshot)):
        return
    with store.turn():
        snapshot = Snapshot.read(store)
        others = OtherWriters(snapshot)
        ended = list(dict.fromkeys([*others.ended_by(snapshot.splits), *others.interrupted(scope)]))
        if ended or also:
            removals = [also, *cleanup.of_exports(snapshot, ended, snapshot.in_use)]
            _clean_up(store, Change("Clean up", {}, None, removals, [each.id for each in ended]))


def _recovered(store: Store) -> Snapshot:
    """Finish the removals of an export that was stopped after its commit."""
    snapshot = Snapshot.read(store)
    removals = cleanup.pending(snapshot)
    if not snapshot.marker:
        # With its card lost, an export that got as far as its manifest may have been committed.
        removals = [
            [Removal(names.intent_of(export_id))]
            for export_id in unfinished_in(snapshot)
            if names.manifest_of(export_id) in snapshot.files
        ]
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
    is_possible = snapshot.looks_saved and snapshot.store.is_local
    return (
        is_possible and not (now := Snapshot.read(snapshot.store)).looks_saved and bool(now.marker)
    )
