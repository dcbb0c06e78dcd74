"""The private names of `datasets` that an open dataset needs."""

import copy
import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import datasets
import pyarrow as pa
from datasets.formatting import formatting
from datasets.utils.py_utils import asdict


def answer_queries(table_class: type, answer: Callable[[Any, Any], pa.Table | None]) -> None:
    """Let `answer` index tables of this class first. With None, it leaves the key to `datasets`.

    For a column or an empty list, `datasets` asks for the whole table, and offers no other hook.
    """
    stock = formatting._query_table

    def query(table: Any, key: Any) -> pa.Table:
        found = answer(table, key) if isinstance(table, table_class) else None
        return stock(table, key) if found is None else found

    formatting._query_table = query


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
        kept = {
            name: {key: each[key] for key in known & set(each)} for name, each in splits.items()
        }
        content = {**content, "splits": kept}
    return datasets.DatasetInfo.from_dict(content)
