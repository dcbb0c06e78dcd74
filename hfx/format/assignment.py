"""Decide under which names and features new splits join those that stay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.chat import Widener
from hfx.data.spec import ConflictError, Spec, misfit
from hfx.data.widening import Widening
from hfx.format import names
from hfx.format.manifest import Details, SplitRecord, StoredFile, version_of
from hfx.format.names import Key
from hfx.format.patterns import pinned
from hfx.format.snapshot import Snapshot


@dataclass(frozen=True)
class NewSplit:
    """A split that is being written. Before that, only its features may be known."""

    config: str
    name: str
    append: bool
    features: Spec | None
    patterns: list[str]
    shards: list[StoredFile] = field(default_factory=list)
    attachments: list[StoredFile] = field(default_factory=list)
    details: Details = field(default_factory=Details)
    rewrites: SplitRecord | None = None

    @property
    def key(self) -> Key:
        return self.config, self.name


class SplitAssignment:
    """All splits of a destination, as they will be after an export."""

    def __init__(
        self,
        snapshot: Snapshot,
        new_splits: Sequence[NewSplit],
        whole: Collection[str],
        export_id: str,
    ) -> None:
        self._snapshot, self._id, self._arrivals = snapshot, export_id, new_splits
        first = {new_split.key: new_split for new_split in reversed(new_splits)}
        self._splits = {
            split.key: split
            for split in snapshot.splits
            if (first[split.key].append if split.key in first else split.config not in whole)
        }
        self._before = {split.key: split for split in snapshot.splits if split.config not in whole}
        self._require_parquet()
        # The card's configs whose features grow for the new rows.
        self.widened: dict[str, Widening] = {}
        for new_split in new_splits:
            self._add(new_split)
        # The features that each new split must be written with.
        self.features = [self._splits[new_split.key].features for new_split in new_splits]

    @property
    def splits(self) -> list[SplitRecord]:
        """A replaced split keeps its place."""
        return [self._splits[key] for key in self._before | self._splits]

    @property
    def warnings(self) -> list[str]:
        written = [split for split in self.splits if split.export == self._id]
        found = [warning for split in written if (warning := difference_to_stock(split))]
        if not any(split.patterns for split in self.splits):
            found.append("No split has rows, so load_dataset fails on this folder. Use hfx.load.")
        for config, widening in self.widened.items():
            where = "" if config == names.DEFAULT_CONFIG else f" of config {config!r}"
            if steps := listed(map(str, widening.steps)):
                found.append(f"The features{where} widen, for the older rows too: {steps}.")
        return found

    def _add(self, new_split: NewSplit) -> None:
        if any(
            split.card_config == new_split.config != split.config for split in self._splits.values()
        ):
            raise HfxError(
                f"The config name {new_split.config!r} is taken by a split of another config. "
                "Choose another config_name."
            )
        old = self._splits.get(new_split.key)
        if old and old.patterns:
            record = self._appended(old, new_split)
        else:
            self._splits.pop(new_split.key, None)
            config, features = self._config_for(new_split)
            record = SplitRecord(
                *new_split.key,
                config,
                self._card_name(new_split, config),
                features,
                new_split.patterns,
                new_split.shards,
                new_split.attachments,
                self._id,
                new_split.details,
                new_split.rewrites.lineage if new_split.rewrites else self._id,
                new_split.rewrites.version if new_split.rewrites else version_of(new_split.shards),
            )
        self._splits[new_split.key] = record

    def _appended(self, old: SplitRecord, new_split: NewSplit) -> SplitRecord:
        features = self._make_room(new_split, old, "the rows that it is appended to")
        return replace(
            old,
            features=features,
            patterns=(pinned(s.path for s in old.shards) if old.foreign else old.patterns)
            + new_split.patterns,
            shards=[*self._snapshot.counted(old), *new_split.shards],
            attachments=old.attachments + new_split.attachments,
            export=self._id,
            details=old.details.followed_by(new_split.details),
            version=version_of(new_split.shards, old.version),
        )

    def _config_for(self, new_split: NewSplit) -> tuple[str, Spec | None]:
        """Stock gives all splits of a config the features of the first, by force."""
        own = new_split.features
        peers = [
            split
            for split in self._splits.values()
            if split.card_config == new_split.config and split.patterns
        ]
        if not (peers and new_split.patterns) or own is None:
            return new_split.config, own
        staying = next((peer for peer in peers if peer.export != self._id), None)
        shared = self._features(staying or peers[0])
        if not shared or own == shared:
            return new_split.config, shared or own
        before = self._before.get(new_split.key)
        if before and before.card_config != new_split.config and before.features == own:
            return before.card_config, own
        if staying:
            what = f"the split {staying.name!r}, which stays"
            return new_split.config, self._make_room(new_split, staying, what)
        taken = {split.card_config for split in self._splits.values()}
        taken |= {other.config for other in self._arrivals}
        return names.unique(
            f"{new_split.config}-{names.loadable_split(new_split.name)}", taken
        ), own

    def _card_name(self, new_split: NewSplit, config: str) -> str:
        taken = {split.card_name for split in self._splits.values() if split.card_config == config}
        if names.is_loadable_split(new_split.name) and new_split.name not in taken:
            return new_split.name
        taken |= {other.name for other in self._arrivals if other.config == new_split.config}
        return names.unique(names.loadable_split(new_split.name), taken)

    def _features(self, split: SplitRecord) -> Spec | None:
        if split.card_config in self.widened:
            return self.widened[split.card_config].wide
        return split.features if split.export == self._id else self._snapshot.features_of(split)

    def _make_room(self, new_split: NewSplit, peer: SplitRecord, what: str) -> Spec | None:
        """The features of the peer's config, widened if the new rows need that."""
        kept, own = self._features(peer), new_split.features
        if not (kept and own is not None and new_split.patterns and (reason := misfit(own, kept))):
            return kept
        try:
            wide = Widener().widen(kept, own)
        except ConflictError as conflict:
            reason = str(conflict)
        else:
            is_append = new_split.key == peer.key
            is_alike = Widening(kept, wide).keeps_shapes and Widening(own, wide).keeps_shapes
            if is_alike or (is_append and kept.keys() & own.keys()):
                if wide != kept:
                    self._widen(peer.card_config, Widening(kept, wide), is_append)
                return wide
        is_converted = new_split.append and new_split.details.inputs
        cure = (
            "Convert all files at once, without append"
            if is_converted
            else "Cast them to the same features"
        )
        raise HfxError(
            f"The features of split {new_split.name!r} do not fit {what}: {reason}. {cure}, or "
            "use another config_name."
        )

    def _widen(self, config: str, widening: Widening, is_append: bool) -> None:
        first = self.widened.get(config, widening)
        self.widened[config] = Widening(first.narrow, widening.wide)
        own = None if is_append else widening.narrow
        for key, split in self._splits.items():
            if split.card_config == config and split.patterns:
                details = replace(split.details, own_features=split.details.own_features or own)
                self._splits[key] = replace(split, features=widening.wide, details=details)

    def _require_parquet(self) -> None:
        for split in self._splits.values():
            if not self._snapshot.is_parquet(split):
                raise HfxError(
                    f"The card in {self._snapshot.store} names files that are not Parquet, such as "
                    f"{split.shards[0].path}, and load_dataset reads all configs in one format. "
                    "Choose another destination."
                )


def difference_to_stock(split: SplitRecord) -> str | None:
    """How stock `load_dataset` shows the split otherwise than it was saved."""
    which = f"Split {split.name!r}"
    if split.config != names.DEFAULT_CONFIG:
        which += f" of config {split.config!r}"
    if not split.patterns:
        problem = "is empty, which load_dataset cannot load, so the card leaves it out"
    elif split.card_config != split.config:
        problem = (
            "has other features than the splits beside it, so load_dataset finds it as "
            f"{split.card_name!r} in a config of its own, {split.card_config!r}"
        )
    elif split.card_name != split.name:
        problem = (
            f"has a name that load_dataset rejects, so there it is renamed {split.card_name!r}"
        )
    elif own := split.details.own_features:
        steps = listed(map(str, Widening(own, split.features or {}).steps))
        return steps and (
            f"{which} gets the wider features of the splits beside it: {steps}. "
            "hfx.load_from_disk returns it as it was saved."
        )
    else:
        return None
    return f"{which} {problem}. hfx.load returns it as it was saved."
