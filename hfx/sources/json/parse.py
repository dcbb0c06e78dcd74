"""Parse a block of lines: with Arrow's reader where it is sure to be exact, else with `json`."""

import codecs
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj

from hfx.data import compat
from hfx.data.batches import is_huge
from hfx.data.build import MisfitError, build_table
from hfx.data.infer import INEXACT, NEGATIVE, NULLS, VARIED_KEYS, Field, RowTypes, is_outgrown
from hfx.data.json_text import Number
from hfx.data.reshape import Integers
from hfx.data.schema import Schema
from hfx.data.spec import is_struct, kind, walk
from hfx.data.widening import holds_tools, is_message
from hfx.sources.columns import kept
from hfx.sources.lines import Record, after_last, fitting

MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_BLANK = re.compile(rb"[ \t\r]*")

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

# Where the fast parser gives up on a block, it still gets most pieces of this size.
_PIECE_BYTES = 256 << 10
# Absent keys take no room in a line, but they do in a table.
_MOST_CELLS, _NARROW = 16 << 20, 64
_LINE_END = re.compile(rb"\n")

# A long line is not copied.
Line = bytes | memoryview


@dataclass
class Parsed:
    """What one block held."""

    types: RowTypes | None
    tables: list[pa.Table] = field(default_factory=list)
    lines: int = 0
    # Where a table of all lines would be too large: the share that was parsed, and the rest.
    share: float = 1
    rest: memoryview | None = None
    bad: list[Record] = field(default_factory=list)
    # Whether the types have widened since the first table was built.
    is_outgrown: bool = False


def parse_block(
    data: memoryview,
    types: RowTypes | None,
    given: Schema | None,
    stop_at_bad: bool = False,
    columns: Sequence[str] | None = None,
) -> Parsed:
    """Parse with the `given` schema, or else with `types`, widened until all records fit.

    Where only some `columns` are wanted, the schema need not have a place for the others.
    """
    while True:
        schema = types.schema if types else given
        assert schema
        head = _first_lines(data, schema)
        result = Parsed(types, share=len(head) / len(data), rest=data[len(head) :] or None)
        if (table := parse_fast(head, schema, types)) is not None:
            return replace(result, tables=[table], lines=len(table))
        for piece in _pieces(head):
            if not _parse_piece(piece, result, given, columns):
                break
            if result.bad and stop_at_bad:
                return result
        else:
            if not result.is_outgrown:
                return result
        types = result.types


def _most_lines(schema: Schema) -> float:
    return max(1, _MOST_CELLS // schema.width) if schema.width > _NARROW else math.inf


def _first_lines(data: memoryview, schema: Schema) -> memoryview:
    if (most := _most_lines(schema)) >= len(data):
        return data
    last = next(islice(_LINE_END.finditer(data), int(most) - 1, None), None)
    return data[: last.end()] if last else data


def _pieces(data: memoryview) -> Iterator[Sequence[Line]]:
    """Runs of lines. One that is longer than a run comes alone, and is not copied."""
    start = 0
    while start < len(data):
        if size := after_last(data[start : start + _PIECE_BYTES]):
            yield bytes(data[start : start + size - 1]).split(b"\n")
        else:
            end = _LINE_END.search(data, start)
            size = (end.start() if end else len(data)) - start + 1
            yield [data[start : start + size - 1]]
        start += size


def _parse_piece(
    lines: Sequence[Line], result: Parsed, given: Schema | None, columns: Sequence[str] | None
) -> bool:
    """False if it has shown so many keys that the block must be cut shorter."""
    first, result.lines = result.lines, result.lines + len(lines)
    types = result.types
    schema = types.schema if types else given
    assert schema
    if not (tidy := lines[0] if isinstance(lines[0], memoryview) else _without_blanks(lines)):
        return True
    if (table := parse_fast(memoryview(tidy), schema, types)) is not None:
        result.tables.append(table)
        return True
    by_line, bad = parse_exactly(lines)
    numbers, records = list(by_line), list(by_line.values())
    if types:
        result.types = wider = types.after(records)
        if result.lines > _most_lines(wider.schema):
            return False
        result.is_outgrown |= bool(result.tables) and is_outgrown(types, wider)
        tables = [build_table(records, wider.spec, wider.schema)]
    else:
        build = partial(build_table, spec=schema.spec, schema=schema)
        records = [kept(record, columns or None) for record in records]
        tables, misfits = fitting(records, build, (MisfitError, pa.ArrowException))
        bad |= {numbers[place]: fault for place, fault in misfits.items()}
    result.tables += tables if records else []
    result.bad += [Record(first + at, bytes(lines[at]), bad[at]) for at in sorted(bad)]
    return True


def _without_blanks(lines: Sequence[Line]) -> bytes:
    return b"\n".join(filter(None, (bytes(line).strip(b" \t\r") for line in lines)))


def parse_exactly(lines: Sequence[Line]) -> tuple[dict[int, Any], dict[int, str]]:
    """The records, and why other lines give none, each by the number of its line."""
    records, bad = {}, {}
    decoder = json.JSONDecoder(parse_float=Number, object_pairs_hook=_object)
    for index, line in enumerate(lines):
        # Files joined with `cat` have a byte order mark in the middle.
        if _BLANK.fullmatch(text := line[3:] if line[:3] == codecs.BOM_UTF8 else line):
            continue
        try:
            records[index] = _record(text, decoder)
        except ValueError as error:
            bad[index] = str(error)
    return records, bad


def reason_of(error: json.JSONDecodeError) -> str:
    """Without the words that lead up to a position."""
    return error.msg.removesuffix(" at").removesuffix(" starting")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        for key, given in pairs:
            if repr(given) != repr(found[key]):
                raise KeyError(key)
    return found


def _record(text: Line, decoder: json.JSONDecoder) -> dict[str, Any]:
    try:
        record = decoder.decode(decoded := str(text, "utf-8"))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not UTF-8 (byte 0x{text[error.start]:02x} at {error.start + 1}); save the "
            "file with the UTF-8 encoding"
        ) from None
    except json.JSONDecodeError as error:
        reason = f"{reason_of(error)}, column {error.pos + 1}"
        raise ValueError(f"it is not valid JSON ({reason})") from None
    except KeyError as error:
        raise ValueError(f"an object gives the key {error!s:.60} two different values") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        raise ValueError("it holds an integer of more than 4,300 digits") from None
    if not isinstance(record, dict):
        raise ValueError(f"it is {_KINDS.get(type(record), 'a number')}, not an object")
    if decoded.count("{") + decoded.count("[") > MAX_DEPTH and _is_too_deep(record):
        raise ValueError(TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text) and (
        half := _SURROGATE.search(json.dumps(record, ensure_ascii=False))
    ):
        raise ValueError(f"it holds half of a character, the lone surrogate {half[0]!a}")
    return record


def _is_too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
    return bool(level)


def parse_fast(data: memoryview, schema: Schema, types: RowTypes | None) -> pa.Table | None:
    """One row for each line, or None where the exact parser has to decide."""
    if is_huge(len(data)):  # Arrow would take many times its size.
        return None
    if not _is_plain(schema) or (types and types.spec != schema.spec):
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
        is_chat = in_chat or holds_tools(name)
        while pa.types.is_list(values.type):
            values, inner = values.values, inner and inner.item
            is_chat = is_chat or bool(inner and is_message(inner.fields))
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
