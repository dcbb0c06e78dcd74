"""Parse with Arrow's reader, only where it is sure to give what the exact parser would."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj

from hfx.data import chat, compat
from hfx.data.arrow.huge import is_huge
from hfx.data.arrow.reshape import Integers
from hfx.data.schema import Schema
from hfx.data.spec import is_struct, kind, walk
from hfx.sources.json.facts import INEXACT, NEGATIVE, NULLS, VARIED_KEYS, Field
from hfx.sources.json.types import JsonTypes

_PLAIN_DTYPES = re.compile(r"null|bool|string|float(32|64)|u?int(8|16|32|64)")
_NEWLINE, _RETURN, _OPEN, _CLOSE = b"\n\r{}"
_SCANNED_AT_ONCE = 1 << 20
# Arrow visits every absent key of every row, so beyond this Python is quicker.
_MOST_CELLS_PER_BYTE = 16
# The fewest digits of an integer that a float of this width may not hold.
_LONG_INTEGERS = {
    width: re.compile(rb"[:,\[\s-]\d{%d,}\s*[,\]}]" % digits)
    for width, digits in ((32, 8), (64, 16))
}


def parse(data: memoryview, schema: Schema, types: JsonTypes | None) -> pa.Table | None:
    """One row for each line, or None where the exact parser has to decide."""
    if is_huge(len(data)):  # Arrow would take many times its size.
        return None
    if not _is_plain(schema) or (types and types.recipe != schema.spec):
        return None
    if not (lines := _lines_of_one_object(np.frombuffer(data, np.uint8))):
        return None
    if lines * schema.width > _MOST_CELLS_PER_BYTE * len(data):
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
    if table.num_rows != lines:
        return None
    (batch,) = table.combine_chunks().to_batches()
    seen = types.records if types else None
    members = list(_members(batch.to_struct_array(), seen, is_record=True))
    is_exact = all(_numbers_are_exact(each.values, each.seen, data) for each in members)
    return table if is_exact and (not types or _keys_are_as_known(members, data)) else None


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


class _Member(NamedTuple):
    """The values under one key, without the lists around them."""

    name: str
    values: pa.Array
    seen: Field | None
    # How often the key was null or absent, which Arrow does not tell apart.
    nulls: int
    # Whether no object has lacked a key so far, and whether this key has been null.
    is_watched: bool
    is_nullable: bool
    in_chat: bool


def _members(
    objects: pa.StructArray, seen: Field | None, in_chat: bool = False, is_record: bool = False
) -> Iterator[_Member]:
    is_watched = bool(seen and not is_record and VARIED_KEYS not in seen.facts)
    for name, values in zip(objects.type.names, objects.flatten(), strict=True):
        inner, nulls = seen and seen.fields[name], values.null_count - objects.null_count
        is_nullable = bool(inner and NULLS in inner.facts)
        is_chat = in_chat or chat.holds_tools(name)
        while pa.types.is_list(values.type):
            values, inner = values.values, inner and inner.item
            is_chat = is_chat or bool(inner and chat.is_message(inner.fields))
        yield _Member(name, values, inner, nulls, is_watched, is_nullable, in_chat)
        if pa.types.is_struct(values.type):
            yield from _members(values, inner, is_chat)


def _keys_are_as_known(members: list[_Member], data: memoryview) -> bool:
    """Whether objects that have always had the same keys still have.

    Outside of chats, where only a note depends on it, a key that has been null is not checked.
    """
    doubted = [each for each in members if each.is_watched and each.nulls]
    if not all(each.is_nullable for each in doubted):
        return False
    if not (names := {each.name for each in doubted if each.in_chat}):
        return True
    if not all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in names):
        return False
    bounds = pa.array([0, len(data)], pa.int64()).buffers()[1]
    text = pa.Array.from_buffers(pa.large_binary(), 1, [None, bounds, pa.py_buffer(data)])
    written = pc.count_substring_regex(text, rf'[{{,\s]"({"|".join(names)})"\s*:\s*null')
    return bool(written[0].as_py() == sum(each.nulls for each in members if each.name in names))


def _numbers_are_exact(array: pa.Array, seen: Field | None, data: memoryview) -> bool:
    """Whether no integer was rounded, and all that matters of the integers has been seen."""
    is_float = pa.types.is_floating(array.type)
    if not (is_float or (seen and pa.types.is_integer(array.type))):
        return True
    low, high = (bound or 0 for bound in pc.min_max(array).as_py().values())
    largest = max(-low, high)
    if is_float:
        width = array.type.bit_width
        safe = 2 ** (np.finfo(f"float{width}").nmant + 1)
        return largest < safe or (largest < np.inf and not _LONG_INTEGERS[width].search(data))
    assert seen
    return (low >= 0 or NEGATIVE in seen.facts) and (largest <= 2**53 or INEXACT in seen.facts)
