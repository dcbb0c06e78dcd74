"""Make an export visible in one step, or not at all. docs/format.md gives the reasoning."""

import random
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import yaml

from hfx.errors import CardChangedError, HfxError, OutageError
from hfx.format import litter, names
from hfx.format.arrange import Arrangement, Arrival
from hfx.format.card_edits import final_card, guard_card
from hfx.format.intent import Intent, Scope, intents_in, is_committed, state_of
from hfx.format.layout import Layout
from hfx.format.manifest import Manifest, SplitRecord
from hfx.targets.base import CARD, CardSwap, Change, Removal, Target
from hfx.text import listed

_ATTEMPTS = 30
_OVERRIDING_FILE = ".huggingface.yaml"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Delivery:
    """Everything that a commit brings."""

    arrivals: Sequence[Arrival]
    whole_configs: Collection[str]
    about: Mapping[str, Mapping[str, str]]
    # The files of the `save_to_disk` directory that it replaces.
    migrated: list[Removal]
    protected: Collection[str]


@dataclass(frozen=True)
class Committed:
    splits: list[SplitRecord]
    warnings: list[str] = field(default_factory=list)
    # Whether an earlier call had committed these very rows.
    was_repeat: bool = False


def recover(target: Target) -> Layout:
    """Finish the removals of an export that was stopped after its commit."""
    layout = Layout.read(target)
    removals = _pending(layout)
    if not layout.marker:
        # With its card lost, an export that got as far as its manifest may have been committed.
        removals = [
            [Removal(names.intent_of(intent.id))]
            for intent in intents_in(layout)
            if names.manifest_of(intent.id) in layout.files
        ]
    if not any(removals):
        return layout
    target.commit(Change("Clean up", removals=removals))
    return Layout.read(target)


def sweep(layout: Layout, also: Sequence[Removal] = ()) -> None:
    """Remove what is left of the exports that can no longer commit."""
    ended = [intent for intent in intents_in(layout) if not intent.can_commit(layout.splits)]
    if ended or also:
        removals = [also, *litter.of_exports(layout, ended, layout.in_use)]
        abandoned = [intent.id for intent in ended]
        layout.target.commit(Change("Clean up", removals=removals, abandoned=abandoned))


def require_card_in_charge(layout: Layout) -> None:
    if _OVERRIDING_FILE not in layout.files:
        return
    try:
        overrides = yaml.safe_load(layout.target.read(_OVERRIDING_FILE) or b"") or {}
    except yaml.YAMLError:
        overrides = {"configs": None}
    if "configs" in overrides or "dataset_info" in overrides:
        raise HfxError(
            f"{layout.target.locate(_OVERRIDING_FILE)} overrides the card, so load_dataset would "
            f"not see the export. Move its settings to {CARD}."
        )


