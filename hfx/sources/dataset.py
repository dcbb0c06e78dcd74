"""A `Dataset`, or an `IterableDataset`, which is read once.

pyarrow and `datasets` alone would take 2.5 for 2 and 7 for true, and drop unknown keys.
"""

import datetime
import decimal
import json
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import chat, compat
from hfx.data.cast import cast_table
from hfx.data.infer import InferredTypes
from hfx.data.reshape import conform
from hfx.data.schema import Schema, schema_of, spec_of
from hfx.data.spec import (
    MEDIA,
    NULL,
    ConflictError,
    Spec,
    is_array,
    is_list,
    is_struct,
    join,
    kind,
    list_of,
    value,
)
from hfx.format import names
from hfx.reader.state import SavedState
from hfx.reader.stored import Rows
from hfx.reader.table import LazyTable
from hfx.sources.base import Batch, Part, ReadContext, Source, Split, about_of
from hfx.sources.media import MediaFiles
from hfx.sources.stored import LazyPart, attachments_of, loss_warning
from hfx.sources.table import SharedTable, TablePart, as_indices
from hfx.stores.base import File
from hfx.stores.local import LocalStore


def array_of(values: list[Any], spec: Spec, target: pa.DataType) -> pa.Array:
    if is_struct(spec):
        return _structs(values, spec, target)
    if is_list(spec):
        return _lists(values, spec, target)
    if is_array(spec):
        return conform(_lists(values, spec_of(target.storage_type), target.storage_type), target)
    if kind(spec) == "Value":
        return _leaves(values, target)
    if kind(spec) == "ClassLabel":
        _leaves([given for given in values if not isinstance(given, str)], target)
    if kind(spec) == "Json":  # `datasets` would cut floats to ten decimals.
        values = [given if isinstance(given, str | None) else _json_text(given) for given in values]
    return conform(compat.encode_column(values, "x", Schema({"x": spec}).features), target)


def _json_text(given: Any) -> str:
    return json.dumps(given, ensure_ascii=False, separators=(",", ":"), default=_plain)


def _plain(given: Any) -> Any:
    if not isinstance(given, np.ndarray | np.generic):
        raise TypeError(f"JSON cannot hold a {type(given).__name__}")
    return given.tolist()


def _structs(values: list[Any], spec: Spec, target: pa.DataType) -> pa.Array:
    for given in values:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"a {type(given).__name__} is not a dict")
        if given and (extra := given.keys() - spec.keys()):
            raise ValueError(f"there is no place for the key {extra.pop()!r}")
    if not spec:
        return pa.array(values, target)
    children = [
        array_of([given.get(name) if given else None for given in values], spec[name], each.type)
        for name, each in zip(spec, target, strict=True)
    ]
    return pa.StructArray.from_arrays(children, fields=list(target), mask=_nulls(values))


def _lists(values: list[Any], spec: Spec, target: pa.DataType) -> pa.Array:
    present = [given for given in values if given is not None]
    if wrong := set(map(type, present)) - {list, np.ndarray}:
        raise TypeError(f"a {wrong.pop().__name__} is not a list")
    dtypes = {getattr(given, "dtype", None) for given in present}
    is_numeric = len(dtypes) == 1 and getattr(dtypes.pop(), "kind", "O") in "biuf"
    if is_numeric and kind(spec["feature"]) == "Value":
        items = conform(pa.array(np.concatenate(present)), target.value_type)
    else:
        items = array_of(list(chain.from_iterable(present)), spec["feature"], target.value_type)
    offsets = np.cumsum([0, *(0 if given is None else len(given) for given in values)])
    return conform(pa.LargeListArray.from_arrays(offsets, items, mask=_nulls(values)), target)


