"""Build Arrow tables of Python values. A value that would change is an error.

pyarrow and `datasets` alone would take 2.5 for 2 and 7 for true, and drop unknown keys.
"""

import datetime
import math
import reprlib
import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, cached_property, partial
from itertools import chain
from operator import countOf
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat, json_text
from hfx.data.batches import is_bytes_type, is_view_type
from hfx.data.cast import cast_array, cast_table
from hfx.data.infer import (
    REFUSALS,
    Field,
    Media,
    NumberList,
    Row,
    RowTypes,
    as_arrow,
    by_type,
    is_image,
    joined,
)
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
_SHORT_LIST, _LISTS_IN_A_RUN = 16, 32
_SMALL = {int, float, bool, NoneType}
_SCALARS = {*_SMALL, str}
_TYPECODES: dict[type, str] = {int: "q", float: "d"}
_MISFITS = (*REFUSALS, HfxError)

Columns = Mapping[str, Collection[Any]]
Result = TypeVar("Result")


class MisfitError(Exception):
    """A value does not fit the features that were asked for."""


class _Brief(reprlib.Repr):
    """Shows a value as the caller gave it."""

    repr_NumberList = reprlib.Repr.repr_list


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
        return pa.concat_tables(tables or [self.schema.empty_table()])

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


def build_cells(columns: Mapping[str, list[Any]]) -> tuple[dict[str, Any], RowTypes]:
    """The arrays for columns of a frame, with the types that their cells would have in rows."""
    arrays, facts = {}, dict[str, Field]()
    for name, values in columns.items():
        if (column := PythonColumn(name, values)).is_plain:
            with suppress(TypeConflictError, MisfitError):
                arrays[name] = column.built(RowTypes(column.facts).spec[name])
                facts |= column.facts.fields
    # The others go by rows, which bounds their copies and names a row at fault.
    others = {name: values for name, values in columns.items() if name not in arrays}
    builder = TableBuilder()
    builder.scan(others)
    table = builder.table(others)
    arrays |= {name: table[name] for name in others}
    return arrays, RowTypes(Field(fields=facts | builder.types.records.fields))


class PythonColumn:
    """The values of one column on their way to Arrow, which is faster than by rows."""

    def __init__(self, name: str, values: list[Any]) -> None:
        self._name, self._given, self._runs = name, values, _runs_of_numbers(values)
        # Whether they can be built as they are, without a copy.
        self.is_plain = bool(self._runs) or _are_plain(values)

    @cached_property
    def facts(self) -> Field:
        """As those of rows that have only this column."""
        return Field(fields={self._name: Field.of(self._runs or self._values, self._name)})

    @property
    def are_bools(self) -> bool:
        return all(isinstance(each, bool | np.bool_ | None) for each in self._values)

    def built(self, spec: Spec, like_datasets: bool = False) -> pa.Array:
        """Raises MisfitError."""
        builder, target = _Builder(like_datasets), arrow_type_of(spec)
        if self._runs and is_list(spec):
            with suppress(*_MISFITS):  # List by list, the error names the one at fault.
                items = builder.items(self._runs, spec, target, self._name)
                return _as_lists(items, self._values, target)
        return builder.array(self._values, spec, target, self._name)

    @cached_property
    def _values(self) -> list[Any]:
        return self._given if self.is_plain else list(map(_Batch().plain, self._given))


def _runs_of_numbers(values: list[Any]) -> list[NumberList]:
    """The items of lists such as token ids, many lists to a run. Empty for other values."""
    if not set(map(type, values)) <= {list, NoneType}:
        return []
    runs = []
    for start in range(0, len(values), _LISTS_IN_A_RUN):
        if items := joined(filter(None, values[start : start + _LISTS_IN_A_RUN])):
            if (run := _number_list(items)) is None:
                return []
            runs.append(run)
    return runs


def _number_list(items: Collection[Any]) -> NumberList | None:
    """None unless all are ints of 64 bits, or all floats. Arrow would take a bool for either."""
    own = type(next(iter(items), None))
    if own not in _TYPECODES or countOf(map(type, items), own) < len(items):
        return None
    try:  # Nearly twice as fast as the array's own conversion.
        return NumberList(_TYPECODES[own], struct.pack(f"{len(items)}{_TYPECODES[own]}", *items))
    except struct.error:
        return None


