"""Rows that come from an export, and what comes along with them."""

import posixpath
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import datasets

from hfx.common.text import listed
from hfx.data import compat
from hfx.data.compat import datasets_behind
from hfx.data.schema import Schema
from hfx.format.manifest import SplitRecord
from hfx.format.names import PRIVATE
from hfx.format.snapshot import Snapshot
from hfx.reader.stored import Rows
from hfx.reader.table import LazyTable
from hfx.sources.base import Attachment, Batch, Part, ReadContext, Split
from hfx.sources.media import MediaFiles
from hfx.stores.base import File


def with_belongings(split: Split, snapshot: Snapshot, record: SplitRecord) -> Split:
    """The split with all that goes wherever the record's rows go."""
    attachments = [copy_of(snapshot.file(each.path)) for each in record.attachments]
    return replace(
        split,
        attachments=attachments,
        group_bytes=record.details.group_bytes or split.group_bytes,
        details=record.details,
    )


def copy_of(file: File) -> Attachment:
    return Attachment(posixpath.basename(file.name), partial(_copy, file))


def _copy(file: File, to: Any) -> None:
    with file.open() as stream:
        shutil.copyfileobj(stream, to, 1 << 24)


@dataclass(repr=False, eq=False)
class LazyPart(Part):
    """Some rows of a lazy table, in any order. Nothing is unpacked."""

    table: LazyTable
    schema: Schema = field()
    chosen: Rows

    def __post_init__(self) -> None:
        self.rows = len(self.chosen)
        self.files = [split.files[0] for split in self.table.splits]
        self.weight = self._weight_of(self.rows)

    def slice(self, start: int, stop: int) -> "LazyPart":
        return replace(self, chosen=self.chosen[start:stop])

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        return MediaFiles().embedded(self._batches(context.batch_bytes), self.schema, context)

    def _batches(self, budget: int) -> Iterator[Batch]:
        done = 0
        for table in self.table.runs(self.chosen, budget):
            yield Batch(table, self._weight_of(done + len(table)) - self._weight_of(done))
            done += len(table)

    def _weight_of(self, count: int) -> int:
        return max(count, self.table.nbytes * count // len(self.table))


def attachments_of(dataset: Any) -> tuple[list[Attachment], list[str]]:
    """The attachments of the split that its rows came from, and those that cannot follow."""
    if isinstance(dataset, datasets.IterableDataset):
        marked = (name for each in datasets_behind(dataset) for name in _marked(each))
        return [], list(dict.fromkeys(marked))
    blocks = compat.blocks_of(dataset.data)
    splits = [split for each in blocks if isinstance(each, LazyTable) for split in each.splits]
    found = {tuple(map(str, each.attachments)): each.attachments for each in splits}
    if len(found) == 1:
        return list(map(copy_of, *found.values())), []
    return [], _marked(dataset) or [name for names in found for name in names]


def _marked(dataset: Any) -> list[str]:
    return [name for name in dataset.info.download_checksums or () if f"/{PRIVATE}/" in name]


def loss_warning(split: str, lost: Sequence[str]) -> str:
    return (
        f"Split {split!r} is saved without the metadata of the export that it came from "
        f"({listed(lost, 2)}). That follows only rows which are still read from one export: "
        "after filter, select or shuffle, but not after map or to_iterable_dataset, or with "
        "keep_in_memory."
    )
