"""Give Arrow data another type without changing its values."""

from functools import reduce
from itertools import islice

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from hfx.common.errors import HfxError
from hfx.data.json_text import for_json_feature

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (*TEXT_TYPES, pa.binary(), pa.large_binary(), pa.binary_view())
Integers = npt.NDArray[np.int64]
CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)
# Media that is given by one of its two fields alone.
_BARE_MEDIA = dict.fromkeys([pa.string(), pa.large_string()], "path")
_BARE_MEDIA |= dict.fromkeys([pa.binary(), pa.large_binary()], "bytes")


def is_list_type(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def storage_of(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def decoded(array: pa.DictionaryArray) -> pa.Array:
    """The categories of Polars are views, which have no `take`."""
    values = array.dictionary
    is_view = values.type == pa.string_view()
    return (values.cast(pa.string()) if is_view else values).take(array.indices)


def in_plain_type(array: pa.Array) -> pa.Array:
    """The same values in a type that `datasets` has, where Arrow has a special one for them."""
    if pa.types.is_dictionary(array.type):
        return in_plain_type(decoded(array))
    if pa.types.is_map(array.type):
        return array.cast(plain_type(array.type))
    if isinstance(array.type, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    return _nested(array) if isinstance(array.type, pa.FixedShapeTensorType) else array


def plain_type(arrow_type: pa.DataType) -> pa.DataType:
    """A map is a list of keys and values, and a tensor nested lists of fixed lengths."""
    if pa.types.is_dictionary(arrow_type):
        return plain_type(arrow_type.value_type)
    if pa.types.is_map(arrow_type):
        return pa.list_(pa.struct([arrow_type.key_field, arrow_type.item_field]))
    if isinstance(arrow_type, pa.Bool8Type):
        return pa.bool_()
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        shape = [arrow_type.shape[axis] for axis in _axes(arrow_type)] or [1]
        return reduce(pa.list_, reversed(shape), arrow_type.value_type)
    return arrow_type


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def list_lengths(array: pa.Array | pa.ChunkedArray) -> Integers:
    """The length of each list, which is zero for a null."""
    return np.asarray(pc.list_value_length(array).fill_null(0), dtype=np.int64)


def items_of(lists: pa.Array) -> pa.Array:
    """The items of all lists but null ones. `flatten` cannot make an empty extension array."""
    return lists.flatten() if list_lengths(lists).any() else lists.values.slice(0, 0)


def conform_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Match columns and fields by name, and fill the absent ones with nulls."""
    if table.schema.equals(schema):
        return table
    present = set(table.column_names)
    columns = []
    for member in schema:
        chunks = table[member.name].chunks if member.name in present else [pa.nulls(len(table))]
        try:
            converted = [conform(chunk, member.type) for chunk in chunks]
        except CAST_ERRORS as error:
            raise HfxError(
                f"A value in column {member.name!r} does not fit the type {member.type}: {error}. "
                "Change the value, or give features that hold it."
            ) from error
        columns.append(pa.chunked_array(converted, member.type))
    return pa.Table.from_arrays(columns, schema=schema)


def conform(array: pa.Array, target: pa.DataType) -> pa.Array:
    if array.type == target:
        return array
    if (plain := in_plain_type(array)) is not array:
        return conform(plain, target)
    if isinstance(target, pa.JsonType) and pa.types.is_nested(array.type):
        array = pa.array(json_texts(array), pa.string())
    if isinstance(array, pa.ExtensionArray):
        return conform(array.storage, target)
    if isinstance(target, pa.BaseExtensionType):
        return target.wrap_array(conform(array, target.storage_type))
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if pa.types.is_struct(target):
        return _conform_struct(array, target)
    if is_list_type(array.type) and is_list_type(target):
        return relist(array, items_of(array), target)
    if pa.types.is_nested(array.type) or pa.types.is_nested(target):
        raise pa.ArrowInvalid(f"it is of the type {array.type}")
    return cast_exactly(array, target)


def relist(lists: pa.Array, items: pa.Array, target: pa.DataType) -> pa.Array:
    """Lists with the lengths and nulls of `lists` and the values of `items`."""
    lengths, mask = list_lengths(lists), null_mask(lists)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    if not pa.types.is_fixed_size_list(target):
        large = pa.types.is_large_list(target)
        return (pa.LargeListArray if large else pa.ListArray).from_arrays(
            pa.array(offsets, pa.int64() if large else pa.int32()),
            conform(items, target.value_type),
            type=target,
            mask=mask,
        )
    width, absent = target.list_size, np.asarray(lists.is_null())
    if np.any(lengths[~absent] != width):
        raise pa.ArrowInvalid(f"a list does not have {width} items")
    if mask is not None:  # A null list of fixed length still takes up its slots.
        slots = (offsets[:-1, None] + np.arange(width)).ravel()
        try:
            items = items.take(pa.array(slots, mask=np.repeat(absent, width)))
        except pa.ArrowNotImplementedError:  # String and binary views have no `take`.
            blank = pa.nulls(width, items.type)
            rows = zip(offsets, absent, strict=False)
            items = pa.concat_arrays([blank if no else items.slice(at, width) for at, no in rows])
    validity = None if mask is None else lists.is_valid().buffers()[1]
    children = [conform(items, target.value_type)]
    return pa.Array.from_buffers(target, len(lists), [validity], children=children)


def json_texts(array: pa.Array) -> list[str | None]:
    """Each value as compact JSON. What is of the type Json inside it is that already."""
    array = in_plain_type(array)
    if isinstance(array.type, pa.JsonType):
        return list(array.storage.to_pylist())
    if pa.types.is_struct(array.type):
        members = [
            [f"{for_json_feature(name)}:{text or 'null'}" for text in json_texts(child)]
            for name, child in zip(array.type.names, array.flatten(), strict=True)
        ]
        texts = ["{" + ",".join(each[row] for each in members) + "}" for row in range(len(array))]
    elif is_list_type(array.type):
        items = (text or "null" for text in json_texts(items_of(array)))
        texts = ["[" + ",".join(islice(items, length)) + "]" for length in list_lengths(array)]
    else:
        texts = list(map(for_json_feature, array.to_pylist()))
    valid = array.is_valid().to_pylist()
    return [text if is_valid else None for text, is_valid in zip(texts, valid, strict=True)]


def _axes(tensor: pa.FixedShapeTensorType) -> list[int]:
    """The axes of its memory, in the order in which its user sees them."""
    return list(tensor.permutation or range(len(tensor.shape)))


def _nested(tensors: pa.Array) -> pa.Array:
    flat, shape, axes = tensors.storage, tensors.type.shape, _axes(tensors.type)
    size = flat.type.list_size
    items = flat.values.slice(flat.offset * size, len(flat) * size)
    if axes != sorted(axes):
        order = np.arange(size).reshape(shape).transpose(axes).ravel()
        items = items.take((np.arange(len(flat))[:, None] * size + order).ravel())
    lengths = [shape[axis] for axis in axes] or [1]
    for length in reversed(lengths[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, length)
    return pa.FixedSizeListArray.from_arrays(items, lengths[0], mask=null_mask(flat))


def _conform_struct(array: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_struct(array.type):
        given = dict(zip(array.type.names, array.flatten(), strict=True))
    elif target.names == ["bytes", "path"] and array.type in _BARE_MEDIA:
        given = {_BARE_MEDIA[array.type]: array}
    else:
        raise pa.ArrowInvalid(f"{array.type} is not a struct")
    if extra := given.keys() - set(target.names):
        raise pa.ArrowInvalid(f"there is no place for the field {min(extra)!r}")
    if not target.num_fields:
        return array
    absent = pa.nulls(len(array))
    children = [conform(given.get(member.name, absent), member.type) for member in target]
    return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(array))


def cast_exactly(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Raises ArrowInvalid for a value that would change. Only a narrower float may round.

    Arrow's safe cast alone makes 7 true, 1e300 infinite, and a timestamp its date.
    """
    source, types = array.type, pa.types
    if types.is_float16(source):  # Few kernels take it.
        return cast_exactly(array.cast(pa.float32()), target)
    if types.is_floating(target):
        if source in TEXT_TYPES:
            return _as_float(array.cast(pa.float64()), target)
        if types.is_floating(source) or types.is_integer(source):
            return _as_float(array, target)
    if types.is_integer(source) and types.is_decimal(target):
        array = array.cast(pa.decimal128(20))  # Or the type would have to fit, not the values.
    result = array.cast(target)
    if not _is_checked_by_arrow(source, target):
        _require(array, pc.equal(result.cast(array.type), array))
    return result


def _is_checked_by_arrow(source: pa.DataType, target: pa.DataType) -> bool:
    types = pa.types
    if source in _BYTES:  # Text is parsed. As an integer, "007" would lose its zeros.
        return not types.is_integer(target)
    return bool(
        target in TEXT_TYPES
        or all(types.is_integer(each) or types.is_decimal(each) for each in (source, target))
    )


def _as_float(array: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_floating(array.type):
        result = array.cast(target)
        if target.bit_width < array.type.bit_width:
            _require(array, pc.equal(pc.is_inf(result.cast(array.type)), pc.is_inf(array)))
        return result
    result = array.cast(pa.float64(), safe=False).cast(target)
    low, high = pc.min_max(array).as_py().values()
    if max(-(low or 0), high or 0) > 2 ** (np.finfo(f"float{target.bit_width}").nmant + 1):
        floats = result.cast(pa.float64())
        # What a float beyond the integers' range is cast back to depends on the processor.
        end = 2.0 ** (array.type.bit_width - pa.types.is_signed_integer(array.type))
        is_inside = pc.and_(pc.is_finite(floats), pc.less(floats, end))
        _require(array, pc.and_(is_inside, pc.equal(floats.cast(array.type, safe=False), array)))
    return result


def _require(array: pa.Array, is_same: pa.Array) -> None:
    if is_same.false_count:
        raise pa.ArrowInvalid(f"{array[pc.index(is_same, False).as_py()]!s:.60} would change")
