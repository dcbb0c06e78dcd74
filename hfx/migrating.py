"""`hfx.migrate`: choose between migrating in place and to another destination."""

import posixpath
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from hfx import pipeline
from hfx.errors import HfxError, MissingError
from hfx.export import Export
from hfx.format import litter, names
from hfx.format.layout import Layout
from hfx.options import Access, Options
from hfx.sources.base import Source
from hfx.sources.saved import SavedDirectory, find_saved, name_in_parent
from hfx.targets import open_target
from hfx.targets.base import Listing, Target
from hfx.targets.secrets import without_credentials
from hfx.text import listed, natural_order


def in_place(folder: Target, config: str, split: str | None, options: Options) -> Export:
    """Saving nothing to a saved directory migrates all that it holds."""
    layout = Layout.read(folder)
    if not SavedDirectory.find(folder, layout.files):
        if not layout.manifest:
            raise _not_saved(folder, layout.files)
        for path in sorted(layout.in_use):
            layout.file(path)  # A damaged export is no success.
    return pipeline.run(Source(migrate_as=(config, split)), folder, options)


def elsewhere(
    folder: Target, dest: Target, config: str, split: str | None, options: Options
) -> Export:
    if options.keep_source or options.remove_cache:
        raise HfxError(
            "keep_source and remove_cache are for migrating in place. With a destination, the "
            "source is left alone."
        )
    files = folder.files()
    if (saved := SavedDirectory.find(folder, files)) is None:
        raise _not_saved(folder, files)
    if not saved.is_dict:
        split = split or name_in_parent(folder)
    source = replace(saved.source(config, split), inputs=saved.files, spares_saved=True)
    return pipeline.run(source, dest, options)


class Job(NamedTuple):
    """One directory of several. A problem in finding it must not stop the others."""

    shown: str
    path: str
    dest: str | None
    problem: HfxError | None = None


def jobs_for(paths: Sequence[str], dest: str | None, recursive: bool, access: Access) -> list[Job]:
    """Under `dest`, each directory keeps its own name and its place below the path given."""
    if len(paths) > 1 and not dest:
        _require_no_destination(paths[-1], access)
    jobs = []
    for path in paths:
        try:
            folder = open_target(path, access.for_reading())
            inside = _migratable(folder, in_place=not dest) if recursive else [""]
        except HfxError as error:
            jobs.append(Job(without_credentials(path), path, None, error))
            continue
        top = posixpath.basename(folder.address) if len(paths) > 1 else ""
        for name in inside:
            to = dest and _joined(dest, top, name)
            jobs.append(Job(folder.locate(name), _joined(path, name), to))
    if len(dests := [job.dest for job in jobs if job.dest]) > len(set(dests)):
        raise HfxError("Two of the paths have the same name, and would share one destination.")
    if dest and dest.startswith("hf://datasets/") and len(jobs) > 1:
        raise HfxError("A Hub repository takes one directory at a time. Give each a --config-name.")
    return jobs


def _require_no_destination(last: str, access: Access) -> None:
    """`hfx migrate SOURCE DEST` is an easy slip, and would change the source."""
    with suppress(MissingError):
        if open_target(last, access.for_reading()).files():
            return
    shown = without_credentials(last)
    raise HfxError(
        f"{shown} does not exist or is empty, so nothing was migrated. Each path is migrated in "
        f"place; to write to {shown} instead, pass --to {shlex.quote(shown)}."
    )


def _migratable(folder: Target, in_place: bool) -> list[str]:
    """The saved directories, and in place the exports, whose clean-up may be unfinished."""
    files = folder.files()
    exports = set(names.exports_in(files))
    saved = set(find_saved(files, folder))
    # A stopped clean-up leaves a DatasetDict's splits looking like datasets of their own.
    for export in exports & {posixpath.dirname(name) for name in saved}:
        layout = Layout.read(folder.at(export))
        left = litter.left_of_source(layout, layout.manifest) if layout.manifest else []
        inner = filter(None, (posixpath.dirname(removal.path) for removal in left))
        saved -= {posixpath.join(export, name) for name in inner}
    found = saved | (exports if in_place else set())
    if not found:
        raise HfxError(f"There is no save_to_disk directory under {folder}.")
    return sorted(found, key=natural_order)


def _joined(path: str, *inner: str) -> str:
    return "/".join([path.rstrip("/"), *filter(None, inner)]) if any(inner) else path


def _not_saved(folder: Target, files: Listing) -> HfxError:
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
