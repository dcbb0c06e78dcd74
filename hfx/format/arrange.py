"""Decide under which names and features new splits join those that stay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from hfx.errors import HfxError
from hfx.features.spec import Spec, misfit
from hfx.format import names
from hfx.format.layout import Layout
from hfx.format.manifest import SplitRecord, Stored
from hfx.format.names import Key
from hfx.format.patterns import pinned


@dataclass(frozen=True)
class Arrival:
    """A split that is being written. Before that, only its features may be known."""

    config: str
    name: str
    append: bool
    features: Spec | None
    patterns: list[str]
    shards: list[Stored] = field(default_factory=list)
    attachments: list[Stored] = field(default_factory=list)

    @property
    def key(self) -> Key:
        return self.config, self.name


class Arrangement:
    """All splits of a destination, as they will be after an export."""

    def __init__(
        self, layout: Layout, arrivals: Sequence[Arrival], whole: Collection[str], export_id: str
    ) -> None:
        self._layout, self._id, self._arrivals = layout, export_id, arrivals
        first = {arrival.key: arrival for arrival in reversed(arrivals)}
        self._splits = {
            split.key: split
            for split in layout.splits
            if (first[split.key].append if split.key in first else split.config not in whole)
        }
        self._before = {split.key: split for split in layout.splits if split.config not in whole}
        self._require_parquet()
        # The features that each arrival must be written with.
        self.features = [self._add(arrival) for arrival in arrivals]

    @property
    def splits(self) -> list[SplitRecord]:
        """A replaced split keeps its place."""
        return [self._splits[key] for key in self._before | self._splits]

    @property
    def warnings(self) -> list[str]:
        written = [split for split in self.splits if split.export == self._id]
        return [warning for split in written if (warning := difference_to_stock(split))]

    def _add(self, arrival: Arrival) -> Spec | None:
        if any(
            split.card_config == arrival.config != split.config for split in self._splits.values()
        ):
            raise HfxError(
                f"The config name {arrival.config!r} is taken by a split of another config. "
                "Choose another config_name."
            )
        old = self._splits.get(arrival.key)
        if old and old.patterns:
            record = self._appended(old, arrival)
        else:
            self._splits.pop(arrival.key, None)
            config, features = self._config_for(arrival)
            record = SplitRecord(
                *arrival.key,
                config,
                self._card_name(arrival, config),
                features,
                arrival.patterns,
                arrival.shards,
                arrival.attachments,
                self._id,
            )
        self._splits[arrival.key] = record
        return record.features

    def _appended(self, old: SplitRecord, arrival: Arrival) -> SplitRecord:
        features = self._features(old)
        self._require_fit(arrival, features, "the rows that it is appended to")
        return replace(
            old,
            features=features,
            patterns=(pinned(s.path for s in old.shards) if old.foreign else old.patterns)
            + arrival.patterns,
            shards=[*self._layout.counted(old), *arrival.shards],
            attachments=old.attachments + arrival.attachments,
            export=self._id,
        )

    def _config_for(self, arrival: Arrival) -> tuple[str, Spec | None]:
        """Stock gives all splits of a config the features of the first, by force."""
        own = arrival.features
        peers = [
            split
            for split in self._splits.values()
            if split.card_config == arrival.config and split.patterns
        ]
        if not (peers and arrival.patterns) or own is None:
            return arrival.config, own
        staying = next((peer for peer in peers if peer.export != self._id), None)
        shared = self._features(staying or peers[0])
        if not shared or own == shared:
            return arrival.config, shared or own
        before = self._before.get(arrival.key)
        if before and before.card_config != arrival.config and before.features == own:
            return before.card_config, own
        if staying:
            self._require_fit(arrival, shared, f"the split {staying.name!r}, which stays")
            return arrival.config, shared
        taken = {split.card_config for split in self._splits.values()}
        taken |= {other.config for other in self._arrivals}
        return names.unique(f"{arrival.config}-{names.loadable_split(arrival.name)}", taken), own

    def _card_name(self, arrival: Arrival, config: str) -> str:
        taken = {split.card_name for split in self._splits.values() if split.card_config == config}
        if names.is_loadable_split(arrival.name) and arrival.name not in taken:
            return arrival.name
        taken |= {other.name for other in self._arrivals if other.config == arrival.config}
        return names.unique(names.loadable_split(arrival.name), taken)

    def _features(self, split: SplitRecord) -> Spec | None:
        return split.features if split.export == self._id else self._layout.features_of(split)

    def _require_fit(self, arrival: Arrival, kept: Spec | None, what: str) -> None:
        known = kept and arrival.features is not None and arrival.patterns
        if known and (reason := misfit(arrival.features or {}, kept or {})):
            raise HfxError(
                f"The features of split {arrival.name!r} do not fit {what}: {reason}. Cast them "
                "to the same features, or use another config_name."
            )

    def _require_parquet(self) -> None:
        for split in self._splits.values():
            if not self._layout.is_parquet(split):
                raise HfxError(
                    f"The card in {self._layout.target} names files that are not Parquet, such as "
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
    else:
        return None
    return f"{which} {problem}. hfx.load returns it as it was saved."
