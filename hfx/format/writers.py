"""The unfinished exports of a folder: their intents, which are running, and which are over."""

import json
import socket
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from hfx.common.text import fingerprint
from hfx.common.threads import map_io
from hfx.format import names
from hfx.format.manifest import FORMAT, SplitRecord, from_json, require_known_format
from hfx.format.snapshot import Snapshot
from hfx.stores.base import Store

# A config, and one of its splits or None for all of them.
Scope = Sequence[tuple[str, str | None]]

# After this long, an export that no lock vouches for is taken for dead.
_LONGEST_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Intent:
    """The record that an export leaves while it is under way: which splits it will write."""

    id: str
    scope: Scope
    # The state of the scope when the export began. It may commit only while that holds.
    base: str = ""
    # Whether it only adds rows, and so may commit after any other export.
    appends: bool = False
    # Whether it only stores rows anew, and so may commit after appends.
    rewrites: bool = False
    # Whether the same call again would change the rows twice, but for this record.
    is_evidence: bool = False
    # As `Commit.edit`.
    edit: str | None = None
    # A hash of the place in which it holds its lock; empty if it holds none.
    host: str | None = None
    began: float | None = None

    def dump(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}).encode()

    def based_on(self, splits: Iterable[SplitRecord]) -> "Intent":
        return replace(self, base=self._state_of(splits), began=time.time())

    def can_commit(self, splits: Iterable[SplitRecord]) -> bool:
        return self.appends or self._state_of(splits) == self.base

    def overlaps(self, scope: Scope) -> bool:
        mine, theirs = set(self.scope), set(scope)
        return any(
            (config, split) in other or (config, None) in other
            for one, other in ((mine, theirs), (theirs, mine))
            for config, split in one
        )

    def must_wait_for(self, other: "Intent") -> bool:
        """An append goes beside other appends, and beside a compaction."""
        side_by_side = (self.appends and (other.appends or other.rewrites)) or (
            self.rewrites and other.appends
        )
        return self.overlaps(other.scope) and not side_by_side

    def _state_of(self, splits: Iterable[SplitRecord]) -> str:
        """A rewrite depends on the shards that it reads, and a replacement on the rows."""
        wanted = set(self.scope)
        return fingerprint(
            sorted(
                (split.key, split.lineage, split.shards[0].path)
                if self.rewrites and split.shards
                else (split.key, split.lineage, split.version)
                for split in splits
                if split.key in wanted or (split.config, None) in wanted
            )
        )


class OtherWriters:
    """The exports that have an intent in a folder, apart from the one that asks."""

    def __init__(self, snapshot: Snapshot, own_id: str = "") -> None:
        self._snapshot, self._is_on_disk = snapshot, snapshot.store.is_local
        self.ids = [each for each in snapshot.unfinished if each != own_id]
        locks = snapshot.store.locks
        self._running = [each for each in self.ids if locks.is_held(names.lock_of(each))]

    def in_the_way_of(self, intent: Intent) -> Intent | None:
        """A running export that this one has to wait for."""
        running = read_intents(self._snapshot.store, self._running)
        return next(filter(intent.must_wait_for, running), None)

    def interrupted(self, scope: Scope) -> list[Intent]:
        """Those in `scope` that were stopped after their commit, before their caller knew."""
        store = self._snapshot.store
        landed = [each for each in self.ids if each not in self._running and each in self._landed]
        intents = read_intents(store, landed)
        if (keeper := keeper_of_evidence(store)) is not store:
            kept = self._landed.intersection(Snapshot(keeper, keeper.files(2), None).unfinished)
            silent = (each for each in kept if not store.locks.is_held(names.lock_of(each)))
            intents += read_intents(keeper, silent)
        return [each for each in intents if each.overlaps(scope)]

    def ended_by(
        self, splits: Sequence[SplitRecord], scope: Scope = (), resumed: Collection[str] = ()
    ) -> list[Intent]:
        """Those that are over once the folder holds `splits`.

        The asking export writes `scope`, and has taken over shards of the `resumed` ones.
        """
        manifest = self._snapshot.manifest
        over = {*resumed, *(manifest.ended if manifest else ())}
        staying = writers_of(splits) if self._silent else set()

        def is_over(other: Intent) -> bool:
            has_landed = other.id in self._landed
            is_useful = other.can_commit(splits) or (has_landed and other.is_evidence)
            if other.id in over or not is_useful or self._is_stale(other):
                return True
            if has_landed:  # The intent keeps a repeated call from changing the rows twice.
                return other.id not in staying
            # A running export may be resuming this one, so the last to finish cleans up.
            is_near = self._is_on_disk or other.overlaps(scope)
            return self._is_dead(other) and is_near and not self._running

        return list(filter(is_over, self._silent))

    @cached_property
    def _silent(self) -> list[Intent]:
        """Stopped, or running on a machine whose locks do not show here."""
        silent = (each for each in self.ids if each not in self._running)
        return read_intents(self._snapshot.store, silent)

    @cached_property
    def _landed(self) -> set[str]:
        return set(filter(None, writers_of(self._snapshot.splits)))

    def _is_dead(self, silent: Intent) -> bool:
        # An intent that names no host is from a time when a disk had one writer at once.
        is_here = silent.host == this_host(self._snapshot.store)
        return is_here or (silent.host is None and self._is_on_disk)

    def _is_stale(self, silent: Intent) -> bool:
        is_old = time.time() - (silent.began or time.time()) > _LONGEST_SECONDS
        return is_old and (silent.appends or silent.rewrites or self._is_on_disk)


def this_host(store: Store) -> str:
    """Equal for those who see each other's locks. A remote store's lie in each user's cache."""
    folder = [] if store.is_local else [str(store.locks.folder.resolve())]
    return fingerprint(socket.gethostname(), *folder)


def keeper_of_evidence(store: Store) -> Store:
    """Where evidence outlasts its commit. In a repository, that would cost another."""
    return store.scratch() if store.has_history else store


def is_committed(snapshot: Snapshot, export_id: str) -> bool:
    current = snapshot.manifest_path == names.manifest_of(export_id)
    return current or export_id in writers_of(snapshot.splits)


def writers_of(splits: Iterable[SplitRecord]) -> set[str | None]:
    """The exports whose rows are in these splits."""
    writers: set[str | None] = set()
    for split in splits:
        writers |= {split.export, *split.landed, *(names.writer_of(s.path) for s in split.shards)}
    return writers


def read_intents(store: Store, ids: Iterable[str]) -> list[Intent]:
    """Those that are still there."""
    return list(filter(None, map_io(partial(_read, store), ids)))


def _read(store: Store, export_id: str) -> Intent | None:
    if (data := store.read(path := names.intent_of(export_id))) is None:
        return None
    try:
        content = json.loads(data)
        require_known_format(content["format"], store.locate(path))
        scope = tuple((config, split) for config, split in content["scope"])
        content.setdefault("is_evidence", content.get("appends", False))
        return from_json(Intent, content, id=export_id, scope=scope, base=content["base"])
    except (ValueError, KeyError, TypeError):  # Cut by a crash, before any shard.
        return Intent(export_id, (), "unreadable")
