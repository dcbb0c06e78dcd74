"""Make an Arrow array of Python values. A value that would be altered is an error.

pyarrow and `datasets` alone would take 2.5 for 2 and 7 for true, and drop unknown keys.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.data import compat
from hfx.data.arrow.reshape import conform
from hfx.data.from_arrow import spec_of
from hfx.data.schema import Schema
from hfx.data.spec import Spec, is_array, is_list, is_struct, kind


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
