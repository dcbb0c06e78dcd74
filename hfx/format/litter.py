"""Decide which files may be removed. Everything that hfx deletes is chosen here."""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

from hfx.format import names
from hfx.format.intent import Intent
from hfx.format.layout import Layout
from hfx.format.manifest import Manifest, SplitRecord
from hfx.targets.base import Removal

Removals = list[list[Removal]]


def replaced_files(
    layout: Layout, splits: Iterable[SplitRecord], protected: Collection[str]
) -> tuple[list[Removal], list[str]]:
    """The files that no split needs any more: those to remove, and those that are not ours to."""
    needed = {file.path for split in splits for file in split.files}
    removed: dict[str, Removal] = {}
    left: dict[str, None] = {}
    for split in layout.splits:
        for path in {file.path for file in split.files} & layout.files.keys() - needed:
            if path not in protected and _is_removable(layout, split, path):
                removed[path] = Removal(path, layout.files[path].stamp)
            else:
                left[path] = None
    if layout.manifest_path and layout.manifest:
        removed[layout.manifest_path] = Removal(layout.manifest_path)
    return sorted(removed.values()), sorted(left)


def after_commit(layout: Layout, manifest: Manifest, needed: Collection[str]) -> Removals:
    """What a committed export has yet to remove."""
    migrated = manifest.migrated
    still_loadable = bool(migrated) and migrated[0].path in layout.files
    if still_loadable and not all(removal.applies_to(layout.files) for removal in migrated):
        migrated = []  # Saved again since, perhaps in part. That is newer data.
    states = [removal for removal in migrated[1:] if removal.path.endswith("/state.json")]
    rest = [removal for removal in migrated[1:] if removal not in states]
    return [
        [each for each in group if each.applies_to(layout.files) and each.path not in needed]
        for group in (migrated[:1], states, rest + manifest.replaced)
    ]


def of_exports(layout: Layout, ended: Sequence[Intent], needed: Collection[str]) -> Removals:
    """What these exports wrote and no reader needs. Their records go last, in this order."""
    records = [names.intent_of(intent.id) for intent in ended]
    files = [
        Removal(path)
        for path in layout.files
        if path not in needed
        and path not in records
        and any(names.was_written_by(path, intent.id) for intent in ended)
    ]
    return [files, *([Removal(record)] for record in records)]


def _is_removable(layout: Layout, split: SplitRecord, path: str) -> bool:
    if not split.foreign:
        return True
    if not path.endswith(".parquet"):
        return False
    if not (layout.is_inferred or layout.marker.get("inferred")):
        return True
    # No person's card ever named it. Only its own name can show that it was this split's, and
    # an hfx shard that lost its card may belong to any split.
    folder, base = posixpath.split(path)
    is_named_for_it = folder in ("", names.DEFAULT_FOLDER) and re.fullmatch(
        rf"{re.escape(split.name)}(-\d+(-of-\d+)?(-[0-9a-f]+)?)?\.parquet", base
    )
    return bool(is_named_for_it) and not names.is_shard(path)
