"""Make datasets of stored splits, in the state that they were saved in, and clean their cache."""

import functools
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
from datasets import Dataset
from datasets.table import InMemoryTable

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint, listed
from hfx.data.schema import Schema
from hfx.format.manifest import Details, SplitRecord
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.reader import compat
from hfx.reader.origins import OpenedSplit, mark
from hfx.reader.rows import ShardRows
from hfx.reader.shard import Shard
from hfx.reader.stored import StoredSplit, cache_folder_of, schema_of_split, version_of
from hfx.reader.table import LazyTable
from hfx.stores.base import Store

_FORMAT_KEYS = {
    "type": "_format_type",
    "format_kwargs": "_format_kwargs",
    "columns": "_format_columns",
    "output_all_columns": "_output_all_columns",
}
# The card has the features, and the checksums name the author's local paths.
_LEFT_OUT = ("features", "post_processed", "download_checksums")

# By the cache folder of an export, those of the splits that it had when it was last opened.
_SPLIT_FOLDERS: dict[Path, set[Path]] = {}


@dataclass(frozen=True)
class SavedState:
    """The same whether a dataset is saved, or migrated after `save_to_disk`."""

    # Whether it was a member of a DatasetDict.
    in_dict: bool = True
    # `Dataset.split`, which need not be its name in the export.
    split: str | None = None
    # The arguments of `set_format`.
    format: dict[str, Any] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_files(
        cls, state: Mapping[str, Any], info: Mapping[str, Any], in_dict: bool
    ) -> "SavedState":
        """From the contents of `state.json` and `dataset_info.json`."""
        given = {name: state.get(key) for name, key in _FORMAT_KEYS.items()}
        format = {name: each for name, each in given.items() if each not in (None, False, {})}
        kept = {key: each for key, each in info.items() if each and key not in _LEFT_OUT}
        return cls(in_dict, state.get("_split"), format if _is_json(format) else {}, kept)

    @classmethod
    def of_dataset(cls, dataset: Any, in_dict: bool) -> "SavedState":
        return cls.of_files(compat.state_of(dataset), compat.info_as_json(dataset.info), in_dict)

    @classmethod
    def from_details(cls, details: Details, unrecorded: "SavedState") -> "SavedState":
        if not (recorded := details.saved):
            return unrecorded
        return cls(**{key: recorded[key] for key in vars(unrecorded) if key in recorded})

    @property
    def details(self) -> Details:
        return Details(saved=json.loads(json.dumps(vars(self), sort_keys=True)))

    def dataset_info(self, schema: Schema) -> Any:
        try:
            info = compat.info_from_json(self.info)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise HfxError(f"The info that was saved with it is invalid. ({error})") from error
        info.features = schema.features
        return info

    @property
    def named_split(self) -> Any:
        with suppress(ValueError):  # `datasets` has no object for a name such as "test-2".
            return None if self.split is None else datasets.Split(self.split)
        return None

    def set_format(self, dataset: Any) -> None:
        arguments = dict(self.format)
        if "columns" in arguments:
            arguments["columns"] = [c for c in arguments["columns"] if c in dataset.column_names]
        try:
            if arguments:
                dataset.set_format(**arguments)
        except ValueError as error:  # Its library is not installed.
            message = f"The saved format {arguments.get('type')!r} was not set. {error}"
            warnings.warn(message, UserWarning, stacklevel=2)


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):  # Such as a transform, which `save_to_disk` refuses.
        return False
    return True


class FoundSplit(NamedTuple):
    """A split at some path, of which nothing has been read that its name did not need."""

    open: Callable[[], Dataset]
    # Its Parquet files in row order; None in a saved directory.
    files: list[str] | None
    # Whether it was saved as a `Dataset` of its own, or the path names it.
    is_alone: bool = False


def open_record(snapshot: Snapshot, record: SplitRecord, state: SavedState) -> Dataset:
    split = StoredSplit.of(snapshot, record)
    folders = {cache_folder_of(snapshot.store, each.key) for each in snapshot.splits}
    _SPLIT_FOLDERS[split.cache_folder.parent] = folders
    dataset = _lazy_dataset(split, schema_of_split(snapshot, record), state)
    if len(split):
        stored = snapshot.store.address, record.key, len(split), split.files[0], split.attachments
        origin = OpenedSplit(*stored, dataset.column_names, bool(record.details.inputs))
        mark(dataset.info, [origin])
    return dataset


