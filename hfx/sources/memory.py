"""The source of `hfx.save`: datasets, streams, dicts and data frames."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.build import TableBuilder
from hfx.data.cast import cast_table, with_json_parsed
from hfx.data.infer import REFUSALS, RowTypes
from hfx.data.schema import Schema, metadata_of, schema_of
from hfx.data.spec import MEDIA, TypeConflictError, kind
from hfx.format import names
from hfx.reader.state import SavedState
from hfx.reader.stored import Rows
from hfx.reader.table import LazyTable
from hfx.sources.arrow import SharedTable, TablePart, as_indices, bounded, features_of, held_part
from hfx.sources.base import Batch, Part, ReadContext, Source, Split, about_of
from hfx.sources.columns import Columns, kept, require_columns
from hfx.sources.media import MediaFiles
from hfx.sources.stored import LazyPart
from hfx.stores.base import File
from hfx.stores.local import LocalStore

_DATASETS = datasets.Dataset | datasets.IterableDataset
_TAKES = "hfx.save takes a dataset, a data frame or Arrow stream, dicts as rows, or a dict of these"
_FOR_COLUMNS = "For a dict of columns, pass pyarrow.table(data) or Dataset.from_dict(data)."
_ARROW_BATCH_ROWS = 256
_LOSSY_TYPES = re.compile(r"\b(Object|U?Int128|UHUGEINT|BIGNUM|VARINT|BIT|TIME WITH TIME ZONE)\b")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")


def memory_source(
    data: Any, config: str, split: str | None, append: bool, columns: Columns | None
) -> Source:
    members = _Members(config, append, columns, isinstance(data, Mapping))
    if not isinstance(data, Mapping):
        return members.checked(members.source(data, split))
    if not data:
        raise HfxError(f"The {type(data).__name__} has no splits, so there is nothing to save.")
    if split is not None:
        raise HfxError("split= is for a single Dataset. A DatasetDict names its own splits.")
    sources = [members.source(member, str(name)) for name, member in data.items()]
    sizes = [each.stored_bytes or 0 for each in sources if each.splits[0].rows != 0]
    about: dict[str, str] = {}
    for each in sources:
        about = each.about.get(config, {}) | about
    whole = Source(
        [each.splits[0] for each in sources],
        whole_configs=frozenset([] if append else [config]),
        about={config: about},
        stored_bytes=sum(sizes) if sizes and all(sizes) else None,
        notes=[note for each in sources for note in each.notes],
        warnings=[warning for each in sources for warning in each.warnings],
        inputs=[file for each in sources for file in each.inputs],
    )
    return members.checked(whole)


@dataclass(frozen=True)
class _Members:
    """Makes a source of each split's data, with only the wanted columns."""

    config: str
    append: bool
    columns: Columns | None
    in_dict: bool
    # The names of all columns so far. Those of a stream show only as it is read.
    seen: set[str] = field(default_factory=set)

    def source(self, data: Any, split: str | None) -> Source:
        if isinstance(data, _DATASETS):
            return self._of_dataset(data, split)
        if hasattr(data, "__arrow_c_stream__"):
            part, inferred = _frame_part(data, self.columns, self.seen)
        else:
            _require_rows(data)
            builder = TableBuilder()
            if isinstance(data, Sequence):
                builder.scan(self._rows(data))
            part, inferred = StreamPart(compat.stream_of(self._rows(data)), builder), None
        name = names.DEFAULT_SPLIT if split is None else str(split)
        schema, types = (None, RowTypes(is_stream=True)) if part.is_stream else (part.schema, None)
        details = SavedState(self.in_dict, name).details
        only = Split(self.config, name, [part], schema, types, self.append, details=details)
        splits = [replace(only, inferred=inferred)]
        size = None if schema and schema.has_media else part.weight
        return Source(splits, is_unnamed=split is None, stored_bytes=size or None)

    def checked(self, source: Source) -> Source:
        """A column that no split has is an error, at the latest when the last stream ends."""
        if not self.columns:
            return source
        splits = list(source.splits)
        if not (unknown := [at for at, each in enumerate(splits) if not each.schema]):
            require_columns(self.columns, sorted(self.seen))
        for at in unknown[-1:]:
            splits[at] = replace(splits[at], parts=[*splits[at].parts, _Check(self)])
        return replace(source, splits=splits)

    def _of_dataset(self, data: Any, split: str | None) -> Source:
        if self.columns and data.features is None:
            rows = self._rows(data.with_format(None))
            data = compat.stream_of(rows, data.info, data.split)
        elif self.columns:
            self.seen.update(data.features)
            if not (wanted := list(kept(data.features, self.columns))):
                require_columns(self.columns, data.features)
            data = data.select_columns(wanted)
        return _dataset_source(data, self.config, split, self.append, self.in_dict)

    def _rows(self, rows: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise HfxError(f"Row {index:,} is {type(row).__name__}, not a dict. {_FOR_COLUMNS}")
            if self.columns:
                self.seen.update(map(str, row))
                row = {name: row.get(name) for name in self.columns}
            yield row


@dataclass(repr=False)
class _Check(Part):
    """Holds no rows. It comes after all streams, when their columns are known."""

    members: _Members
    is_stream = True
    weight = 0

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        require_columns(self.members.columns or (), sorted(self.members.seen))
        return iter(())


def _require_rows(data: Any) -> None:
    if isinstance(data, str | bytes | os.PathLike):
        cure = "The data comes first, then the path. For files, use hfx.migrate or hfx.convert."
    elif isinstance(data, Mapping):
        cure = "Save each config with its own call and config_name=."
    elif not isinstance(data, Iterable):
        cure = "Call it, and pass what it returns." if callable(data) else ""
        cure = "Call its collect() first." if hasattr(data, "collect") else cure
    elif isinstance(data, Sequence) and data and not isinstance(data[0], Mapping):
        raise HfxError(f"{_TAKES}, not a list of {type(data[0]).__name__}. {_FOR_COLUMNS}")
    else:
        return
    raise HfxError(f"{_TAKES}, not {type(data).__name__}. {cure}".rstrip())


# Datasets


def _dataset_source(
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


# Streams and dicts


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
            except TypeConflictError as conflict:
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


# Data frames


def _frame_part(data: Any, columns: Columns | None, seen: set[str]) -> tuple[Part, RowTypes | None]:
    """`seen` gets the names of all its columns, once it has been opened."""
    pandas, inferred = sys.modules.get("pandas"), None
    if pandas and isinstance(data, pandas.DataFrame):
        data, inferred = _from_pandas(data, columns, seen)
    if not isinstance(data, pa.Table):
        return _ArrowStream(_lossless(data, columns), columns, seen), inferred
    seen.update(data.column_names)
    table = data.select(_places(data.schema, columns))
    if any("_view" in str(each) for each in table.schema.types):
        return _ArrowStream(table, None, seen), inferred  # Views cannot be measured in slices.
    return held_part(table, features_of(table.schema), MediaFiles()), inferred


def _from_pandas(frame: Any, columns: Columns | None, seen: set[str]) -> tuple[pa.Table, RowTypes]:
    """Cells that hold Python objects get their types as the values of dicts do."""
    named = [(str(name), cells) for name, cells in frame.items()]
    named += _index_levels(frame.index, {name for name, _ in named})
    seen.update(name for name, _ in named)
    named = [(name, _uncategorized(cells)) for name, cells in named if name in (columns or [name])]
    objects = {
        name: cells.where(cells.notna(), None) for name, cells in named if _holds_objects(cells)
    }
    builder = TableBuilder()
    builder.scan(objects)
    built = builder.table(objects)
    arrays = [built[name] if name in objects else _typed(name, cells) for name, cells in named]
    titles = [name for name, _ in named]
    return pa.table(arrays, titles, metadata=metadata_of(builder.schema.spec)), builder.types


def _index_levels(index: Any, taken: set[str]) -> Iterator[tuple[str, Any]]:
    """As columns, with the names that Arrow gives them. A plain range says nothing."""
    if type(index).__name__ == "RangeIndex" and index.name is None:
        return
    for level, name in enumerate(index.names):
        is_free = name is not None and str(name) not in taken
        cells = index.get_level_values(level).to_series()
        yield str(name) if is_free else f"__index_level_{level}__", cells


def _uncategorized(cells: Any) -> Any:
    """Arrow would take periods among categories for numbers, and guess the type of objects."""
    if cells.dtype != "category":
        return cells
    categories = cells.cat.categories
    is_unsafe = _holds_objects(categories) or categories.dtype.name.startswith("period")
    return cells.astype(categories.dtype) if is_unsafe else cells


def _holds_objects(cells: Any) -> bool:
    """Whether they may be any Python objects, and are not all text or all bytes."""
    kind_of = sys.modules["pandas"].api.types.infer_dtype
    return bool(cells.dtype == object and kind_of(cells) not in ("string", "bytes", "empty"))


def _typed(name: str, cells: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return pa.array(cells, from_pandas=True)
    except REFUSALS as error:
        raise HfxError(
            f"Column {name!r} of the type {cells.dtype} cannot be stored. Convert it, or leave it "
            f"out with columns=. ({error})"
        ) from error


def _lossless(frame: Any, columns: Columns | None) -> Any:
    """Polars and DuckDB hand some types to Arrow as addresses, or with other values."""
    library = type(frame).__module__.lstrip("_").partition(".")[0]
    if not (library in ("polars", "duckdb") and hasattr(frame, "dtypes")):
        return frame
    for name, dtype in zip(frame.columns, frame.dtypes, strict=True):
        if not (found := _LOSSY_TYPES.search(_QUOTED.sub("", str(dtype)))):
            continue
        if name in (columns or [name]):
            raise HfxError(
                f"Column {name!r} has the type {found[0]}, whose values would change on their "
                "way to Arrow. Cast it, to text for instance, or leave it out with columns=."
            )
        if library == "polars":  # It may abort the process while it hands them over.
            frame = frame.drop(name)
    return frame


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
            yield Batch(schema.arrow.empty_table(), 0, RowTypes(declared=schema.spec))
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
