"""The record that an export leaves while it is under way."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hfx.common.text import fingerprint
from hfx.format import names
from hfx.format.manifest import FORMAT, SplitRecord, require_known_format
from hfx.format.snapshot import Snapshot

# A config, and one of its splits or None for all of them.
Scope = Sequence[tuple[str, str | None]]


@dataclass(frozen=True)
class Intent:
    """Says which splits an export is going to write."""

    id: str
    scope: Scope
    # The state of the scope when the export began. It may commit only while that holds.
    base: str

    def dump(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}).encode()

    def can_commit(self, splits: Iterable[SplitRecord]) -> bool:
        return state_of(splits, self.scope) == self.base


def state_of(splits: Iterable[SplitRecord], scope: Scope) -> str:
    wanted = set(scope)
    return fingerprint(
        sorted(
            (split.key, split.export or "", [(shard.path, shard.bytes) for shard in split.shards])
            for split in splits
            if split.key in wanted or (split.config, None) in wanted
        )
    )


def intents_in(snapshot: Snapshot) -> list[Intent]:
    found = []
    for path in snapshot.resolver.resolve(names.intent_of("*")):
        match = re.search(r"/([0-9a-f]{12})\.intent$", path)
        if not match or (data := snapshot.store.read(path)) is None:
            continue
        try:
            content = json.loads(data)
            require_known_format(content["format"], snapshot.store.locate(path))
            scope = [(config, split) for config, split in content["scope"]]
            found.append(Intent(match[1], scope, content["base"]))
        except (ValueError, KeyError, TypeError):  # Cut by a crash, before any shard.
            found.append(Intent(match[1], [], "unreadable"))
    return found


def is_committed(snapshot: Snapshot, export_id: str) -> bool:
    current = snapshot.manifest_path == names.manifest_of(export_id)
    return current or any(split.export == export_id for split in snapshot.splits)
