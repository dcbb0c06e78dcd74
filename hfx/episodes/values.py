"""Stored values as numpy arrays, in the dtypes and the nesting of their source."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError, require
from hfx.data.reshape import is_list_type, storage_of
from hfx.data.schema import Schema
from hfx.data.spec import Spec, is_array, is_list, kind, list_of, value
from hfx.episodes.model import Names


def paths_of(columns: Iterable[str]) -> dict[str, list[str]]:
    """Where each column lies in an episode. One that is named like a group steps aside."""
    names = Names(columns := list(columns))
    return {n: (names.claim(n) if names.is_group(n) else n).split("/") for n in columns}


def nested(values: Mapping[str, Any], paths: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Without the values that are None."""
    root: dict[str, Any] = {}
    for name, given in values.items():
        if given is not None:
            *groups, last = paths[name]
            node = root
            for group in groups:
                node = node.setdefault(group, {})
            node[last] = given
    return {name: _with_tuples(child) for name, child in root.items()}


def from_arrow(array: pa.Array, spec: Spec) -> Any:
    """The one item of `array`."""
    return restored(_rectangular(storage_of(array)), spec)


def stacked(items: pa.Array, spec: Spec) -> Any:
    """Values of the feature `spec`, along a new first axis."""
    if is_array(spec):
        depth, spec = len(spec["shape"]), value(spec["dtype"])
        for _ in range(depth):
            spec = list_of(spec)
    return from_arrow(as_one_list(storage_of(items)), list_of(spec))


def combined(column: pa.ChunkedArray) -> pa.Array:
    chunks = [storage_of(chunk) for chunk in column.chunks]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def as_one_list(items: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays([0, len(items)], items)


def restored(given: Any, spec: Spec) -> Any:
    """A value in any of the formats of `datasets`, in the dtype of its feature."""
    if given is None:
        return None
    if is_array(spec):
        return np.asarray(given, spec["dtype"]).reshape(len(given), *spec["shape"][1:])
    if kind(spec) == "Image":
        return _pixels(given)
    leaf = spec
    while is_list(leaf):
        leaf = leaf["feature"]
    if kind(leaf) == "Image":
        return np.stack([restored(item, spec["feature"]) for item in given]) if len(given) else []
    if (dtype := _numpy_type(json.dumps(leaf))) is None:
        return given.tolist() if isinstance(given, np.ndarray) else given
    try:
        return np.asarray(given, dtype)[()]
    except ValueError:  # Its items differ in length.
        return [restored(item, spec["feature"]) for item in given]


def is_batch(given: Any, spec: Spec) -> bool:
    """Whether a value has one more axis than its feature."""
    axes = 0
    while is_list(spec):
        axes, spec = axes + 1, spec["feature"]
    if not (is_array(spec) or kind(spec) == "Value"):
        return False
    for _ in range(axes + len(spec.get("shape", ()))):
        if not (_has_items(given) and len(given)):
            return False
        given = given[0]
    return _has_items(given)


def _has_items(given: Any) -> bool:
    return isinstance(given, list) or getattr(given, "ndim", 0) > 0


@lru_cache(256)
def _numpy_type(leaf: str) -> Any:
    arrow_type = Schema({"leaf": json.loads(leaf)}).arrow.field(0).type
    is_number = pa.types.is_primitive(arrow_type) and not pa.types.is_null(arrow_type)
    return arrow_type.to_pandas_dtype() if is_number else None


def _rectangular(array: pa.Array) -> Any:
    """The one item of `array`: a numpy view where it is rectangular, else Python values."""
    whole, shape = array, []
    while is_list_type(array.type) and not array.null_count:
        lengths = array.value_lengths().to_numpy()
        if not len(lengths) or np.any(lengths != lengths[0]):
            break
        shape.append(lengths[0])
        array = array.flatten()
    if array.null_count or not pa.types.is_primitive(array.type):
        return whole[0].as_py()
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _pixels(image: Any) -> Any:
    if not isinstance(image, Mapping):
        return np.asarray(image)
    try:
        return np.asarray(require("PIL.Image", "images").open(io.BytesIO(image["bytes"])))
    except OSError as error:
        raise HfxError(
            f"A frame cannot be decoded. To read the rest, leave its column out. ({error})"
        ) from error


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict) or not node:
        return node
    children = {name: _with_tuples(child) for name, child in node.items()}
    indices = [f"_index_{index}" for index in range(len(children))]
    return tuple(children[name] for name in indices) if set(indices) == set(children) else children
