"""Parse with Arrow's reader, only where it is sure to give what the exact parser would."""

import re
from functools import lru_cache

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj

from hfx.data import compat
from hfx.data.arrow.reshape import Integers
from hfx.data.schema import Schema
from hfx.data.spec import is_struct, kind, walk
from hfx.sources.json.types import INEXACT, NEGATIVE, JsonTypes

_PLAIN_DTYPES = re.compile(r"null|bool|string|float(32|64)|u?int(8|16|32|64)")
_NEWLINE, _RETURN, _OPEN, _CLOSE = b"\n\r{}"
_SCANNED_AT_ONCE = 1 << 20
# The fewest digits of an integer that a float of this width may not hold.
_LONG_INTEGERS = {
    width: re.compile(rb"[:,\[\s-]\d{%d,}\s*[,\]}]" % digits)
    for width, digits in ((32, 8), (64, 16))
}


def parse(data: memoryview, schema: Schema, types: JsonTypes | None) -> pa.Table | None:
    """One row for each line, or None where the exact parser has to decide."""
    if not _is_plain(schema) or (types and types.recipe != schema.spec):
        return None
    if not (lines := _lines_of_one_object(np.frombuffer(data, np.uint8))):
        return None
    try:
        table = pj.read_json(
            pa.BufferReader(pa.py_buffer(data)),
            read_options=pj.ReadOptions(use_threads=False, block_size=len(data) + 1),
            parse_options=pj.ParseOptions(schema.arrow, unexpected_field_behavior="error"),
        )
        if not compat.JSON_READER_CHECKS_TEXT:
            table.validate(full=True)
    except pa.ArrowException:
        return None
    exact = table.num_rows == lines and all(
        _numbers_are_exact(chunk, types and types.fields[name], data)
        for name, column in zip(table.column_names, table.columns, strict=True)
        for chunk in column.chunks
    )
    return table if exact else None


@lru_cache(64)
def _is_plain(schema: Schema) -> bool:
    return bool(schema.spec) and all(
        is_struct(node)
        or (kind(node) == "List" and "length" not in node)
        or (kind(node) == "Value" and _PLAIN_DTYPES.fullmatch(node["dtype"]))
        for _, node in walk(schema.spec)
    )


def _lines_of_one_object(text: npt.NDArray[np.uint8]) -> int:
    """The number of lines, if each starts with { and ends with }.

    Arrow's reader ignores line ends. No JSON value holds "}", a line end and "{", so where the
    counts agree too, each line is exactly one record.
    """
    starts = range(0, len(text), _SCANNED_AT_ONCE)
    ends = np.concatenate([at + _line_ends(text[at : at + _SCANNED_AT_ONCE]) for at in starts])
    if text[-1] != _NEWLINE:
        ends = np.append(ends, len(text))
    firsts, lasts = np.append(0, ends[:-1] + 1), ends - 1
    lasts -= text[lasts] == _RETURN
    return len(ends) if np.all(text[firsts] == _OPEN) and np.all(text[lasts] == _CLOSE) else 0


def _line_ends(text: npt.NDArray[np.uint8]) -> Integers:
    """They are few, so it pays to look at eight bytes at a time first."""
    is_end = text == _NEWLINE
    if len(is_end) % 8:
        return np.flatnonzero(is_end)
    words = is_end.view(np.uint64)
    found = np.flatnonzero(words != 0)
    inside = np.flatnonzero(words[found].view(bool))
    ends: Integers = found[inside >> 3] * 8 + (inside & 7)
    return ends


def _numbers_are_exact(array: pa.Array, types: JsonTypes | None, data: memoryview) -> bool:
    """Whether no integer was rounded, and the types knows all that matters of the integers."""
    if pa.types.is_struct(array.type):
        return all(
            _numbers_are_exact(array.field(index), types and types.fields[member.name], data)
            for index, member in enumerate(array.type)
        )
    if pa.types.is_list(array.type):
        return _numbers_are_exact(array.values, types and types.item, data)
    is_float = pa.types.is_floating(array.type)
    if not (is_float or (types and pa.types.is_integer(array.type))):
        return True
    low, high = (bound or 0 for bound in pc.min_max(array).as_py().values())
    largest = max(-low, high)
    if is_float:
        width = array.type.bit_width
        safe = 2 ** (np.finfo(f"float{width}").nmant + 1)
        return largest < safe or (largest < np.inf and not _LONG_INTEGERS[width].search(data))
    assert types
    return (low >= 0 or NEGATIVE in types.facts) and (largest <= 2**53 or INEXACT in types.facts)
