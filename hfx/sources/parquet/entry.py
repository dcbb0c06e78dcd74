"""Parquet as an entry of the registry."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.common.threads import map_io
from hfx.data import compat
from hfx.data.schema import Schema
from hfx.data.spec import NULL, Spec
from hfx.format import details
from hfx.format.inputs import InputFiles
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.parquet.read import open_parquet
from hfx.sources.base import Source, Split, about_of
from hfx.sources.columns import kept
from hfx.sources.entry import Description, Format, Groups, Input, Request
from hfx.sources.joining import widest
from hfx.sources.parquet.part import ParquetPart
from hfx.sources.parquet.stored import shards_of, with_belongings
from hfx.stores.base import File

_LARGE_ROW_GROUP = 286 << 20  # The most that the Hub's viewer reads.


def _source(groups: Groups, request: Request) -> Source:
    return Source(
        [
            _split(key, inputs, request.schema or _stated(inputs), request.columns)
            for key, inputs in groups.items()
        ]
    )


def _stated(inputs: Sequence[Input]) -> Schema | None:
    """The cards of merged exports tell the types that Parquet lacks."""
    first, *others = (each.features for each in inputs)
    return Schema(first) if first and all(each == first for each in others) else None


def _split(
    key: Key, inputs: Sequence[Input], given: Schema | None, columns: Sequence[str] | None
) -> Split:
    parts = map_io(lambda each: ParquetPart(each.files[0], each.name, each.partitions), inputs)
    for part in parts:
        if given and (extra := kept(part.schema.spec, columns).keys() - given.spec.keys()):
            raise HfxError(
                f"{part.files[0]} has the column {min(extra)!r}, which the features lack."
            )
    if given:
        return Split(*key, parts, given)
    schema, varied = widest(_own_specs(parts, columns), "Pass features=, or convert it on its own")
    return Split(*key, parts, schema, varied=varied)


def _own_specs(
    parts: Sequence[ParquetPart], columns: Sequence[str] | None
) -> Iterator[tuple[File, Spec]]:
    """A column without values has no say where another has some: pandas calls it float64."""
    parts = [part for part in parts if part.rows] or parts[:1]
    known = {name for part in parts for name in part.schema.spec.keys() - part.blank_columns}
    for part in parts:
        own = part.schema.spec
        mute = part.blank_columns & known & own.keys() | own.keys() - kept(own, columns).keys()
        known |= own.keys()
        yield part.files[0], own | dict.fromkeys(mute, NULL)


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
        files = shards_of(snapshot, record)
        shards = [Input(PARQUET.name, folder, file.name, [file], file.name) for file in files]
        stated = snapshot.card_features(record.card_config) if shards else record.features
        given = request.schema or (None if stated is None else Schema(stated))
        split = _split(key, shards, given, request.columns)
        whole = InputFiles(f"{posixpath.basename(folder.address)}/", folder.address, files)
        split = replace(with_belongings(split, snapshot, record), inputs=[whole])
        if request.schema or request.columns:
            split = replace(split, details=details.without(split.details, details.OWN_FEATURES))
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
