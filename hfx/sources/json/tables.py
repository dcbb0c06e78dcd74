"""Notice a whole table inside the one object of a file, which would become a single row."""

import json
import re
from collections.abc import Collection
from contextlib import closing
from itertools import islice
from typing import Any

from hfx.common.errors import HfxError
from hfx.data import chat
from hfx.sources.json.blocks import blocks
from hfx.sources.json.facts import MAX_COLUMNS
from hfx.sources.lines import BrokenFileError
from hfx.stores.base import File

_BLOCK_BYTES = 64 << 10
# A file that is named for lines is more likely to mean its one record as a row.
_FEWEST_ROWS, _FEWEST_ROWS_IN_LINES = 2, 10


def table_warning(file: File) -> str | None:
    if not isinstance(record := _only_record(file), dict):
        return None
    is_lines = re.search(r"(?i)\.(jsonl|ndjson)(\.\w+)?$", file.name)
    if not (table := _table_in(record, _FEWEST_ROWS_IN_LINES if is_lines else _FEWEST_ROWS)):
        return None
    if len(record) > MAX_COLUMNS:
        raise HfxError(f"{file} is one object with too many keys for a row. It holds {table}")
    return f"{file} is one object, and so one row. It seems to hold {table}"


def _only_record(file: File) -> Any:
    try:
        with closing(blocks(file, _BLOCK_BYTES)) as found:
            first = list(islice(found, 2))
        if any(bytes(block.data[:_BLOCK_BYTES]).strip() for block in first[1:]):
            return None
        if not first or re.search(rb"\}\s*\n\s*\{", first[0].data):  # Spares parsing a long line.
            return None
        return json.loads(str(first[0].data, "utf-8"))
    except (BrokenFileError, ValueError, RecursionError):  # Converting it names a fault's line.
        return None


def _table_in(record: dict[str, Any], fewest: int) -> str | None:
    """What the table is, with the cure."""
    values = list(record.values())
    pandas = "Write it with pandas' to_json(orient='records', lines=True)."
    if _are_columns(values, fewest) or record.keys() == {"columns", "index", "data"}:
        return f"the columns of a table. {pandas}"
    if len(values) >= max(3, fewest) and _are_alike(values):
        return (
            f"{len(values):,} records by their ids. Put each on a line: "
            "jq -c 'to_entries[] | {id: .key} + .value'"
        )
    tables = {key: len(each) for key, each in record.items() if _are_records(each, fewest)}
    if not tables:
        return None
    key = max(tables, key=tables.__getitem__)
    return f"{tables[key]:,} records under {key!r}. For a row each, pass field={key!r} (--field)."


def _are_columns(values: list[Any], fewest: int) -> bool:
    if all(isinstance(each, dict) and all(map(str.isdigit, each)) for each in values):
        return len({len(each) for each in values}) == 1 and len(values[0]) >= fewest
    if len(values) < 2 or not all(isinstance(each, list) for each in values):
        return False
    has_records = all(_are_records(each, 1) for each in values)  # Splits, more likely.
    return not has_records and len({len(each) for each in values}) == 1 and len(values[0]) >= fewest


def _are_records(given: Any, fewest: int) -> bool:
    if not (isinstance(given, list) and len(given) >= fewest):
        return False
    if all(isinstance(each, str) for each in given):
        return len(given) >= _FEWEST_ROWS_IN_LINES * fewest
    return all(isinstance(each, dict) for each in given) and not chat.is_message(given[0])


def _are_alike(values: Collection[Any]) -> bool:
    """Whether they are objects that share a key."""
    if not all(isinstance(each, dict) for each in values):
        return False
    return bool(set.intersection(*map(set, values)))
