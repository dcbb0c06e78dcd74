"""Find the splits at a path, whoever wrote them, without opening any yet."""

import os
import posixpath
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from datasets.table import InMemoryTable

from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import listed
from hfx.data.schema import Schema
from hfx.format import names
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot, choose_config
from hfx.reader.rows import ShardRows
from hfx.reader.shard import Shard
from hfx.reader.state import SavedState
from hfx.reader.stored import StoredSplit, may_change, recorded_split, stored_split, version_of
from hfx.reader.table import LazyTable
from hfx.sources.base import Split, about_of
from hfx.sources.files import source_of
from hfx.sources.find import find
from hfx.sources.formats import Input, Request
from hfx.sources.parquet import PARQUET, ParquetPart
from hfx.sources.saved import SavedDirectory, SavedSplit, find_saved, fingerprint_of, tables_of
from hfx.stores import open_store
from hfx.stores.base import File, Store


class OpenSplit(NamedTuple):
    """What a `Dataset` is made of."""

    table: Any
    schema: Schema
    state: SavedState
    fingerprint: str
    indices: Any = None
    attachments: Sequence[File] = ()


class FoundSplit(NamedTuple):
    """A split, of which nothing has been read that its name did not need."""

    open: Callable[[], OpenSplit]
    # Its Parquet files in row order; None in a saved directory.
    files: list[str] | None
    # Whether it was saved as a `Dataset` of its own, or the path names it.
    is_alone: bool = False


def find_splits(path: PathLike, config: str | None, access: Access) -> dict[str, FoundSplit]:
    snapshot = Snapshot.read(store := open_store(path, access))
    if not snapshot.is_migrated and (saved := SavedDirectory.find(store, snapshot.files)):
        choose_config(config, [names.DEFAULT_CONFIG], store)
        return {
            each.name: FoundSplit(partial(_open_saved, each), None, not saved.is_dict)
            for each in saved.splits
        }
    if snapshot.marker or not snapshot.is_inferred:
        return _of_card(snapshot, config)
    return split_of_parent(store, config) or _of_files(path, snapshot, config, access)


def named(splits: dict[str, FoundSplit], name: object) -> FoundSplit:
    if str(name) not in splits:
        raise HfxError(f"There is no split {str(name)!r}. There are: {listed(splits)}.")
    return splits[str(name)]


def _open_saved(split: SavedSplit) -> OpenSplit:
    schema, state = split.described()
    table, indices = tables_of(split, schema)
    return OpenSplit(table, schema, state, fingerprint_of(split), indices)


def _of_card(given: Snapshot, config: str | None) -> dict[str, FoundSplit]:
    store, members, snapshot = given.store, given.members(config), given.pinned()
    if not all(map(snapshot.is_parquet, members.values())):
        raise HfxError(f"The card in {store} names other files than Parquet. Use `hfx convert`.")
    found = {}
    for name, record in members.items():
        if record.patterns and not record.shards:
            raise HfxError(f"The card in {store} names {record.patterns[0]}, which is missing.")
        about = about_of([snapshot.infos.get(record.card_config, {})])
        state = SavedState.from_details(record.details, SavedState(split=name, info=dict(about)))
        files = [store.locate(shard.path) for shard in record.shards]
        opener = partial(_open_record, snapshot, record, state)
        found[name] = FoundSplit(opener, files, not state.in_dict)
    return found


def _open_record(snapshot: Snapshot, record: SplitRecord, state: SavedState) -> OpenSplit:
    if record.foreign and not snapshot.card_features(record.card_config):
        files = [snapshot.file(shard.path) for shard in record.shards]
        inputs = [Input(PARQUET.name, each.folder, each.name, [each], each.name) for each in files]
        return _open_files(PARQUET.source({record.key: inputs}, Request()).splits[0], state)
    return _opened(*recorded_split(snapshot, record), state)


def split_of_parent(store: Store, config: str | None) -> dict[str, FoundSplit] | None:
    """`load_from_disk("folder/test")` opens one split of a saved DatasetDict."""
    around, name = Snapshot.around(store), posixpath.basename(store.url.replace("\\", "/"))
    split = around and _of_card(around, config).get(name)
    return {name: split._replace(is_alone=True)} if split else None


def _of_files(
    path: PathLike, snapshot: Snapshot, config: str | None, access: Access
) -> dict[str, FoundSplit]:
    store = snapshot.store
    if inside := find_saved(snapshot.files, store) or names.exports_in(snapshot.files):
        raise HfxError(f"{store} holds several datasets. Open one of them: {listed(inside)}.")
    found = find([os.fspath(path)], None, access, None)
    found.inputs = [each for each in found.inputs if each.format == PARQUET.name]
    if not found.inputs:
        raise HfxError(
            f"{store} holds no Parquet and no saved dataset. `hfx inspect` says what it is."
        )
    splits = (source := source_of(found, Request(PARQUET.name))).splits
    for doubt in source.warnings:
        warnings.warn(doubt, UserWarning, stacklevel=4)
    config = choose_config(config, [each.config for each in splits], store)
    return {
        each.name: FoundSplit(
            partial(_open_files, each, SavedState(split=each.name)),
            [str(part.files[0]) for part in each.parts],
        )
        for each in splits
        if each.config == config
    }


def _open_files(split: Split, state: SavedState) -> OpenSplit:
    assert split.schema
    shards = []
    pinned: dict[Store, Store] = {}
    for part in split.parts:
        assert isinstance(part, ParquetPart)
        (file,) = part.files
        if file.folder not in pinned:
            pinned[file.folder] = file.folder.pinned()
        file = replace(file, folder=pinned[file.folder])
        shards.append(Shard(file, part.rows, may_change(file), part.constants))
    contents = [f"{version_of(shard.file)} {shard.constants}" for shard in shards]
    nbytes = sum(part.weight for part in split.parts)
    stored = stored_split(ShardRows(shards), split.schema, nbytes, contents)
    return _opened(stored, split.schema, state)


def _opened(split: StoredSplit, schema: Schema, state: SavedState) -> OpenSplit:
    arrow = schema.features.arrow_schema
    if len(split.rows):
        table = LazyTable.of(split, arrow)
    else:
        table = InMemoryTable(pa.Table.from_batches([], arrow))
    return OpenSplit(table, schema, state, split.fingerprint, None, split.attachments)
