"""The record that an export leaves while it is under way."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from hfx.common.text import fingerprint
from hfx.common.threads import map_io
from hfx.format import names
from hfx.format.manifest import FORMAT, SplitRecord, require_known_format
from hfx.format.snapshot import Snapshot
from hfx.stores.base import Store

# A config, and one of its splits or None for all of them.
Scope = Sequence[tuple[str, str | None]]


@dataclass(frozen=True)
class Intent:
    """Says which splits an export is going to write."""

    id: str
    scope: Scope
    # The state of the scope when the export began. It may replace rows only while that holds.
    base: str
    # Whether it only adds rows, and so may commit after any other export.
    appends: bool = False
    # A hash of the name of the machine on which it holds its lock; empty if it holds none.
    host: str | None = None
    began: float | None = None

    def dump(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}).encode()

    def can_commit(self, splits: Iterable[SplitRecord]) -> bool:
        return self.appends or state_of(splits, self.scope) == self.base

    def overlaps(self, scope: Scope) -> bool:
        mine, theirs = set(self.scope), set(scope)
        return any(
            (config, split) in other or (config, None) in other
            for one, other in ((mine, theirs), (theirs, mine))
            for config, split in one
        )


def state_of(splits: Iterable[SplitRecord], scope: Scope) -> str:
    wanted = set(scope)
    return fingerprint(
        sorted(
            (split.key, split.export or "", [(shard.path, shard.bytes) for shard in split.shards])
            for split in splits
            if split.key in wanted or (split.config, None) in wanted
        )
    )


def unfinished_in(snapshot: Snapshot) -> list[str]:
    """The exports that have an intent there."""
    paths = snapshot.resolver.resolve(names.intent_of("*"))
    return [match[1] for path in paths if (match := re.search(r"/([0-9a-f]{12})\.intent$", path))]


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
        optional = {key: content[key] for key in ("appends", "host", "began") if key in content}
        return Intent(export_id, scope, content["base"], **optional)
    except (ValueError, KeyError, TypeError):  # Cut by a crash, before any shard.
        return Intent(export_id, (), "unreadable")


def writers_of(splits: Iterable[SplitRecord]) -> set[str | None]:
    """The exports whose rows are in these splits."""
    return {
        writer
        for split in splits
        for writer in (split.export, *(names.writer_of(shard.path) for shard in split.shards))
    }


def is_committed(snapshot: Snapshot, export_id: str) -> bool:
    current = snapshot.manifest_path == names.manifest_of(export_id)
    return current or export_id in writers_of(snapshot.splits)
