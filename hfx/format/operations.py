"""The operations of a commit (append, replace, rewrite), and the splits that result from them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hfx.common.errors import HfxError, SupersededError
from hfx.common.text import listed
from hfx.data.reshape import Integers
from hfx.data.spec import Spec, TypeConflictError
from hfx.data.widening import Widening, misfit, widen_stored
from hfx.format import names
from hfx.format.card import Card
from hfx.format.inputs import InputFiles
from hfx.format.manifest import Details, SplitRecord, StoredFile, version_of
from hfx.format.names import Key, pinned
from hfx.format.snapshot import Snapshot
from hfx.stores.base import Removal

_REMEMBERED_APPENDS = 256


class RowsRead(NamedTuple):
    """The rows of one of the destination's own splits that new rows are made from."""

    key: Key
    # Their numbers. None where a `map` or a stream lies between, and only a count tells.
    numbers: range | Integers | None = None
    # The rows that the split had when it was opened, if that is known.
    opened_with: int | None = None
    # The columns that are known to go, before the new features are.
    removed: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Operation:
    """What a commit does to one split. Features and rows are None while they are not known."""

    config: str
    name: str
    features: Spec | None
    rows: int | None
    details: Details
    shards: list[StoredFile] = field(default_factory=list)
    attachments: list[StoredFile] = field(default_factory=list)

    @property
    def key(self) -> Key:
        return self.config, self.name

    @property
    def patterns(self) -> list[str]:
        if self.shards or self.rows == 0:
            return names.patterns_for(shard.path for shard in self.shards)
        return ["not written yet"]


@dataclass(frozen=True, kw_only=True)
class Append(Operation):
    """Add rows behind those that the split has at the commit."""


@dataclass(frozen=True, kw_only=True)
class Replace(Operation):
    """Give the split these rows instead of its own."""

    # The files that they are converted from.
    converts: Sequence[InputFiles] = ()
    reads: Sequence[RowsRead] = ()
    # Whether they have proved to be the rows that the split has.
    keeps_rows: bool = False

    @property
    def is_edit(self) -> bool:
        return any(read.key == self.key for read in self.reads)


@dataclass(frozen=True, kw_only=True)
class Rewrite(Operation):
    """Store the rows of `base` in other shards. Rows that were appended since stay behind them."""

    base: SplitRecord
    # Whether the shards get wider features than the split has.
    widens: bool = False


@dataclass(frozen=True)
class Commit:
    """All that one call does to an export."""

    id: str
    operations: Sequence[Operation]
    # Configs whose other splits go away.
    whole_configs: frozenset[str] = frozenset()
    # The files of a saved directory that it replaces, first the one that makes it look loadable.
    retired: Sequence[Removal] = ()
    # The splits of that directory whose rows it does not carry over, with their counts if known.
    retired_splits: Mapping[Key, int | None] = field(default_factory=dict)
    # Files in the destination that must stay, since they are its source.
    protected: Collection[str] = ()
    # Description, license, citation and homepage by config, and a card to take the rest from.
    about: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    card: Card | None = None
    # None unless a split is made from its own rows. Then `Source.identity`.
    edit: str | None = None

    def dropped(self, snapshot: Snapshot) -> list[SplitRecord]:
        """The splits that it replaces or removes."""
        first = {operation.key: operation for operation in reversed(self.operations)}
        return [
            split
            for split in snapshot.splits
            if isinstance(first.get(split.key), Replace)
            or (split.key not in first and split.config in self.whole_configs)
        ]


