"""What the steps hand to each other: tasks, and the values that they return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hfx.common.text import fingerprint
from hfx.data.infer import InferredTypes
from hfx.data.schema import Schema
from hfx.format.manifest import StoredFile
from hfx.format.names import Key, ShardNames, file_safe, label, staged
from hfx.parquet.encode import Encoder
from hfx.sources.base import Part
from hfx.stores.base import File, FileInfo, Store, UploadReceipt


@dataclass(frozen=True)
class ExportContext:
    """What all tasks of an export share."""

    id: str
    store: Store
    encoder: Encoder
    # Where skipped lines are kept, on the caller's machine. None if a bad line is an error.
    rejects_folder: Path | None
    # Whether a task may outlive the call that started it.
    detached: bool
    # Whether shards are read back before the commit.
    verifies: bool = False

    @property
    def skip_bad_lines(self) -> bool:
        return self.rejects_folder is not None

    def draft_of(self, name: str) -> str:
        """Where a new file lies until the commit."""
        return staged(name) if self.store.is_local else name

    def file(self, uploaded: "UploadedFile") -> File:
        stored = uploaded.file
        return File(self.store, uploaded.draft or stored.path, FileInfo(stored.bytes, "", ""))


@dataclass(frozen=True)
class UploadedFile:
    """A shard or attachment that is stored, though perhaps not readable yet."""

    file: StoredFile
    receipt: UploadReceipt
    schema: Schema | None = None
    # The hash of its rows, if its task `needs_digests`.
    digest: str = ""
    # Where it lies, if not yet under its own name.
    draft: str = ""


class Written(NamedTuple):
    """A task has stored all its rows."""

    types: InferredTypes | None
    rows: int
    shards: Sequence[UploadedFile]
    # The number of bad lines that it skipped.
    skipped: int
    # By name, the digests of its compressed inputs.
    contents: Mapping[str, str]
    # The skipped lines, where it ran on another machine.
    rejects: bytes = b""
    # How many of the shards an interrupted run had left.
    reused: int = 0


class Scanned(NamedTuple):
    """A task has read all its rows, and stored none."""

    types: InferredTypes | None
    rows: int


class Outgrown(NamedTuple):
    """A task gave up, because its rows or another task's need wider features."""

    types: InferredTypes | None


TaskResult = Written | Scanned | Outgrown


class Mode(Enum):
    """What a task does with rows that need wider features than it was given."""

    # Give up.
    WRITE = auto()
    # Read on, to learn all that the next attempt needs.
    WRITE_OR_SCAN = auto()
    # Store nothing from the start.
    SCAN = auto()
    # Do not even start: another task has given up.
    SKIP = auto()


@dataclass(frozen=True)
class Task:
    """A run of rows that becomes one or more shards. Running it twice writes the same files."""

    export: ExportContext = field(repr=False)
    split: Key
    parts: Sequence[Part] = field(repr=False)
    schema: Schema = field(repr=False)
    types: InferredTypes | None = field(repr=False)
    names: ShardNames
    max_shard_bytes: int | None
    group_bytes: int
    # Its estimated size in memory, which progress is counted in.
    size: int = 0
    # The number of rows of each shard, where that is fixed.
    cuts: Sequence[int] = ()
    mode: Mode = Mode.WRITE
    # What an earlier run has left of it: all, or its first shards.
    earlier: Written | None = field(default=None, repr=False)
    earlier_shards: Sequence[UploadedFile] = field(default=(), repr=False)
    # By path, the destination's shards that it may keep.
    old_shards: Mapping[str, StoredFile] = field(default_factory=dict, repr=False)

    @property
    def is_stream(self) -> bool:
        return any(part.is_stream for part in self.parts)

    @property
    def is_computed(self) -> bool:
        return any(part.is_computed for part in self.parts)

    @property
    def is_read_once(self) -> bool:
        return self.is_stream or self.is_computed

    @property
    def is_provable(self) -> bool:
        """Whether its key alone proves that an earlier run had the same rows."""
        return all(part.identity for part in self.parts)

    @cached_property
    def needs_digests(self) -> bool:
        """Whether to hash rows on the way: a stream's are gone then, and a remote's far away."""
        if self.is_read_once:
            return self.is_stream or self.export.verifies
        is_near = self.is_provable or self.export.store.is_local
        return not (is_near or any(part.groups for part in self.parts))

    @property
    def may_copy(self) -> bool:
        """Rows that are to be hashed or counted off must be decoded."""
        return not (self.needs_digests or self.earlier_shards or self.cuts)

    @property
    def rejects_path(self) -> Path:
        """The same for the same inputs, so that a rerun adds no second copy."""
        assert self.export.rejects_folder
        inputs = fingerprint([part.identity or (self.export.id, part.name) for part in self.parts])
        return self.export.rejects_folder / f"rejects-{file_safe(label(self.split))}-{inputs}.jsonl"

    @cached_property
    def key(self) -> str:
        """Equal for tasks of different runs that would write the same shards."""
        inputs = [part.identity or (self.names.task, part.rows) for part in self.parts]
        types = self.schema.key, (self.types.spec or None) if self.types else None
        how = self.max_shard_bytes, self.cuts, repr(self.export.encoder), self.needs_digests
        return fingerprint(self.split, inputs, types, how)
