"""The splits of a folder, ready to be read."""

from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.reader.rows import ShardRows
from hfx.reader.shard import Shard
from hfx.stores.base import Repository


def rows_of(snapshot: Snapshot, split: SplitRecord) -> ShardRows:
    """`snapshot` is one of a pinned store."""
    has_history = isinstance(snapshot.store, Repository)
    shards = []
    for stored in split.shards:
        may_change = stored.xxh3 is None and not has_history
        shards.append(Shard(snapshot.file(stored.path), stored.rows, may_change))
        if stored.xxh3 and shards[-1].file.info.size != stored.bytes:
            shards[-1].file.refuse_lfs_pointer()
            raise shards[-1].damaged(f"it was written with {stored.bytes:,} bytes")
    return ShardRows(shards)
