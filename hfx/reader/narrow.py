"""Undo the widening by which a split came to share the features of the others."""

import json

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data.arrow.reshape import (
    CAST_ERRORS,
    conform,
    is_list_type,
    items_of,
    null_mask,
    relist,
    storage_of,
)


def narrowed_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for column, member in zip(table.columns, schema, strict=True):
        try:
            chunks = [_narrowed(chunk, member.type) for chunk in column.chunks]
        except (*CAST_ERRORS, ValueError) as error:
            raise HfxError(
                f"Column {member.name!r} does not fit the type {member.type} that the manifest "
                f"gives it. Restore the manifest from a copy. ({error})"
            ) from error
        columns.append(pa.chunked_array(chunks, member.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _narrowed(array: pa.Array, target: pa.DataType) -> pa.Array:
    if array.type == target or array.null_count == len(array):
        return conform(array, target)
    if isinstance(array.type, pa.JsonType) and pa.types.is_nested(target):
        return pa.array([text and json.loads(text) for text in array.to_pylist()], target)
    if is_list_type(array.type) and is_list_type(target):
        return relist(array, _narrowed(items_of(array), target.value_type), target)
    if pa.types.is_struct(array.type) and pa.types.is_struct(target):
        given = dict(zip(array.type.names, array.flatten(), strict=True))
        absent = pa.nulls(len(array))
        children = [_narrowed(given.pop(each.name, absent), each.type) for each in target]
        if any(child.null_count < len(child) for child in given.values()):
            raise pa.ArrowInvalid("it has values in other fields")
        return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(array))
    return conform(storage_of(array), target)
