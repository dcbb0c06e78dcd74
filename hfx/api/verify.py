"""`hfx.verify`: check an export against its manifest."""

import warnings
from collections.abc import Mapping
from typing import Any

from hfx.api import summary
from hfx.api.export import Export
from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import printable
from hfx.format.manifest import Manifest
from hfx.format.names import label
from hfx.format.snapshot import Snapshot
from hfx.pipeline.verify import damaged
from hfx.stores import open_store

_MOST_PROBLEMS = 20


def verify(
    path: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> Export:
    """Check every shard's size and checksum, and the card, against the manifest.

    Raises:
        HfxError: Something differs. The message names each file.
    """
    snapshot = Snapshot.read(store := open_store(path, Access(storage_options, token)))
    manifest = _manifest(snapshot)
    problems = [each for split in manifest.splits for each in snapshot.disagreements(split)]
    stored = [file for split in manifest.splits for file in split.files]
    problems += damaged(snapshot, [file for file in stored if file.path in snapshot.files])
    if problems:
        more = [f"and {len(problems) - _MOST_PROBLEMS:,} more"] * (len(problems) > _MOST_PROBLEMS)
        lines = "\n  ".join(["", *problems[:_MOST_PROBLEMS], *more])
        raise HfxError(f"{store} differs from its manifest. Restore it, or export again.{lines}")
    caveats = [
        f"Split {label(split.key)!r} is foreign: hfx neither wrote nor checked it."
        for split in snapshot.splits
        if split.foreign
    ]
    if snapshot.looks_saved:
        caveats.append("A save_to_disk directory lies beside the export. Run `hfx migrate`.")
    for caveat in caveats:
        warnings.warn(printable(caveat), UserWarning, stacklevel=2)
    return summary.of_snapshot(snapshot, ["Every shard matches the manifest."], caveats)


def _manifest(snapshot: Snapshot) -> Manifest:
    if snapshot.manifest:
        return snapshot.manifest
    if snapshot.manifest_path:
        raise HfxError(f"The manifest {snapshot.store.locate(snapshot.manifest_path)} is missing.")
    if snapshot.looks_saved:
        raise HfxError(f"{snapshot.store} is a save_to_disk directory. Run `hfx migrate` on it.")
    if not snapshot.files:
        raise HfxError(f"There is nothing at {snapshot.store}.")
    raise HfxError(
        f"{snapshot.store} holds no finished hfx export: no card there names a manifest, so any "
        "splits in it are foreign. `hfx inspect` says what it is."
    )
