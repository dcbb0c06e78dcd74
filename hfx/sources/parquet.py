"""Parquet files of any writer."""

import copy
import posixpath
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.common.threads import map_io
from hfx.data import compat
from hfx.data.cast import with_json_parsed
from hfx.data.infer import widest
from hfx.data.schema import Schema, schema_of
from hfx.data.spec import NULL, Spec
from hfx.format.inputs import InputFiles
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.parquet.read import open_parquet, read_group
from hfx.sources.base import Batch, Part, ReadContext, Source, Split, about_of
from hfx.sources.columns import kept
from hfx.sources.formats import Description, Format, Groups, Input, Request
from hfx.sources.media import MediaFiles
from hfx.sources.stored import with_metadata_of
from hfx.stores.base import File

_LARGE_ROW_GROUP = 286 << 20  # The most that the Hub's viewer reads.


class ParquetPart(Part):
    """A range of a file's rows."""

    schema: Schema
    # The features that the user or a card gives its rows.
    given: Schema | None = None

    def __init__(self, file: File, name: str, constants: Mapping[str, pa.Scalar]) -> None:
        self.name, self.files = name, [file]
        with open_parquet(file) as parquet:
            groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
            arrow = parquet.exact_schema
        # The columns that its folders' names hold, unless the file has them too.
        self.constants = {key: given for key, given in constants.items() if key not in arrow.names}
        for key, given in self.constants.items():
            arrow = arrow.append(pa.field(key, given.type))
        try:
            self.schema = schema_of(arrow)
        except HfxError as error:
            raise HfxError(f"{file}: {error}") from error
        self.blank_columns = _blank_columns(groups)
        self.group_rows = [group.num_rows for group in groups]
        self.largest_group = max((group.total_byte_size for group in groups), default=0)
        self._starts = [0, *accumulate(self.group_rows)]
        self._weights = [0, *accumulate(group.total_byte_size for group in groups)]
        self._choose(0, self._starts[-1])

    def slice(self, start: int, stop: int) -> "ParquetPart":
        part = copy.copy(self)
        part._choose(self._start + start, self._start + stop)
        return part

    def for_sampling(self) -> "ParquetPart":
        """From the start of the row group, which may be very long."""
        return self.slice(self._starts[self._first_group] - self._start, self._stop - self._start)

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        media = MediaFiles.beside(self.files[0])
        return media.embedded(self._batches(context), context.schema, context)

    @property
    def _first_group(self) -> int:
        return bisect_right(self._starts, self._start) - 1

    def _choose(self, start: int, stop: int) -> None:
        self._start, self._stop, self.rows = start, stop, stop - start
        self.weight = self._weight_between(start, stop)
        version = None if self.schema.has_media else self.files[0].identity
        self.identity = version and " ".join([f"{version} {start} {stop}", *self.constants])

    def _weight_between(self, start: int, stop: int) -> int:
        low, high = np.interp([start, stop], self._starts, self._weights)
        return int(high) - int(low)

    def _batches(self, context: ReadContext) -> Iterator[Batch]:
        with open_parquet(self.files[0]) as parquet:
            there = set(parquet.schema_arrow.names)
            wanted = [name for name in context.columns or () if name in there] or None
            for index in range(self._first_group, parquet.num_row_groups):
                row = self._starts[index]
                for table in read_group(parquet, index, context.batch_bytes, wanted):
                    for key, given in self.constants.items():
                        table = table.append_column(key, pa.repeat(given, table.num_rows))
                    if self.given:
                        table = with_json_parsed(table, self.given)
                    low, high = max(row, self._start), min(row + table.num_rows, self._stop)
                    if low < high:
                        yield Batch(table[low - row : high - row], self._weight_between(low, high))
                    row += table.num_rows
                    if row >= self._stop:
                        return
                if row != self._starts[index + 1]:
                    raise pa.ArrowInvalid(f"row group {index} has fewer rows than its footer says")


def _blank_columns(groups: list[pq.RowGroupMetaData]) -> set[str]:
    """The columns that hold nothing but nulls, as far as the statistics tell."""
    chunks = map(groups[0].column, range(groups[0].num_columns)) if groups else ()
    return {
        chunk.path_in_schema
        for place, chunk in enumerate(chunks)
        if all(_is_blank(group.column(place)) for group in groups)
    }


def _is_blank(chunk: pq.ColumnChunkMetaData) -> bool:
    return bool(chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values)


def _source(groups: Groups, request: Request) -> Source:
    splits = []
    for key, inputs in groups.items():
        splits.append(_split(key, inputs, request.schema or _stated(inputs), request.columns))
    return Source(splits)


