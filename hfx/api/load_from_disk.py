"""`hfx.load_from_disk`: tell what lies at a path, and open it."""

import os
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import datasets
from datasets import Dataset, DatasetDict

from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import listed
from hfx.format import names
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot, choose_config
from hfx.reader.opening import (
    FoundSplit,
    SavedState,
    as_dataset,
    in_memory_if,
    open_record,
    open_shards,
    pieces_of,
)
from hfx.reader.shard import Shard
from hfx.reader.table import media_columns, require_no_local_paths
from hfx.sources.base import Split, about_of
from hfx.sources.columns import column_names, require_columns
from hfx.sources.files import source_of
from hfx.sources.find import find, refuse_logged_table
from hfx.sources.formats import Input, Request
from hfx.sources.parquet import PARQUET, ParquetPart
from hfx.sources.saved import SavedDirectory, SavedSplit, find_saved, fingerprint_of, tables_of
from hfx.stores import open_store


def load_from_disk(
    dataset_path: PathLike,
    keep_in_memory: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    split: str | datasets.NamedSplit | None = None,
    columns: Sequence[str] | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
) -> Dataset | DatasetDict:
    """Open an export, a `save_to_disk` directory or any Parquet, without unpacking it.

    The result is a `Dataset` or a `DatasetDict`, whichever was saved, with its format and info.

    Args:
        dataset_path: A local path, an fsspec URL such as "s3://bucket/dir", or
            "hf://datasets/user/name". For Parquet of other tools, also a file or a glob.
        keep_in_memory: Read all rows now. By default, only if they take less than
            `datasets.config.IN_MEMORY_MAX_SIZE`.
        storage_options: Settings for the fsspec file system, such as credentials.
        name: The config.
        split: Return this split as a `Dataset`. It may be sliced, as in "train[:10%]".
        columns: Read only these columns.
        revision: The Hub branch, tag or commit. The dataset stays at the commit that it has now.
        token: The Hub token. By default the one of `hf auth login`.

    Raises:
        HfxError: Nothing there can be opened. Later, reading rows raises it if their shard is
            damaged, or was replaced since.
    """
    splits = find_splits(dataset_path, name, Access(storage_options, token, revision=revision))
    if split is None:
        opened = [each.open() for each in splits.values()]
    else:
        opened = pieces_of(splits, str(split))
    opened = [in_memory_if(keep_in_memory, each) for each in with_columns(opened, columns)]
    if split is not None:
        return datasets.concatenate_datasets(opened) if opened[1:] else opened[0]
    if [each.is_alone for each in splits.values()] == [True]:
        return opened[0]
    return DatasetDict(zip(splits, opened, strict=True))


def with_columns(opened: list[Dataset], columns: Sequence[str] | None) -> list[Dataset]:
    """A split may lack a column, as a test set lacks its labels, but not all may."""
    if (wanted := column_names(columns)) is None:
        return opened
    require_columns(wanted, (name for each in opened for name in each.column_names))
    return [each.select_columns([c for c in wanted if c in each.column_names]) for each in opened]


def find_splits(path: PathLike, config: str | None, access: Access) -> dict[str, FoundSplit]:
    snapshot = Snapshot.read(store := open_store(path, access))
    if not snapshot.is_migrated and (saved := SavedDirectory.find(store, snapshot.files)):
        choose_config(config, [names.DEFAULT_CONFIG], store)
        return {
            each.name: FoundSplit(partial(_open_saved, each), None, not saved.is_dict)
            for each in saved.splits
        }
    if snapshot.marker or not snapshot.is_inferred:
        if not snapshot.marker:
            refuse_logged_table(store, snapshot.files, is_whole=True)
        return _of_card(snapshot, config)
    around, name = Snapshot.around(store), posixpath.basename(store.url.replace("\\", "/"))
    if around and (member := _of_card(around, config).get(name)):
        return {name: member._replace(is_alone=True)}
    return _of_files(path, snapshot, config, access)


def _open_saved(split: SavedSplit) -> Dataset:
    schema, state = split.described()
    table, indices = tables_of(split, schema)
    if not (store := split.state.folder).is_local:
        require_no_local_paths(table.table, media_columns(table.schema), store)
    return as_dataset(table, indices, schema, state, fingerprint_of(split))


def _of_card(snapshot: Snapshot, config: str | None) -> dict[str, FoundSplit]:
    found = {}
    for name, record in snapshot.members(config).items():
        if not snapshot.is_parquet(record):
            raise HfxError(
                f"The card in {snapshot.store} names other files than Parquet. Use `hfx convert`."
            )
        about = about_of([snapshot.infos.get(record.card_config, {})])
        state = SavedState.from_details(record.details, SavedState(split=name, info=dict(about)))
        files = list(map(str, snapshot.shards_of(record)))
        opener = partial(_open_member, snapshot, record, state)
        found[name] = FoundSplit(opener, files, not state.in_dict)
    return found


def _open_member(snapshot: Snapshot, record: SplitRecord, state: SavedState) -> Dataset:
    if record.foreign and not snapshot.card_features(record.card_config):
        files = snapshot.shards_of(record)
        inputs = [Input(PARQUET.name, each.folder, each.name, [each], each.name) for each in files]
        return _open_files(PARQUET.source({record.key: inputs}, Request()).splits[0], state)
    return open_record(snapshot, record, state)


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
    for warning in source.warnings:
        warnings.warn(warning, UserWarning, stacklevel=4)
    config = choose_config(config, [each.config for each in splits], store)
    return {
        each.name: FoundSplit(
            partial(_open_files, each, SavedState(split=each.name)),
            [str(part.files[0]) for part in each.parts],
        )
        for each in splits
        if each.config == config
    }


def _open_files(split: Split, state: SavedState) -> Dataset:
    assert split.schema
    parts = cast("list[ParquetPart]", split.parts)
    shards = [
        Shard(part.files[0], part.rows, not part.files[0].folder.has_history, None, part.constants)
        for part in parts
    ]
    return open_shards(shards, split.key, split.schema, sum(p.weight for p in parts), state)
