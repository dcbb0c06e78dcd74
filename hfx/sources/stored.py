"""Rows that come from an export, and what comes along with them."""

import posixpath
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hfx.data import compat
from hfx.data.build import without_columns
from hfx.data.cast import cast_table
from hfx.data.schema import Schema
from hfx.data.spec import has_media
from hfx.format.manifest import SplitRecord
from hfx.format.operations import Operation, Replace, RowsRead
from hfx.format.snapshot import Snapshot
from hfx.reader.origins import OpenedSplit, origins_of
from hfx.reader.shard import StoredGroup
from hfx.reader.stored import Rows, StoredSplit
from hfx.reader.table import LazyTable
from hfx.sources import metadata
from hfx.sources.arrow import chosen_rows
from hfx.sources.base import (
    ROW_GROUP_BYTES,
    Attachment,
    Batch,
    Origin,
    Part,
    ReadContext,
    Source,
    Split,
    Unread,
)
from hfx.sources.media import MediaFiles
from hfx.stores.base import File

_SMALL_GROUP = 256 << 10


def with_metadata_of(split: Split, snapshot: Snapshot, record: SplitRecord) -> Split:
    """The split with all that goes wherever the record's rows go."""
    return replace(
        split,
        attachments=[
            Attachment(posixpath.basename(file.name), partial(_copy, file))
            for file in snapshot.attachments_of(record)
        ],
        group_bytes=record.details.group_bytes or split.group_bytes,
        details=record.details,
    )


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

    @cached_property
    def groups(self) -> list[StoredGroup]:
        table, chosen = self.table, self.chosen
        if isinstance(chosen, range):
            return [group.moved(-chosen.start) for group in table.groups(chosen)] if chosen else []
        if not len(chosen) or np.any((steps := np.diff(chosen)) <= 0):
            return []
        edges = np.concatenate([[0], np.flatnonzero(steps > 1) + 1, [len(chosen)]])
        # A filter may leave millions of runs, of which only the longest can hold a group.
        most = sum(len(split.files) for split in table.splits) + table.nbytes // _SMALL_GROUP
        found = []
        for run in np.sort(np.argsort(-np.diff(edges), kind="stable")[:most]).tolist():
            place, stop = edges[run : run + 2].tolist()
            rows = range(first := int(chosen[place]), first + stop - place)
            found += [group.moved(place - first) for group in table.groups(rows)]
        return found

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        done = 0
        for group in self.groups if context.may_copy else ():
            others = [name for name in self.schema.spec if name not in group.names]
            if self.may_hold(group.rows, others):
                yield from self.slice(done, group.rows.start)._decoded(context)
                weight, done = self.weight_of(group.rows), group.rows.stop
                yield Batch(self.read(group.rows, others), weight, unread=self.unread(group))
        yield from self.slice(done, len(self.chosen))._decoded(context)

    def read(self, rows: range, names: Sequence[str]) -> pa.Table:
        """Media that is given by path stays so."""
        if not names:
            return without_columns(len(rows))
        return self.table.select(names).read(self.chosen[rows.start : rows.stop])

    def unread(self, group: StoredGroup) -> Unread:
        def read(names: Sequence[str], schema: Schema) -> pa.Table:
            own, wanted = self.schema.only(names), schema.only(names)
            batches = [Batch(self.read(group.rows, names), 0)]
            embedded = MediaFiles().embedded(batches, own, ReadContext(own))
            return pa.concat_tables(cast_table(each.table, wanted, own) for each in embedded)

        return Unread(group, read, self.bytes_of(group.rows, list(group.names)))

    def may_hold(self, rows: range, names: Sequence[str]) -> bool:
        """Whether these columns fit into a row group. Media given by path hides its size."""
        is_known = not any(has_media(self.schema.spec[name]) for name in names)
        return is_known and self.bytes_of(rows, names) <= ROW_GROUP_BYTES

    def bytes_of(self, rows: range, names: Sequence[str]) -> int:
        return self.table.select(names).nbytes * len(rows) // len(self.table) if names else 0

    def weight_of(self, rows: range) -> int:
        return self._weight_of(rows.stop) - self._weight_of(rows.start)

    def _decoded(self, context: ReadContext) -> Iterator[Batch]:
        return MediaFiles().embedded(self._batches(context.batch_bytes), self.schema, context)

    def _batches(self, budget: int) -> Iterator[Batch]:
        done = 0
        for table in self.table.runs(self.chosen, budget):
            yield Batch(table, self.weight_of(range(done, done := done + len(table))))

    def _weight_of(self, count: int) -> int:
        return max(count, self.table.nbytes * count // len(self.table))


class DatasetOrigin(Origin):
    """The exports that the data of `hfx.save` is read from."""

    def __init__(
        self, data: Any, read_meanwhile: Collection[StoredSplit], removed: Sequence[str] = ()
    ) -> None:
        """`read_meanwhile` grows by the splits that a generator reads from.

        `removed` are the columns that a function's result is to be without.
        """
        self._data, self._read_meanwhile, self._removed = data, read_meanwhile, removed
        is_stream = isinstance(data, datasets.IterableDataset)
        self._datasets = [data] if is_stream or isinstance(data, datasets.Dataset) else []
        self._datasets += compat.datasets_behind(data) if is_stream else ()
        self._streamed = " ".join(compat.files_behind(data)) if is_stream else ""
        self._lazy = data.data if isinstance(getattr(data, "data", None), LazyTable) else None

    @property
    def files(self) -> Sequence[File]:
        lazy = [file for split in self._lazy.splits for file in split.files] if self._lazy else []
        return lazy or [each.shard for each in self._opened]

    @property
    def has_metadata(self) -> bool:
        return any(each.attachments for each in self._opened)

    def reads(self, snapshot: Snapshot) -> Sequence[RowsRead]:
        address = snapshot.store.address
        opened = {each.key: each.rows for each in self._opened if each.address == address}
        return [
            RowsRead(split.key, self._numbers, opened[split.key], self._removed)
            if split.key in opened
            else RowsRead(split.key, removed=self._removed)
            for split in snapshot.splits
            if split.key in opened or self._is_loaded_from(snapshot, split)
        ]

    def attachments(self, snapshot: Snapshot, new: Operation) -> Sequence[Attachment]:
        """Metadata goes only with rows that are known to come from the files that it describes."""
        is_known = self._numbers is not None and new.rows == len(self._data)
        rows: Rows | int | None = self._numbers if is_known else new.rows or 0
        if isinstance(new, Replace) and new.is_edit:
            old = snapshot.member(*new.key)
            files = snapshot.attachments_of(old)
            total, is_converted = snapshot.rows_of(old), bool(old.details.inputs)
            columns = list(old.features or ())
            if isinstance(rows, int) and rows >= total:
                rows = None  # All stay, in an order that is not known.
        elif len(self._opened) == 1:
            (only,) = self._opened
            files, total, is_converted = list(only.attachments), only.rows, only.is_converted
            columns = list(only.columns)
        else:
            return ()
        dropped = [name for name in columns if name not in (new.features or columns)]
        return metadata.for_rows(files, total, rows, dropped, is_converted) if files else ()

    @property
    def _opened(self) -> list[OpenedSplit]:
        marked = [each for dataset in self._datasets for each in origins_of(dataset.info)]
        marked += [
            OpenedSplit(s.store.address, s.key, len(s), s.files[0], s.attachments)
            for s in self._read_meanwhile
        ]
        return list({(each.address, each.key): each for each in reversed(marked)}.values())

    @cached_property
    def _numbers(self) -> Rows | None:
        """Those that the rows have in their split, if they still lie there."""
        if self._lazy is None:
            return None
        origin = self._lazy.origin_of(chosen_rows(self._data))
        return None if origin is None else origin[1]

    def _is_loaded_from(self, snapshot: Snapshot, split: SplitRecord) -> bool:
        """`load_dataset` keeps no path, but the names of streamed files and the size of all."""
        if split.shards and posixpath.basename(split.shards[0].path) in self._streamed:
            return not split.foreign  # Other tools' names are the same everywhere.
        size = snapshot.infos.get(split.card_config, {}).get("download_size")
        folder = _letters(posixpath.basename(snapshot.store.address))
        return any(
            size
            and each.info.download_size == size
            and _letters(each.info.dataset_name or "") in (folder, "parquet")
            and split.card_name in re.findall(r"[\w.]+", str(each.split or split.card_name))
            and not origins_of(each.info)
            for each in self._datasets
        )


def with_origins(source: Source, data: Any, read_meanwhile: Collection[StoredSplit]) -> Source:
    members = data.values() if isinstance(data, Mapping) else [data]
    splits = [
        replace(split, origin=DatasetOrigin(member, read_meanwhile if split.is_stream else ()))
        for split, member in zip(source.splits, members, strict=True)
    ]
    return replace(source, splits=splits)


def _letters(name: str) -> str:
    """`load_dataset` spells a folder's name in snake case."""
    return re.sub(r"[\W_]", "", name.lower())
