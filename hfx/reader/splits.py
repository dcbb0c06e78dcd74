"""The splits of a folder, ready to be read."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import datasets

from hfx.common.text import fingerprint
from hfx.data.schema import Schema
from hfx.format.details import OWN_FEATURES
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.reader.rows import ShardRows
from hfx.reader.shard import Shard
from hfx.reader.stored import StoredSplit
from hfx.stores.base import File, Repository

_ASSUMED_RATIO = 3  # Of compression, where no manifest tells it.


def rows_of(snapshot: Snapshot, split: SplitRecord) -> ShardRows:
    """`snapshot` is one of a pinned store."""
    shards = []
    for stored in split.shards:
        file = snapshot.file(stored.path)
        shards.append(Shard(file, stored.rows, stored.xxh3 is None and may_change(file)))
        if stored.xxh3 and file.info.size != stored.bytes:
            file.refuse_lfs_pointer()
            raise shards[-1].damaged(f"it was written with {stored.bytes:,} bytes")
    return ShardRows(shards)


def may_change(file: File) -> bool:
    """For a file of another tool, in a pinned store."""
    return not isinstance(file.folder, Repository)


def recorded_split(snapshot: Snapshot, split: SplitRecord) -> tuple[StoredSplit, Schema]:
    """With the features that it was saved with. Of the shards that hfx wrote, none is read."""
    rows, shared = rows_of(snapshot, split), Schema(snapshot.features_of(split))
    own = Schema(split.details.get(OWN_FEATURES) or shared.spec)
    pairs = list(zip(split.shards, rows.shards, strict=True))
    contents = [stored.xxh3 or version_of(shard.file) for stored, shard in pairs]
    nbytes = sum(stored.arrow_bytes or _ASSUMED_RATIO * stored.bytes for stored in split.shards)
    # Those that count rows hold the lines that were rejected, which stay behind.
    attachments = [snapshot.file(each.path) for each in split.attachments if each.rows is None]
    whole = replace(stored_split(rows, own, nbytes, contents), attachments=attachments)
    return (whole if own == shared else replace(whole, shared=shared.arrow)), own


def stored_split(
    rows: ShardRows, schema: Schema, nbytes: int, contents: Sequence[str]
) -> StoredSplit:
    """`contents` has a text for each shard that changes when its rows do."""
    name = fingerprint(contents, schema.key)
    return StoredSplit(rows, nbytes, name, cache_folder(name))


def version_of(file: File) -> str:
    """Where a store cannot tell whether a file has changed, nothing is taken from a cache."""
    return file.identity or uuid.uuid4().hex


def cache_folder(name: str) -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "hfx", name).expanduser().absolute()
