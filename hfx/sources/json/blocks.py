"""Cut a file, however it was saved, into blocks of UTF-8 with one record on each line."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.sources.json.inflate import ARCHIVE_ERRORS, inflated
from hfx.targets.base import File

MAX_LINE_BYTES = 256 << 20
MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_HEAD_BYTES = 64 << 10
_SPACE = re.compile(r"[ \t\r\n]*")
_STRUCTURE_ONLY = json.JSONDecoder(parse_int=len, parse_float=len)

ReadInto = Callable[[memoryview], int]


class Block(NamedTuple):
    data: memoryview
    # The bytes of the stored file that it took.
    weight: int = 0
    # Where each record began, in a file that does not have one record to a line.
    lines: list[int] | None = None


class BrokenFileError(Exception):
    """Reading cannot go on. Without a `line`, the fault lies after the last block."""

    def __init__(self, reason: str, line: int | None = None, further: int = 0) -> None:
        self.reason, self.line, self.further = reason, line, further


def blocks(file: File, size: int) -> Iterator[Block]:
    with inflated(file, max(16 << 10, size // 64)) as (stream, raw):
        used = 0
        for block in _cut(stream, size):
            yield block._replace(weight=raw.used - used)
            used = raw.used


def _cut(stream: Any, size: int) -> Iterator[Block]:
    read: ReadInto = stream.readinto
    head = _read(read, _HEAD_BYTES)
    if (encoding := json.detect_encoding(head[:4])) == "utf-8-sig":
        head = head.removeprefix(codecs.BOM_UTF8)
    elif encoding != "utf-8" and head.strip(b"\0"):
        read = _reader(_as_utf8(_chunks(head, read), encoding))
        head = _read(read, _HEAD_BYTES)
    if b"\n" not in head and re.search(rb"\}\r+\{", head):  # Line ends of the classic Mac OS.
        read = _reader(chunk.replace(b"\r", b"\n") for chunk in _chunks(head, read))
        head = _read(read, _HEAD_BYTES)
    if _spans_lines(head):
        return _documents(_chunks(head, read), size)
    return _lines(head, read, size)


def _lines(carried: bytes, read: ReadInto, size: int) -> Iterator[Block]:
    while True:
        # Arrow's pool hands back used memory, which is neither cleared nor faulted in again.
        capacity = min(max(size, 2 * len(carried)), MAX_LINE_BYTES + 2)
        view = memoryview(pa.allocate_buffer(capacity)).cast("B")
        view[: len(carried)] = carried
        filled = _fill(read, view, len(carried))
        if filled < capacity:
            if filled:
                yield Block(view[:filled])
            return
        end = _after_last_line(view)
        if not end and filled > MAX_LINE_BYTES:
            raise BrokenFileError(f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MB")
        carried = bytes(view[end:])
        if end:
            yield Block(view[:end])


def _after_last_line(view: memoryview) -> int:
    for stop in range(len(view), 0, -_HEAD_BYTES):
        start = max(0, stop - _HEAD_BYTES)
        if found := bytes(view[start:stop]).rfind(b"\n") + 1:
            return start + found
    return 0


def _spans_lines(head: bytes) -> bool:
    """Whether this is a JSON array, or indented objects, rather than JSON Lines."""
    text = head.decode(errors="replace").lstrip()
    if not text.startswith(("[", "{")):
        return False
    try:
        _, end = _STRUCTURE_ONLY.raw_decode(text)
    except RecursionError:
        return False
    except json.JSONDecodeError as error:
        is_cut = len(head) >= _HEAD_BYTES - 3 and _may_continue(error)
        if text[0] == "[":
            return True
        return bool(re.match(r"\{\s*\n\s*\"", text)) or (is_cut and "\n" in text[: error.pos])
    return "\n" in text[:end] or (text[0] == "[" and not text[end:].strip())


def _documents(chunks: Iterator[bytes], size: int) -> Iterator[Block]:
    records: list[bytes] = []
    lines: list[int] = []
    held = 0
    for line, text in _Scanner(chunks).records():
        records.append(text.replace("\n", " ").encode(errors="surrogateescape"))
        lines.append(line)
        if (held := held + len(text)) >= size:
            yield Block(memoryview(b"\n".join(records)), lines=lines)
            records, lines, held = [], [], 0
    if records:
        yield Block(memoryview(b"\n".join(records)), lines=lines)


class _Scanner:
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
                    raise BrokenFileError(f"it is not valid JSON ({error.msg})", line) from None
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


def _as_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding, errors="surrogatepass"):
            # Half a character becomes its JSON escape, which the parser reports.
            yield text.encode(errors="backslashreplace")
    except UnicodeDecodeError as error:
        raise BrokenFileError(f"it is cut short or not valid {encoding} ({error.reason})") from None


def _chunks(head: bytes, read: ReadInto) -> Iterator[bytes]:
    yield head
    while chunk := _read(read, 4 * _HEAD_BYTES):
        yield chunk


def _reader(chunks: Iterator[bytes]) -> ReadInto:
    held = memoryview(b"")

    def read(view: memoryview) -> int:
        nonlocal held
        held = held or memoryview(next(filter(None, chunks), b""))
        count = min(len(view), len(held))
        view[:count], held = held[:count], held[count:]
        return count

    return read


def _read(read: ReadInto, count: int) -> bytes:
    view = memoryview(bytearray(count))
    return bytes(view[: _fill(read, view, 0)])


def _fill(read: ReadInto, view: memoryview, filled: int) -> int:
    try:
        while filled < len(view) and (count := read(view[filled : filled + (1 << 20)])):
            filled += count
    except ARCHIVE_ERRORS as error:
        reason = f"the archive is cut short or corrupt at or after this line ({error})"
        raise BrokenFileError(reason, further=bytes(view[:filled]).count(b"\n")) from None
    return filled
