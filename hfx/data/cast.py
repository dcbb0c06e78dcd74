"""Give rows other features, exactly or not at all."""

import json

import pyarrow as pa
import pyarrow.compute as pc

from hfx.common.errors import HfxError
from hfx.data.reshape import (
    CAST_ERRORS,
    TEXT_TYPES,
    conform,
    conform_table,
    in_plain_type,
    is_list_type,
    items_of,
    json_texts,
    list_lengths,
    null_mask,
    relist,
    storage_of,
)
from hfx.data.schema import Schema
from hfx.data.spec import Spec, describe, has_rules, is_array, is_list, is_struct, join, kind, walk


def cast_table(table: pa.Table, schema: Schema, own: Schema | None = None) -> pa.Table:
    """Absent columns and fields become nulls. What has no place or would change is an HfxError.

    Values that have a feature in `own` already are not checked against it again. A string that
    becomes Json stays that string.
    """
    if not table.schema.equals(schema.arrow):
        for name in table.column_names:
            if name not in schema.spec:
                raise HfxError(f"The column {name!r} is not in the features. Add it to them.")
    for name in schema.ruled_columns:
        if (place := table.schema.get_field_index(name)) < 0:
            continue
        column, spec = table.column(place), schema.spec[name]
        is_own = own and own.spec.get(name) == spec and column.type == own.arrow.field(name).type
        if len(column) and not is_own:
            target = schema.arrow.field(name).type
            chunks = [cast_array(each, spec, target, name) for each in column.chunks]
            table = table.set_column(place, name, pa.chunked_array(chunks, target))
    return conform_table(table, schema.arrow)


def with_json_parsed(table: pa.Table, given: Schema) -> pa.Table:
    """Where the user gives text the feature Json, it is JSON text."""
    for name in given.ruled_columns:
        place, spec = table.schema.get_field_index(name), given.spec[name]
        if place >= 0 and any(kind(node) == "Json" for _, node in walk(spec)):
            target = given.arrow.field(name).type
            chunks = [cast_array(each, spec, target, name, True) for each in table[place].chunks]
            table = table.set_column(place, name, pa.chunked_array(chunks, target))
    return table


def cast_array(
    array: pa.Array, spec: Spec, target: pa.DataType, path: str, parse_json: bool = False
) -> pa.Array:
    try:
        return conform(_encoded(array, spec, path, parse_json), target)
    except (*CAST_ERRORS, ValueError, TypeError) as error:
        raise _misfit(path, spec, error) from error


def _encoded(array: pa.Array, spec: Spec, path: str, parse_json: bool) -> pa.Array:
    """The values in the form in which their features store them, if they obey those."""
    if not has_rules(spec) or array.null_count == len(array):
        return array
    array = in_plain_type(array)
    if kind(spec) == "Json":
        return _json(array, parse_json)
    array = storage_of(array)
    if kind(spec) == "ClassLabel":
        return _labels(array, spec, path)
    if is_array(spec):
        _require_shape(array, spec, path)
    elif is_list(spec) and is_list_type(array.type):
        items = _encoded(items_of(array), spec["feature"], f"{path}[]", parse_json)
        return relist(array, items, pa.large_list(items.type))
    elif is_struct(spec) and pa.types.is_struct(array.type):
        names = array.type.names
        children = [
            _encoded(child, spec.get(name, {}), join(path, name), parse_json)
            for name, child in zip(names, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, names, mask=null_mask(array))
    return array


def _json(array: pa.Array, parse_json: bool) -> pa.Array:
    if isinstance(array.type, pa.JsonType):
        return array
    if not (parse_json and array.type in TEXT_TYPES):
        return pa.array(json_texts(array), pa.string())
    for text in array.drop_null().to_pylist():
        json.loads(text)
    return array


def _labels(array: pa.Array, spec: Spec, path: str) -> pa.Array:
    names = spec["names"]
    if array.type in TEXT_TYPES:
        labels = pc.index_in(array.cast(pa.large_string()), pa.array(names, pa.large_string()))
        is_wrong = pc.and_(labels.is_null(), array.is_valid())
    else:
        labels = conform(array, pa.int64())  # -1 stands for no label.
        is_wrong = pc.or_(pc.less(labels, -1), pc.greater_equal(labels, len(names)))
    if is_wrong.true_count:
        raise _misfit(path, spec, f"{array.filter(is_wrong)[0].as_py()!r:.60} is not a label")
    return labels


def _require_shape(array: pa.Array, spec: Spec, path: str) -> None:
    array = array.drop_null()
    for size in spec["shape"]:
        if not len(array):
            return
        is_lists = is_list_type(array.type) and not array.null_count
        if not is_lists or (size is not None and (list_lengths(array) != size).any()):
            raise _misfit(path, spec, "it has another shape")
        array = items_of(array)


def _misfit(path: str, spec: Spec, reason: object) -> HfxError:
    return HfxError(
        f"A value in column {path!r} does not fit the type {describe(spec)}: {reason}. Change "
        "the value, or give features that hold it."
    )
