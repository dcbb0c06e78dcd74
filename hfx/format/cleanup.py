"""Decide which files may be removed. All that a commit removes is chosen here."""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

from hfx.format import names
from hfx.format.manifest import Manifest, SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.stores.base import File, Listing, Removal

Removals = list[list[Removal]]


def replaced_files(
    snapshot: Snapshot, splits: Iterable[SplitRecord], protected: Collection[str]
) -> list[Removal]:
    """The files that no split needs any more, without those that are not ours to remove."""
    needed = {file.path for split in splits for file in split.files}
    removed: dict[str, Removal] = {}
    for split in snapshot.splits:
        for path in {file.path for file in split.files} & snapshot.files.keys() - needed:
            if path not in protected and _is_removable(snapshot, split, path):
                removed[path] = Removal(path, snapshot.files[path].stamp)
    if snapshot.manifest_path and snapshot.manifest:
        removed[snapshot.manifest_path] = Removal(snapshot.manifest_path)
    return sorted(removed.values())


def left_of_source(snapshot: Snapshot, manifest: Manifest) -> list[Removal]:
    """The files of the migrated directory that are still there, as they were read."""
    left = [removal for removal in manifest.migrated if removal.applies_to(snapshot.files)]
    still_loadable = any(marker.path in snapshot.files for marker in manifest.migrated[:1])
    is_saved_again = still_loadable and left != manifest.migrated  # Newer data, if only in part.
    return [] if is_saved_again else left


def after_commit(snapshot: Snapshot, manifest: Manifest, needed: Collection[str]) -> Removals:
    """What a committed export has yet to remove, first all that makes a source look loadable."""
    left = left_of_source(snapshot, manifest)
    marker = [removal for removal in left[:1] if removal == manifest.migrated[0]]
    states = [each for each in left[len(marker) :] if each.path.endswith(f"/{names.STATE}")]
    rest = [each for each in left[len(marker) :] if each not in states]
    rest += [removal for removal in manifest.replaced if removal.applies_to(snapshot.files)]
    return [[each for each in group if each.path not in needed] for group in (marker, states, rest)]


def pending(snapshot: Snapshot) -> Removals:
    """What the last export has yet to remove, if it was stopped after its commit."""
    manifest = snapshot.manifest
    if manifest is None or names.intent_of(manifest.id) not in snapshot.files:
        return []
    return after_commit(snapshot, manifest, snapshot.in_use)


def of_exports(snapshot: Snapshot, ended: Sequence[str], needed: Collection[str]) -> Removals:
    """What these exports wrote and is not `needed`. Their intents go last, in this order."""
    intents = list(map(names.intent_of, ended))
    files = [
        Removal(path)
        for path in snapshot.files
        if path not in needed and path not in intents and names.writer_of(path) in ended
    ]
    return [files, *([Removal(path)] for path in intents if path not in needed)]


def intents(export_ids: Iterable[str]) -> Removals:
    return [[Removal(names.intent_of(export_id)) for export_id in export_ids]]


def uncommitted_shards(snapshot: Snapshot, export_id: str) -> list[Removal]:
    """Those of an export that a glob would find, although the card does not name them."""
    unused = sorted(snapshot.files.keys() - snapshot.in_use)
    own = (path for path in unused if names.is_shard(path) and names.writer_of(path) == export_id)
    return list(map(Removal, own))


def intents_without_a_card(snapshot: Snapshot) -> Removals:
    """An export that got as far as its manifest may have been committed, so its shards stay."""
    return [
        [Removal(names.intent_of(export_id))]
        for export_id in snapshot.unfinished
        if names.manifest_of(export_id) in snapshot.files
    ]


def notes_of(files: Listing, ended: Collection[str]) -> Removals:
    """What these exports have left in a store's scratch space, but for their intents."""
    notes = files.keys() - set(map(names.intent_of, ended))
    return [[Removal(path) for path in sorted(notes) if names.writer_of(path) in ended]]


def retired(files: Iterable[File], kept_in: str | None = None) -> list[Removal]:
    """The files of a saved directory as they were read, to be removed or moved to `kept_in`."""
    return [Removal(f.name, f.info.stamp, kept_in and f"{kept_in}/{f.name}") for f in files]


def _is_removable(snapshot: Snapshot, split: SplitRecord, path: str) -> bool:
    if not split.foreign:
        return True
    if not path.endswith(".parquet"):
        return False
    if not snapshot.has_inferred_files:
        return True
    # No person's card ever named it. Only its own name can show that it was this split's, and
    # an hfx shard that lost its card may belong to any split.
    folder, base = posixpath.split(path)
    is_named_for_it = folder in ("", names.DEFAULT_FOLDER) and re.fullmatch(
        rf"{re.escape(split.name)}(-\d+(-of-\d+)?(-[0-9a-f]+)?)?\.parquet", base
    )
    return bool(is_named_for_it) and not names.is_shard(path)
