"""The manifest: what each split is made of, and what the card cannot say."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, BinaryIO, TypeVar

import xxhash

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint
from hfx.data.spec import Spec
from hfx.format.names import Key, token_of
from hfx.stores.base import Removal

FORMAT = 2

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class StoredFile:
    """A shard or an attachment. Files adopted from another tool have no checksum."""

    path: str
    bytes: int
    xxh3: str | None = None
    rows: int | None = None
    arrow_bytes: int = 0
    # The names of the inputs that its rows came from.
    sources: list[str] = field(default_factory=list)
    # The digest of a shard's footer. Shards of format 1 have none.
    footer: str | None = None


@dataclass(frozen=True)
class InputRecord:
    """A file that rows were converted from. Of some in format 1, only the name is known."""

    name: str
    bytes: int | None = None
    # Hashes of its address, which may be private, and of what the listing said of it.
    place: str = ""
    version: str = ""
    # The hash of its bytes. For a remote input, which is read only once, its version.
    content: str = ""
    # The hash of its first bytes after decompression, which tells most files apart.
    start: str = ""


@dataclass(frozen=True)
class Settings:
    """The options that decide a split's shards."""

    compression: str = "zstd"
    compression_level: int | None = 1
    max_shard_size: int | None = None
    num_shards: int | None = None
    one_to_one: bool = False


@dataclass(frozen=True)
class Details:
    """What a later call must know of a split, besides its files and features."""

    # What `save_to_disk` would have kept: whether it was in a dict, its split, format and info.
    saved: dict[str, Any] | None = None
    # The features that it was saved with, where it shares wider ones with other splits.
    own_features: Spec | None = None
    # What it was written with. Appended shards may differ.
    settings: Settings | None = None
    is_appended: bool = False
    # The size of its row groups, where its source chose one.
    group_bytes: int | None = None
    inputs: list[InputRecord] = field(default_factory=list)
    # Whether its rows are those of its inputs, with none saved, appended or edited since.
    is_converted: bool = False
    # The same, of a `save_to_disk` directory.
    is_migrated: bool = False
    # The inputs, without their names, of rows that were saved over. The new rows may hold theirs.
    former_inputs: list[InputRecord] = field(default_factory=list)
    # The `encoding`, `csv_options` and `field` that its inputs were read with.
    read_options: dict[str, Any] = field(default_factory=dict)
    # The fields whose strings are JSON text.
    json_text: list[str] = field(default_factory=list)
    # The number of steps of each episode.
    episode_lengths: list[int] = field(default_factory=list)

    @property
    def is_in_dict(self) -> bool:
        """Whether it opens as a member of a DatasetDict."""
        return bool((self.saved or {}).get("in_dict", True))

    def followed_by(self, new: "Details") -> "Details":
        """The details after an append."""
        return replace(
            self,
            saved=self.saved or new.saved,
            own_features=None,
            is_appended=True,
            group_bytes=self.group_bytes or new.group_bytes,
            inputs=self.inputs + new.inputs,
            is_converted=self.is_converted and new.is_converted,
            is_migrated=False,
            read_options=self.read_options | new.read_options,
            json_text=list(dict.fromkeys(self.json_text + new.json_text)),
            episode_lengths=self.episode_lengths + new.episode_lengths,
        )

    def edited_from(self, old: "Details", keeps_rows: bool) -> "Details":
        """The details after an edit in place. With the inputs, deleted rows stay deleted."""
        return replace(
            self,
            inputs=old.inputs,
            read_options=old.read_options,
            json_text=old.json_text,
            is_converted=keeps_rows and old.is_converted,
            is_migrated=keeps_rows and old.is_migrated,
            former_inputs=old.former_inputs,
            episode_lengths=old.episode_lengths if keeps_rows else self.episode_lengths,
        )

    def saved_over(self, old: "Details") -> "Details":
        """The details of other data that takes the place of `old`."""
        inputs = [replace(each, name="") for each in old.inputs if each.bytes]
        return replace(self, former_inputs=old.former_inputs + inputs)


@dataclass(frozen=True)
class SplitRecord:
    """One split of an export."""

    config: str
    name: str
    # The names under which stock `load_dataset` finds it.
    card_config: str
    card_name: str
    features: Spec | None
    patterns: list[str]
    shards: list[StoredFile]
    attachments: list[StoredFile] = field(default_factory=list)
    # The export that last wrote to it. None for a split that only the card knows.
    export: str | None = None
    details: Details = Details()
    # New when its rows are replaced. While it is the same, every row keeps its number.
    lineage: str = ""
    # Changes with its rows, however they are cut into shards.
    version: str = ""
    # By export, the first row and the number of rows that it added, once a compaction has taken
    # its shards away. It tells an export that has not ended yet that its commit stands.
    landed: dict[str, list[int]] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return self.config, self.name

    @property
    def card_key(self) -> Key:
        return self.card_config, self.card_name

    @property
    def foreign(self) -> bool:
        return self.export is None

    @property
    def rows(self) -> int:
        """The shards of a foreign split are not counted. `Snapshot.rows_of` counts them."""
        return sum(shard.rows or 0 for shard in self.shards)

    @property
    def files(self) -> Iterator[StoredFile]:
        yield from self.shards
        yield from self.attachments

    def rows_added_by(self, export_id: str) -> range | None:
        """None if the export has not written to it."""
        if export_id in self.landed:
            start, count = self.landed[export_id]
            return range(start, start + count)
        tokens = [token_of(shard.path) for shard in self.shards]
        own = [token for token in tokens if token.startswith(export_id)]
        if not own:
            return range(0) if self.export == export_id else None
        # The same export may have migrated the rows ahead of them, under another token.
        first, count = tokens.index(own[-1]), tokens.count(own[-1])
        starts = [0, *accumulate(shard.rows or 0 for shard in self.shards)]
        return range(starts[first], starts[first + count])


