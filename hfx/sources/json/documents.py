"""Find the records of a JSON array, or of objects that take several lines each."""

import codecs
import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import count

from hfx.common.text import listed
from hfx.sources.json.faults import TOO_DEEP, reason_of
from hfx.sources.lines import MAX_LINE_BYTES, BrokenFileError

_SPACE = re.compile(r"[ \t\r\n]*")
_STRUCTURE_ONLY = json.JSONDecoder(parse_int=len, parse_float=len)


# The text of a JSON value, after the line on which it begins.
Found = tuple[int, str]


def spans_lines(head: bytes, has_more: bool) -> bool:
    """Whether this is a JSON array, or indented objects, rather than JSON Lines."""
    text = head.decode(errors="replace").lstrip()
    if not text.startswith(("[", "{")):
        return False
    try:
        _, end = _STRUCTURE_ONLY.raw_decode(text)
    except RecursionError:
        return False
    except json.JSONDecodeError as error:
        is_cut = has_more and _may_continue(error)
        if text[0] == "[":
            return True
        return bool(re.match(r"\{\s*\n\s*\"", text)) or (is_cut and "\n" in text[: error.pos])
    return "\n" in text[:end] or (text[0] == "[" and not text[end:].strip())


class Scanner:
    """Finds the top-level values of a text that is too large to hold, and the items of arrays."""

    def __init__(self, chunks: Iterator[bytes], text_column: str) -> None:
        self._chunks = codecs.iterdecode(chunks, "utf-8", errors="surrogateescape")
        self._text, self._at, self._line = "", 0, 1
        self._text_key = json.dumps(text_column)

    def records(self, field: str | None) -> Iterator[Found]:
        while mark := self._peek():
            if field is not None:
                yield from self._under(field)
            elif mark == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[Found]:
        """An array of strings is one column."""
        is_text = None
        for _ in self._entries("]"):
            line, text = self._value()
            is_text = text[0] == '"' if is_text is None else is_text
            yield line, f"{{{self._text_key}:{text}}}" if is_text and text[0] in '"n' else text

    def _under(self, field: str) -> Iterator[Found]:
        line, keys = self._line, []
        if self._peek() != "{":
            raise BrokenFileError(f"it is not an object, so it has no field {field!r}", line)
        for key in self._keys():
            keys.append(key)
            if key == field:
                yield from self._array() if self._peek() == "[" else self._columns(field)
            elif self._peek() == "[":  # Another split, perhaps, and too large to hold.
                deque(self._array(), maxlen=0)
            else:
                self._value()
        if field not in keys:
            reason = f"the object has no field {field!r}, only {listed(map(repr, keys))}"
            raise BrokenFileError(reason, line)

    def _columns(self, field: str) -> Iterator[Found]:
        """Columns are arrays of one length or, as pandas writes them, objects by row number."""
        line = self._line
        fault = BrokenFileError(f"{field!r} holds neither an array nor columns of one length", line)
        if self._peek() != "{":
            raise fault
        columns: dict[str, dict[str, str]] = {}
        for name in self._keys():
            if (mark := self._peek()) not in ("[", "{"):
                raise fault
            rows = self._keys() if mark == "{" else map(str, self._entries("]"))
            cells = {row: self._value()[1] for row in rows}
            first = next(iter(columns.values()), cells)
            if cells.keys() != first.keys() or not all(map(str.isdigit, cells)):
                raise fault
            columns[json.dumps(name)] = cells
        for row in next(iter(columns.values()), ()):
            yield line, "{" + ",".join(f"{key}:{each[row]}" for key, each in columns.items()) + "}"

    def _entries(self, end: str) -> Iterator[int]:
        """Stops in front of each entry of an array or object, for the caller to read it."""
        self._at += 1
        for index in count():
            if self._peek() == end:
                break
            yield index
            if self._peek() == ",":
                self._at += 1
            elif self._peek() != end:
                what = "array" if end == "]" else "object"
                raise BrokenFileError(f"the {what} lacks a comma or its end here", self._line)
        self._at += 1

    def _keys(self) -> Iterator[str]:
        for _ in self._entries("}"):
            line, key = self._value()
            if key[0] != '"' or self._peek() != ":":
                raise BrokenFileError("the object lacks a key or a colon here", line)
            self._at += 1
            self._peek()
            yield json.loads(key)

    def _peek(self) -> str:
        """The next character that is not space; empty at the end."""
        while True:
            self._skip_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Found:
        while True:
            try:
                _, end = _STRUCTURE_ONLY.raw_decode(self._text, self._at)
                if end + 2 < len(self._text) or not self._more():  # A number may go on: 1e-5
                    break
            except RecursionError:
                raise BrokenFileError(TOO_DEEP, self._line) from None
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (_may_continue(error) and self._more()):
                    reason = f"it is not valid JSON ({reason_of(error)})"
                    raise BrokenFileError(reason, line) from None
        found = self._line, self._text[self._at : end]
        self._skip_to(end)
        return found

    def _skip_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _more(self) -> bool:
        """Double what is held, so that a long value is not parsed over and over."""
        pieces, held = [self._text[self._at :]], len(self._text) - self._at
        if held > MAX_LINE_BYTES:
            reason = f"the record is longer than the limit of {MAX_LINE_BYTES >> 20} MB"
            raise BrokenFileError(reason, self._line)
        added = 0
        while added <= held and (piece := next(self._chunks, None)) is not None:
            pieces.append(piece)
            added += len(piece)
        if added:
            self._text, self._at = "".join(pieces), 0
        return bool(added)


def _may_continue(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < 16
