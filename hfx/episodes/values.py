"""Stored values as numpy arrays, in the dtypes and the nesting of their source."""

import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError, require
from hfx.data.compare import Vector
from hfx.data.reshape import is_list_type, storage_of
from hfx.data.schema import Schema
from hfx.data.spec import Spec, is_array, is_list, kind, list_of, value
from hfx.episodes.model import Names
from hfx.parquet.decoders import PageRows
from hfx.reader.stored import StoredSplit


class Tensor:
    """Neighbouring rows of integers, such as frames, of which only what is asked for is copied.

    Arrow would hold them as lists of lists, whose offsets are larger than the pixels themselves.
    """

    def __init__(self, pages: Sequence[PageRows]) -> None:
        self._dtype, self._item_shape = pages[0][0].dtype, pages[0][0].item_shape
        self._item_size = math.prod(self._item_shape)
        # Each page with the places of its values at which the rows begin and end.
        self._pages = [(own, page, page.edges[rows[0] : rows[-1] + 2]) for own, page, rows in pages]
        sizes = np.concatenate([np.diff(edges) for *_, edges in self._pages])
        # The first dimension of each row.
        self.lengths: list[int] = (sizes // self._item_size).tolist()

    def items(self, wanted: range) -> Vector:
        """Part of the first row, along its first axis."""
        decoder, page, edges = self._pages[0]
        out = np.empty((len(wanted), *self._item_shape), self._dtype)
        start = int(edges[0]) + wanted.start * self._item_size
        decoder.fill(out.reshape(-1), page.between(start, start + out.size) if wanted else ())
        return out

    def stacked(self) -> Vector | list[Vector]:
        """All rows along a new first axis, or as a list if they differ in length."""
        out = np.empty((sum(self.lengths), *self._item_shape), self._dtype)
        room = out.reshape(-1)
        for decoder, page, edges in self._pages:
            decoder.fill(room, page.between(int(edges[0]), int(edges[-1])))
            room = room[edges[-1] - edges[0] :]
        if len(set(self.lengths)) > 1:
            return np.split(out, np.cumsum(self.lengths[:-1]))
        return out.reshape(len(self.lengths), -1, *self._item_shape)


def take_tensors(rows: StoredSplit, span: range, features: Spec) -> dict[str, "Tensor | pa.Array"]:
    """Those of `features` that are such tensors. Pages that hfx did not encode give Arrow."""
    tensors = {n: each for n, each in features.items() if is_array(each) and "int" in each["dtype"]}

    def is_wanted(name: str, stored: pa.DataType) -> bool:
        return name in tensors and _is_stored_as(stored, tensors[name])

    found = rows.integer_pages(span, is_wanted) if tensors else {}
    return {name: Tensor(each) if isinstance(each, list) else each for name, each in found.items()}


def _is_stored_as(arrow_type: pa.DataType, spec: Spec) -> bool:
    """Not so in the shards from before an append that widened the column."""
    stored = list(getattr(arrow_type, "shape", ())), getattr(arrow_type, "value_type", None)
    return stored == (list(spec["shape"]), spec["dtype"])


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
        shape, spec = spec["shape"], value(spec["dtype"])
        for _ in shape:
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
