"""Compare a manifest with the card and the listing, without reading a shard."""

from collections.abc import Iterator

from hfx.data import compat
from hfx.format.manifest import Manifest, SplitRecord
from hfx.format.names import label
from hfx.format.snapshot import Snapshot


def disagreements(snapshot: Snapshot, manifest: Manifest) -> Iterator[str]:
    """What differs from the manifest, as far as the listing and the card show it."""
    current = {split.key: split for split in snapshot.splits}
    for split in manifest.splits:
        if current.get(split.key) != split:
            yield (
                f"split {label(split.key)!r} is foreign: the card no longer names the "
                "shards that hfx wrote for it"
            )
        else:
            yield from split_disagreements(snapshot, split)


def split_disagreements(snapshot: Snapshot, split: SplitRecord) -> Iterator[str]:
    name, locate = label(split.key), snapshot.store.locate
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
