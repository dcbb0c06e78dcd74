"""Cut a file, however its records are laid out, into blocks with one record on each line."""

import codecs
import json
import re
from collections import deque
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from itertools import count, islice
from typing import Any, NamedTuple

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data import chat
from hfx.sources.json.types import MAX_COLUMNS, TOO_DEEP, reason_of
from hfx.sources.lines import (
    MAX_LINE_BYTES,
    BrokenFileError,
    ReadInto,
    inflated,
    read_up_to,
    whole_lines,
)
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


TEXT_COLUMN = "text"
_HEAD_BYTES = 64 << 10


class Block(NamedTuple):
    """Whole lines of UTF-8."""

    data: memoryview
    # The bytes of the stored file that it took.
    weight: int = 0
    # Where each record began, in a file that does not have one record to a line.
    lines: list[int] | None = None


def blocks(
    file: File, size: int, field: str | None = None, text_column: str = TEXT_COLUMN
) -> Generator[Block]:
    """The records are under the key `field`, if given. Bare strings go into `text_column`."""
    with inflated(file, max(16 << 10, size // 64)) as (stream, raw):
        used = 0
        for block in _cut(stream, size, field, text_column):
            yield block._replace(weight=raw.used - used)
            used = raw.used


def _cut(stream: Any, size: int, field: str | None, text_column: str) -> Iterator[Block]:
    read: ReadInto = stream.readinto
    head = read_up_to(read, _HEAD_BYTES)
    if (encoding := json.detect_encoding(head[:4])) == "utf-8-sig":
        head = head.removeprefix(codecs.BOM_UTF8)
    elif encoding != "utf-8" and head.strip(b"\0"):
        read = _reader(_as_utf8(_chunks(head, read), encoding))
        head = read_up_to(read, _HEAD_BYTES)
    if b"\n" not in head and re.search(rb"\}\r+\{", head):  # Line ends of the classic Mac OS.
        read = _reader(chunk.replace(b"\r", b"\n") for chunk in _chunks(head, read))
        head = read_up_to(read, _HEAD_BYTES)
    has_more = len(head) >= _HEAD_BYTES - len(codecs.BOM_UTF8)
    if field is not None or spans_lines(head, has_more):
        return _documents(Scanner(_chunks(head, read), text_column).records(field), size)
    return map(Block, whole_lines(head, read, size))


def _documents(found: Iterator[Found], size: int) -> Iterator[Block]:
    records: list[bytes] = []
    lines: list[int] = []
    held = 0
    for line, text in found:
        records.append(text.replace("\n", " ").encode(errors="surrogateescape"))
        lines.append(line)
        if (held := held + len(text)) >= size:
            yield Block(memoryview(b"\n".join(records)), lines=lines)
            records, lines, held = [], [], 0
    if records:
        yield Block(memoryview(b"\n".join(records)), lines=lines)


def _as_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding, errors="surrogatepass"):
            # Half a character becomes its JSON escape, which the parser reports.
            yield text.encode(errors="backslashreplace")
    except UnicodeDecodeError as error:
        raise BrokenFileError(f"it is cut short or not valid {encoding} ({error.reason})") from None


def _chunks(head: bytes, read: ReadInto) -> Iterator[bytes]:
    yield head
    while chunk := read_up_to(read, 4 * _HEAD_BYTES):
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
