"""Give the splits of one export folders and file stems that collide on no file system."""

import posixpath
from collections import Counter
from collections.abc import Collection, Sequence

from hfx.format import names
from hfx.format.names import CARD, Key
from hfx.format.snapshot import Snapshot

_CROWDED = 4000  # Entries in a folder, beyond which new shards go into folders of their own.


class ShardNamer:
    """Names the shards of an export's splits. A split may be among them twice."""

    def __init__(
        self, snapshot: Snapshot, splits: Sequence[Key], appended: Collection[Key], export_id: str
    ) -> None:
        self._first_runs = {
            split.key: names.number_after(shard.path for shard in split.shards)
            for split in snapshot.splits
            if split.key in appended and split.shards
        }
        self._is_limited = snapshot.store.has_history
        self.splits = list(dict.fromkeys(splits))
        self._id = export_id
        self._keys, self._counts = splits, Counter(splits)
        self._entries = Counter(map(posixpath.dirname, snapshot.files))
        self._folders = _folders(snapshot, list(dict.fromkeys(config for config, _ in splits)))
        self._stems: dict[Key, str] = {}
        taken: dict[str, list[str]] = {config: [] for config in self._folders}
        for config, name in self.splits:
            self._stems[config, name] = names.unique(names.file_safe(name), taken[config])
            taken[config].append(self._stems[config, name])

    @property
    def prefixes(self) -> list[str]:
        """Every new shard's path starts with one of these."""
        return [f"{self._folders[key[0]]}/{stem}-" for key, stem in self._stems.items()]

    def names(self, place: int, attempt: int = 0) -> names.ShardNames:
        """Each attempt has a token of its own, so a late task cannot add to another."""
        split = self._keys[place]
        ahead = self._keys[:place].count(split) if self._counts[split] > 1 else 0
        use, folder = ahead + attempt * self._counts[split], self._folders[split[0]]
        token = f"{self._id}r{use}" if use else self._id
        is_run = split in self._first_runs or self._counts[split] > 1
        return names.ShardNames(
            folder,
            self._stems[split],
            token,
            per_folder=names.SHARDS_PER_FOLDER if self._is_limited else None,
            crowded=self._entries[folder] > _CROWDED,
            run=self._first_runs.get(split, 0) + ahead if is_run else None,
        )


def _folders(snapshot: Snapshot, configs: Sequence[str]) -> dict[str, str]:
    """A config keeps its folder. A new one avoids files, and folders of other letter case."""
    folders = {
        split.config: shard.path.partition("/")[0]
        for split in snapshot.splits
        for shard in split.shards[-1:]
        if not split.foreign and shard.xxh3
    }
    top = {path.partition("/")[0] for path in snapshot.files}
    for config in configs:
        if config not in folders:
            default = config == names.DEFAULT_CONFIG
            wanted = names.DEFAULT_FOLDER if default else names.file_safe(config, keep="-")
            taken = {name for name in top if name != wanted or name in snapshot.files}
            taken |= {*folders.values(), CARD} | (set() if default else {names.DEFAULT_FOLDER})
            folders[config] = names.unique(wanted, taken)
    return {config: folders[config] for config in configs}
