"""What the stages hand to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from hfx.features.schema import Schema
from hfx.features.shape import Shape
from hfx.format.manifest import Stored
from hfx.format.names import Key, ShardNames
from hfx.parquet.encode import Encoder
from hfx.runner import Context
from hfx.sources.base import Part, Reading
from hfx.targets.base import Target, Ticket
from hfx.text import fingerprint


@dataclass(frozen=True)
class Job:
    """What all tasks of an export share."""

    id: str
    target: Target
    encoder: Encoder
    skip_bad_lines: bool
    # Whether a task may outlive the call that started it.
    detached: bool


@dataclass(frozen=True)
class Finished:
    """A shard or attachment that is stored, though perhaps not readable yet."""

    file: Stored
    ticket: Ticket
    schema: Schema | None = None
    # The hash of its rows, if its task `needs_digests`.
    digest: str = ""


@dataclass(frozen=True)
class Outcome:
    """What a task has done; all of it if `complete`."""

    shards: Sequence[Finished] = ()
    rejects: Sequence[Finished] = ()
    complete: bool = False
    # None if it gave up before the end.
    rows: int | None = None
    reused: int = 0
    shape: Shape | None = None
    schema: Schema | None = None
    warnings: dict[str, str] = field(default_factory=dict)


class Mode(Enum):
    # Give up once rows do not fit the task's shape.
    WRITE = auto()
    # Go on as a scan once they do not.
    WRITE_OR_SCAN = auto()
    # Only learn the number and shape of the rows.
    SCAN = auto()
    # Another task has given up, so this one would be written again anyway.
    SKIP = auto()


@dataclass(frozen=True)
class Task:
    """A run of rows that becomes one or more shards. Running it twice writes the same files."""

    job: Job = field(repr=False)
    split: Key
    parts: Sequence[Part] = field(repr=False)
    schema: Schema = field(repr=False)
    shape: Shape | None = field(repr=False)
    names: ShardNames
    cap: int | None
    group_bytes: int
    # Its estimated size in memory, which progress is counted in.
    size: int = 0
    # The number of rows of each shard, where that is fixed.
    cuts: Sequence[int] = ()
    mode: Mode = Mode.WRITE
    earlier: Outcome = field(default_factory=Outcome, repr=False)

    @property
    def is_stream(self) -> bool:
        return any(part.is_stream for part in self.parts)

    @property
    def is_provable(self) -> bool:
        """Whether its key alone proves that an earlier run had the same rows."""
        return all(part.identity for part in self.parts)

    @property
    def needs_digests(self) -> bool:
        """Whether to hash rows on the way: a stream's are gone then, and a remote's far away."""
        return self.is_stream or not (self.is_provable or self.job.target.local_path(""))

    @cached_property
    def key(self) -> str:
        """Equal for tasks of different runs that would write the same shards."""
        inputs = [part.identity or (self.names.task, part.rows) for part in self.parts]
        types = self.schema.key, self.shape and self.shape.recipe
        how = self.cap, self.cuts, repr(self.job.encoder), self.job.skip_bad_lines
        return fingerprint(self.split, inputs, types, how)

    def reading(self, context: Context, **settings: Any) -> Reading:
        weight = sum(part.weight for part in self.parts)
        scale = self.size / weight if weight else 1
        return Reading(
            self.schema,
            self.shape,
            context.crew,
            advance=lambda read: context.advance(int(read * scale)),
            **{"reject": (lambda line: None) if self.job.skip_bad_lines else None, **settings},
        )
