"""Build Arrow tables of Python values. A value that would change is an error.

pyarrow and `datasets` alone would take 2.5 for 2 and 7 for true, and drop unknown keys.
"""

import datetime
import math
import reprlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat, json_text
from hfx.data.batches import is_bytes_type, is_view_type
from hfx.data.cast import cast_array, cast_table
from hfx.data.infer import REFUSALS, Media, Row, RowTypes, as_arrow, is_image, joined
from hfx.data.json_text import Number
from hfx.data.reshape import conform
from hfx.data.schema import Schema, arrow_type_of, spec_of
from hfx.data.spec import (
    JSON_TEXT,
    MEDIA,
    Spec,
    TypeConflictError,
    describe,
    is_array,
    is_list,
    is_plain_json,
    is_struct,
    join,
    kind,
)

_BATCH_ROWS, _BATCH_BYTES = 1000, 16 << 20
_FEW_KEYS = 64
_SMALL = {int, float, bool, NoneType}
_MISFITS = (*REFUSALS, HfxError)

Columns = Mapping[str, Collection[Any]]
Result = TypeVar("Result")


class MisfitError(Exception):
    """A value does not fit the features that were asked for."""


class TableBuilder:
    """Turns rows of any Python values into tables, with given `features` or inferred `types`.

    Inferred types widen from batch to batch, and those of other builders `merge` with them.
    `cast_table` gives an earlier table the wider features.
    """

    def __init__(self, features: Schema | None = None, types: RowTypes | None = None) -> None:
        self.features, self.types = features, types or RowTypes(is_stream=True)
        # How many rows it has built, by which errors name a row.
        self.rows = 0
        self._is_scanned = False

    @property
    def schema(self) -> Schema:
        """The features of the last table."""
        return self.features or self.types.schema

    def scan(self, data: Iterable[Mapping[str, Any]] | Columns) -> None:
        """Learn the types of all rows before any is built, where they can be read twice."""
        for batch in _batches(_as_rows(data), _BATCH_BYTES):
            self.types = self._naming_row(replace(self.types, is_stream=False).after, batch)
            self.rows += len(batch)
        self.types = replace(self.types, is_stream=True)
        self.rows, self._is_scanned = 0, True

    def table(self, data: Iterable[Mapping[str, Any]] | Columns) -> pa.Table:
        """One table of some rows, or of a dict of columns."""
        built = [(table, self.schema) for table in self.tables(_as_rows(data))]
        tables = [cast_table(table, self.schema, own) for table, own in built]
        if not self.schema.spec:  # Joining those would lose their rows.
            return without_columns(sum(map(len, tables)))
        return pa.concat_tables(tables or [self.schema.arrow.empty_table()])

    def tables(
        self, rows: Iterable[Mapping[str, Any]], batch_bytes: int = _BATCH_BYTES
    ) -> Iterator[pa.Table]:
        """Each is built when it is asked for, with the `schema` that the builder has then."""
        for batch in _batches(rows, batch_bytes):
            if not (self.features or self._is_scanned):
                self.types = self._naming_row(self.types.after, batch)
            table = self._naming_row(self._table, batch)
            self.rows += len(batch)
            del batch
            yield table

    def _table(self, rows: list[Row]) -> pa.Table:
        if self.features:
            return _Builder(like_datasets=True).table(rows, self.features.spec, self.features)
        return build_table(rows, self.types.spec, self.types.schema)

    def _naming_row(self, step: Callable[[list[Row]], Result], rows: list[Row]) -> Result:
        """If the step fails, the shortest run of rows that fails too ends with the culprit."""

        def fault(last: int) -> Exception | None:
            try:
                step(rows[: last + 1])
            except (TypeConflictError, MisfitError) as error:
                return error
            return None

        try:
            return step(rows)
        except (TypeConflictError, MisfitError):
            row = bisect_left(range(len(rows)), True, key=lambda last: bool(fault(last)))
        cure = "Change the value, or give features that hold it."
        raise HfxError(f"In row {self.rows + row:,}, {fault(row)}. {cure}")


def build_table(rows: list[Row], spec: Spec, schema: Schema) -> pa.Table:
    """Of parsed JSON or other plain values. `spec` is the schema's, with its JSON text marked."""
    return _Builder().table(rows, spec, schema)


def plain_values(values: list[Any]) -> list[Any]:
    """The same, made of dicts, lists, flat arrays and scalars."""
    return values if set(map(type, values)) <= {*_SMALL, str} else list(map(_Batch().plain, values))


def build_column(values: list[Any], name: str, spec: Spec, like_datasets: bool) -> pa.Array:
    """Of plain values. Raises MisfitError."""
    return _Builder(like_datasets).array(values, spec, arrow_type_of(spec), name)


def without_columns(rows: int) -> pa.Table:
    return pa.table({"rows": pa.nulls(rows)}).select([])


