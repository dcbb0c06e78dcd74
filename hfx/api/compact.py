"""`hfx.compact`: store the same rows anew, in place."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from hfx.api.export import Export
from hfx.api.writing import write
from hfx.common.errors import HfxError
from hfx.common.options import Access, DaskClient, Options, PathLike
from hfx.common.text import listed
from hfx.format.manifest import SplitRecord
from hfx.format.names import label
from hfx.format.snapshot import Snapshot
from hfx.pipeline.export import rewritten
from hfx.pipeline.verify import damaged
from hfx.sources.base import Source
from hfx.stores import open_store


def compact(
    path: PathLike,
    name: str | None = None,
    *,
    split: str | None = None,
    max_shard_size: int | str | None = None,
    num_shards: int | Mapping[str, int] | None = None,
    compression: str | None = "zstd",
    compression_level: int | None = None,
    num_proc: int | None = None,
    executor: Executor | DaskClient | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
) -> Export:
    """Rewrite an export's shards: to merge small ones, change the codec or get small pages.

    The old shards are removed after the new ones were read back and compared with them. Open
    datasets and running appends go on.

    Args:
        path: The export, local or remote.
        name: The config to rewrite. By default all.
        split: The split to rewrite. By default all.

    The other arguments are those of `hfx.save`.
    """
    how = max_shard_size, num_shards, compression, compression_level, num_proc, executor
    options = Options(*how, dry_run, verify=True)
    access = Access(storage_options, token, None, revision, commit_message, create_pr)
    store = open_store(path, access)
    _chosen(Snapshot.read(store), name, split)  # Refuse before a repository is created.

    def in_place(snapshot: Snapshot) -> Source:
        records = _chosen(snapshot, name, split)
        # New checksums would hide old damage for good.
        problems = [each for record in records for each in snapshot.disagreements(record)]
        files = [] if dry_run else [file for record in records for file in record.files]
        if problems := problems or damaged(snapshot, files):
            raise HfxError(f"{store} differs from its manifest: {listed(problems, 3)}.")
        notes = [
            f"Left the split {label(record.key)!r}, which another tool wrote."
            for record in snapshot.splits
            if record.foreign
        ]
        return replace(rewritten(snapshot, records), notes=notes)

    return write(in_place, store, options)


def _chosen(snapshot: Snapshot, config: str | None, split: str | None) -> list[SplitRecord]:
    store, own = snapshot.store, [record for record in snapshot.splits if not record.foreign]
    if snapshot.looks_saved:
        raise HfxError(f"{store} is a save_to_disk directory. Run `hfx migrate` on it.")
    if not own:
        raise HfxError(f"{store} holds no hfx export. For other Parquet, use `hfx convert`.")
    chosen = [each for each in own if config in (None, each.config) and split in (None, each.name)]
    if not chosen:
        wanted = "/".join(filter(None, (config, split)))
        raise HfxError(f"{store} has no {wanted!r}, only {listed(label(s.key) for s in own)}.")
    return chosen
