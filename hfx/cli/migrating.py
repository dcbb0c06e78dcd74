"""Find the directories that `hfx migrate` is to work through."""

import os
import posixpath
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hfx.common.errors import HfxError, MissingError
from hfx.common.options import Access
from hfx.common.progress import log
from hfx.common.text import natural_order, printable
from hfx.format import cleanup, names
from hfx.format.snapshot import Snapshot
from hfx.sources.saved import SavedDirectory, find_saved
from hfx.stores import open_store
from hfx.stores.base import Store
from hfx.stores.requests import without_credentials

_MOST_HOPS = 40


class Links:
    """The files of some saved directories that lie somewhere else."""

    def __init__(self) -> None:
        # By directory: every place that one of its files passes on the way to its bytes.
        self._passed: dict[Store, set[Path]] = {}

    def add(self, folder: Store) -> int:
        """Returns the most links that one of its files passes."""
        chains = [list(_hops(path)) for path in _paths_of(folder)]
        if passed := {place for chain in chains for place in chain}:
            self._passed[folder] = passed
        return max(map(len, chains), default=0)

    def require_unneeded(self, folder: Store) -> None:
        own = set(_paths_of(folder)) if self._passed else set()
        for other, passed in self._passed.items():
            if other.address != folder.address and own & passed and _paths_of(other):
                raise HfxError(
                    f"{other} is made of links into {folder}, and was not migrated, so removing "
                    "these files would break it. Migrate or remove that copy first."
                )


def _paths_of(folder: Store) -> list[Path]:
    try:
        saved = SavedDirectory.find(folder, folder.files())
    except HfxError:  # Its own migration will say why.
        return [Path(folder.address, name) for name in folder.files()]
    return [Path(folder.address, file.name) for file in saved.files] if saved else []


def _hops(path: Path) -> Iterator[Path]:
    for _ in range(_MOST_HOPS):
        if (real := path.parent.resolve() / path.name) != path:
            yield real
        if not real.is_symlink():
            return
        yield (path := real.parent / os.readlink(real))


class MigrationItem(NamedTuple):
    """One directory of several. A problem in finding it must not stop the others."""

    shown: str
    path: str
    dest: str | None
    problem: HfxError | None = None
    # Raises if the items before it have left a reason not to migrate it.
    check: Callable[[], None] = lambda: None
    # A copy made of links is deeper than what it links to, and is migrated first.
    depth: int = 0


def items_for(
    paths: Sequence[str], dest: str | None, recursive: bool, access: Access
) -> list[MigrationItem]:
    """Under `dest`, each directory keeps its own name and its place below the path given."""
    if len(paths) > 1 and not dest:
        _require_no_destination(paths[-1], access)
    items, links = [], Links()
    for path in paths:
        try:
            folder = open_store(path, access)
            inside = _migratable(folder, in_place=not dest) if recursive else [""]
        except HfxError as error:
            items.append(MigrationItem(without_credentials(path), path, None, error))
            continue
        top = posixpath.basename(folder.address) if len(paths) > 1 else ""
        for name in inside:
            to = dest and _joined(dest, top, name)
            item = MigrationItem(folder.locate(name), _joined(path, name), to)
            if not dest and folder.is_local:
                check = partial(links.require_unneeded, saved := folder.at(name))
                item = item._replace(check=check, depth=links.add(saved))
            items.append(item)
    items.sort(key=lambda item: -item.depth)
    if len(dests := [item.dest for item in items if item.dest]) > len(set(dests)):
        raise HfxError("Two of the paths have the same name, and would share one destination.")
    if dest and dest.startswith("hf://datasets/") and len(items) > 1:
        raise HfxError("A Hub repository takes one directory at a time. Give each a --config-name.")
    return items


def _require_no_destination(last: str, access: Access) -> None:
    """`hfx migrate SOURCE DEST` is an easy slip, and would change the source."""
    with suppress(MissingError):
        if open_store(last, access).files():
            return
    shown = without_credentials(last)
    raise HfxError(
        f"{shown} does not exist or is empty, so nothing was migrated. Each path is migrated in "
        f"place; to write to {shown} instead, pass --to {shlex.quote(shown)}."
    )


def _migratable(folder: Store, in_place: bool) -> list[str]:
    """The saved directories, and in place the exports, whose clean-up may be unfinished."""
    files = folder.files()
    exports = set(names.exports_in(files))
    saved = set(find_saved(files, folder))
    # A stopped clean-up leaves a DatasetDict's splits looking like datasets of their own.
    for export in exports & {posixpath.dirname(name) for name in saved}:
        snapshot = Snapshot.read(folder.at(export))
        left = cleanup.left_of_source(snapshot, snapshot.manifest) if snapshot.manifest else []
        inner = filter(None, (posixpath.dirname(removal.path) for removal in left))
        saved -= {posixpath.join(export, name) for name in inner}
    found = saved | exports if in_place else saved
    if in_place:  # A link is a second name for a folder of the tree, or leads out of it.
        root = folder.address
        linked = {name for name in found if folder.at(name).address != _joined(root, name)}
        for name in sorted(linked):
            log.warning(
                "Skipped %s, which is reached through a link.", printable(folder.locate(name))
            )
        found -= linked
    if not found:
        raise HfxError(f"There is no save_to_disk directory under {folder}.")
    return sorted(found, key=natural_order)


def _joined(path: str, *inner: str) -> str:
    return "/".join([path.rstrip("/"), *filter(None, inner)]) if any(inner) else path
