"""Whatever offers `__arrow_c_stream__`: pandas, Polars, DuckDB, pyarrow."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data.cast import cast_table
from hfx.data.chat import Varied, holds_chat
from hfx.data.from_arrow import spec_of
from hfx.data.schema import Schema
from hfx.data.spec import is_plain_json
from hfx.sources.arrow.tables import bounded, features_of, held_part
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.columns import Columns
from hfx.sources.dataset.stream import StreamPart, StreamTypes
from hfx.sources.media import MediaFiles
from hfx.sources.memory.compat import stream_of
from hfx.sources.rows import RowReader


def frame_part(data: Any, columns: Columns | None, seen: set[str]) -> tuple[Part, Varied]:
    """`seen` gets the names of all its columns, once it has been opened."""
    pandas, varied = sys.modules.get("pandas"), Varied()
    if pandas and isinstance(data, pandas.DataFrame):
        data, varied = _from_pandas(data, columns, seen)
    if not isinstance(data, pa.Table):
        return _ArrowStream(data, columns, seen), varied
    seen.update(data.column_names)
    table = data.select(_places(data.schema, columns))
    if any("_view" in str(each) for each in table.schema.types):
        return _ArrowStream(table, None, seen), varied  # Views cannot be measured in slices.
    return held_part(table, features_of(table.schema), MediaFiles()), varied


def _from_pandas(frame: Any, columns: Columns | None, seen: set[str]) -> tuple[pa.Table, Varied]:
    """Its own stream would drop a named index that counts up."""
    seen.update(map(str, frame.columns))
    if columns:
        frame = frame.loc[:, [str(name) in columns for name in frame.columns]]
    with _explained(frame):
        is_named = any(name is not None for name in frame.index.names)
        table = pa.Table.from_pandas(frame, preserve_index=is_named or None)
    varied = Varied()
    for place, name in enumerate(table.column_names[: frame.shape[1]]):
        cells = frame.iloc[:, place]
        if cells.dtype == object and _may_lose_keys(table.field(place)):
            column, own = _with_own_keys(name, cells.where(cells.notna(), None))
            if own:
                table, varied = table.set_column(place, name, column), varied | own
    return table, varied


def _may_lose_keys(column: pa.Field) -> bool:
    spec = spec_of(pa.struct([column]))
    return is_plain_json(spec) and holds_chat(spec)


def _with_own_keys(name: str, cells: Iterable[Any]) -> tuple[pa.ChunkedArray, Varied]:
    """Arrow gives all dicts of a column the same keys. Read as a stream, a chat keeps its own."""
    part = StreamPart(stream_of({name: cell} for cell in cells), None)
    reader = RowReader([part], ReadContext(Schema({}), StreamTypes(Schema({}))))
    tables = [cast_table(rows.table, reader.schema, rows.schema) for rows in list(reader)]
    return pa.concat_tables(tables).column(0), cast(StreamTypes, reader.types).varied


def _places(arrow: pa.Schema, columns: Columns | None) -> list[int]:
    if columns is None:
        return list(range(len(arrow)))
    return [place for name in columns for place in arrow.get_all_field_indices(name)]


class _ArrowStream(Part):
    """Opened only when its turn comes: a DuckDB connection has one open result at a time."""

    is_stream = True
    weight = 0

    def __init__(self, data: Any, columns: Columns | None, seen: set[str]) -> None:
        self._data, self._columns, self._seen = data, columns, seen

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        with _explained(self._data), pa.RecordBatchReader.from_stream(self._data) as reader:
            self._seen.update(reader.schema.names)
            places = _places(reader.schema, self._columns)
            fields = pa.schema([reader.schema.field(at) for at in places], reader.schema.metadata)
            (schema := features_of(fields)).require_storable()
            yield Batch(schema.arrow.empty_table(), 0, StreamTypes(schema))
            for batch in reader:
                pieces = bounded(pa.table(batch.select(places)), context.batch_bytes)
                yield from MediaFiles().embedded(pieces, schema, context)


@contextmanager
def _explained(data: Any) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        reason = "; ".join(map(str, error.args))
        raise HfxError(
            f"The {type(data).__name__} cannot be read as a table of Arrow columns. ({reason})"
        ) from error
