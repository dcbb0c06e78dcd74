"""A `Dataset`, or an `IterableDataset`, which is read once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.build import TableBuilder
from hfx.data.cast import cast_table, with_json_parsed
from hfx.data.infer import REFUSALS, RowTypes
from hfx.data.schema import Schema, schema_of
from hfx.data.spec import MEDIA, ConflictError, kind
from hfx.format import names
from hfx.reader.state import SavedState
from hfx.reader.stored import Rows
from hfx.reader.table import LazyTable
from hfx.sources.base import Batch, Part, ReadContext, Source, Split, about_of
from hfx.sources.media import MediaFiles
from hfx.sources.stored import LazyPart
from hfx.sources.table import SharedTable, TablePart, as_indices
from hfx.stores.base import File
from hfx.stores.local import LocalStore

_ARROW_BATCH_ROWS = 256


class StreamPart(Part):
    """All rows of a stream."""

    is_stream = True
    weight = 0

    def __init__(self, stream: Any, builder: TableBuilder) -> None:
        self._stream, self._builder, self.schema = stream, builder, builder.features
        self._media = MediaFiles(tokens=compat.stream_tokens(stream))

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        builder = self._builder
        if arrow := compat.stream_tables(self._stream, _ARROW_BATCH_ROWS):
            tables = self._typed(arrow)
        else:
            tables = builder.tables(compat.stream_examples(self._stream), context.batch_bytes)
        for table in tables:
            if not table.num_columns:
                builder.schema.require_storable()
            batch = Batch(table, table.nbytes, None if self.schema else builder.types)
            yield from self._media.embedded([batch], builder.schema, context)

    def _typed(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        builder, row = self._builder, 0
        for table in tables:
            own = None if self.schema else schema_of(table.schema)
            try:
                if own:
                    builder.types = builder.types.merge(RowTypes(declared=own.spec))
                else:
                    table = with_json_parsed(table, builder.schema)
                typed = cast_table(_with_media_cast(table, builder.schema), builder.schema, own)
            except ConflictError as conflict:
                raise HfxError(
                    f"In row {row:,} of the stream, {conflict} as before. Make the values one "
                    "type, or give the stream features=."
                ) from None
            except (HfxError, *REFUSALS) as error:
                raise HfxError(
                    f"The rows from {row:,} on do not fit the stream's features. {error}"
                ) from error
            row += len(table)
            yield typed


def _with_media_cast(table: pa.Table, schema: Schema) -> pa.Table:
    """`datasets` takes more for media than bytes and paths, such as lists of pixels."""
    for place, name in enumerate(table.column_names if schema.has_media else ()):
        if kind(spec := schema.spec.get(name, {})) in MEDIA:
            cast = compat.cast_as_stock_does(table.select([place]), Schema({name: spec}).features)
            table = table.set_column(place, name, cast.column(0))
    return table


def dataset_source(
    data: Any, config: str, split: str | None, append: bool, in_dict: bool = False
) -> Source:
    name = names.own_split(data.split) if split is None else str(split)
    state = SavedState.of_dataset(data, in_dict)
    details = (state if in_dict or split is None else replace(state, split=name)).details
    only = replace(_split(config, name, data, append), details=details)
    is_sized = only.schema and not (only.is_stream or only.schema.has_media)
    return Source(
        [only],
        is_unnamed=split is None,
        about={config: about_of([vars(data.info)])},
        stored_bytes=(only.parts[0].weight or None) if is_sized else None,
    )


def _split(config: str, name: str, data: Any, append: bool) -> Split:
    schema = None if data.features is None else Schema(compat.spec_of(data.features))
    part: Part
    if isinstance(data, datasets.IterableDataset):
        part = StreamPart(data, TableBuilder(schema))
    else:
        assert schema is not None
        indices = compat.row_indices(data)
        chosen = range(len(data)) if indices is None else as_indices(indices)
        part = _part(data.data, schema, chosen)
    return Split(config, name, [part], schema, None if schema else RowTypes(is_stream=True), append)


def _part(table: Any, schema: Schema, chosen: Rows) -> Part:
    if isinstance(table, LazyTable):
        return LazyPart(table, schema, chosen)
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
