"""Tell which unfinished exports of a folder are running, and which may be cleaned up."""

import socket
import time
from collections.abc import Collection, Sequence
from functools import cached_property

from hfx.common.text import fingerprint
from hfx.format import names
from hfx.format.intent import Intent, Scope, read_intents, unfinished_in, writers_of
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot

# After this long, an export that no lock vouches for is taken for dead.
_LONGEST_SECONDS = 7 * 24 * 3600


def this_host() -> str:
    return fingerprint(socket.gethostname())


class OtherWriters:
    """The exports that have an intent in a folder, apart from the one that asks."""

    def __init__(self, snapshot: Snapshot, own_id: str = "") -> None:
        self._snapshot, self._is_on_disk = snapshot, snapshot.store.is_local
        self.ids = [each for each in unfinished_in(snapshot) if each != own_id]
        locks = snapshot.store.locks
        self._running = [each for each in self.ids if locks.is_held(names.lock_of(each))]

    def in_the_way_of(self, intent: Intent) -> Intent | None:
        """A running export that writes the same splits, unless both only append."""
        running = read_intents(self._snapshot.store, self._running)
        overlapping = (other for other in running if other.overlaps(intent.scope))
        return next((each for each in overlapping if not (each.appends and intent.appends)), None)

    def interrupted(self, scope: Scope) -> list[Intent]:
        """Those in `scope` that were stopped after their commit, before their caller knew."""
        landed = [each for each in self.ids if each not in self._running and each in self._landed]
        return [each for each in read_intents(self._snapshot.store, landed) if each.overlaps(scope)]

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
            if other.id in over or not other.can_commit(splits) or self._is_stale(other):
                return True
            if other.id in self._landed:  # The intent keeps a repeated append from doubling rows.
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
    def _landed(self) -> set[str | None]:
        return writers_of(self._snapshot.splits)

    def _is_dead(self, silent: Intent) -> bool:
        # The first release named no host, and on a disk it never wrote beside another writer.
        return silent.host == this_host() or (silent.host is None and self._is_on_disk)

    def _is_stale(self, silent: Intent) -> bool:
        is_old = time.time() - (silent.began or time.time()) > _LONGEST_SECONDS
        return is_old and (silent.appends or self._is_on_disk)
