"""A destination that holds a `save_to_disk` directory: keep its rows, and remove its files."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from hfx.errors import HfxError
from hfx.format import names
from hfx.format.layout import Layout
from hfx.format.names import Key
from hfx.options import Options
from hfx.sources.base import Source
from hfx.sources.saved import SavedDirectory, caches_beside, name_in_parent
from hfx.targets.base import File, Removal
from hfx.text import counted, size

KEPT_FOLDER = ".save_to_disk"


@dataclass(frozen=True)
class Takeover:
    source: Source
    # The saved directory's files, its marker first.
    removals: list[Removal] = field(default_factory=list)
    # All its splits, with the rows of those that the call replaces or appends to.
    previous_rows: dict[Key, int | None] = field(default_factory=dict)


def take_over(source: Source, layout: Layout, options: Options) -> Takeover:
    """Add the saved splits that `source` does not replace."""
    if (saved := SavedDirectory.find(layout.target, layout.files)) is None:
        return Takeover(source)
    _require_replaceable(saved, source, layout)
    config, name = source.migrate_as or (names.DEFAULT_CONFIG, None)
    written = {split.name: split for split in source.splits if split.config == config}
    superseded = {name for name, split in written.items() if not split.append}
    if source.spares_saved and superseded & {split.name for split in saved.splits}:
        raise HfxError(
            f"{layout.target} is a save_to_disk directory itself, and this would replace its rows. "
            "Check the order of source and destination; if that is meant, migrate it first."
        )
    carried = saved.source(config, name, skip=superseded)

    previous_rows: dict[Key, int | None] = {}
    for split in saved.splits:
        previous_rows[config, split.name] = None
        if split.name in written:
            with suppress(HfxError):  # Damage does not matter in what is being replaced.
                previous_rows[config, split.name] = split.open(config, split.name)[0].rows

    kept_in = None
    notes = list(source.notes)
    if options.keep_source:
        kept_in = names.unique(KEPT_FOLDER, {path.partition("/")[0] for path in layout.files})
        notes.append(f"The old form is kept in {layout.target.locate(kept_in)}.")
    removals = [
        Removal(file.name, file.info.stamp, kept_in and f"{kept_in}/{file.name}")
        for file in saved.files
    ]
    caches, note = _caches(saved.caches, options)
    removals, notes = removals + caches, notes + note
    layout.target.require_removable(removal.path for removal in removals)
    if source.splits and carried.splits:
        kept = ", ".join(repr(split.name) for split in carried.splits)
        notes.append(f"Migrated from the saved directory that was there: {kept}.")

    # Rows that are appended to come first; otherwise the call's own splits set the features.
    ahead = [split for split in carried.splits if split.name in written]
    behind = [split for split in carried.splits if split.name not in written]
    merged = replace(
        source,
        splits=[*ahead, *source.splits, *behind],
        whole_configs=source.whole_configs | carried.whole_configs,
        about={**source.about, config: carried.about[config] | source.about.get(config, {})},
        stored_bytes=source.stored_bytes if source.splits else carried.stored_bytes,
        notes=notes,
    )
    return Takeover(merged, removals, previous_rows)


def leftover_caches(layout: Layout, options: Options) -> tuple[list[Removal], list[str]]:
    """The cache files that an earlier migration has left, if they are to go, and a note."""
    migrated = [removal.path for removal in layout.manifest.migrated] if layout.manifest else []
    return _caches(caches_beside(migrated, layout.target, layout.files), options)


def _caches(caches: list[File], options: Options) -> tuple[list[Removal], list[str]]:
    if not caches:
        return [], []
    found = f"{counted(len(caches), 'cache file')} ({size(sum(c.info.size for c in caches))})"
    if not options.remove_cache:
        return [], [f"Left {found} named cache-*.arrow. --remove-cache removes them."]
    removals = [Removal(file.name, file.info.stamp) for file in caches]
    return removals, [f"{'Would remove' if options.dry_run else 'Removed'} {found}."]


def _require_replaceable(saved: SavedDirectory, source: Source, layout: Layout) -> None:
    target = layout.target
    if not saved.is_dict and (split := name_in_parent(target)):
        raise HfxError(
            f"{target} is the split {split!r} of the saved DatasetDict {target.at('..')}, and "
            "changing it alone would break that. Migrate the whole folder, or write to another "
            "destination (--to, or dest=)."
        )
    if {file.address for file in saved.files} & {file.address for file in source.inputs}:
        raise HfxError(
            f"Writing to {target} would remove the source. Choose another destination, or "
            "migrate in place."
        )
    saved.require_own_files()
