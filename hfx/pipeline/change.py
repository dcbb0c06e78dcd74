"""Work out the one change to a store that commits an export."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.format import cleanup, names
from hfx.format.assignment import NewSplit, SplitAssignment
from hfx.format.card_edits import final_card
from hfx.format.intent import Intent
from hfx.format.manifest import Manifest, SplitRecord
from hfx.format.patterns import PatternResolver
from hfx.format.snapshot import Snapshot
from hfx.format.writers import OtherWriters
from hfx.sources.base import Source
from hfx.stores.base import Change, Removal, Swap


@dataclass(frozen=True)
class CommitRequest:
    """Everything that a commit brings."""

    source: Source
    new_splits: Sequence[NewSplit]
    # Files of another form that it replaces, first the one that makes them look loadable.
    retired: list[Removal]
    # The stopped exports whose shards it has taken over.
    resumed: Collection[str]
    # Raises if the rows do not fit among the splits as they are at the commit.
    require_fit: Callable[[Snapshot, SplitAssignment], None]


class Prepared(NamedTuple):
    """A commit, and the splits that the destination has after it."""

    change: Change
    splits: list[SplitRecord]
    warnings: list[str]


def prepare(snapshot: Snapshot, intent: Intent, request: CommitRequest) -> Prepared:
    source, store = request.source, snapshot.store
    assignment = SplitAssignment(snapshot, request.new_splits, source.whole_configs, intent.id)
    splits = assignment.splits
    shards = [shard.path for new_split in request.new_splits for shard in new_split.shards]
    moves = {draft: path for path in shards if (draft := names.staged(path)) in snapshot.files}
    _require_as_written(snapshot, request, moves)
    request.require_fit(snapshot, assignment)

    others = OtherWriters(snapshot, intent.id)
    ended = others.ended_by(splits, intent.scope, request.resumed)
    replaced, left = cleanup.replaced_files(snapshot, splits, source.inputs_within(store))
    inherited = [removal for group in cleanup.pending(snapshot) for removal in group]
    own = [split for split in splits if not split.foreign]
    over = {other.id for other in ended} | set(snapshot.manifest.ended if snapshot.manifest else ())
    over &= set(others.ids)
    manifest = Manifest(intent.id, own, inherited + replaced, request.retired, sorted(over))

    before = {split.key: split for split in snapshot.splits}
    after = {split.key: split for split in splits}
    touched = {
        split.card_config
        for split in (*before.values(), *splits)
        if before.get(split.key) is not after.get(split.key)
    }
    card = final_card(snapshot, splits, intent.id, touched, source.about, source.card)
    needed = {file.path for split in splits for file in split.files}
    needed |= {names.manifest_of(intent.id), *moves}
    change = Change(
        "Save the dataset",
        {names.manifest_of(intent.id): manifest.dump()},
        Swap(names.CARD, snapshot.card.raw, card),
        cleanup.after_commit(snapshot, manifest, needed)
        + cleanup.of_exports(snapshot, [*ended, intent], needed),
        abandoned=[each.id for each in (*ended, intent)],
        moves=moves,
    )
    warnings = assignment.warnings
    if left:
        warnings.append(
            f"load_dataset no longer reads these files, and they stay in {store}: {listed(left)}."
        )
    return Prepared(change, splits, warnings)


def _require_as_written(snapshot: Snapshot, request: CommitRequest, moves: dict[str, str]) -> None:
    """Each pattern must match exactly its shards, and the source must be the one that was read."""
    sizes = {moves.get(path, path): info.size for path, info in snapshot.files.items()}
    resolver = PatternResolver(sizes)
    for new_split in request.new_splits:
        found = [(path, sizes[path]) for path in resolver.data_files(new_split.patterns)]
        expected = [(shard.path, shard.bytes) for shard in new_split.shards]
        if found != expected:
            odd = sorted({path for path, _ in {*found} ^ {*expected}})
            raise HfxError(
                f"Something else changed the new shards in {snapshot.store}, so nothing was "
                f"committed: {listed(odd)}. Run again."
            )
    for removal in request.retired:
        if not removal.applies_to(snapshot.files):
            raise HfxError(
                f"{snapshot.store.locate(removal.path)} changed while it was being migrated, so "
                "nothing was committed. Run again."
            )
