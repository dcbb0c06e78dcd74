"""Find the records of a JSON array, or of objects that take several lines each."""

import codecs
import json
import re
from collections.abc import Iterator

from hfx.sources.json.faults import TOO_DEEP, reason_of
from hfx.sources.lines import MAX_LINE_BYTES, BrokenFileError

_SPACE = re.compile(r"[ \t\r\n]*")
_STRUCTURE_ONLY = json.JSONDecoder(parse_int=len, parse_float=len)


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

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = codecs.iterdecode(chunks, "utf-8", errors="surrogateescape")
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[int, str]]:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._at += 1
                elif self._peek() != "]":
                    raise BrokenFileError("the array lacks a comma or its end here", self._line)
            self._at += 1

    def _peek(self) -> str:
        """The next character that is not space; empty at the end."""
        while True:
            self._skip_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[int, str]:
        while True:
            try:
                _, end = _STRUCTURE_ONLY.raw_decode(self._text, self._at)
                if end < len(self._text) or not self._more():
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
