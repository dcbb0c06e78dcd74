"""The types that a format is written with: `Format`, and the `Request` and `Input` that it gets."""

import codecs
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.schema import Schema
from hfx.data.spec import Spec
from hfx.format.manifest import SplitRecord
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Source, Split
from hfx.sources.zip import ZipStore
from hfx.stores.base import File, Listing, Store

_UNPACKINGS = (r"[^/]*\.zip", ""), (r"\.zip", "/")


@dataclass(frozen=True)
class Request:
    """The arguments of `convert` and `inspect` that say how to read files."""

    format: str | None = None
    pattern: str | None = None
    split: str | None = None
    config: str | None = None
    # The keyword arguments that only some formats take. None stands for one that is not given.
    options: Mapping[str, Any] = field(default_factory=dict)
    columns: Sequence[str] | None = None
    # The destination, if the rows are added to its splits.
    appended_to: Snapshot | None = None
    # For a folder of media: all its files, of any split, and the metadata files beside them.
    found: Sequence["Input"] = ()
    # Where rows may name media, besides the source's folder.
    media_root: Store | None = None

    def stored_splits(self, config: str) -> list[SplitRecord]:
        """Those that the config has before an append."""
        splits = self.appended_to.splits if self.appended_to else ()
        return [split for split in splits if split.config == config]

    def stored(self, key: Key) -> SplitRecord | None:
        """The split that rows with this key are added to."""
        return next((split for split in self.stored_splits(key[0]) if split.key == key), None)

    def known_columns(self, config: str) -> Spec:
        """The features that are given, or else those that the config has before an append."""
        if self.schema or not self.appended_to:
            return self.schema.spec if self.schema else {}
        stored = map(self.appended_to.features_of, self.stored_splits(config))
        return {name: spec for features in stored for name, spec in features.items()}

    def read_options(self, key: Key, *names: str) -> dict[str, Any]:
        """What a split records: the given `encoding` and `names`, over those that it has."""
        options = dict(split.details.read_options) if (split := self.stored(key)) else {}
        for name in ("encoding", *names):
            if (given := self.options.get(name)) is not None:
                options[name] = _encoding(given) if name == "encoding" else given
        return options

    @cached_property
    def schema(self) -> Schema | None:
        if (features := self.options.get("features")) is None:
            return None
        try:
            return Schema(compat.canonical(compat.spec_of(features)))
        except (TypeError, AttributeError, KeyError) as error:
            raise HfxError("features= takes a datasets.Features.") from error


def _encoding(name: Any) -> str:
    try:
        "a".encode(name)  # Refuses codecs that are not for text, too.
    except (LookupError, TypeError, ValueError):
        raise HfxError(f"encoding={name!r} is none that Python knows, such as 'cp1252'.") from None
    return codecs.lookup(name).name.replace("utf-8-sig", "utf-8")


@dataclass(frozen=True)
class Input:
    """A file, or a folder that is one dataset."""

    format: str | None
    folder: Store
    # Relative to `folder`; empty for the folder itself.
    path: str
    files: list[File]
    # Relative to what all inputs share.
    name: str = ""
    # The columns that the folders in that name hold, such as `lang=de/`.
    partitions: Mapping[str, pa.Scalar] = field(default_factory=dict)
    # Of a medium, the folders in that name that can be its class.
    label: str = ""
    # Its split, once that is known.
    key: Key | None = None
    # For a shard of an export, those that its card gives.
    features: Spec | None = None

    @property
    def file(self) -> File:
        """Of a folder, the first."""
        return self.files[0]

    @property
    def address(self) -> str:
        return f"{self.folder.address.rstrip('/')}/{self.path}".rstrip("/")

    @property
    def is_folder(self) -> bool:
        return self.file.name != self.path

    @property
    def unzipped_names(self) -> list[str]:
        """What a member of a zip file is called once that is unpacked, in place or to a folder."""
        if not isinstance(self.folder, ZipStore):
            return []
        names = (re.sub(f"(?i){zip}/", to, self.name) for zip, to in _UNPACKINGS)
        return [name for name in names if name != self.name]

    def __str__(self) -> str:
        return self.folder.locate(self.path)


Groups = Mapping[Key, Sequence[Input]]


class Description(NamedTuple):
    """What `hfx inspect` says of some files."""

    kind: str
    # Why stock `load_dataset` misreads them, or else why it might.
    problems: Sequence[str] = ()
    caveat: str | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Format:
    """An input format. Files of formats that share their `source` can be converted together."""

    name: str
    source: Callable[[Groups, Request], Source]
    # It is given the splits, the names of their formats, and the folder.
    describe: Callable[[Sequence[Split], set[str], Snapshot], Description]
    aliases: Sequence[str] = ()
    # Regular expressions for the end of a file's name, and for its first bytes.
    suffix: str | None = None
    signature: bytes | None = None
    # The folders in a listing that are one input each.
    folders: Callable[[Listing], Iterable[str]] = lambda files: ()
    # The keys of `Request.options` that it takes.
    options: Sequence[str] = ()
    # The builder with which stock `load_dataset` finds and reads such files.
    stock_builder: str | None = None
    # Whether its parts add the columns of partition folders themselves.
    has_partitions: bool = False
    # Whether each file is one value, which its folder or a metadata file labels.
    is_media: bool = False
    # Where each of several inputs is a config of its own, its name.
    config_of: Callable[[Input], str] | None = None
    # The source that a folder is as a whole, if its card tells the splits.
    from_card: Callable[[Snapshot, Request], Source | None] | None = None
