"""What the public functions return."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from hfx.api import render
from hfx.common.text import printable

ALREADY_MIGRATED = "Already migrated."


@dataclass(frozen=True)
class SplitSummary:
    """The size of one split."""

    config: str
    name: str
    # None only in a dry run, for a stream.
    rows: int | None
    shard_bytes: tuple[int, ...]
    # The rows that the split had before, if the call replaced it or appended to it.
    previous_rows: int | None = None

    @property
    def bytes(self) -> int:
        return sum(self.shard_bytes)

    @property
    def shards(self) -> int:
        return len(self.shard_bytes)


@dataclass(frozen=True, repr=False)
class Export:
    """The splits that a call wrote or checked, and how to load them.

    `splits` is keyed by the split's name, or by "config/name" outside the default config.
    In a dry run, sizes and some row counts are estimates.
    """

    path: str
    splits: dict[str, SplitSummary]
    # The call of stock `datasets` that loads the result, as Python source.
    load_call: str
    source_bytes: int | None = None
    skipped_lines: int = 0
    dry_run: bool = False
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The call of `hfx.load_from_disk` that opens it without unpacking.
    open_call: str = ""

    @property
    def rows(self) -> int:
        return sum(split.rows or 0 for split in self.splits.values())

    @property
    def bytes(self) -> int:
        return sum(split.bytes for split in self.splits.values())

    @property
    def shards(self) -> int:
        return sum(split.shards for split in self.splits.values())

    def to_dict(self) -> dict[str, Any]:
        """What the command line prints with --json."""
        splits = {
            key: {**vars(split), "bytes": split.bytes, "shards": split.shards}
            for key, split in self.splits.items()
        }
        totals = {"rows": self.rows, "bytes": self.bytes, "shards": self.shards}
        return {**vars(self), **totals, "splits": splits}

    def __repr__(self) -> str:
        return render.as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return render.as_html(self.to_dict())


def announced(export: Export) -> Export:
    """Warn on behalf of the public function that calls this."""
    for warning in export.warnings:
        warnings.warn(printable(warning), UserWarning, stacklevel=3)
    return export