def open_shards(
    shards: Sequence[Shard], key: Key, schema: Schema, nbytes: int, state: SavedState
) -> Dataset:
    """For files of another tool. Each stays at its present version, where the store can do so."""
    store = shards[0].file.folder
    pinned: Callable[[Store], Store] = functools.cache(lambda folder: folder.pinned())
    shards = [replace(s, file=replace(s.file, folder=pinned(s.file.folder))) for s in shards]
    name = fingerprint([f"{version_of(s.file)} {s.constants}" for s in shards], schema.key)
    rows = ShardRows(shards)
    split = StoredSplit(rows, len(rows), nbytes, name, store, key, cache_folder_of(store, key))
    dataset = _lazy_dataset(split, schema, state)
    mark(dataset.info, [OpenedSplit(store.address, key, len(split), split.files[0])])
    return dataset


def as_dataset(
    table: Any, indices: Any, schema: Schema, state: SavedState, fingerprint: str
) -> Dataset:
    dataset = Dataset(table, state.dataset_info(schema), state.named_split, indices, fingerprint)
    state.set_format(dataset)
    return dataset


def _lazy_dataset(split: StoredSplit, schema: Schema, state: SavedState) -> Dataset:
    arrow = schema.features.arrow_schema
    nothing = InMemoryTable(pa.Table.from_batches([], arrow))
    table = LazyTable.of(split, arrow) if len(split) else nothing
    return as_dataset(table, None, schema, state, split.fingerprint)


def named(splits: Mapping[str, FoundSplit], name: object) -> FoundSplit:
    if str(name) not in splits:
        raise HfxError(f"There is no split {str(name)!r}. There are: {listed(splits)}.")
    return splits[str(name)]


def pieces_of(splits: Mapping[str, FoundSplit], wanted: str) -> list[Dataset]:
    """One split, or the terms of what `load_dataset` means by "train[:10%]+test" and "all"."""
    terms = [wanted] if wanted in splits else splits if wanted == "all" else wanted.split("+")
    pieces = []
    for term in terms:
        name, bracket, rest = (term, "", "") if term in splits else term.strip().rpartition("[")
        whole = named(splits, name or rest or term).open()
        pieces.append(whole.select(_rows(bracket + rest, len(whole))) if bracket else whole)
    return pieces


def _rows(brackets: str, count: int) -> range:
    with suppress(ValueError):
        instruction = datasets.ReadInstruction.from_spec(f"split{brackets}")
        (rows,) = instruction.to_absolute({"split": count})
        return range(count)[rows.from_ : rows.to] or range(0)
    raise HfxError(f"{brackets} is not a range of rows such as [:1000] or [10%:20%].")


def in_memory_if(is_wanted: bool | None, dataset: Dataset) -> Dataset:
    """With None, the size decides, as it does for `datasets`."""
    if is_wanted is None:
        most = datasets.config.IN_MEMORY_MAX_SIZE
        is_wanted = bool(most and dataset.data.nbytes < most)
    return compat.with_tables(dataset, _in_memory) if is_wanted else dataset


def _in_memory(table: Any) -> InMemoryTable:
    """Mapped batches are copied, so that their files can go."""
    batches = [batch.copy_to(pa.default_cpu_memory_manager()) for batch in table.to_reader()]
    return InMemoryTable(pa.Table.from_batches(batches, table.schema))


def _also_for_removed_splits(cleanup: Callable[[Dataset], int]) -> Callable[[Dataset], int]:
    """`datasets` cleans the folder of one split. That of a split that is gone would stay."""

    @functools.wraps(cleanup)
    def cleanup_cache_files(self: Dataset) -> int:
        used = [Path(each["filename"]) for each in self.cache_files]
        stale = [
            file
            for export in {path.parent.parent for path in used} & _SPLIT_FOLDERS.keys()
            for file in export.glob("*/cache-*.arrow")
            if file.parent not in _SPLIT_FOLDERS[export] | {path.parent for path in used}
        ]
        for file in stale:
            os.remove(file)
        return len(stale) + cleanup(self)

    return cleanup_cache_files


Dataset.cleanup_cache_files = _also_for_removed_splits(Dataset.cleanup_cache_files)
