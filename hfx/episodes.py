"""Read converted episodes back as numpy, in the nesting and dtypes of their source."""

import io
import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfx.common.errors import HfxError, require
from hfx.common.options import Access, PathLike
from hfx.common.text import listed
from hfx.data import compat
from hfx.data.arrow.reshape import is_list_type, list_lengths, storage_of
from hfx.data.schema import Schema
from hfx.data.spec import Spec, is_array, is_list, kind
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.parquet.read import open_parquet
from hfx.sources.arrays.extras import ARRAYS_FILE, METADATA_FILE
from hfx.stores import open_store

__all__ = ["metadata", "nest", "read"]


def nest(row: Any, features: Any) -> dict[str, Any]:
    """Turn a row back into nested dicts and tuples of numpy arrays.

    JPEG frames are decoded into one array, text becomes a list of strings, and what an episode
    lacks is left out.

    Args:
        row: A row of the dataset, in any format. `dataset.with_format("arrow")[i]` is fastest.
        features: The dataset's features, which hold the dtypes.
    """
    spec = compat.spec_of(features)
    root: dict[str, Any] = {}
    for name in row.column_names if isinstance(row, pa.Table) else row:
        given = row[name]
        if isinstance(row, pa.Table):
            given = _from_arrow(storage_of(given[:1].combine_chunks()))
        if given is not None:
            *groups, last = name.split("/")
            node = root
            for group in groups:
                node = node.setdefault(group, {})
            node[last] = _restored(given, spec[name])
    return {name: _with_tuples(child) for name, child in root.items()}


def read(
    path: PathLike,
    id: int,
    name: str | None = None,
    *,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> dict[str, Any]:
    """Fetch one episode as `nest` gives it, reading only the footers and its own row group."""
    snapshot, record = _find(path, name, split, Access(storage_options, token))
    schema = Schema(snapshot.features_of(record))
    if "id" not in schema.spec:
        raise HfxError(f"{snapshot.store} has no column 'id', so it does not hold episodes.")
    if len(rows := list(_with_id(snapshot, record, schema, id))) != 1:
        raise HfxError(
            f"{snapshot.store} has {len(rows):,} rows with the id {id}, not one episode."
        )
    return nest(rows[0], schema.features)


def metadata(
    path: PathLike,
    name: str | None = None,
    *,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> list[dict[str, Any]]:
    """All that was not row data, as one dict for each source file.

    "minari" is Minari's metadata.json, "attributes" maps a path to its attributes, and "arrays"
    maps a path to an array such as a mask or a weight matrix.
    """
    snapshot, record = _find(path, name, split, Access(storage_options, token))
    files = {posixpath.basename(file.path): snapshot.file(file.path) for file in record.attachments}
    if METADATA_FILE not in files:
        raise HfxError(f"{snapshot.store} was not converted from arrays.")
    with files[METADATA_FILE].open() as stream:
        sources: list[dict[str, Any]] = json.loads(stream.read())["sources"]
    for source in sources:
        for node, dtypes in source.pop("attribute_dtypes").items():
            attributes = source["attributes"][node]
            attributes |= {key: _typed(attributes[key], dtype) for key, dtype in dtypes.items()}
    if ARRAYS_FILE in files:
        with files[ARRAYS_FILE].open() as stream, np.load(stream, allow_pickle=False) as archive:
            for source in sources:
                source["arrays"] = {node: archive[key] for node, key in source["arrays"].items()}
    return sources


def _find(
    path: PathLike, config: str | None, split: str | None, access: Access
) -> tuple[Snapshot, SplitRecord]:
    snapshot = Snapshot.read(open_store(path, access))
    found = [
        each
        for each in snapshot.splits
        if config in (None, each.config) and split in (None, each.name)
    ]
    if len(found) != 1:
        there = listed(f"{each.config}/{each.name}" for each in snapshot.splits) or "none"
        raise HfxError(f"Name one config and split of {snapshot.store}. It has: {there}.")
    return snapshot, found[0]


def _with_id(
    snapshot: Snapshot, record: SplitRecord, schema: Schema, id: int
) -> Iterator[pa.Table]:
    for shard in record.shards:
        with open_parquet(snapshot.file(shard.path)) as parquet:
            footer = parquet.metadata
            column = [footer.schema.column(n).path for n in range(footer.num_columns)].index("id")
            for index in range(footer.num_row_groups):
                known = footer.row_group(index).column(column).statistics
                if not (known and known.has_min_max) or known.min <= id <= known.max:
                    table = parquet.read_row_group(index)
                    for row in np.flatnonzero(
                        np.asarray(pc.equal(table["id"], id).fill_null(False))
                    ):
                        yield compat.cast_as_stock_does(table[row : row + 1], schema.features)


def _from_arrow(array: pa.Array) -> Any:
    """The one item of `array`: a numpy view where it is rectangular, else Python values."""
    whole, shape = array, []
    while is_list_type(array.type) and not array.null_count:
        lengths = list_lengths(array)
        if not len(lengths) or np.any(lengths != lengths[0]):
            break
        shape.append(lengths[0])
        array = array.flatten()
    if array.null_count or not pa.types.is_primitive(array.type):
        return whole[0].as_py()
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _restored(given: Any, spec: Spec) -> Any:
    if is_array(spec):
        return np.asarray(given, spec["dtype"]).reshape(len(given), *spec["shape"][1:])
    if kind(spec) == "Image":
        return _pixels(given)
    leaf = spec
    while is_list(leaf):
        leaf = leaf["feature"]
    if kind(leaf) == "Image":
        return np.stack([_restored(item, spec["feature"]) for item in given]) if len(given) else []
    arrow_type = Schema({"leaf": leaf}).arrow.field(0).type
    if not pa.types.is_primitive(arrow_type) or pa.types.is_null(arrow_type):
        return given.tolist() if isinstance(given, np.ndarray) else given
    try:
        return np.asarray(given, arrow_type.to_pandas_dtype())[()]
    except ValueError:  # Its items differ in length.
        return [_restored(item, spec["feature"]) for item in given]


def _pixels(image: Any) -> Any:
    if isinstance(image, Mapping):
        image = require("PIL.Image", "images").open(io.BytesIO(image["bytes"]))
    return np.asarray(image)


def _typed(given: Any, dtype: str) -> Any:
    if np.dtype(dtype).kind == "S":
        given = np.char.encode(given, "utf-8", "surrogateescape")
    return np.asarray(given, dtype)[()]


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    children = {name: _with_tuples(child) for name, child in node.items()}
    indices = [f"_index_{index}" for index in range(len(children))]
    return tuple(children[name] for name in indices) if set(indices) == set(children) else children
