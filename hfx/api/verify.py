"""`hfx.verify`: check an export against its manifest."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from hfx.api import summary
from hfx.api.export import Export, announced
from hfx.common.errors import HfxError
from hfx.common.options import Access, Options, PathLike
from hfx.common.progress import progress
from hfx.data import compat
from hfx.format.manifest import Manifest, SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.pipeline.runner import Runner
from hfx.pipeline.verify import check_file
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
    problems = list(disagreements(snapshot, manifest))
    stored = [
        file for split in manifest.splits for file in split.files if file.path in snapshot.files
    ]
    runner = Runner(Options())
    with closing(runner), progress("Verifying", sum(file.bytes for file in stored)) as advance:
        pairs = [(snapshot.file(file.path), file) for file in stored]
        problems += filter(
            None, runner.run(check_file, pairs, reports=lambda _: {"advance": advance})
        )
    if problems:
        more = [f"and {len(problems) - _MOST_PROBLEMS:,} more"] * (len(problems) > _MOST_PROBLEMS)
        lines = "\n  ".join(["", *problems[:_MOST_PROBLEMS], *more])
        raise HfxError(f"{store} differs from its manifest. Restore it, or export again.{lines}")
    warnings = [
        f"Split {summary.label(split.key)!r} is foreign: hfx neither wrote nor checked it."
        for split in snapshot.splits
        if split.foreign
    ]
    if snapshot.looks_saved:
        warnings.append("A save_to_disk directory lies beside the export. Run `hfx migrate`.")
    return announced(summary.of_snapshot(snapshot, ["Every shard matches the manifest."], warnings))


def disagreements(snapshot: Snapshot, manifest: Manifest) -> Iterator[str]:
    """What differs from the manifest, as far as the listing and the card show it."""
    current = {split.key: split for split in snapshot.splits}
    for split in manifest.splits:
        if current.get(split.key) != split:
            yield (
                f"split {summary.label(split.key)!r} is foreign: the card no longer names the "
                "shards that hfx wrote for it"
            )
        else:
            yield from _split_disagreements(snapshot, split)


def _split_disagreements(snapshot: Snapshot, split: SplitRecord) -> Iterator[str]:
    name, locate = summary.label(split.key), snapshot.store.locate
    yield from (f"{locate(f.path)} is missing" for f in split.files if f.path not in snapshot.files)
    extra = set(snapshot.resolver.data_files(split.patterns)) - {file.path for file in split.files}
    for path in sorted(extra):
        yield f"{locate(path)} would be loaded with split {name!r}, but is not part of it"
    if not split.shards:
        return
    if snapshot.card_features(split.card_config) != compat.canonical(split.features or {}):
        yield f"the card gives split {name!r} other features than it was saved with"
    if snapshot.card_sizes(split).get("num_examples", rows := snapshot.rows_of(split)) != rows:
        yield f"the card gives split {name!r} another number of rows than its {rows:,}"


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
