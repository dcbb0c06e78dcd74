"""The source of `hfx.save`: datasets, streams, dicts and data frames."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.build import TableBuilder, build_cells
from hfx.data.cast import cast_table, with_json_parsed
from hfx.data.infer import REFUSALS, RowTypes
from hfx.data.schema import Schema, metadata_of, schema_of
from hfx.data.spec import MEDIA, TypeConflictError, kind
from hfx.format import names
from hfx.reader.opening import SavedState
from hfx.reader.table import LazyTable
from hfx.sources.arrow import SharedTable, TablePart, bounded, chosen_rows, features_of, held_part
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
    members: Mapping[Any, Any] = {split: data}
    if in_dict := isinstance(data, Mapping):
        if not data:
            raise HfxError(f"The {type(data).__name__} has no splits, so there is nothing to save.")
        if split is not None:
            raise HfxError("split= is for a single Dataset. A DatasetDict names its own splits.")
        members = {str(name): member for name, member in data.items()}
    wanted = _Wanted(columns)
    splits = [
        replace(_split(member, config, name, in_dict, wanted), append=append)
        for name, member in members.items()
    ]
    infos = (vars(each.info) for each in members.values() if isinstance(each, _DATASETS))
    return Source(
        wanted.checked(splits),
        whole_configs=frozenset([config] if in_dict and not append else []),
        is_unnamed=not in_dict and split is None,
        about={config: about_of(infos)},
        stored_bytes=_size_of(splits),
    )


def _split(data: Any, config: str, given: str | None, in_dict: bool, wanted: "_Wanted") -> Split:
    """`given` is the name that the caller has chosen."""
    name, inferred = names.DEFAULT_SPLIT if given is None else str(given), None
    state = SavedState(in_dict, name)
    if isinstance(data, _DATASETS):
        data = wanted.of_dataset(data)
        part, state = _dataset_part(data), SavedState.of_dataset(data, in_dict)
        if given is None:
            name = names.own_split(data.split)
        elif not in_dict:
            state = replace(state, split=name)
    elif hasattr(data, "__arrow_c_stream__"):
        part, inferred = _frame_part(data, wanted)
    else:
        _require_rows(data)
        builder = TableBuilder()
        if isinstance(data, Sequence):
            builder.scan(wanted.of_rows(data))
        part = _StreamPart(compat.stream_of(wanted.of_rows(data)), builder)
    types = None if part.schema else RowTypes(is_stream=True)
    return Split(config, name, [part], part.schema, types, details=state.details, inferred=inferred)


def _size_of(splits: Sequence[Split]) -> int | None:
    """Unknown for a stream, and for media, which may be given by path."""
    parts = [split.parts[0] for split in splits if split.rows != 0]
    if all(part.weight and part.schema and not part.schema.has_media for part in parts):
        return sum(part.weight for part in parts) or None
    return None


@dataclass(frozen=True)
class _Wanted:
    """Keeps the columns that the caller has named, and sees to it that some split has each."""

    columns: Columns | None
    # The names of all columns so far. Those of a stream show only as it is read.
    seen: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return self.columns is None or name in self.columns

    def of_dataset(self, data: Any) -> Any:
        if not self.columns:
            return data
        if data.features is None:
            return compat.stream_of(self.of_rows(data.with_format(None)), data.info, data.split)
        self.seen.update(data.features)
        if not (present := list(kept(data.features, self.columns))):
            require_columns(self.columns, data.features)
        return data.select_columns(present)

    def of_rows(self, rows: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise HfxError(f"Row {index:,} is {type(row).__name__}, not a dict. {_FOR_COLUMNS}")
            if self.columns:
                self.seen.update(map(str, row))
                row = {name: row.get(name) for name in self.columns}
            yield row

    def places_in(self, arrow: pa.Schema) -> list[int]:
        self.seen.update(arrow.names)
        if self.columns is None:
            return list(range(len(arrow)))
        return [place for name in self.columns for place in arrow.get_all_field_indices(name)]

    def checked(self, splits: list[Split]) -> list[Split]:
        """A column that no split has is an error, at the latest when the last stream ends."""
        unknown = [split for split in splits if not split.schema]
        if not (self.columns and unknown):
            self.require_seen()
            return splits
        last = replace(unknown[-1], parts=[*unknown[-1].parts, _Check(self)])
        return [last if split is unknown[-1] else split for split in splits]

    def require_seen(self) -> None:
        require_columns(self.columns or (), sorted(self.seen))


@dataclass(repr=False)
class _Check(Part):
    """Holds no rows. It comes after all streams, when their columns are known."""

    wanted: _Wanted
    is_stream = True
    weight = 0

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        self.wanted.require_seen()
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


# Datasets, streams and dicts


def _dataset_part(data: Any) -> Part:
    schema = None if data.features is None else Schema(compat.spec_of(data.features))
    if isinstance(data, datasets.IterableDataset):
        return _StreamPart(data, TableBuilder(schema))
    assert schema is not None
    if isinstance(data.data, LazyTable):
        return LazyPart(data.data, schema, chosen_rows(data))
    mapped = [_file(Path(path)) for path in compat.mapped_files(data.data)]
    files = [file for file in mapped if file] if all(mapped) else []
    # A mapped `datasets` table pickles as its paths and the changes made since.
    table = SharedTable(partial(getattr, data.data, "table"), files)
    return TablePart(table, schema, chosen_rows(data), MediaFiles())


def _file(path: Path) -> File | None:
    folder = LocalStore(path.parent)
    info = folder.info(path.name)
    return File(folder, path.name, info) if info else None


class _StreamPart(Part):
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


def _frame_part(data: Any, wanted: _Wanted) -> tuple[Part, RowTypes | None]:
    pandas, inferred = sys.modules.get("pandas"), None
    if pandas and isinstance(data, pandas.DataFrame):
        data, inferred = _from_pandas(data, wanted)
    if not isinstance(data, pa.Table):
        return _ArrowStream(_lossless(data, wanted), wanted), inferred
    table = data.select(wanted.places_in(data.schema))
    if any("_view" in str(each) for each in table.schema.types):
        return _ArrowStream(table, wanted), inferred  # Views cannot be measured in slices.
    return held_part(table, features_of(table.schema), MediaFiles()), inferred


def _from_pandas(frame: Any, wanted: _Wanted) -> tuple[pa.Table, RowTypes]:
    """Cells that hold Python objects get their types as the values of dicts do."""
    named = [(str(name), cells) for name, cells in frame.items()]
    named += _index_levels(frame.index, {name for name, _ in named})
    wanted.seen.update(name for name, _ in named)
    named = [(name, _uncategorized(cells)) for name, cells in named if name in wanted]
    objects = {
        name: cells.where(cells.notna(), None).tolist()
        for name, cells in named
        if _holds_objects(cells)
    }
    built, types = build_cells(objects)
    arrays = [built[name] if name in objects else _typed(name, cells) for name, cells in named]
    titles = [name for name, _ in named]
    return pa.table(arrays, titles, metadata=metadata_of(types.schema.spec)), types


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


def _lossless(frame: Any, wanted: _Wanted) -> Any:
    """Polars and DuckDB hand some types to Arrow as addresses, or with other values."""
    library = type(frame).__module__.lstrip("_").partition(".")[0]
    if not (library in ("polars", "duckdb") and hasattr(frame, "dtypes")):
        return frame
    for name, dtype in zip(frame.columns, frame.dtypes, strict=True):
        if not (found := _LOSSY_TYPES.search(_QUOTED.sub("", str(dtype)))):
            continue
        if name in wanted:
            raise HfxError(
                f"Column {name!r} has the type {found[0]}, whose values would change on their "
                "way to Arrow. Cast it, to text for instance, or leave it out with columns=."
            )
        if library == "polars":  # It may abort the process while it hands them over.
            frame = frame.drop(name)
    return frame


@dataclass(repr=False, eq=False)
class _ArrowStream(Part):
    """Opened only when its turn comes: a DuckDB connection has one open result at a time."""

    data: Any
    wanted: _Wanted
    is_stream = True
    weight = 0

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        try:
            with pa.RecordBatchReader.from_stream(self.data) as reader:
                places = self.wanted.places_in(reader.schema)
                (schema := features_of(reader.schema, places)).require_storable()
                yield Batch(schema.empty_table(), 0, RowTypes(declared=schema.spec))
                for batch in reader:
                    pieces = bounded(pa.table(batch.select(places)), context.batch_bytes)
                    yield from MediaFiles().embedded(pieces, schema, context)
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            what, reason = type(self.data).__name__, "; ".join(map(str, error.args))
            raise HfxError(
                f"The {what} cannot be read as a table of Arrow columns. ({reason})"
            ) from error
