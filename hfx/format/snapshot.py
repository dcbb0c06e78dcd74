"""An export at one version: its card, its manifest, and the splits that they give."""

import copy
import posixpath
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint, listed
from hfx.data import compat
from hfx.data.schema import schema_of
from hfx.data.spec import Spec
from hfx.format import names
from hfx.format.card import Card
from hfx.format.manifest import Manifest, SplitRecord, StoredFile, require_known_format
from hfx.format.names import CARD, PatternResolver, are_parquet, pinned, suffix_of
from hfx.parquet.read import open_parquet
from hfx.stores.base import File, Listing, Store

# A card that names only this file makes a load fail, where stock would go looking for data.
NOTHING = "hfx-has-no-finished-rows-here.parquet"

_READ_ATTEMPTS = 50

Entry = dict[str, Any]


class Snapshot:
    """A folder as it was at one moment. Where card and manifest disagree, the card is right."""

    def __init__(self, store: Store, files: Listing, card: bytes | None) -> None:
        self.store = store
        self.files = files
        self.card = Card(card, store.locate(CARD))
        self.resolver = PatternResolver(files)

    @classmethod
    def read(cls, store: Store) -> "Snapshot":
        for _ in range(_READ_ATTEMPTS):
            snapshot = cls.of(store, store.files())
            path = snapshot.manifest_path
            if not path or snapshot._manifest_bytes is not None:
                break
            # Either the manifest is lost, or another writer committed just now.
            if store.read(CARD) == snapshot.card.raw and (
                path in snapshot.files or not store.info(path)
            ):
                break
        return snapshot

    @classmethod
    def of(cls, store: Store, files: Listing) -> "Snapshot":
        named = [name for name in files if name.casefold() == CARD.casefold()]
        card = store.read(CARD) if named else None
        if card is not None and CARD not in files:  # The volume ignores letter case.
            files = {CARD if name in named else name: info for name, info in files.items()}
        return cls(store, files, card)

    @classmethod
    def around(cls, store: Store) -> "Snapshot | None":
        """The export that has a split of the folder's name: "reviews" for "reviews/test"."""
        parent, name = store.at(".."), posixpath.basename(store.url.replace("\\", "/"))
        with suppress(HfxError):  # Rights may end at the folder.
            if parent.url != store.url and cls(parent, {}, parent.read(CARD)).marker:
                snapshot = cls.read(parent)
                return snapshot if any(split.name == name for split in snapshot.splits) else None
        return None

    def pinned(self) -> "Snapshot":
        """The same, of a store that stays as it is now if it can."""
        other = copy.copy(self)
        other.store = self.store.pinned()
        return other

    @cached_property
    def marker(self) -> Entry:
        """The card's `hfx` key."""
        marker = self.card.data.get("hfx")
        if not isinstance(marker, dict):
            return {}
        require_known_format(marker.get("format"), self.store.locate(CARD))
        return marker

    @property
    def manifest_path(self) -> str | None:
        path = self.marker.get("manifest")
        return path if isinstance(path, str) else None

    @cached_property
    def manifest(self) -> Manifest | None:
        data, where = self._manifest_bytes, self.store.locate(self.manifest_path or "")
        return None if data is None else Manifest.parse(data, where)

    @cached_property
    def _manifest_bytes(self) -> bytes | None:
        path = self.manifest_path
        return self.store.read(path) if path and path in self.files else None

    @cached_property
    def configs(self) -> dict[str, Entry]:
        """The card's `configs`, without the placeholder that makes a load fail."""
        entries = self._entries("configs")
        return {name: each for name, each in entries.items() if each.get("data_files") != NOTHING}

    @cached_property
    def infos(self) -> dict[str, Entry]:
        return self._entries("dataset_info")

    @property
    def is_inferred(self) -> bool:
        """Whether stock chooses the files by their names, for want of a card that does."""
        return not self.card.data.get("configs")

    @property
    def has_inferred_files(self) -> bool:
        """Whether its foreign files are in use only because of their names."""
        return self.is_inferred or bool(self.marker.get("inferred"))

    @property
    def looks_saved(self) -> bool:
        """Whether `load_from_disk` would take the folder for its own."""
        return names.DICT in self.files or names.STATE in self.files

    @property
    def is_migrated(self) -> bool:
        """Whether the marker of a saved directory is only what an interrupted migration left."""
        markers = self.manifest.migrated[:1] if self.manifest else []
        return any(marker.applies_to(self.files) for marker in markers)

    @cached_property
    def loose(self) -> dict[str, list[str]]:
        """The files that stock loads although no card names them."""
        return self.resolver.infer() if self.is_inferred and not self.looks_saved else {}

    @cached_property
    def splits(self) -> list[SplitRecord]:
        known = self.manifest.splits if self.manifest else []
        recorded, found = {split.card_key: split for split in known}, []
        for config, name, patterns in self._card_splits():
            record = recorded.pop((config, name), None)
            if record is None or record.patterns != patterns:
                record = self._foreign(config, name, patterns)
            found.append(record)
        everything = found + [split for split in recorded.values() if not split.shards]
        rank = {split.key: index for index, split in enumerate(known)}
        return sorted(everything, key=lambda split: rank.get(split.key, len(rank)))

    @property
    def version(self) -> str | None:
        """Changes with the rows or features of any split. None if hfx has committed nothing."""
        return version_of_export(self.splits) if self.manifest else None

    def members(self, config: str | None = None) -> dict[str, SplitRecord]:
        """The splits of a config by name. By default, of the one that stock would load."""
        if not self.splits:
            raise HfxError(
                f"{self.store} holds an export that was not finished. Run that call again."
                if self.marker
                else f"{self.store} holds no dataset. `hfx inspect` says what it is."
            )
        known = dict.fromkeys(split.config for split in self.splits)
        if config is None and names.DEFAULT_CONFIG not in known:
            config = next(
                (name for name, each in self.configs.items() if each.get("default")), None
            )
        if config not in known and any(split.card_config == config for split in self.splits):
            return {split.card_name: split for split in self.splits if split.card_config == config}
        config = choose_config(config, known, self.store)
        return {split.name: split for split in self.splits if split.config == config}

    def member(self, config: str | None, split: str | None) -> SplitRecord:
        """One split. It needs no name if it is the only one of its config."""
        members = self.members(config)
        if split is None and len(members) == 1:
            (split,) = members
        if split not in members:
            problem = "several splits" if split is None else f"no split {split!r}"
            raise HfxError(f"{self.store} has {problem}. Name one of: {listed(members)}.")
        return members[split]

    @cached_property
    def unfinished(self) -> list[str]:
        """The exports that have an intent here."""
        paths = self.resolver.resolve(names.intent_of("[0-9a-f]" * 12))
        return [posixpath.basename(path).partition(".")[0] for path in paths]

    @cached_property
    def in_use(self) -> set[str]:
        """Every file that a reader of this snapshot needs."""
        used = {file.path for split in self.splits for file in split.files}
        return used | {self.manifest_path or CARD}

    def file(self, path: str) -> File:
        if path not in self.files:
            raise HfxError(f"{self.store.locate(path)} is missing. Restore it from a copy.")
        return File(self.store, path, self.files[path])

    def shards_of(self, split: SplitRecord) -> list[File]:
        if split.patterns and not split.shards:
            raise HfxError(f"The card in {self.store} names {split.patterns[0]}, which is missing.")
        return [self.file(shard.path) for shard in split.shards]

    def attachments_of(self, split: SplitRecord) -> list[File]:
        """Without the rejected lines that format 1 kept among them, which never follow."""
        return [self.file(each.path) for each in split.attachments if each.rows is None]

    def is_parquet(self, split: SplitRecord) -> bool:
        return are_parquet(shard.path for shard in split.shards)

    def card_features(self, config: str) -> Spec | None:
        entries = self.configs.get(config, {}).get("features")
        entries = entries or self.infos.get(config, {}).get("features")
        try:
            return compat.spec_from_card(entries) if entries else None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise HfxError(
                f"The features of {config!r} in {self.store.locate(CARD)} are invalid. ({error})"
            ) from error

    def card_sizes(self, split: SplitRecord) -> Entry:
        listed = self.infos.get(split.card_config, {}).get("splits") or []
        return next((entry for entry in listed if entry.get("name") == split.card_name), {})

    def features_of(self, split: SplitRecord) -> Spec:
        if not split.shards:
            return split.features or {}
        if stated := self.card_features(split.card_config) or split.features:
            return stated
        with open_parquet(self.file(split.shards[0].path)) as parquet:
            return schema_of(parquet.schema_arrow).spec

    def rows_of(self, split: SplitRecord) -> int:
        stated = self.card_sizes(split).get("num_examples") if split.foreign else None
        if isinstance(stated, int):
            return stated
        return sum(shard.rows or 0 for shard in self.counted(split))

    def counted(self, split: SplitRecord) -> Iterator[StoredFile]:
        """The split's shards, each with its number of rows."""
        for shard in split.shards:
            if shard.rows is None:
                with open_parquet(self.file(shard.path)) as parquet:
                    shard = replace(shard, rows=parquet.metadata.num_rows)
            yield shard

    def disagreements(self, split: SplitRecord) -> Iterator[str]:
        """What the card and the listing show to differ from a split of the manifest."""
        name, locate = names.label(split.key), self.store.locate
        if split not in self.splits:
            yield (
                f"split {name!r} is foreign: the card no longer names the shards that hfx wrote "
                "for it"
            )
            return
        paths = [file.path for file in split.files]
        yield from (f"{locate(path)} is missing" for path in paths if path not in self.files)
        for path in sorted(set(self.resolver.data_files(split.patterns)).difference(paths)):
            yield f"{locate(path)} would be loaded with split {name!r}, but is not part of it"
        if not split.shards:
            return
        if self.card_features(split.card_config) != compat.canonical(split.features or {}):
            yield f"the card gives split {name!r} other features than it was saved with"
        if self.card_sizes(split).get("num_examples", split.rows) != split.rows:
            yield f"the card gives split {name!r} another number of rows than its {split.rows:,}"

    def _entries(self, key: str) -> dict[str, Entry]:
        given = self.card.data.get(key) or []
        entries = [given] if isinstance(given, dict) else given
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise HfxError(f"`{key}` in {self.store.locate(CARD)} is not a list of configs.")
        return {str(entry.get("config_name", names.DEFAULT_CONFIG)): entry for entry in entries}

    def _card_splits(self) -> Iterator[tuple[str, str, list[str]]]:
        if are_parquet(name for found in self.loose.values() for name in found):
            for name, found in self.loose.items():
                if shards := [path for path in found if suffix_of(path) == ".parquet"]:
                    yield names.DEFAULT_CONFIG, name, pinned(shards)
        for config, entry in self.configs.items():
            try:
                for name, patterns in self._patterns(entry).items():
                    yield config, name, patterns
            except (TypeError, KeyError) as error:
                raise HfxError(
                    f"The data_files of {config!r} in {self.store.locate(CARD)} are invalid."
                ) from error

    def _patterns(self, entry: Entry) -> dict[str, list[str]]:
        folder = str(entry.get("data_dir") or "").strip("/").removeprefix("./")
        given = entry.get("data_files")
        if given is None:
            return {name: pinned(found) for name, found in self.resolver.infer(folder).items()}
        if isinstance(given, str) or all(isinstance(item, str) for item in given):
            given = [{"split": names.DEFAULT_SPLIT, "path": given}]
        return {
            str(item["split"]): [
                pattern if "://" in pattern else posixpath.normpath(posixpath.join(folder, pattern))
                for pattern in ([item["path"]] if isinstance(item["path"], str) else item["path"])
            ]
            for item in given
        }

    def _foreign(self, config: str, name: str, patterns: list[str]) -> SplitRecord:
        found = self.resolver.data_files(patterns)
        if are_parquet(found):
            found = [path for path in found if suffix_of(path) == ".parquet"]
        shards = [StoredFile(path, self.files[path].size) for path in found]
        state = fingerprint([(path, self.files[path].stamp) for path in found])
        keys = config, name, config, name
        return SplitRecord(*keys, None, patterns, shards, lineage=state, version=state)


def choose_config(wanted: str | None, known: Collection[str], store: Store) -> str:
    if wanted is None and (names.DEFAULT_CONFIG in known or len(set(known)) == 1):
        return names.DEFAULT_CONFIG if names.DEFAULT_CONFIG in known else next(iter(known))
    if wanted is None or wanted not in known:
        problem = "several configs" if wanted is None else f"no config {wanted!r}"
        raise HfxError(f"{store} has {problem}. Name one of: {listed(dict.fromkeys(known))}.")
    return wanted


def version_of_export(splits: Collection[SplitRecord]) -> str:
    ordered = sorted(splits, key=lambda split: split.key)
    return fingerprint([(split.key, split.version, split.features) for split in ordered])
