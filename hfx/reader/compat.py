"""The private names of `datasets` that an open dataset needs."""

import copy
import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import datasets
import pyarrow as pa
from datasets import arrow_dataset, combine
from datasets.fingerprint import Hasher
from datasets.formatting import formatting
from datasets.utils.py_utils import asdict


def answer_queries(table_class: type, answer: Callable[[Any, Any, Any], pa.Table]) -> None:
    """Let `answer(table, key, indices)` index the tables of this class.

    A table itself is asked for one row at a time, and sees neither the order nor the place in it.
    """
    plain, mapped = formatting._query_table, formatting._query_table_with_indices_mapping

    def query(table: Any, key: Any) -> pa.Table:
        return answer(table, key, None) if isinstance(table, table_class) else plain(table, key)

    def query_mapped(table: Any, key: Any, indices: Any) -> pa.Table:
        return (answer if isinstance(table, table_class) else mapped)(table, key, indices)

    formatting._query_table, formatting._query_table_with_indices_mapping = query, query_mapped


def list_cache_files(table_class: type, files_of: Callable[[Any], list[str]]) -> None:
    """Let `files_of` tell which files a table of this class needs, so that cleaning keeps them."""
    stock = arrow_dataset.list_table_cache_files

    def list_files(table: Any) -> list[str]:
        return files_of(table) if isinstance(table, table_class) else list(stock(table))

    arrow_dataset.list_table_cache_files = list_files


def prepare_joins(prepare: Callable[[Any], list[Any]]) -> None:
    """Pass the datasets that `concatenate_datasets` puts side by side through `prepare`."""
    stock = combine._concatenate_map_style_datasets

    def concatenate(dsets: Any, info: Any = None, split: Any = None, axis: int = 0) -> Any:
        return stock(prepare(dsets) if axis == 1 else dsets, info=info, split=split, axis=axis)

    combine._concatenate_map_style_datasets = concatenate


def without_indices(dataset: Any, combined: Callable[[Any, Any], Any]) -> Any:
    """The same dataset, with one table that is made of its table and its row numbers."""
    if dataset._indices is None:
        return dataset
    other = copy.copy(dataset)
    other._data, other._indices = combined(dataset.data, dataset._indices), None
    return other


def with_features(dataset: Any, features: Any) -> Any:
    """What `cast_column` does for media: only the table is cast, and no `map` runs."""
    other = copy.deepcopy(dataset)
    other.info.features, other._data = features, dataset.data.cast(features.arrow_schema)
    other._fingerprint = Hasher.hash([dataset._fingerprint, features.to_dict()])
    return other


def with_tables(dataset: Any, change: Callable[[Any], Any]) -> Any:
    """The same dataset, with `change` applied to its table and to that of its row numbers."""
    other = copy.copy(dataset)
    other._data = change(dataset.data)
    other._indices = None if dataset._indices is None else change(dataset._indices)
    return other


def state_of(dataset: Any) -> dict[str, Any]:
    """What `save_to_disk` would write to `state.json` about its split and format."""
    keys = "_format_type", "_format_kwargs", "_format_columns", "_output_all_columns"
    split = None if dataset.split is None else str(dataset.split)
    return {"_split": split, **{key: getattr(dataset, key, None) for key in keys}}


def info_as_json(info: Any) -> dict[str, Any]:
    """What `save_to_disk` would write to `dataset_info.json`, without the features."""
    given = {name: each for name, each in vars(info).items() if name != "features"}
    content: dict[str, Any] = json.loads(json.dumps(asdict(given), default=str))
    return content


def info_from_json(content: dict[str, Any]) -> Any:
    """Other releases know other things about a split."""
    if splits := content.get("splits"):
        known = {member.name for member in fields(datasets.SplitInfo)}
        kept = {name: {key: own[key] for key in known & set(own)} for name, own in splits.items()}
        content = {**content, "splits": kept}
    return datasets.DatasetInfo.from_dict(content)
