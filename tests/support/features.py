"""Random features of every kind, and rows for them."""

import json
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets import (
    Array2D,
    ClassLabel,
    Dataset,
    DatasetInfo,
    Features,
    Image,
    LargeList,
    Sequence,
    Translation,
    Value,
)
from hypothesis import strategies as st

from hfx.data.spec import join
from hfx.data.widening import json_fields_in
from tests.support.checks import manifest

HAS_JSON = hasattr(datasets, "Json")

HAS_LIST = hasattr(datasets, "List")


def list_of(feature, length=-1):
    if HAS_LIST:
        return datasets.List(feature, length)
    return [feature] if isinstance(feature, dict) else Sequence(feature, length)


def has_dtype(dtype):
    try:
        return Features.from_arrow_schema(pa.schema({"x": Value(dtype).pa_type})) is not None
    except ValueError:
        return False


def dataset_of(features, rows):
    """Built as Arrow, so that `datasets` does not check or change the values."""
    features = Features(features)

    def plain(arrow_type):
        if isinstance(arrow_type, pa.BaseExtensionType):
            return plain(arrow_type.storage_type)
        if pa.types.is_struct(arrow_type):
            return pa.struct({each.name: plain(each.type) for each in arrow_type})
        if pa.types.is_fixed_size_list(arrow_type):
            return pa.list_(plain(arrow_type.value_type), arrow_type.list_size)
        if pa.types.is_nested(arrow_type):
            large = pa.types.is_large_list(arrow_type)
            return (pa.large_list if large else pa.list_)(plain(arrow_type.value_type))
        if pa.types.is_decimal128(arrow_type) and arrow_type.scale > arrow_type.precision:
            return pa.decimal128(arrow_type.scale, arrow_type.scale)
        return pa.int64() if arrow_type == pa.date64() else arrow_type

    def typed(array, target):
        if isinstance(target, pa.BaseExtensionType):
            return target.wrap_array(typed(array, target.storage_type))
        if array.type == target or not pa.types.is_nested(target):
            return array.view(target)
        inner = (
            [array.field(n) for n in range(target.num_fields)]
            if pa.types.is_struct(target)
            else [array.values]
        )
        children = [typed(child, target.field(n).type) for n, child in enumerate(inner)]
        return pa.Array.from_buffers(
            target, len(array), array.buffers()[: target.num_buffers], children=children
        )

    columns = [
        typed(pa.array([row[each.name] for row in rows], plain(each.type)), each.type)
        for each in features.arrow_schema
    ]
    table = pa.Table.from_arrays(columns, schema=features.arrow_schema)
    return Dataset(table, info=DatasetInfo(features=features), fingerprint="fixed")


def _integers(dtype):
    return st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)


_TEXT, _MOMENTS = st.text(max_size=20), st.integers(-(2**40), 2**40)
_DECIMALS = st.integers(-999, 999).map(Decimal)
_VALUES = {
    **{
        f"{sign}int{bits}": _integers(f"{sign}int{bits}")
        for sign in ("", "u")
        for bits in (8, 32, 64)
    },
    "null": st.none(),
    "bool": st.booleans(),
    "float16": st.floats(width=16).map(np.float16),
    "float32": st.floats(width=32),
    "float64": st.floats(),
    "string": _TEXT,
    "large_string": _TEXT,
    "string_view": _TEXT,
    "binary": st.binary(max_size=20),
    "large_binary": st.binary(max_size=20),
    "binary_view": st.binary(max_size=20),
    "fixed_size_binary[2]": st.binary(min_size=2, max_size=2),
    "date32": _integers("int16"),
    "date64": _MOMENTS,
    "time32[s]": st.integers(0, 86_399),
    "time64[ns]": st.integers(0, 10**13),
    "timestamp[s]": _MOMENTS,
    "timestamp[s, tz=Asia/Tokyo]": _MOMENTS,
    "timestamp[ns]": _MOMENTS,
    "duration[s]": _MOMENTS,
    "decimal128(5, 2)": _DECIMALS.map(lambda number: number.scaleb(-2)),
    "decimal128(3, -2)": _DECIMALS.map(lambda number: number.scaleb(2)),
    "decimal128(3, 5)": _DECIMALS.map(lambda number: number.scaleb(-5)),
    "decimal256(50, 0)": _DECIMALS,
}
_PAIRS = st.lists(st.floats(width=32), min_size=2, max_size=2)
_LEAVES = [
    *((Value(dtype), strategy) for dtype, strategy in _VALUES.items() if has_dtype(dtype)),
    (ClassLabel(names=["no", "\x85z", "1e3", "- a: b"]), st.integers(-1, 3)),
    (
        Image(decode=False),
        st.fixed_dictionaries({"bytes": st.binary(max_size=9), "path": st.none() | _TEXT}),
    ),
    (Translation(["de", "en"]), st.fixed_dictionaries({"de": _TEXT, "en": _TEXT})),
    (Array2D((None, 2), "float32"), st.lists(_PAIRS, max_size=2)),
    *(
        [(datasets.Json(), st.sampled_from(['{"a":1.5e-12}', "[]"]))]
        if hasattr(datasets, "Json")
        else []
    ),
]
_NAMES = st.sampled_from(["a", "b", "a.b", "name", "list", "é 1", "dtype", "*"])


def _struct(fields):
    rows = {name: st.none() | strategy for name, (_, strategy) in fields.items()}
    return {name: feature for name, (feature, _) in fields.items()}, st.fixed_dictionaries(rows)


def _nested(inner):
    def some(pair, **sizes):
        return st.lists(st.none() | pair[1], **sizes)

    return st.one_of(
        st.dictionaries(_NAMES, inner, min_size=1, max_size=3).map(_struct),
        inner.map(lambda pair: (list_of(pair[0]), some(pair, max_size=3))),
        inner.map(lambda pair: (list_of(pair[0], 2), some(pair, min_size=2, max_size=2))),
        # Before release 4, stock fails to cast a large list that is null.
        inner.map(
            lambda pair: ((LargeList if HAS_LIST else list_of)(pair[0]), some(pair, max_size=3))
        ),
    )


def features_and_row():
    """Some nested features, and a strategy for their rows."""
    columns = st.recursive(st.sampled_from(_LEAVES), _nested, max_leaves=4)
    return st.dictionaries(_NAMES, columns, min_size=1, max_size=3).map(_struct)


def json_fields(export):
    """The paths of the fields that an export stores as Json or as JSON text."""
    split = manifest(Path(export.path))["splits"][0]
    return set(json_fields_in(split["features"], _text_fields(export)))


def decoded(export):
    """The rows that stock gives, with JSON text decoded too."""
    paths = _text_fields(export)

    def decode(given, path):
        if path in paths and given is not None:
            return json.loads(given)
        if isinstance(given, dict):
            return {name: decode(child, join(path, name)) for name, child in given.items()}
        return [decode(item, f"{path}[]") for item in given] if isinstance(given, list) else given

    return [decode(row, "") for row in datasets.load_dataset(export.path, split="train")]


def _text_fields(export):
    return manifest(Path(export.path))["splits"][0]["details"].get("json_text", [])
