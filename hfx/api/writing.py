"""What all calls that write share: settle what a source means at its destination, and run it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from hfx.api import summary
from hfx.api.export import Export
from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.text import counted, listed, printable, size
from hfx.format import cleanup, names
from hfx.format.commit import acknowledge, sweep, with_destination
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.pipeline import export
from hfx.sources.base import Source, Split
from hfx.sources.saved import SavedDirectory, name_in_parent
from hfx.stores.base import File, Removal, Store

KEPT_FOLDER = ".save_to_disk"


def write(
    source: Source | Callable[[Snapshot], Source], store: Store, options: Options, depth: int = 3
) -> Export:
    """A source that depends on the destination is made anew whenever the call starts again.

    The user's own code lies `depth` calls up.
    """
    if isinstance(source, Source):  # Refuse before a repository is created.
        export.require_storable(source)

    def to(snapshot: Snapshot) -> tuple[Export, Sequence[str]]:
        new = source if isinstance(source, Source) else source(snapshot)
        if not new.splits:
            if not options.dry_run:
                sweep(snapshot, [split.key for split in snapshot.splits], new.retired)
            nothing = summary.of_snapshot(snapshot, new.notes, new.warnings)
            return replace(nothing, dry_run=True, version=None) if options.dry_run else nothing, ()
        new = _settled(new, snapshot, options)
        previous = summary.previous_rows(new, snapshot)
        outcome = export.run(new, snapshot, options)
        describe = summary.of_plan if options.dry_run else summary.of_commit
        return describe(new, snapshot, previous, outcome), outcome.committed.unacknowledged

    result, unacknowledged = with_destination(store, options.dry_run, to)
    for warning in result.warnings:
        warnings.warn(printable(warning), UserWarning, stacklevel=depth)
    acknowledge(store, unacknowledged)
    return result


def _settled(source: Source, snapshot: Snapshot, options: Options) -> Source:
    """`load_dataset` misreads a folder with a saved directory in it, so that is migrated too."""
    _refuse_folder_of_a_split(snapshot)
    there = {split.key: split.details.is_in_dict for split in snapshot.splits}
    saved = None if source.retired else SavedDirectory.find(snapshot.store, snapshot.files)
    if saved:
        there |= {(names.DEFAULT_CONFIG, split.name): saved.is_dict for split in saved.splits}
    source = _of_the_same_kind(_with_plain_meaning(source, there), there)
    return _with_saved_directory(source, saved, snapshot, options) if saved else source


def _refuse_folder_of_a_split(snapshot: Snapshot) -> None:
    if not snapshot.marker and (around := Snapshot.around(snapshot.store)):
        raise HfxError(
            f"{snapshot.store} stands for a split of the export {around.store}. To replace that "
            "split, write to that folder and name it with split= (--split)."
        )


def _with_plain_meaning(source: Source, there: Mapping[Key, bool]) -> Source:
    """A dataset's own name can mislead: both halves of `train_test_split` are "train".

    `there` tells for each split of the destination whether it opens in a dict.
    """
    for new in source.splits if source.is_unnamed else ():
        others = [key for key in there if key[0] == new.config and key != new.key]
        if others and (new.append or new.key in there):
            raise HfxError(
                f"The rows could be meant for the split {new.name!r} or for "
                f"{listed(repr(name) for _, name in others)}. Say which: split={new.name!r} "
                "(--split), or another name."
            )
        if len(others) == 1 and not there[others[0]]:  # One dataset over another gives one.
            source = replace(source, whole_configs=source.whole_configs | {new.config})
    return source


def _of_the_same_kind(source: Source, there: Mapping[Key, bool]) -> Source:
    """What was a dict of splits stays one."""

    def in_dict(split: Split) -> Split:
        saved = split.details.saved and {**split.details.saved, "in_dict": True}
        return replace(split, details=replace(split.details, saved=saved))

    return replace(source, splits=[in_dict(s) if there.get(s.key) else s for s in source.splits])


def _with_saved_directory(
    new: Source, saved: SavedDirectory, snapshot: Snapshot, options: Options
) -> Source:
    """The splits of `new` replace the saved ones of their names, or are appended to them."""
    config = names.DEFAULT_CONFIG
    written = {split.name: split for split in new.splits if split.config == config}
    is_only = new.is_unnamed and config in new.whole_configs
    gone: dict[Key, int | None] = {}
    for split in saved.splits:
        if is_only or (split.name in written and not written[split.name].append):
            gone[config, split.name] = None
            with suppress(HfxError):  # Damage does not matter in what is being replaced.
                gone[config, split.name] = split.open(config, split.name)[0].rows
    carried = saved.source(config, skip=[name for _, name in gone])
    notes = list(new.notes)
    if kept := ", ".join(repr(split.name) for split in carried.splits):
        notes.append(f"Migrated from the saved directory that was there: {kept}.")
    # Rows that are appended to come first; otherwise the call's own splits set the features.
    ahead = [split for split in carried.splits if split.name in written]
    behind = [split for split in carried.splits if split.name not in written]
    joined = replace(
        new,
        splits=[*ahead, *new.splits, *behind],
        whole_configs=new.whole_configs | carried.whole_configs,
        about={**new.about, config: carried.about[config] | new.about.get(config, {})},
        retired_splits=gone,
        notes=notes,
    )
    joined = retiring(joined, saved, snapshot, options.dry_run)
    if {file.address for file in saved.files} & {file.address for file in new.inputs}:
        raise HfxError(
            f"Writing to {snapshot.store} would remove the source. Choose another destination, or "
            "migrate in place."
        )
    return joined


def retiring(
    source: Source,
    saved: SavedDirectory,
    snapshot: Snapshot,
    dry_run: bool,
    keep_source: bool = False,
    remove_cache: bool = False,
) -> Source:
    """The source, with the files of the saved directory in its destination to go after it."""
    store, notes, kept_in = snapshot.store, list(source.notes), None
    if not saved.is_dict and (split := name_in_parent(store)):
        raise HfxError(
            f"{store} is the split {split!r} of the saved DatasetDict {store.at('..')}, and "
            "changing it alone would break that. Migrate the whole folder, or write to "
            "another destination (--to, or dest=)."
        )
    saved.require_own_files()
    if keep_source:
        kept_in = names.unique(KEPT_FOLDER, {path.partition("/")[0] for path in snapshot.files})
        notes.append(f"The old form is kept in {store.locate(kept_in)}.")
    caches, note = retired_caches(saved.caches, remove_cache, dry_run)
    retired = cleanup.retired(saved.files, kept_in) + caches
    store.require_removable(removal.path for removal in retired)
    verb, paths = "move" if kept_in else "remove", listed(each.path for each in retired)
    done = f"Compared every value that was written, then {verb}d the save_to_disk files."
    notes += [*note, f"Would then {verb} {paths}." if dry_run else done]
    return replace(source, retired=retired, notes=notes)


def retired_caches(
    caches: Sequence[File], remove: bool, dry_run: bool
) -> tuple[list[Removal], list[str]]:
    """The cache files that are to go, and a note."""
    if not caches:
        return [], []
    found = f"{counted(len(caches), 'cache file')} ({size(sum(c.info.size for c in caches))})"
    if not remove:
        return [], [f"Left {found} named cache-*.arrow. --remove-cache removes them."]
    return cleanup.retired(caches), [f"{'Would remove' if dry_run else 'Removed'} {found}."]
