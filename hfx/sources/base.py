"""What a source is: splits, each made of ordered, picklable parts that yield Arrow tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.common.threads import CorePool
from hfx.data.infer import InferredTypes
from hfx.data.schema import Schema
from hfx.format.card import Card
from hfx.format.inputs import InputFiles
from hfx.format.manifest import Details, Settings, SplitRecord, StoredFile
from hfx.format.names import Key
from hfx.format.operations import Operation, RowsRead
from hfx.format.snapshot import Snapshot
from hfx.reader.shard import StoredGroup
from hfx.stores.base import File, Removal, Store

ROW_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class ReadContext:
    """What a part is told when it is read."""

    schema: Schema
    types: InferredTypes | None = None
    pool: CorePool = field(default_factory=CorePool)
    # About how much a part should load at once.
    batch_bytes: int = ROW_GROUP_BYTES // 2
    skip_bad_lines: bool = False
    # Whether an earlier pass has checked the same files for damage.
    is_second: bool = False
    # The only columns that are wanted. A part may leave the others out.
    columns: Sequence[str] | None = None
    # A folder besides the source's own in which rows may name media.
    media_root: Store | None = None
    # Whether a batch may leave columns `unread`.
    may_copy: bool = False


class Unread(NamedTuple):
    """The columns of a stored row group that nothing has changed, and that may be copied."""

    group: StoredGroup
    # Decodes the named ones after all, and gives them the features that they have in a schema.
    read: Callable[[Sequence[str], Schema], pa.Table]
    # About what they would take in memory.
    nbytes: int


class Batch(NamedTuple):
    """Some rows of a part, and all that reading them has brought to light."""

    table: pa.Table
    # How much of the part's weight they stand for.
    weight: int
    # The context's types, widened by the part's rows so far.
    types: InferredTypes | None = None
    # The bad lines that were skipped, each as a line of JSON.
    rejects: Sequence[bytes] = ()
    # With the last batch of a compressed file: the checksum of all that it inflated to.
    content: str = ""
    # The columns for which the table has only nulls.
    unread: Unread | None = None


class Part(ABC):
    """A run of rows, such as a file. It can be sent to another machine and read there."""

    # Its size as an input, in bytes. Only the ratios between parts need to be right.
    weight: int
    # Known only for a part that can be sliced.
    rows: int | None = None
    # The features of its own rows, if known. They are cast to those of the split.
    schema: Schema | None = None
    # The input file, as the manifest names it.
    name: str = ""
    # What a worker must be able to see.
    files: Sequence[File] = ()
    # Equal only while the rows are. Without it, resuming compares the rows themselves.
    identity: str | None = None
    # Whether it can be read only once, and only by the calling thread.
    is_stream: bool = False
    # Whether a user's function makes its rows. It is read once, as a task of its own.
    is_computed: bool = False

    @property
    def groups(self) -> Sequence[StoredGroup]:
        """Those that it may leave unread."""
        return ()

    @abstractmethod
    def batches(self, context: ReadContext) -> Iterator[Batch]: ...

    def slice(self, start: int, stop: int) -> "Part":
        raise NotImplementedError

    def for_sampling(self) -> "Part":
        """A part whose first rows are like this one's, and cheap to reach."""
        return self

    def close(self) -> None:  # noqa: B027
        """Let go of open files. Windows does not remove those."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class Attachment(NamedTuple):
    """A file that belongs to a split but holds no rows."""

    name: str
    # Writes its content to a binary file.
    write_to: Callable[[Any], object]


class Origin:
    """The exports that rows are read from. This one stands for none.

    A generator shows them only as it is read, so the answers hold for the rows so far.
    """

    @property
    def files(self) -> Sequence[File]:
        return ()

    @property
    def has_metadata(self) -> bool:
        return False

    def reads(self, snapshot: Snapshot) -> Sequence[RowsRead]:
        """The rows that come from this destination."""
        return ()

    def attachments(self, snapshot: Snapshot, new: Operation) -> Sequence[Attachment]:
        """Those that go with the rows."""
        return ()


@dataclass(frozen=True)
class Split:
    """The parts that become one split."""

    config: str
    name: str
    parts: Sequence[Part]
    # None until all rows have been read.
    schema: Schema | None
    # In that case, what is known of them before any was read.
    types: InferredTypes | None = None
    append: bool = False
    attachments: Sequence[Attachment] = ()
    group_bytes: int = ROW_GROUP_BYTES
    details: Details = field(default_factory=Details)
    # What its rows are converted from, for a later append to know.
    inputs: Sequence[InputFiles] = ()
    # The split that it only stores anew.
    rewrites: SplitRecord | None = None
    origin: Origin = field(default_factory=Origin)
    # What was found out of its types on the way to `schema`, before any task runs.
    inferred: InferredTypes | None = None
    # By path, the destination's shards that may stay if their rows do.
    old_shards: Mapping[str, StoredFile] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return self.config, self.name

    @property
    def rows(self) -> int | None:
        counts = [part.rows for part in self.parts if part.rows is not None]
        return sum(counts) if len(counts) == len(self.parts) else None

    @property
    def is_stream(self) -> bool:
        return any(part.is_stream for part in self.parts)

    @property
    def is_computed(self) -> bool:
        return any(part.is_computed for part in self.parts)

    @property
    def is_read_once(self) -> bool:
        return self.is_stream or self.is_computed

    def reads_itself(self, snapshot: Snapshot) -> bool:
        """Whether its rows are made from those that it has in this destination."""
        return any(read.key == self.key for read in self.origin.reads(snapshot))

    def attachments_for(self, snapshot: Snapshot, new: Operation) -> list[Attachment]:
        return [*self.attachments, *self.origin.attachments(snapshot, new)]

    @property
    def settings(self) -> Settings:
        return self.details.settings or Settings()


@dataclass(frozen=True)
class Source:
    """All that one call writes."""

    splits: Sequence[Split] = ()
    # Configs whose other splits go away.
    whole_configs: frozenset[str] = frozenset()
    # Whether its splits have a name that the caller did not choose.
    is_unnamed: bool = False
    # Description, license, citation and homepage, by config.
    about: dict[str, dict[str, str]] = field(default_factory=dict)
    # The source's own card, whose licence, tags and prose go along.
    card: Card | None = None
    # The size of the input as it is stored now, if known.
    stored_bytes: int | None = None
    # Files that must outlive the export, even if they lie in its destination.
    inputs: Sequence[File] = ()
    # The files of a saved directory in the destination that go, after a comparison, and the
    # splits in it that are not carried over, with their rows if those are known.
    retired: Sequence[Removal] = ()
    retired_splits: Mapping[Key, int | None] = field(default_factory=dict)
    # Equal for calls that do the same to whichever rows they find. Empty if that cannot be told.
    identity: str = ""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def inputs_within(self, store: Store) -> set[str]:
        root = f"{store.address.rstrip('/')}/"
        return {file.address.removeprefix(root) for file in self.inputs}


def about_of(infos: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """What the splits' infos say for the card. The rest may hold the author's local paths."""
    about: dict[str, str] = {}
    for info in infos:
        for key in ("description", "license", "citation", "homepage"):
            if isinstance(text := info.get(key), str) and text.strip():
                about.setdefault(key, text)
    return about
