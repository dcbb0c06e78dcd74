"""What a source is: splits, each made of ordered, picklable parts that yield Arrow tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.crew import Crew
from hfx.features.schema import Schema
from hfx.features.shape import Shape
from hfx.format.names import Key
from hfx.targets.base import File, Target

ROW_GROUP_BYTES = 32 << 20


@dataclass
class Reading:
    """One pass over some parts: what they may use, and what they report."""

    # A part whose features are unknown widens these as it reads.
    schema: Schema
    shape: Shape | None = None
    crew: Crew = field(default_factory=Crew)
    # About how much a part should load at once.
    batch_bytes: int = ROW_GROUP_BYTES // 2
    # Told how much of a part's weight lies behind.
    advance: Callable[[int], None] = lambda weight: None
    # Takes a bad line as a JSON record. Without it, a bad line is an error.
    reject: Callable[[bytes], None] | None = None
    # Whether an earlier pass has checked the same files for damage.
    is_second: bool = False
    warnings: dict[str, str] = field(default_factory=dict)

    def warn(self, topic: str, message: str) -> None:
        """Only the first warning on a topic is kept."""
        self.warnings.setdefault(topic, message)


class Part(ABC):
    # Its size as an input, in bytes. Only the ratios between parts need to be right.
    weight: int
    # Known only for a part that can be sliced.
    rows: int | None = None
    # The input file, as the manifest names it.
    name: str = ""
    # What a worker must be able to see.
    files: Sequence[File] = ()
    # Equal only while the rows are. Without it, resuming compares the rows themselves.
    identity: str | None = None
    # Whether it can be read only once, and only by the calling thread.
    is_stream: bool = False

    @abstractmethod
    def tables(self, reading: Reading) -> Iterator[pa.Table]: ...

    def slice(self, start: int, stop: int) -> "Part":
        raise NotImplementedError

    def taster(self) -> "Part":
        """A part whose first rows are like this one's, and cheap to reach."""
        return self

    def close(self) -> None:  # noqa: B027
        """Let go of open files. Windows does not remove those."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class Attachment(NamedTuple):
    """A file that belongs to a split but holds no rows."""

    name: str
    chunks: Callable[[], Iterable[bytes]]


@dataclass(frozen=True)
class Split:
    config: str
    name: str
    parts: Sequence[Part]
    # None until all rows have been read.
    schema: Schema | None
    # For JSON without given features: what its values have looked like so far.
    shape: Shape | None = None
    append: bool = False
    attachments: Sequence[Attachment] = ()
    group_bytes: int = ROW_GROUP_BYTES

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


@dataclass(frozen=True)
class Source:
    splits: Sequence[Split] = ()
    # Configs whose other splits go away.
    whole_configs: frozenset[str] = frozenset()
    # Whether its one split has a name that the caller did not choose.
    is_unnamed: bool = False
    # Description, license, citation and homepage, by config.
    about: dict[str, dict[str, str]] = field(default_factory=dict)
    # The size of the input as it is stored now, if known.
    stored_bytes: int | None = None
    # Files that must outlive the export, even if they lie in its destination.
    inputs: Sequence[File] = ()
    # The config, and perhaps the split, that a saved directory in the destination becomes.
    migrate_as: tuple[str, str | None] | None = None
    # Whether to refuse to replace the splits of such a directory.
    spares_saved: bool = False
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def inputs_within(self, target: Target) -> set[str]:
        root = f"{target.address.rstrip('/')}/"
        return {file.address.removeprefix(root) for file in self.inputs}


def about_of(infos: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """What the splits' infos say for the card. The rest may hold the author's local paths."""
    about: dict[str, str] = {}
    for info in infos:
        for key in ("description", "license", "citation", "homepage"):
            if isinstance(text := info.get(key), str) and text.strip():
                about.setdefault(key, text)
    return about