def _stated(inputs: Sequence[Input]) -> Schema | None:
    """The cards of merged exports tell the types that Parquet lacks."""
    first, *others = (each.features for each in inputs)
    return Schema(first) if first and all(each == first for each in others) else None


def _split(
    key: Key, inputs: Sequence[Input], given: Schema | None, columns: Sequence[str] | None
) -> Split:
    parts = map_io(lambda each: ParquetPart(each.file, each.name, each.partitions), inputs)
    for part in parts:
        part.given = given
        if given and (extra := kept(part.schema.spec, columns).keys() - given.spec.keys()):
            raise HfxError(
                f"{part.files[0]} has the column {min(extra)!r}, which the features lack."
            )
    if given:
        return Split(*key, parts, given)
    types = widest(_own_specs(parts, columns), "Pass features=, or convert it on its own")
    return Split(*key, parts, types.schema, inferred=types)


def _own_specs(
    parts: Sequence[ParquetPart], columns: Sequence[str] | None
) -> Iterator[tuple[File, Spec]]:
    """A column without values has no say where another has some: pandas calls it float64."""
    parts = [part for part in parts if part.rows] or parts[:1]
    known = {name for part in parts for name in part.schema.spec.keys() - part.blank_columns}
    for part in parts:
        own = part.schema.spec
        blank = part.blank_columns & known & own.keys()
        unwanted = own.keys() - kept(own, columns).keys()
        known |= own.keys()
        yield part.files[0], own | dict.fromkeys(blank | unwanted, NULL)


def _from_card(snapshot: Snapshot, request: Request) -> Source | None:
    """A Parquet dataset with a card keeps the configs, splits and features that the card gives."""
    folder, records = snapshot.store, snapshot.splits
    if snapshot.marker and not records:
        raise HfxError(f"{folder} holds an export that was not finished. Run that call again.")
    if snapshot.is_inferred or not records or not all(map(snapshot.is_parquet, records)):
        return None
    splits = []
    for record in records:
        key = request.config or record.config, request.split or record.name
        files = snapshot.shards_of(record)
        shards = [Input(PARQUET.name, folder, file.name, [file], file.name) for file in files]
        stated = snapshot.card_features(record.card_config) if shards else record.features
        given = request.schema or (None if stated is None else Schema(stated))
        split = _split(key, shards, given, request.columns)
        whole = InputFiles(f"{posixpath.basename(folder.address)}/", folder.address, files)
        split = replace(with_metadata_of(split, snapshot, record), inputs=[whole])
        if request.schema:
            split = replace(split, details=replace(split.details, own_features=None))
        splits.append(split)
    if len({split.key for split in splits}) < len(splits):
        raise HfxError(f"The card in {folder} names several splits, which cannot share one name.")
    inputs = [snapshot.file(file.path) for record in records for file in record.files]
    about = {name: about_of([info]) for name, info in snapshot.infos.items()}
    size = sum(file.info.size for file in inputs)
    return Source(splits, about=about, card=snapshot.card, stored_bytes=size, inputs=inputs)


def _problems(splits: Sequence[Split], snapshot: Snapshot) -> Iterator[str]:
    parts = [part for split in splits for part in split.parts if isinstance(part, ParquetPart)]
    if any(split.rows == 0 for split in splits) or any(0 in part.group_rows for part in parts):
        yield "It fails on a split or row group without rows."
    if snapshot.is_inferred and len({part.schema for part in parts}) > 1:
        yield "The files differ in their features, and it forces the first one's on all."
    if names := dict.fromkeys(name for part in parts for name in part.constants):
        yield f"It drops the columns that only the folders' names hold: {listed(names)}."
    if any(part.largest_group > _LARGE_ROW_GROUP for part in parts):
        yield "A row group is too large for streaming and for the Hub's viewer."
    for part in parts[:1]:
        with open_parquet(part.files[0]) as parquet:
            columns = list(parquet.schema_arrow)
        if unknown := [each.name for each in columns if not compat.leaf_spec(each.type)]:
            yield f"It has no feature for the type of {listed(unknown)}."


PARQUET = Format(
    "parquet",
    _source,
    lambda splits, _, snapshot: Description("Parquet dataset", [*_problems(splits, snapshot)]),
    suffix=r"\.(parquet|parq|pq)",
    signature=rb"PAR1",
    options=("features",),
    stock_builder="parquet",
    has_partitions=True,
    from_card=_from_card,
)