class Transaction:
    def __init__(self, layout: Layout, export_id: str, scope: Scope) -> None:
        self._target = layout.target
        self._intent = Intent(export_id, scope, state_of(layout.splits, scope))
        self._guard: CardSwap | None = None
        # The exports, this one included, whose leftovers it has removed.
        self.ended: set[str] = set()

    def begin(self, layout: Layout, prefixes: Collection[str]) -> None:
        """Record the intent, and hide the shards to come from every reader."""

        def attempt(layout: Layout) -> None:
            guard = guard_card(layout, prefixes)
            self._guard = None if guard is None else CardSwap(layout.card.raw, guard)
            record = {names.intent_of(self._intent.id): self._intent.dump()}
            self._target.commit(Change("Begin an export", record, self._guard))

        self._retried(attempt, layout)

    def commit(self, delivery: Delivery) -> Committed:
        return self._retried(
            lambda layout: self._commit(layout, delivery), Layout.read(self._target)
        )

    def roll_back(self) -> bool:
        """Remove all that this export wrote. False if it is too late: the card has flipped."""
        layout = Layout.read(self._target)
        if is_committed(layout, self._intent.id):
            return False
        self._remove_own(layout)
        # The guard also hides the shards of other unfinished exports.
        if self._guard and layout.card.raw == self._guard.new and not self._others(layout):
            with suppress(CardChangedError):
                undo = CardSwap(self._guard.new, self._guard.old)
                self._target.commit(Change("Undo an export", card=undo))
        return True

    def _commit(self, layout: Layout, delivery: Delivery) -> Committed:
        export_id = self._intent.id
        if is_committed(layout, export_id):  # The store said no, and had taken it.
            sweep(recover(self._target))
            return Committed(layout.splits)
        if not self._intent.can_commit(layout.splits):
            raise HfxError(
                f"Another writer changed the same splits of {self._target} while this export "
                "ran. Its data stays, and this export was dropped. Run again to write after it."
            )
        if not delivery.migrated and self._repeats_an_append(layout, delivery.arrivals):
            self._remove_own(layout)
            sweep(Layout.read(self._target))
            return Committed(layout.splits, was_repeat=True)

        arrangement = Arrangement(layout, delivery.arrivals, delivery.whole_configs, export_id)
        splits = arrangement.splits
        _require_as_written(layout, delivery)
        replaced, left = litter.replaced_files(layout, splits, delivery.protected)
        inherited = [removal for group in _pending(layout) for removal in group]
        own = [split for split in splits if not split.foreign]
        manifest = Manifest(export_id, own, inherited + replaced, delivery.migrated)
        before = {split.key: split for split in layout.splits}
        after = {split.key: split for split in splits}
        touched = {
            split.card_config
            for split in (*before.values(), *splits)
            if before.get(split.key) is not after.get(split.key)
        }
        card = final_card(layout, splits, export_id, touched, delivery.about)

        ended = [
            other
            for other in self._others(layout)
            if self._target.exclusive or not other.can_commit(splits)
        ] + [self._intent]
        needed = {file.path for split in splits for file in split.files}
        needed.add(names.manifest_of(export_id))
        self._target.commit(
            Change(
                "Save the dataset",
                {names.manifest_of(export_id): manifest.dump()},
                CardSwap(layout.card.raw, card),
                litter.after_commit(layout, manifest, needed)
                + litter.of_exports(layout, ended, needed),
                abandoned=[intent.id for intent in ended],
            )
        )
        self.ended = {intent.id for intent in ended}
        warnings = arrangement.warnings
        if left:
            warnings.append(
                f"load_dataset no longer reads these files, and they stay in {self._target}: "
                f"{listed(left)}."
            )
        return Committed(splits, warnings)

    def _repeats_an_append(self, layout: Layout, arrivals: Sequence[Arrival]) -> bool:
        """Whether a call that was stopped just after its commit has added these same shards."""
        unfinished = {intent.id for intent in self._others(layout)}
        splits = {split.key: split for split in layout.splits}

        def is_repeat(arrival: Arrival) -> bool:
            split = splits.get(arrival.key)
            if not (arrival.append and split and split.export in unfinished):
                return False
            tail = split.shards[len(split.shards) - len(arrival.shards) :]
            theirs = [
                shard.xxh3 for shard in tail if names.was_written_by(shard.path, split.export)
            ]
            return theirs == [shard.xxh3 for shard in arrival.shards]

        return all(map(is_repeat, arrivals))

    def _remove_own(self, layout: Layout) -> None:
        removals = litter.of_exports(layout, [self._intent], layout.in_use)
        self._target.commit(
            Change("Undo an export", removals=removals, abandoned=[self._intent.id])
        )
        self.ended = {self._intent.id}

    def _others(self, layout: Layout) -> list[Intent]:
        return [intent for intent in intents_in(layout) if intent.id != self._intent.id]

    def _retried(self, attempt: Callable[[Layout], Result], layout: Layout) -> Result:
        for count in range(_ATTEMPTS):
            try:
                return attempt(layout)
            except CardChangedError:
                time.sleep(random.uniform(0, 0.05 * count))
                layout = Layout.read(self._target)
        raise OutageError(f"Other writers keep changing {self._target.locate(CARD)}. Run again.")


def _pending(layout: Layout) -> litter.Removals:
    manifest = layout.manifest
    if manifest is None or names.intent_of(manifest.id) not in layout.files:
        return []
    return litter.after_commit(layout, manifest, layout.in_use)


def _require_as_written(layout: Layout, delivery: Delivery) -> None:
    """Each pattern must match exactly its shards, and the source must be the one that was read."""
    for arrival in delivery.arrivals:
        matched = layout.resolver.data_files(arrival.patterns)
        found = [(path, layout.files[path].size) for path in matched]
        expected = [(shard.path, shard.bytes) for shard in arrival.shards]
        if found != expected:
            odd = sorted({path for path, _ in {*found} ^ {*expected}})
            raise HfxError(
                f"Something else changed the new shards in {layout.target}, so nothing was "
                f"committed: {listed(odd)}. Run again."
            )
    for removal in delivery.migrated:
        if not removal.applies_to(layout.files):
            raise HfxError(
                f"{layout.target.locate(removal.path)} changed while it was being migrated, so "
                "nothing was committed. Run again."
            )
