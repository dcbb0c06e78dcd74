"""The four dataset classes of `datasets`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.schema import Schema
from hfx.format import names
from hfx.sources.base import Part, Source, Split, about_of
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
    splits = [_split(config, name, member, append) for name, member in members.items()]
    parts = [part for each in splits for part in each.parts]
    sized = not any(each.is_stream or each.schema.has_media for each in splits if each.schema)
    return Source(
        splits,
        whole_configs=frozenset([config] if is_dict and not append else []),
        is_unnamed=not is_dict and split is None,
        about={config: about_of(vars(member.info) for member in members.values())},
        stored_bytes=(sum(part.weight for part in parts) if sized else 0) or None,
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
        mapped = [_file(Path(path)) for path in compat.mapped_files(data.data)]
        files = [file for file in mapped if file] if all(mapped) else []
        indices = compat.row_indices(data)
        chosen = range(len(data)) if indices is None else as_indices(indices)
        part = TablePart(SharedTable(_TableOf(data.data), files), schema, chosen, MediaFiles())
    return Split(config, name, [part], schema, None if schema else StreamTypes(Schema({})), append)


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
