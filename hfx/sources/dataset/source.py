"""The four dataset classes of `datasets`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.schema import Schema
from hfx.format import names
from hfx.reader.state import SavedState
from hfx.reader.stored import Rows
from hfx.reader.table import LazyTable
from hfx.sources.base import Part, Source, Split, about_of
from hfx.sources.dataset import lazy
from hfx.sources.dataset.stream import StreamPart, StreamTypes
from hfx.sources.media import MediaFiles
from hfx.sources.table import SharedTable, TablePart, as_indices
from hfx.stores.base import File
from hfx.stores.local import LocalStore

_KINDS = datasets.Dataset | datasets.IterableDataset


def dataset_source(data: Any, config: str, split: str | None, append: bool) -> Source:
    is_dict = isinstance(data, Mapping)
    members = {str(name): each for name, each in data.items()} if is_dict else {"": data}
    if not all(isinstance(member, _KINDS) for member in members.values()):
        raise HfxError(
            "hfx.save takes a Dataset, DatasetDict, IterableDataset or IterableDatasetDict, "
            f"not {type(data).__name__}. {_way_to_a_dataset(data)}"
        )
    if not members:
        raise HfxError("The DatasetDict has no splits, so there is nothing to save.")
    if is_dict and split is not None:
        raise HfxError("split= is for a single Dataset. A DatasetDict names its own splits.")
    if not is_dict:
        members = {names.own_split(data.split) if split is None else str(split): data}
    splits, warnings = [], []
    for name, member in members.items():
        state = SavedState.of_dataset(member, is_dict)
        details = (state if split is None else replace(state, split=name)).details
        attachments, lost = lazy.attachments_of(member)
        bare = _split(config, name, member, append)
        splits.append(replace(bare, details=details, attachments=attachments))
        if lost:
            warnings.append(lazy.loss_warning(name, lost))
    parts = [part for each in splits for part in each.parts]
    sized = not any(each.is_stream or each.schema.has_media for each in splits if each.schema)
    return Source(
        splits,
        whole_configs=frozenset([config] if is_dict and not append else []),
        is_unnamed=not is_dict and split is None,
        about={config: about_of(vars(member.info) for member in members.values())},
        stored_bytes=(sum(part.weight for part in parts) if sized else 0) or None,
        warnings=warnings,
    )


def _way_to_a_dataset(data: Any) -> str:
    if isinstance(data, str | os.PathLike):
        return "The data comes first, then the path. For files, use hfx.migrate or hfx.convert."
    library = type(data).__module__.partition(".")[0]
    if library in ("pandas", "polars"):
        return f"Make one with Dataset.from_{library}."
    if isinstance(data, Mapping):
        return "Make one of columns with Dataset.from_dict; a dict of splits must hold datasets."
    return "Make one with Dataset.from_list or IterableDataset.from_generator."


def _split(config: str, name: str, data: Any, append: bool) -> Split:
    schema = None if data.features is None else Schema(compat.spec_of(data.features))
    part: Part
    if isinstance(data, datasets.IterableDataset):
        part = StreamPart(data, schema)
    else:
        assert schema is not None
        indices = compat.row_indices(data)
        chosen = range(len(data)) if indices is None else as_indices(indices)
        part = _part(data.data, schema, chosen)
    return Split(config, name, [part], schema, None if schema else StreamTypes(Schema({})), append)


def _part(table: Any, schema: Schema, chosen: Rows) -> Part:
    if isinstance(table, LazyTable):
        return lazy.LazyPart(table, schema, chosen)
    mapped = [_file(Path(path)) for path in compat.mapped_files(table)]
    files = [file for file in mapped if file] if all(mapped) else []
    return TablePart(SharedTable(_TableOf(table), files), schema, chosen, MediaFiles())


def _file(path: Path) -> File | None:
    folder = LocalStore(path.parent)
    info = folder.info(path.name)
    return File(folder, path.name, info) if info else None


@dataclass(frozen=True)
class _TableOf:
    """A mapped `datasets` table pickles as its paths and the changes made since."""

    data: Any

    def __call__(self) -> pa.Table:
        return self.data.table
