"""Make Arrow arrays of parsed JSON values. A value that would be altered is an error."""

import decimal
import json
import math
import re
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.data.reshape import conform
from hfx.data.schema import Schema, spec_of
from hfx.data.spec import MEDIA, Spec, describe, is_list, is_plain_json, is_struct, join, kind
from hfx.sources.json.types import Number

_REFUSALS = (ValueError, TypeError, KeyError, ArithmeticError, pa.ArrowException)
_FEW_KEYS = 64
_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)
_NESTED_FLOAT = re.compile(r"[:,\[]-?(\d+[.e]|Infinity)")


class MisfitError(Exception):
    """A value does not fit the features that were asked for."""


def _misfit(path: str, given: Any, spec: Spec) -> MisfitError:
    text = json_text(given)
    shown = text if len(text) <= 60 else f"{text[:57]}..."
    return MisfitError(f"the value {shown} of {path!r} does not fit {describe(spec)}")


def build_table(records: list[dict[str, Any]], recipe: Spec, schema: Schema) -> pa.Table:
    if not recipe:
        return without_columns(len(records))
    rows = build_array(records, recipe, pa.struct(schema.arrow), "")
    return pa.Table.from_arrays(rows.flatten(), schema=schema.arrow)


def without_columns(rows: int) -> pa.Table:
    return pa.table({"rows": pa.nulls(rows)}).select([])


def json_text(given: Any) -> str:
    """Compact JSON, with each number as it was written."""
    if isinstance(given, Number):
        return given.text
    text = _COMPACT.encode(given)
    if not (isinstance(given, dict | list) and _NESTED_FLOAT.search(text)):
        return text
    if isinstance(given, dict):
        return "{" + ",".join(f"{json_text(k)}:{json_text(v)}" for k, v in given.items()) + "}"
    return "[" + ",".join(map(json_text, given)) + "]"


def build_array(values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
    if kind(spec) == "Json":
        texts = [None if given is None else json_text(given) for given in values]
        return conform(pa.array(texts, pa.string()), target)
    if isinstance(target, pa.BaseExtensionType):  # An array feature.
        for given in values:
            if given is not None and not _has_shape(given, spec["shape"]):
                raise _misfit(path, given, spec)
        return target.wrap_array(
            build_array(values, spec_of(target.storage_type), target.storage_type, path)
        )
    if kind(spec) in MEDIA:
        values = [{"path": given} if isinstance(given, str) else given for given in values]
    if pa.types.is_struct(target):
        return _build_struct(values, spec if is_struct(spec) else spec_of(target), target, path)
    if is_list(spec):
        return _build_list(values, spec, target, path)
    convert = _converter(spec, target)
    try:
        return _leaves([None if given is None else convert(given) for given in values], target)
    except _REFUSALS:
        for given in values:
            try:
                _leaves([None if given is None else convert(given)], target)
            except _REFUSALS:
                raise _misfit(path, given, spec) from None
        raise


def _build_struct(values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
    for given in values:
        if given is not None and not (isinstance(given, dict) and given.keys() <= spec.keys()):
            if not isinstance(given, dict):
                raise _misfit(path, given, spec)
            extra = next(name for name in given if name not in spec)
            raise MisfitError(f"the key {join(path, extra)!r} is not in the features")
    if len(spec) > _FEW_KEYS and is_plain_json(spec):
        children = _sparse_children(values, spec, target, path)
    else:
        children = [
            build_array(
                [given.get(member.name) if given else None for given in values],
                spec[member.name],
                member.type,
                join(path, member.name),
            )
            for member in target
        ]
    return pa.StructArray.from_arrays(children, fields=list(target), mask=_nulls(values))


def _sparse_children(
    values: list[Any], spec: Spec, target: pa.DataType, path: str
) -> list[pa.Array]:
    """Python goes over the keys that are there, and Arrow fills in those that are not."""
    rows: dict[str, list[int]] = {name: [] for name in spec}
    for row, given in enumerate(values):
        for name in given or ():
            rows[name].append(row)
    children, absent = [], cache(partial(pa.nulls, len(values)))
    for member in target:
        if not (own := rows[name := member.name]):
            children.append(absent(member.type))
            continue
        present = [*(values[row][name] for row in own), None]
        places = np.full(len(values), len(own))
        places[own] = range(len(own))
        child = build_array(present, spec[name], member.type, join(path, name))
        children.append(child.take(places))
    return children


def _build_list(values: list[Any], spec: Spec, target: pa.DataType, path: str) -> pa.Array:
    for given in values:
        if given is not None and not _has_shape(given, [spec.get("length")]):
            raise _misfit(path, given, spec)
    flat = list(chain.from_iterable(filter(None, values)))
    items = build_array(flat, spec["feature"], target.value_type, f"{path}[]")
    offsets = pa.array(np.cumsum([0, *(len(given or ()) for given in values)]), pa.int64())
    return conform(pa.LargeListArray.from_arrays(offsets, items, mask=_nulls(values)), target)


def _has_shape(given: Any, shape: list[int | None]) -> bool:
    if not (isinstance(given, list) and shape[0] in (None, len(given))):
        return False
    return len(shape) == 1 or all(_has_shape(item, shape[1:]) for item in given)


def _nulls(values: list[Any]) -> pa.Array:
    return pa.array([given is None for given in values], pa.bool_())


def _leaves(values: list[Any], target: pa.DataType) -> pa.Array:
    if pa.types.is_temporal(target) and any(isinstance(given, str) for given in values):
        return pa.array(values, pa.string()).cast(target)
    if pa.types.is_floating(target):
        return pa.array(values, pa.float64()).cast(target)
    return pa.array(values, target)


def _converter(spec: Spec, target: pa.DataType) -> Callable[[Any], Any]:
    """pyarrow alone would take true for 1, 2.5 for 2, and 1e300 for a float32."""
    if kind(spec) == "ClassLabel":
        labels: dict[Any, int] = {name: index for index, name in enumerate(spec["names"])}
        known = range(-1, len(labels))
        return lambda given: labels[given] if type(given) is str else _integer(given, known)
    if pa.types.is_integer(target):
        return _integer
    if pa.types.is_floating(target):
        narrow = np.dtype(f"float{target.bit_width}")
        largest = float(np.finfo(narrow).max)
        return lambda given: _float(given, narrow.type, largest)
    if pa.types.is_decimal(target):
        return lambda given: decimal.Decimal(given if type(given) is str else json_text(given))
    if pa.types.is_temporal(target):
        return lambda given: given if type(given) is str else _integer(given)
    wanted = bool if pa.types.is_boolean(target) else str
    return lambda given: _checked(given, type(given) is wanted)


def _integer(given: Any, allowed: range | None = None) -> int:
    if isinstance(given, Number) and abs(given) <= 2**53:
        exact = decimal.Decimal(given.text)
        given = _checked(int(exact), exact == int(exact))
    return int(_checked(given, type(given) is int and (allowed is None or given in allowed)))


def _float(given: Any, narrow: Any, largest: float) -> float:
    if type(given) is int:
        return float(_checked(given, abs(given) <= largest and int(narrow(given)) == given))
    is_literal = type(given) is float and not math.isfinite(given)
    return float(
        _checked(given, is_literal or (isinstance(given, float) and abs(given) <= largest))
    )


def _checked(given: Any, fits: bool) -> Any:
    if not fits:
        raise ValueError
    return given