@dataclass(frozen=True)
class Manifest:
    """All splits that hfx has written to a folder, as of one commit."""

    id: str
    splits: list[SplitRecord]
    # What the export replaced. It is removed after the commit, by a rerun if need be.
    replaced: list[Removal] = field(default_factory=list)
    # The files of a migrated `save_to_disk` directory, its marker first.
    migrated: list[Removal] = field(default_factory=list)
    # Unfinished exports whose files are being removed, so that they must not commit.
    ended: list[str] = field(default_factory=list)

    def dump(self) -> bytes:
        content = {"format": FORMAT, **self._content(), "digest": self._digest()}
        return json.dumps(content, default=vars).encode()

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Manifest":
        try:
            content = json.loads(data)
            require_known_format(content["format"], where)
            splits = list(map(_split, content["splits"]))
            if content["format"] == 1 and "digest" not in content:
                details = content.get("details") or [{}] * len(splits)
                splits = [_upgraded(*pair) for pair in zip(splits, details, strict=True)]
            manifest = cls(
                content["id"],
                splits,
                [Removal(**removal) for removal in content["replaced"]],
                [Removal(**removal) for removal in content["migrated"]],
                content.get("ended", []),
            )
            if outside := [path for path in manifest._paths() if not is_inside(path)]:
                raise HfxError(f"The manifest {where} names {outside[0]!r}, outside its folder.")
            has_digest = content["format"] > 1 or "digest" in content
            if has_digest and content["digest"] != manifest._digest():
                raise ValueError("its digest differs")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise HfxError(
                f"The manifest {where} is damaged. Restore it, or delete it to treat the shards "
                f"as another tool's. ({error!r})"
            ) from error
        return manifest

    def _digest(self) -> str:
        """Empty values do not count, so that a key can be added without changing it."""
        return fingerprint(json.dumps(self._content(), default=_given_values, sort_keys=True))

    def _content(self) -> dict[str, Any]:
        return {
            **vars(self),
            "replaced": [removal._asdict() for removal in self.replaced],
            "migrated": [removal._asdict() for removal in self.migrated],
        }

    def _paths(self) -> Iterator[str]:
        for split in self.splits:
            yield from (file.path for file in split.files)
        for removal in (*self.replaced, *self.migrated):
            yield from filter(None, (removal.path, removal.move_to))


def version_of(shards: Iterable[StoredFile], before: str = "") -> str:
    """The version of a split once these shards are added to it."""
    checksums = [shard.xxh3 or shard.path for shard in shards]
    return fingerprint(before, checksums) if checksums else before


def checksum(stream: BinaryIO, on_block: Callable[[int], None] = lambda size: None) -> str:
    state = xxhash.xxh3_128()
    while block := stream.read(4 << 20):
        state.update(block)
        on_block(len(block))
    return state.hexdigest()


def is_inside(path: str) -> bool:
    """Whether a relative name stays in its folder, on Windows too."""
    pieces = path.replace("\\", "/").split("/")
    return not {"", ".", ".."} & set(pieces) and pieces[0][1:2] != ":"


def require_known_format(version: object, where: str) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise HfxError(
            f"{where} has format version {version}, and this hfx reads up to {FORMAT}. Upgrade hfx."
        )


def from_json(kind: type[_Record], content: Mapping[str, Any], **parsed: Any) -> _Record:
    """Unknown keys are passed over: whatever a reader must not ignore gets a new format."""
    known = kind.__annotations__
    return kind(**{key: given for key, given in content.items() if key in known} | parsed)


def _given_values(record: object) -> dict[str, Any]:
    return {key: given for key, given in vars(record).items() if given}


def _split(content: Mapping[str, Any]) -> SplitRecord:
    return from_json(
        SplitRecord,
        content,
        shards=[from_json(StoredFile, each) for each in content["shards"]],
        attachments=[from_json(StoredFile, each) for each in content["attachments"]],
        details=_details(content.get("details", {})),
    )


def _details(content: Mapping[str, Any]) -> Details:
    return from_json(
        Details,
        content,
        settings=from_json(Settings, settings) if (settings := content.get("settings")) else None,
        inputs=[from_json(InputRecord, each) for each in content.get("inputs", ())],
        former_inputs=[from_json(InputRecord, each) for each in content.get("former_inputs", ())],
    )


def _upgraded(split: SplitRecord, topics: Mapping[str, Any]) -> SplitRecord:
    """Format 1 kept details apart, if any, and left the rest to be told from the shards."""
    details = _details(topics)
    named = dict.fromkeys(name for shard in split.shards for name in shard.sources)
    details = replace(
        details,
        inputs=details.inputs or list(map(InputRecord, named)),
        is_converted=not details.saved and all(shard.sources for shard in split.shards),
        is_migrated=bool(named)
        and all(name.endswith(".arrow") for name in named)
        and all(shard.sources for shard in split.shards)
        and not details.inputs,
    )
    lineage = token_of(split.shards[0].path) if split.shards else split.export
    version = version_of(split.shards)
    return replace(split, details=details, lineage=lineage or version, version=version)
