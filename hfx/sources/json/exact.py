"""Parse with Python's `json`, line by line. It is slow, and says exactly what is wrong."""

import codecs
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hfx.sources.json.facts import Number
from hfx.sources.json.faults import MAX_DEPTH, TOO_DEEP, reason_of

HALF_CHARACTER = "half of a character (a lone surrogate) was replaced by U+FFFD"
REPEATED_KEY = "a key is repeated within one object, and its last value was kept"
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_BLANK = re.compile(rb"[ \t\r]*")

# A long line is not copied.
Line = bytes | memoryview


class BadLine(NamedTuple):
    """A line that gives no record."""

    # Counted from zero, within the block.
    line: int
    reason: str
    text: bytes


@dataclass
class Records:
    """The records of some lines, each with the number of its line."""

    values: list[dict[str, Any]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    bad: list[BadLine] = field(default_factory=list)
    # What had to be changed, and the first line on which it was.
    changes: dict[str, int] = field(default_factory=dict)


def parse(lines: Sequence[Line]) -> Records:
    records = Records()

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            records.changes.setdefault(REPEATED_KEY, index)
        return found

    decoder = json.JSONDecoder(parse_float=Number, object_pairs_hook=as_object)
    for index, line in enumerate(lines):
        # Files joined with `cat` have a byte order mark in the middle.
        if _BLANK.fullmatch(text := line[3:] if line[:3] == codecs.BOM_UTF8 else line):
            continue
        try:
            record = _record(text, decoder)
        except ValueError as error:
            records.bad.append(BadLine(index, str(error), bytes(line)))
            continue
        if _SURROGATE_ESCAPE.search(text) and _SURROGATE.search(
            json.dumps(record, ensure_ascii=False)
        ):
            records.changes.setdefault(HALF_CHARACTER, index)
            record = _mended(record)
        records.values.append(record)
        records.lines.append(index)
    return records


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
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        raise ValueError("it holds an integer of more than 4,300 digits") from None
    if not isinstance(record, dict):
        raise ValueError(f"it is {_KINDS.get(type(record), 'a number')}, not an object")
    if decoded.count("{") + decoded.count("[") > MAX_DEPTH and _is_too_deep(record):
        raise ValueError(TOO_DEEP)
    return record


def _is_too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
    return bool(level)


def _mended(given: Any) -> Any:
    if isinstance(given, str):
        return _SURROGATE.sub("\ufffd", given)
    if isinstance(given, dict):
        return {_mended(name): _mended(child) for name, child in given.items()}
    return [_mended(item) for item in given] if isinstance(given, list) else given