def _are_plain(values: Sequence[Any], levels: int = 4) -> bool:
    """Whether `_Batch.plain` would only copy them. It is far slower, going one by one."""
    groups = by_type(values)
    if groups.keys() <= _SCALARS:
        return True
    if not (levels and groups.keys() <= {*_SCALARS, list, dict, np.ndarray}):
        return False
    forms = {(each.ndim, each.dtype) for each in groups.get(np.ndarray, ())}
    if not all(ndim == 1 and dtype.kind in "biuf" and dtype.isnative for ndim, dtype in forms):
        return False
    lists, objects = groups.get(list, ()), groups.get(dict, ())
    if sum(map(len, lists)) > _SHORT_LIST * len(lists):  # Long ones gain by becoming NumberLists.
        return False
    members = joined(map(dict.values, objects))
    return _are_plain(joined(lists), levels - 1) and _are_plain(members, levels - 1)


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
        elif isinstance(given, (str, bytes)):
            self.size += len(given)
        elif isinstance(given, (list, tuple, set)):
            return self._plain_list(given)
        elif isinstance(given, (dict, Mapping)):  # The first is the quicker test.
            return {name: self.plain(child) for name, child in given.items()}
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

    def _plain_list(self, items: Collection[Any]) -> Any:
        numbers = _number_list(items)
        if numbers is None and not set(map(type, items)) <= _SMALL:
            return list(map(self.plain, items))
        self.size += 8 * len(items)
        return numbers or list(items)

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
            if len(values) == 1:
                culprit = f"the value {_Brief().repr(values[0])} of {path!r}"
                raise MisfitError(f"{culprit} does not fit {describe(spec)}") from error
            middle = len(values) // 2
            for half in filter(None, (values[:middle], values[middle:])):
                self.array(half, spec, target, path)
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
        given = given.tolist() if isinstance(given, NumberList) else given
        return _Batch().plain(compat.encoded_by_stock(given, spec))

    def _structs(self, values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
        if not all(issubclass(own, dict | None) for own in set(map(type, values))):
            raise TypeError
        for name in dict.fromkeys(chain.from_iterable(filter(None, values))):
            if name not in spec:
                raise MisfitError(f"the key {join(path, str(name))!r} is not in the features")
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
        present = [given for given in values if given is not None]
        return _as_lists(self.items(present, spec, target, path), values, target)

    def items(self, lists: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
        """Those of lists of this type. Arrays of one dtype do not pass through Python."""
        spec, target, path = spec["feature"], target.value_type, f"{path}[]"
        types = set(map(type, lists))
        if not types <= {list, NumberList, np.ndarray}:
            raise TypeError
        is_value = kind(spec) == "Value"
        if is_value and types == {np.ndarray} and len({each.dtype for each in lists}) == 1:
            return conform(pa.array(np.concatenate(lists)), target)
        if is_value and NumberList in types and _is_number(target):
            filled = list(filter(len, lists))
            runs = NumberList.joined(filled) if set(map(type, filled)) == {NumberList} else []
            if len(runs) == 1:
                with suppress(HfxError):  # One by one, the error names the value.
                    return cast_array(pa.array(runs[0]), spec, target, path)
        return self.array(joined(lists), spec, target, path)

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
    if own in (bool, str, int, float, Number) and (own is bool) != pa.types.is_boolean(target):
        raise TypeError
    if own is str and _is_number(target) and kind(spec) != "ClassLabel":
        raise TypeError
    if own in (int, float, Number) and (is_bytes_type(target) or is_view_type(target)):
        raise TypeError


def _is_number(target: pa.DataType) -> bool:
    return bool(pa.types.is_integer(target) or pa.types.is_floating(target))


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


def _as_lists(items: pa.Array, lists: list[Any], target: pa.DataType) -> pa.Array:
    """With the lengths and nulls of `lists`."""
    offsets = np.cumsum([0] + [0 if given is None else len(given) for given in lists])
    return conform(pa.LargeListArray.from_arrays(offsets, items, mask=_nulls(lists)), target)


def _nulls(values: list[Any]) -> pa.Array:
    return pa.array([given is None for given in values], pa.bool_())