def _leaves(values: list[Any], target: pa.DataType) -> pa.Array:
    """Values of each Python type become Arrow as they are, and are then cast."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1:
        return conform(_as_they_are(values, target), target)
    places = defaultdict(list)
    for place, given in enumerate(values):
        places[type(given)].append(place)
    arrays = [_leaves([values[place] for place in some], target) for some in places.values()]
    return pa.concat_arrays(arrays).take(np.argsort(np.concatenate(list(places.values()))))


def _as_they_are(values: list[Any], target: pa.DataType) -> pa.Array:
    try:
        array = pa.array(values)
    except OverflowError:
        return pa.array(values, pa.uint64())
    if isinstance(array, pa.ChunkedArray):  # More than 2 GB.
        return pa.array(values, target)
    # pyarrow drops the nanoseconds of pandas' values unless it is asked for them.
    has_nanoseconds = getattr(target, "unit", None) == "ns" and array.type.id == target.id
    return pa.array(values, target) if has_nanoseconds else array


def _nulls(values: list[Any]) -> pa.Array:
    return pa.array([given is None for given in values], pa.bool_())


_SCALARS = {str, int, float, bool, bytes, type(None)}
_UNSIGNED = "uint64"
MISFITS = (pa.ArrowException, TypeError, ValueError, OverflowError, KeyError, AttributeError)

Example = Mapping[str, Any]


class ExampleWalk:
    """Walks an example once. Examples of one form have one type, so few need a closer look."""

    def __init__(self) -> None:
        self.size = 0

    def of(self, given: Any) -> tuple[Any, Hashable]:
        """The value in plain Python, and its form."""
        own: Any = type(given)
        if own in _SCALARS:
            self.size += len(given) if own in (str, bytes) else 8
            return given, _UNSIGNED if own is int and given >= 2**63 else own
        if isinstance(given, Mapping):
            pairs = {name: self.of(child) for name, child in given.items()}
            form = tuple((name, pair[1]) for name, pair in pairs.items())
            return {name: pair[0] for name, pair in pairs.items()}, form
        if isinstance(given, list | tuple):
            if (kinds := frozenset(map(type, given))) <= {int, float, bool}:
                self.size += 8 * len(given)
                return list(given), (kinds, int in kinds and max(given) >= 2**63)
            items = [self.of(item) for item in given]
            return [item for item, _ in items], frozenset(form for _, form in items)
        if isinstance(given, np.ndarray) and given.dtype != object:
            self.size += given.nbytes
            return compat.python_objects(given), (given.dtype.kind, given.itemsize, given.ndim)
        if _is_image(given):
            self.size += given.width * given.height * len(given.getbands())
            # `datasets` would save a decoded JPEG as JPEG again, which changes its pixels.
            lossy = given.format not in (None, "PNG") and not getattr(given, "filename", "")
            return given.copy() if lossy else given, "image"
        if isinstance(given, decimal.Decimal):
            return given, (own, given.adjusted(), given.as_tuple().exponent)
        if isinstance(given, np.generic | datetime.date | datetime.time):
            return given, (own, str(getattr(given, "tzinfo", "")))
        self.size += 1 << 16
        plain = compat.python_objects(given)
        return (given, own.__name__) if type(plain) is own else self.of(plain)


class ExampleTypes(chat.Widener):
    """The types of examples, whose lists may hold objects of several forms."""

    def of(self, example: Example, row: int) -> Spec:
        try:
            return self._spec(example, "", False)
        except ConflictError as conflict:
            raise conflict_error(conflict, row) from None
        except _UnknownError as unknown:
            raise HfxError(
                f"Column {unknown.args[0]!r} in row {row:,} has no Arrow type ({unknown.args[1]}). "
                "Give the stream features=."
            ) from None

    def _spec(self, given: Any, path: str, in_chat: bool) -> Spec:
        if isinstance(given, Mapping):
            if not all(isinstance(name, str) for name in given):
                raise _UnknownError(path, "its keys are not strings")
            if in_chat and not given and compat.HAS_JSON_FEATURE:
                return self.as_json(path)
            return {
                name: self._spec(child, join(path, name), in_chat or chat.holds_tools(name))
                for name, child in given.items()
            }
        if isinstance(given, list):
            items = {ExampleWalk().of(one)[1]: one for one in given}.values()
            in_chat = in_chat or any(
                isinstance(one, dict) and chat.is_message(one) for one in items
            )
            item, path = NULL, f"{path}[]"
            for one in items:
                item = self.widen(item, self._spec(one, path, in_chat), path, in_chat)
            return list_of(item)
        if _is_image(given):
            return {"_type": "Image"}
        if type(given) is int and 2**63 <= given < 2**64:
            return value(_UNSIGNED)
        try:
            return spec_of(pa.array([given]).type, None, path)
        except MISFITS as error:
            raise _UnknownError(path, error) from None


class _UnknownError(Exception):
    """The path of a value that has no Arrow type, and the reason."""


def conflict_error(conflict: ConflictError, row: int) -> HfxError:
    return HfxError(
        f"In row {row:,} of the stream, {conflict} as before. Make the values one type, or give "
        "the stream features=."
    )


def _is_image(given: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(given, pillow.Image)


_BATCH_ROWS = 1000
_ARROW_BATCH_ROWS = 256
_REMEMBERED_FORMS = 10_000


@dataclass(frozen=True)
class StreamTypes(InferredTypes):
    """The features of a stream's rows so far."""

    schema: Schema
    varied: chat.Varied = frozenset()

    def merge(self, other: "StreamTypes") -> "StreamTypes":
        widener = chat.Widener()
        schema = Schema(widener.widen(self.spec, other.spec))
        return replace(self, schema=schema, varied=self.varied | other.varied | widener.varied)

    def warnings(self) -> Iterator[tuple[str, str]]:
        return chat.warnings(self.spec, self.varied)

    def notes(self) -> Iterator[tuple[str, str]]:
        return chat.notes(self.spec, self.varied)


