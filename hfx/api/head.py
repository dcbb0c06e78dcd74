"""`hfx head`: the first rows of anything that opens, short enough to read."""

import json
import math
from typing import Any

import pyarrow as pa

from hfx.api.load_from_disk import load_from_disk
from hfx.common.options import PathLike
from hfx.common.text import counted, size
from hfx.data import compat
from hfx.data.spec import MEDIA, Spec, is_list, is_struct, kind

_MOST_CHARACTERS, _MOST_ITEMS = 200, 8


def head(path: PathLike, count: int = 5, **options: Any) -> dict[str, Any]:
    """As JSON: for each split, its number of rows and the first `count` of them."""
    opened = load_from_disk(path, keep_in_memory=False, **options)
    if not isinstance(opened, dict):
        opened = {options.get("split") or str(opened.split or "train"): opened}
    splits = {}
    for name, dataset in opened.items():
        table, spec = dataset.with_format("arrow")[:count], compat.spec_of(dataset.features)
        rows = [
            {column: _short(table[column][row], spec[column]) for column in spec}
            for row in range(len(table))
        ]
        splits[name] = {"num_rows": len(dataset), "rows": rows}
    return {"splits": splits}


def as_text(found: dict[str, Any]) -> str:
    lines = []
    for name, split in found["splits"].items():
        lines.append(f"{_plain(name)}: {counted(split['num_rows'], 'row')}")
        for number, row in enumerate(split["rows"]):
            lines.append(f"  row {number}")
            lines += [f"    {_plain(column)}: {_json(value)}" for column, value in row.items()]
    return "\n".join(lines)


def _short(scalar: pa.Scalar, spec: Spec, most_items: int = _MOST_ITEMS) -> Any:
    """Nothing is decoded, and of a long list only the items that are shown become Python's."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ExtensionScalar):
        return _short(scalar.value, spec, most_items)
    if kind(spec) in MEDIA:
        content, path = scalar["bytes"], scalar["path"].as_py()
        known = [kind(spec), content.is_valid and size(content.as_buffer().size), path]
        return f"<{_cut(' '.join(filter(None, known)))}>"
    if isinstance(scalar, pa.StructScalar):
        fields = spec if is_struct(spec) else {}
        return {name: _short(scalar[name], fields.get(name, {}), most_items) for name in scalar}
    if isinstance(scalar, pa.ListScalar):
        item, items = spec["feature"] if is_list(spec) else {}, scalar.values
        if pa.types.is_nested(items.type):
            most_items = min(most_items, 3)
        shown = [_short(each, item, most_items) for each in items[:most_items]]
        return shown + [f"... {len(items) - most_items:,} more"] * (len(items) > most_items)
    return _short_value(scalar, spec)


def _short_value(scalar: pa.Scalar, spec: Spec) -> Any:
    if pa.types.is_duration(scalar.type):
        return f"{scalar.value} {scalar.type.unit}"
    if pa.types.is_temporal(scalar.type):  # Python's own types have a smaller range.
        return scalar.cast(pa.string()).as_py()
    value = scalar.as_py()
    if kind(spec) == "ClassLabel" and 0 <= value < len(spec["names"]):
        return f"{value} ({_cut(spec['names'][value])})"
    if isinstance(value, bytes):
        return f"<{size(len(value))}>"
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _cut(str(value))


def _cut(text: str) -> str:
    more = len(text) - _MOST_CHARACTERS
    return f"{text[:_MOST_CHARACTERS]}... {more:,} more" if more > 0 else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain(name: str) -> str:
    return name.replace("\n", "\\n")
