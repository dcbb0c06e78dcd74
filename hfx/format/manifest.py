"""The manifest: what each split is made of, and what the card cannot say."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, BinaryIO

import xxhash

from hfx.common.errors import HfxError
from hfx.data.spec import Spec
from hfx.format.names import Key
from hfx.stores.base import Removal

FORMAT = 1


@dataclass(frozen=True)
class StoredFile:
    """A shard or an attachment. Files adopted from another tool have no checksum."""

    path: str
    bytes: int
    xxh3: str | None = None
    rows: int | None = None
    arrow_bytes: int = 0
    sources: list[str] = field(default_factory=list)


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
    # What else is known of it, as JSON by topic. Every topic is optional.
    details: dict[str, Any] = field(default_factory=dict)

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
    def files(self) -> Iterator[StoredFile]:
        yield from self.shards
        yield from self.attachments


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
        content: dict[str, Any] = {"format": FORMAT, **asdict(self)}
        # Kept apart, because the first release takes a split with other keys for damaged.
        content["details"] = [split.pop("details") for split in content["splits"]]
        for key in ("replaced", "migrated"):
            content[key] = [removal._asdict() for removal in content[key]]
        return json.dumps(content).encode()

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Manifest":
        try:
            content = json.loads(data)
            require_known_format(content["format"], where)
            details = content.get("details") or [{} for _ in content["splits"]]
            manifest = cls(
                content["id"],
                [_split(*each) for each in zip(content["splits"], details, strict=True)],
                [Removal(**removal) for removal in content["replaced"]],
                [Removal(**removal) for removal in content["migrated"]],
                content.get("ended", []),
            )
            outside = [path for path in manifest._paths() if not is_inside(path)]
        except (ValueError, KeyError, TypeError) as error:
            raise HfxError(
                f"The manifest {where} is damaged. Restore it, or delete it to treat the shards "
                f"as another tool's. ({error!r})"
            ) from error
        if outside:
            raise HfxError(f"The manifest {where} names {outside[0]!r}, outside its folder.")
        return manifest

    def _paths(self) -> Iterator[str]:
        for split in self.splits:
            yield from (file.path for file in split.files)
        for removal in (*self.replaced, *self.migrated):
            yield from filter(None, (removal.path, removal.move_to))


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


def _split(content: dict[str, Any], details: dict[str, Any]) -> SplitRecord:
    files = {
        key: [StoredFile(**file) for file in content[key]] for key in ("shards", "attachments")
    }
    return SplitRecord(**{**content, **files}, details=details)