class StreamPart(Part):
    """All rows of a stream."""

    is_stream = True
    weight = 0

    def __init__(self, stream: Any, schema: Schema | None) -> None:
        self._stream, self.schema = stream, schema
        self._media = MediaFiles(tokens=compat.stream_tokens(stream))
        self._types, self._row = StreamTypes(Schema({})), 0

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        arrow = compat.stream_tables(self._stream, _ARROW_BATCH_ROWS)
        for table in self._typed(arrow) if arrow else self._from_python(context.batch_bytes):
            self._row += table.num_rows
            batch = Batch(table, table.nbytes, None if self.schema else self._types)
            yield from self._media.embedded([batch], self._current, context)

    @property
    def _current(self) -> Schema:
        return self.schema or self._types.schema

    def _typed(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for table in tables:
            own = None if self.schema else schema_of(table.schema)
            try:
                if own:
                    self._types = self._types.merge(StreamTypes(own))
                typed = cast_table(_with_media_cast(table, self._current), self._current, own)
            except ConflictError as conflict:
                raise conflict_error(conflict, self._row) from None
            except (HfxError, *MISFITS) as error:
                raise HfxError(
                    f"The rows from {self._row:,} on do not fit the stream's features. {error}"
                ) from error
            yield typed

    def _from_python(self, budget: int) -> Iterator[pa.Table]:
        forms: set[Hashable] = set()
        batch: list[Example] = []
        size = 0
        for example in compat.stream_examples(self._stream):
            walk = ExampleWalk()
            plain, form = walk.of(example)
            if not self.schema and form not in forms:
                self._widen(plain, self._row + len(batch))
                if len(forms) < _REMEMBERED_FORMS:
                    forms.add(form)
            batch.append(plain)
            size += walk.size
            if len(batch) == _BATCH_ROWS or size >= budget:
                yield self._table(batch, self._current)
                batch, size = [], 0
        if batch:
            yield self._table(batch, self._current)

    def _widen(self, example: Example, row: int) -> None:
        types = ExampleTypes()
        own = Schema(types.of(example, row))
        try:
            self._types = self._types.merge(StreamTypes(own, types.varied))
        except ConflictError as conflict:
            raise conflict_error(conflict, row) from None

    def _table(self, batch: list[Example], schema: Schema) -> pa.Table:
        for index, example in enumerate(batch):
            if extra := example.keys() - schema.spec.keys():
                raise HfxError(
                    f"Row {self._row + index:,} has the column {min(extra)!r}, which is not in "
                    "the stream's features. Add it to them, or remove it."
                )
        if not schema.spec:
            schema.require_storable()
        columns = [
            self._column([row.get(name) for row in batch], name, schema) for name in schema.spec
        ]
        table = pa.table(columns, schema=schema.arrow)
        return cast_table(table, schema) if self.schema else table

    def _column(self, values: list[Any], name: str, schema: Schema) -> pa.Array:
        def convert(some: list[Any]) -> pa.Array:
            return array_of(some, schema.spec[name], schema.arrow.field(name).type)

        try:
            return convert(values)
        except MISFITS as error:
            for index, one in enumerate(values):
                try:
                    convert([one])
                except MISFITS as cause:
                    raise HfxError(
                        f"Column {name!r} in row {self._row + index:,} does not fit its type. "
                        f"({cause})"
                    ) from cause
            raise HfxError(f"Column {name!r} from row {self._row:,} on: {error}") from error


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
    attachments, lost = attachments_of(data)
    only = replace(_split(config, name, data, append), details=details, attachments=attachments)
    is_sized = only.schema and not (only.is_stream or only.schema.has_media)
    return Source(
        [only],
        is_unnamed=split is None,
        about={config: about_of([vars(data.info)])},
        stored_bytes=(only.parts[0].weight or None) if is_sized else None,
        warnings=[loss_warning(name, lost)] if lost else [],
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
