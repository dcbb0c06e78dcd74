"""Write a source to a destination, migrating a `save_to_disk` directory that lies there."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from hfx.api import summary
from hfx.api.export import Export
from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.text import counted, listed, size
from hfx.format import names
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.pipeline import export
from hfx.pipeline.export import require_storable
from hfx.pipeline.recovery import sweep, with_destination
from hfx.sources.base import Source
from hfx.sources.saved import SavedDirectory, name_in_parent
from hfx.stores.base import File, Removal, Store

_NOTHING_NEW = "There are no new files, so nothing was changed."


def write(
    source: Source,
    snapshot: Snapshot,
    options: Options,
    retired: Sequence[Removal] = (),
    retired_rows: Mapping[Key, int | None] | None = None,
) -> Export:
    """`retired` are files that the export replaces, and `retired_rows` the splits in them."""
    there = [split.key for split in snapshot.splits]
    if not source.splits:
        if not options.dry_run:
            sweep(snapshot, there)
        nothing = summary.of_snapshot(snapshot, [*source.notes, _NOTHING_NEW], source.warnings)
        return replace(nothing, dry_run=options.dry_run)
    doubts = require_plain_meaning(source, {*there, *(retired_rows or ())})
    source = replace(source, warnings=[*source.warnings, *doubts])
    previous = summary.previous_rows(source, snapshot)
    previous |= {key: rows for key, rows in (retired_rows or {}).items() if rows is not None}
    if options.dry_run:
        return summary.of_plan(
            source, snapshot, previous, *export.estimate(source, snapshot, options)
        )
    outcome = export.run(source, snapshot, options, retired)
    return summary.of_commit(source, snapshot, previous, *outcome, options)


def require_plain_meaning(source: Source, there: Collection[Key]) -> list[str]:
    """A split whose name is only a guess replaces none of several. Appending to it is warned of."""
    if not source.is_unnamed:
        return []
    appended = [split for split in source.splits if split.append]
    config, name = (appended or source.splits)[0].key
    others = sorted(repr(split) for owner, split in there if owner == config and split != name)
    if not others or not (appended or (config, name) in there):
        return []
    doubt = (
        f"the split {name!r}, beside {listed(others)}. A dataset's own name can mislead, so say "
        f"which split is meant: split={name!r} (--split), or another name."
    )
    if appended:
        return [f"The rows go to {doubt}"]
    raise HfxError(f"This would replace {doubt}")


KEPT_FOLDER = ".save_to_disk"


def write_or_migrate(
    source: Source, store: Store, options: Options, *, spare_saved: bool = False
) -> Export:
    require_storable(source)
    write = partial(write_to, source, options=options, spare_saved=spare_saved)
    return with_destination(store, options.dry_run, write)


def write_to(
    source: Source, snapshot: Snapshot, options: Options, spare_saved: bool = False
) -> Export:
    """`load_dataset` misreads a folder with a saved directory in it, so that is migrated too."""
    if not (saved := SavedDirectory.find(snapshot.store, snapshot.files)):
        return write(source, snapshot, options)
    return SavedMigration(saved, snapshot, spare=spare_saved).run(options, source)


@dataclass(frozen=True)
class SavedMigration:
    """Hands the pipeline the splits of a saved directory to write, and its files to retire."""

    saved: SavedDirectory
    snapshot: Snapshot
    config: str = names.DEFAULT_CONFIG
    split: str | None = None
    keep_source: bool = False
    remove_cache: bool = False
    # Whether to refuse to replace its splits.
    spare: bool = False

    def run(self, options: Options, new: Source) -> Export:
        """The splits of `new` replace the saved ones of their names, or are appended to them."""
        self._require_replaceable(new)
        store, files = self.snapshot.store, self.snapshot.files
        source, notes, kept_in = self._joined(new), [], None
        if self.keep_source:
            kept_in = names.unique(KEPT_FOLDER, {path.partition("/")[0] for path in files})
            notes.append(f"The old form is kept in {store.locate(kept_in)}.")
        retired = [
            Removal(file.name, file.info.stamp, kept_in and f"{kept_in}/{file.name}")
            for file in self.saved.files
        ]
        caches, note = retired_caches(self.saved.caches, self.remove_cache, options.dry_run)
        retired, notes = retired + caches, notes + note
        store.require_removable(removal.path for removal in retired)
        verb, paths = "move" if kept_in else "remove", listed(each.path for each in retired)
        done = f"Compared every value that was written, then {verb}d the save_to_disk files."
        notes.append(f"Would then {verb} {paths}." if options.dry_run else done)
        export = write(source, self.snapshot, options, retired, self._saved_rows(new))
        return replace(export, notes=[*export.notes, *notes])

    def _joined(self, new: Source) -> Source:
        config, notes = self.config, list(new.notes)
        written = {split.name: split for split in new.splits if split.config == config}
        superseded = {name for name, split in written.items() if not split.append}
        if self.spare and superseded & {split.name for split in self.saved.splits}:
            raise HfxError(
                f"{self.snapshot.store} is a save_to_disk directory itself, and this would replace "
                "its rows. Check the order of source and destination; if that is meant, migrate "
                "it first."
            )
        carried = self.saved.source(config, self.split, skip=superseded)
        if not new.splits:
            require_plain_meaning(carried, {split.key for split in self.snapshot.splits})
        elif carried.splits:
            kept = ", ".join(repr(split.name) for split in carried.splits)
            notes.append(f"Migrated from the saved directory that was there: {kept}.")
        # Rows that are appended to come first; otherwise the call's own splits set the features.
        ahead = [split for split in carried.splits if split.name in written]
        behind = [split for split in carried.splits if split.name not in written]
        return replace(
            new,
            splits=[*ahead, *new.splits, *behind],
            whole_configs=new.whole_configs | carried.whole_configs,
            about={**new.about, config: carried.about[config] | new.about.get(config, {})},
            stored_bytes=new.stored_bytes if new.splits else carried.stored_bytes,
            notes=notes,
        )

    def _saved_rows(self, new: Source) -> dict[Key, int | None]:
        """All saved splits, with the rows of those that `new` replaces or appends to."""
        rows: dict[Key, int | None] = {}
        for split in self.saved.splits:
            rows[key := (self.config, split.name)] = None
            if any(each.key == key for each in new.splits):
                with suppress(HfxError):  # Damage does not matter in what is being replaced.
                    rows[key] = split.open(*key)[0].rows
        return rows

    def _require_replaceable(self, new: Source) -> None:
        store = self.snapshot.store
        if not self.saved.is_dict and (split := name_in_parent(store)):
            raise HfxError(
                f"{store} is the split {split!r} of the saved DatasetDict {store.at('..')}, and "
                "changing it alone would break that. Migrate the whole folder, or write to "
                "another destination (--to, or dest=)."
            )
        if {file.address for file in self.saved.files} & {file.address for file in new.inputs}:
            raise HfxError(
                f"Writing to {store} would remove the source. Choose another destination, or "
                "migrate in place."
            )
        self.saved.require_own_files()


def retired_caches(
    caches: Sequence[File], remove: bool, dry_run: bool
) -> tuple[list[Removal], list[str]]:
    """The cache files that are to go, and a note."""
    if not caches:
        return [], []
    found = f"{counted(len(caches), 'cache file')} ({size(sum(c.info.size for c in caches))})"
    if not remove:
        return [], [f"Left {found} named cache-*.arrow. --remove-cache removes them."]
    removals = [Removal(file.name, file.info.stamp) for file in caches]
    return removals, [f"{'Would remove' if dry_run else 'Removed'} {found}."]