class Layout:
    """All splits of an export after a commit, under the names and features that stock needs."""

    def __init__(self, snapshot: Snapshot, commit: Commit) -> None:
        self._snapshot, self._id, self._operations = snapshot, commit.id, commit.operations
        self._old = {split.key: split for split in snapshot.splits}
        self._before = {
            key: split for key, split in self._old.items() if key[0] not in commit.whole_configs
        }
        dropped = {split.key for split in commit.dropped(snapshot)}
        self._splits = {key: split for key, split in self._old.items() if key not in dropped}
        self._require_parquet()
        # The card's configs whose features grow for the new rows.
        self.widened: dict[str, Widening] = {}
        for operation in commit.operations:
            self._splits[operation.key] = self._applied(operation)
        # The features that the rows of each operation must be written with.
        self.features = [self._splits[each.key].features for each in commit.operations]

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

    def _applied(self, new: Operation) -> SplitRecord:
        if any(split.card_config == new.config != split.config for split in self._splits.values()):
            raise HfxError(
                f"The config name {new.config!r} is taken by a split of another config. "
                "Choose another config_name."
            )
        old = self._splits.get(new.key)
        if old and isinstance(new, Rewrite):
            return self._rewritten(old, new)
        if old and old.patterns:
            return self._appended(old, new)
        self._splits.pop(new.key, None)
        return self._replaced(self._old.get(new.key), new)

    def _replaced(self, old: SplitRecord | None, new: Operation) -> SplitRecord:
        config, features = self._config_for(new)
        record = SplitRecord(
            *new.key,
            config,
            self._card_name(new, config),
            features,
            new.patterns,
            new.shards,
            new.attachments,
            self._id,
            new.details,
            lineage=self._id,
            version=version_of(new.shards),
        )
        if not (old and isinstance(new, Replace)):
            return record
        if new.keeps_rows:
            record = replace(record, lineage=old.lineage, version=old.version)
        if new.converts:
            return record
        if new.is_edit:
            return replace(record, details=new.details.edited_from(old.details, new.keeps_rows))
        return replace(record, details=new.details.saved_over(old.details))

    def _appended(self, old: SplitRecord, new: Operation) -> SplitRecord:
        features = self._make_room(new, old, "the rows that it is appended to")
        patterns = pinned(shard.path for shard in old.shards) if old.foreign else old.patterns
        return replace(
            old,
            features=features,
            patterns=patterns + new.patterns,
            shards=[*self._snapshot.counted(old), *new.shards],
            attachments=old.attachments + new.attachments,
            export=self._id,
            details=old.details.followed_by(new.details),
            version=version_of(new.shards, old.version),
        )

    def _rewritten(self, old: SplitRecord, new: Rewrite) -> SplitRecord:
        later = old.shards[len(new.base.shards) :]
        if later and new.widens:
            raise SupersededError(
                f"Another writer appended to {self._snapshot.store} while its features were being "
                "widened, so nothing was committed. Run again."
            )
        exports = self._snapshot.unfinished
        if self._snapshot.store.has_history:  # There, an append's intent does not show.
            writers = filter(None, [*old.landed, *(names.writer_of(s.path) for s in old.shards)])
            exports = [*list(dict.fromkeys(writers))[-_REMEMBERED_APPENDS:], *exports]
        added = {export: old.rows_added_by(export) for export in exports}
        return replace(
            old,
            features=new.features if new.widens else old.features,
            patterns=new.patterns + names.patterns_for(shard.path for shard in later),
            shards=new.shards + later,
            export=self._id,
            details=replace(old.details, settings=new.details.settings, is_appended=bool(later)),
            landed={
                key: [rows.start, len(rows)] for key, rows in added.items() if rows is not None
            },
        )

    def _config_for(self, new: Operation) -> tuple[str, Spec | None]:
        """Stock gives all splits of a config the features of the first, by force."""
        own = new.features
        peers = [
            split
            for split in self._splits.values()
            if split.card_config == new.config and split.patterns
        ]
        if not (peers and new.patterns) or own is None:
            return new.config, own
        staying = next((peer for peer in peers if peer.export != self._id), None)
        shared = self._features(staying or peers[0])
        if not shared or own == shared:
            return new.config, shared or own
        before = self._before.get(new.key)
        if before and before.card_config != new.config and before.features == own:
            return before.card_config, own
        if staying:
            what = f"the split {staying.name!r}, which stays"
            return new.config, self._make_room(new, staying, what)
        taken = {split.card_config for split in self._splits.values()}
        taken |= {other.config for other in self._operations}
        return names.unique(f"{new.config}-{names.loadable_split(new.name)}", taken), own

    def _card_name(self, new: Operation, config: str) -> str:
        taken = {split.card_name for split in self._splits.values() if split.card_config == config}
        if names.is_loadable_split(new.name) and new.name not in taken:
            return new.name
        taken |= {other.name for other in self._operations if other.config == new.config}
        return names.unique(names.loadable_split(new.name), taken)

    def _features(self, split: SplitRecord) -> Spec | None:
        if split.card_config in self.widened:
            return self.widened[split.card_config].wide
        return split.features if split.export == self._id else self._snapshot.features_of(split)

    def _make_room(self, new: Operation, peer: SplitRecord, what: str) -> Spec | None:
        """The features of the peer's config, widened if the new rows need that."""
        kept, own = self._features(peer), new.features
        if not (kept and own is not None and new.patterns):
            return kept
        is_append = new.key == peer.key
        texts = (peer.details.json_text, new.details.json_text) if is_append else ()
        try:
            wide = widen_stored(kept, own, *texts)
        except TypeConflictError as conflict:
            reason = str(conflict)
        else:
            if not (reason := misfit(own, kept) or ""):
                return kept
            is_alike = Widening(kept, wide).keeps_shapes and Widening(own, wide).keeps_shapes
            if is_alike or (is_append and kept.keys() & own.keys()):
                if wide != kept:
                    self._widen(peer.card_config, Widening(kept, wide), is_append)
                return wide
        cure = "Cast them to the same features"
        if not isinstance(new, Append):
            cure += ", change all splits in one call"
        elif new.details.inputs:
            cure = "Convert all files at once, without append"
        raise HfxError(
            f"The features of split {new.name!r} do not fit {what}: {reason}. {cure}, or "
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