def _as_rows(data: Iterable[Mapping[str, Any]] | Columns) -> Iterable[Mapping[str, Any]]:
    if not isinstance(data, Mapping):
        return data
    if len(set(map(len, data.values()))) > 1:
        lengths = ", ".join(f"{name!r} has {len(cells):,}" for name, cells in data.items())
        raise HfxError(f"The columns differ in their number of values: {lengths}.")
    return (dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True))


def _batches(rows: Iterable[Mapping[str, Any]], budget: int) -> Iterator[list[Row]]:
    batch = _Batch()
    for row in rows:
        try:
            batch.rows.append(batch.plain(row))
        except RecursionError:
            raise HfxError("A row contains itself, or is nested too deeply.") from None
        if len(batch.rows) == _BATCH_ROWS or batch.size >= budget:
            yield batch.take()
    if batch.rows:
        yield batch.take()


class _Batch:
    """Copies of rows, since a generator may fill the same dict or array again."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.size = 0

    def take(self) -> list[Row]:
        rows, self.rows, self.size = self.rows, [], 0
        return rows

    def plain(self, given: Any) -> Any:
        """The value made of dicts, lists, flat arrays and scalars. Its bytes count to `size`."""
        own = type(given)
        if own in _SMALL:
            self.size += 8
        elif isinstance(given, str | bytes):
            self.size += len(given)
        elif isinstance(given, Mapping):
            return {name: self.plain(child) for name, child in given.items()}
        elif isinstance(given, list | tuple | set):
            if not set(map(type, given)) <= _SMALL:
                return [self.plain(item) for item in given]
            self.size += 8 * len(given)
            return list(given)
        elif isinstance(given, np.ndarray):
            return self._plain_array(given)
        elif isinstance(given, Media):
            self.size += len(given.content)
        elif is_image(given):
            self.size += given.width * given.height * len(given.getbands())
            # `datasets` would save a decoded JPEG as JPEG again, which changes its pixels.
            if given.format not in (None, "PNG") and not getattr(given, "filename", ""):
                return given.copy()
        elif own.__name__ in ("NAType", "NaTType"):  # The marks of pandas for a missing value.
            return None
        elif not isinstance(given, np.generic | Decimal | datetime.date | datetime.timedelta):
            self.size += 1 << 16  # A tensor, a frame, or a decoder of sound or video.
            if type(converted := compat.python_objects(given)) is not own:
                return self.plain(converted)
        return given

    def _plain_array(self, array: Any) -> Any:
        if not array.ndim:
            return self.plain(array[()])
        if type(array) is not np.ndarray:  # Such as a matrix, or an array with a mask.
            return self.plain(array.tolist())
        if array.ndim > 1 or array.dtype.kind not in "biuf":
            return [self.plain(item) for item in array]
        self.size += array.nbytes
        return array.astype(array.dtype.newbyteorder("="))


@dataclass(frozen=True)
class _Builder:
    """Builds a column at a time, from its leaves up."""

    # Whether to read values as a `Dataset` with these features would: true as 1, 7 as "7", pixels
    # as an image, and a string in Json as JSON text if it is that. JSON says which it means.
    like_datasets: bool = False

    def table(self, rows: list[Row], spec: Spec, schema: Schema) -> pa.Table:
        if not spec:
            return without_columns(len(rows))
        structs = self._structs(rows, spec, pa.struct(schema.arrow), "")
        return pa.Table.from_arrays(structs.flatten(), schema=schema.arrow)

    def array(self, values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
        try:
            return self._convert(values, spec, target, path)
        except _MISFITS as error:
            for given in values:
                try:
                    self._convert([given], spec, target, path)
                except _MISFITS as cause:
                    raise MisfitError(
                        f"the value {reprlib.repr(given)} of {path!r} does not fit {describe(spec)}"
                    ) from cause
            raise MisfitError(f"the values of {path!r} do not fit one array ({error})") from error

    def _convert(self, values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
        if kind(spec) == "Json":
            texts = [None if given is None else self._json(given, spec) for given in values]
            return conform(pa.array(texts, pa.string()), target)
        if is_struct(spec):
            return self._structs(values, spec, target, path)
        if is_list(spec):
            return self._lists(values, spec, target, path)
        if is_array(spec):
            lists = self._lists(values, spec_of(target.storage_type), target.storage_type, path)
            return cast_array(lists, spec, target, path)
        if pa.types.is_struct(target):  # Media, or a translation.
            stored = [self._stored_form(given, spec, target) for given in values]
            return self._structs(stored, spec_of(target), target, path)
        return self._scalars(values, spec, target, path)

    def _json(self, given: Any, spec: Spec) -> str:
        if spec == JSON_TEXT:
            return json_text.as_written(given)
        if self.like_datasets and isinstance(given, str) and json_text.is_json(given):
            return given
        return json_text.for_json_feature(given)

    def _stored_form(self, given: Any, spec: Spec, target: pa.DataType) -> Any:
        if isinstance(given, Media):
            return {"bytes": given.content, "path": given.path}
        if isinstance(given, str) and kind(spec) in MEDIA:
            return {"path": given}
        if given is None or (isinstance(given, dict) and given.keys() <= set(target.names)):
            return given
        if not (self.like_datasets or is_image(given)):
            raise TypeError
        return _Batch().plain(compat.encoded_by_stock(given, spec))

    def _structs(self, values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
        for given in values:
            if not isinstance(given, dict | None):
                raise TypeError
            if given and not given.keys() <= spec.keys():
                extra = next(name for name in given if name not in spec)
                raise MisfitError(f"the key {join(path, str(extra))!r} is not in the features")
        if len(spec) > _FEW_KEYS and is_plain_json(spec):
            children = list(self._sparse_fields(values, spec, target, path))
        else:
            children = []
            for name, member in zip(spec, target, strict=True):
                column = [given.get(name) if given else None for given in values]
                children.append(self.array(column, spec[name], member.type, join(path, name)))
        return pa.StructArray.from_arrays(children, fields=list(target), mask=_nulls(values))

    def _sparse_fields(
        self, values: list[Any], spec: Spec, target: pa.DataType, path: str
    ) -> Iterator[pa.Array]:
        """Python goes over the keys that are there, and Arrow fills in those that are not."""
        rows, absent = defaultdict(list), cache(partial(pa.nulls, len(values)))
        for row, given in enumerate(values):
            for name in given or ():
                rows[name].append(row)
        for name, member in zip(spec, target, strict=True):
            if not (own := rows[name]):
                yield absent(member.type)
                continue
            present = [values[row][name] for row in own]
            array = self.array(present, spec[name], member.type, join(path, name))
            yield array if len(own) == len(values) else _spread(array, own, len(values))

    def _lists(self, values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
        present, item = [given for given in values if given is not None], spec["feature"]
        if not set(map(type, present)) <= {list, np.ndarray}:
            raise TypeError
        dtypes = {getattr(given, "dtype", None) for given in present}
        if len(dtypes) == 1 and dtypes.pop() is not None and kind(item) == "Value":
            items = conform(pa.array(np.concatenate(present)), target.value_type)
        else:
            items = self.array(joined(present), item, target.value_type, f"{path}[]")
        offsets = np.cumsum([0, *(0 if given is None else len(given) for given in values)])
        return conform(pa.LargeListArray.from_arrays(offsets, items, mask=_nulls(values)), target)

    def _scalars(self, values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
        """The values of each Python type become Arrow as they are, and are then cast."""
        types = set(map(type, values)) - {NoneType}
        if not types:
            return pa.nulls(len(values), target)
        if len(types) > 1:
            places = defaultdict(list)
            for place, given in enumerate(values):
                places[type(given)].append(place)
            runs = [[values[place] for place in some] for some in places.values()]
            grouped = pa.concat_arrays([self._scalars(run, spec, target, path) for run in runs])
            return _spread(grouped, joined(places.values()), len(values))
        (own,) = types
        if not self.like_datasets:
            _require_same_kind(own, spec, target)
        if own is Number:
            exact = [None if given is None else _as_written(given, target) for given in values]
            return self._scalars(exact, spec, target, path)
        if own is int and pa.types.is_temporal(target):
            return pa.array(values, target)
        if isinstance(array := as_arrow(values, own), pa.ChunkedArray):  # More than 2 GB.
            array = pa.array(values, target)
        return cast_array(array, spec, target, path)


def _require_same_kind(own: type, spec: Spec, target: pa.DataType) -> None:
    """Arrow would cast between bools, numbers and text. Text may still spell a date or a label."""
    is_number = pa.types.is_integer(target) or pa.types.is_floating(target)
    if own in (bool, str, int, float, Number) and (own is bool) != pa.types.is_boolean(target):
        raise TypeError
    if own is str and is_number and kind(spec) != "ClassLabel":
        raise TypeError
    if own in (int, float, Number) and (is_bytes_type(target) or is_view_type(target)):
        raise TypeError


def _as_written(number: Number, target: pa.DataType) -> float | int | Decimal:
    """Only for a float may a JSON number be rounded."""
    if math.isinf(number):
        raise OverflowError
    if pa.types.is_floating(target):
        return float(number)
    exact = Decimal(number.text)
    return int(exact) if exact == exact.to_integral_value() else exact


def _spread(array: pa.Array, places: Sequence[int], length: int) -> pa.Array:
    """Each value at its place, and nulls at the others."""
    sources = np.full(length, -1)
    sources[places] = np.arange(len(places))
    return array.take(pa.array(sources, mask=sources < 0))


def _nulls(values: list[Any]) -> pa.Array:
    return pa.array([given is None for given in values], pa.bool_())
