"""`hfx.migrate`: in place, or to another destination."""

from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hfx.api.export import ALREADY_MIGRATED, Export
from hfx.api.writing import retired_caches, retiring, write
from hfx.common.errors import HfxError
from hfx.common.options import Access, Codec, DaskClient, Options, PathLike
from hfx.common.text import listed
from hfx.format.card import Card
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Source
from hfx.sources.saved import SavedDirectory, caches_beside, find_saved, name_in_parent
from hfx.stores import open_store
from hfx.stores.base import Listing, Store


def migrate(
    path: PathLike,
    dest: PathLike | None = None,
    *,
    keep_source: bool = False,
    remove_cache: bool = False,
    split: str | None = None,
    config_name: str = "default",
    overwrite: bool = False,
    verify: bool = False,
    max_shard_size: int | str | None = None,
    num_shards: int | Mapping[str, int] | None = None,
    compression: str | None = "zstd",
    compression_level: int | None = None,
    num_proc: int | None = None,
    executor: Executor | DaskClient | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
    private: bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
) -> Export:
    """Convert a `save_to_disk` directory, so that stock `load_dataset` reads it.

    In place, the old files are removed after the new ones were read back and compared with
    them. A directory that is already migrated is a success.

    Args:
        path: The directory, local or remote.
        dest: Where to write instead. The source is then left alone.
        keep_source: Move the old files to the hidden subfolder ".save_to_disk", which
            `load_from_disk` opens, instead of removing them.
        remove_cache: Also remove the "cache-*.arrow" files that `map` and `filter` left.

    The other arguments are those of `hfx.save`.
    """
    how = max_shard_size, num_shards, compression, compression_level, num_proc, executor
    options = Options(*how, dry_run, verify, overwrite)
    access = Access(storage_options, token, private, revision, commit_message, create_pr)
    if dest is not None:
        if keep_source or remove_cache:
            raise HfxError(
                "keep_source and remove_cache are for migrating in place. With a destination, "
                "the source is left alone."
            )
        folder, store = open_store(path, access.for_reading()), open_store(dest, access)
        return write(_elsewhere(folder, config_name, split), store, options)
    _require_migratable(folder := open_store(path, access))

    def in_place(snapshot: Snapshot) -> Source:
        if not (saved := SavedDirectory.find(folder, snapshot.files)):
            return _already_migrated(snapshot, remove_cache, options)
        source = saved.source(config_name, split)
        return retiring(source, saved, snapshot, dry_run, keep_source, remove_cache)

    return write(in_place, folder, options)


def _require_migratable(folder: Store) -> None:
    snapshot = Snapshot.read(folder)
    if not SavedDirectory.find(folder, snapshot.files):
        if not snapshot.manifest:
            raise _not_saved(folder, snapshot.files)
        for path in sorted(snapshot.in_use):
            snapshot.file(path)  # A damaged export is no success.


def _already_migrated(snapshot: Snapshot, remove_cache: bool, options: Options) -> Source:
    migrated = [each.path for each in snapshot.manifest.migrated] if snapshot.manifest else []
    caches = caches_beside(migrated, snapshot.store, snapshot.files)
    removals, notes = retired_caches(caches, remove_cache, options.dry_run)
    if options.codec != Codec() or options.size_cap or options.num_shards:
        notes.append("To reshard or recompress it, use `hfx compact`.")
    return Source(retired=removals, notes=[ALREADY_MIGRATED, *notes])


def _elsewhere(folder: Store, config: str, split: str | None) -> Source:
    if (saved := SavedDirectory.find(folder, files := folder.files())) is None:
        raise _not_saved(folder, files)
    if not saved.is_dict:
        split = split or name_in_parent(folder)
    return replace(saved.source(config, split), inputs=saved.files, card=_card_of(folder, files))


def _card_of(folder: Store, files: Listing) -> Card | None:
    with suppress(HfxError):  # A README that is no card must not stop a migration.
        return Snapshot.of(folder, files).card
    return None


def _not_saved(folder: Store, files: Listing) -> HfxError:
    if not files:
        return HfxError(f"{folder} does not exist, is empty or is not a folder.")
    problem = (
        f"{folder} is not a save_to_disk directory: it has no state.json or dataset_dict.json."
    )
    if inside := find_saved(files, folder):
        return HfxError(
            f"{problem} Name one of those inside it, or use --recursive: {listed(inside)}."
        )
    return HfxError(f"{problem} For JSON Lines, Parquet or arrays, use `hfx convert`.")
