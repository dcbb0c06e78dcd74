"""Keep the migration of one directory from breaking another that is made of links to it."""

import os
from collections.abc import Iterator
from pathlib import Path

from hfx.common.errors import HfxError
from hfx.sources.saved.directory import SavedDirectory
from hfx.stores.base import Store

_MOST_HOPS = 40


class Links:
    """The files of some saved directories that lie somewhere else."""

    def __init__(self) -> None:
        # By directory: every place that one of its files passes on the way to its bytes.
        self._passed: dict[Store, set[Path]] = {}
        self._depths: dict[str, int] = {}

    def add(self, folder: Store) -> None:
        chains = [list(_hops(path)) for path in _paths_of(folder)]
        if passed := {place for chain in chains for place in chain}:
            self._passed[folder] = passed
        self._depths[folder.address] = max(map(len, chains), default=0)

    def depth(self, folder: Store) -> int:
        """A copy is deeper than what it links to, and is migrated first."""
        return self._depths.get(folder.address, 0)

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
