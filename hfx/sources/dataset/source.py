"""A `Dataset` or an `IterableDataset`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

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


def dataset_source(
    data: Any, config: str, split: str | None, append: bool, in_dict: bool = False
) -> Source:
    name = names.own_split(data.split) if split is None else str(split)
    state = SavedState.of_dataset(data, in_dict)
    details = (state if in_dict or split is None else replace(state, split=name)).details
    attachments, lost = lazy.attachments_of(data)
    only = replace(_split(config, name, data, append), details=details, attachments=attachments)
    is_sized = only.schema and not (only.is_stream or only.schema.has_media)
    return Source(
        [only],
        is_unnamed=split is None,
        about={config: about_of([vars(data.info)])},
        stored_bytes=(only.parts[0].weight or None) if is_sized else None,
        warnings=[lazy.loss_warning(name, lost)] if lost else [],
    )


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
