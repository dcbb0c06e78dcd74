"""Work out the one change to a store that makes a commit, and check that it is sound."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.widening import Widening
from hfx.format import cleanup, names
from hfx.format.card_edits import final_card
from hfx.format.manifest import Manifest, StoredFile
from hfx.format.operations import Commit, Layout
from hfx.format.patterns import PatternResolver
from hfx.format.snapshot import Snapshot
from hfx.format.writers import Intent, OtherWriters
from hfx.parquet.read import open_parquet
from hfx.stores.base import Change, File, Swap, UploadReceipt


def change_for(
    snapshot: Snapshot,
    commit: Commit,
    layout: Layout,
    intent: Intent,
    resumed: Collection[str],
    spared: Collection[str],
    uploads: Mapping[str, UploadReceipt],
) -> Change:
    """`resumed` are the exports whose shards it has taken over, and `spared` files that stay."""
    splits = layout.splits
    shards = [shard.path for operation in commit.operations for shard in operation.shards]
    moves = {draft: path for path in shards if (draft := names.staged(path)) in snapshot.files}
    if not uploads:  # Those join in the same step, so nothing can have changed them.
        _require_as_written(snapshot, commit, moves)
    _require_exact(snapshot, commit, layout)

    others = OtherWriters(snapshot, commit.id)
    ended = [other.id for other in others.ended_by(splits, intent.scope, resumed)]
    over = {*ended, *(snapshot.manifest.ended if snapshot.manifest else ())} & set(others.ids)
    inherited = [removal for group in cleanup.pending(snapshot) for removal in group]
    replaced = cleanup.replaced_files(snapshot, splits, commit.protected)
    own = [split for split in splits if not split.foreign]
    manifest = Manifest(commit.id, own, inherited + replaced, list(commit.retired), sorted(over))

    before = {split.key: split for split in snapshot.splits}
    after = {split.key: split for split in splits}
    touched = {
        split.card_config
        for split in (*before.values(), *splits)
        if before.get(split.key) is not after.get(split.key)
    }
    card = final_card(snapshot, splits, commit.id, touched, commit.about, commit.card)
    needed = {file.path for split in splits for file in split.files}
    needed |= {names.manifest_of(commit.id), *moves, *spared}
    return Change(
        "Save the dataset",
        {names.manifest_of(commit.id): manifest.dump()},
        Swap(names.CARD, snapshot.card.raw, card),
        cleanup.after_commit(snapshot, manifest, needed)
        + cleanup.of_exports(snapshot, [*ended, commit.id], needed),
        abandoned=[*ended, commit.id],
        moves=moves,
        uploads=uploads,
    )


def _require_as_written(snapshot: Snapshot, commit: Commit, moves: dict[str, str]) -> None:
    """Each pattern must match exactly its shards, and the source must be the one that was read."""
    sizes = {moves.get(path, path): info.size for path, info in snapshot.files.items()}
    resolver = PatternResolver(sizes)
    for operation in commit.operations:
        found = [(path, sizes[path]) for path in resolver.data_files(operation.patterns)]
        expected = [(shard.path, shard.bytes) for shard in operation.shards]
        if found != expected:
            odd = sorted({path for path, _ in {*found} ^ {*expected}})
            raise HfxError(
                f"Something else changed the new shards in {snapshot.store}, so nothing was "
                f"committed: {listed(odd)}. Run again."
            )
    for removal in commit.retired:
        if not removal.applies_to(snapshot.files):
            raise HfxError(
                f"{snapshot.store.locate(removal.path)} changed while it was being migrated, so "
                "nothing was committed. Run again."
            )


def _require_exact(snapshot: Snapshot, commit: Commit, layout: Layout) -> None:
    """Wider features must hold every value of the shards that are narrower than the card."""
    for widening, shards in _narrower(snapshot, commit, layout):
        if widening.needs_rewrite:
            raise HfxError(
                f"Another writer changed the features in {snapshot.store} while this export ran, "
                "so nothing was committed. Run again."
            )
        for shard in shards if widening.doubtful_columns else ():
            path = draft if (draft := names.staged(shard.path)) in snapshot.files else shard.path
            _require_held(snapshot.file(path), widening)


def _narrower(
    snapshot: Snapshot, commit: Commit, layout: Layout
) -> Iterator[tuple[Widening, Sequence[StoredFile]]]:
    for operation, features in zip(commit.operations, layout.features, strict=True):
        if operation.shards and operation.features and features:
            yield Widening(operation.features, features), operation.shards
    for split in layout.splits:
        if widening := layout.widened.get(split.card_config):
            yield widening, [shard for shard in split.shards if shard.path in snapshot.in_use]


def _require_held(file: File, widening: Widening) -> None:
    with open_parquet(file) as parquet:
        columns = [name for name in widening.doubtful_columns if name in parquet.schema_arrow.names]
        for index in range(parquet.num_row_groups if columns else 0):
            table = parquet.read_row_group(index, columns)
            try:
                widening.require_exact(table)
            except HfxError as error:
                raise HfxError(
                    f"The new rows need wider features, which do not hold the values in {file}, "
                    f"so nothing was committed. {error}"
                ) from error
