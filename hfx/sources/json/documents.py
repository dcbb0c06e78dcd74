"""Find the records of a JSON file, however they are laid out, and put each on a line."""

import codecs
import json
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import chain, count, islice
from typing import Any, NamedTuple

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.widening import is_message
from hfx.sources.json.parse import TOO_DEEP, reason_of
from hfx.sources.lines import (
    MAX_LINE_BYTES,
    NOT_UTF8,
    BrokenFileError,
    LongLineError,
    Text,
    after_last,
    is_utf8,
)
from hfx.stores.base import File

TEXT_COLUMN = "text"
# As `field`: the file's object itself is the table.
ITSELF = ""
# So many keys with digits are ids, and so many keys of any kind.
_FEWEST_NUMBERED, _FEWEST_UNNUMBERED = 10, 100
# So long a list is a table, whatever it holds.
_FEWEST_VALUES = 20
# A file that is named for lines is more likely to mean its one record as a row.
_FEWEST_ROWS_IN_A_LINE = 10
_AS_ROW = "If it is one row, pass format='jsonl' (--format jsonl)."
_NO_TABLE = (
    "the field holds neither an array, nor columns of one length, nor plainly records by their "
    "ids. Write the table with pandas' to_json(orient='records')"
)
_HEAD_BYTES = 64 << 10
_SAMPLED_ENTRIES = 1000
_BLANK = b" \t\r\n"
_SPACE = re.compile(r"[ \t\r\n]*")
_STRUCTURE_ONLY = json.JSONDecoder(parse_int=len, parse_float=len)

# The text of a JSON value, after the line on which it begins.
Found = tuple[int, str]
Object = dict[str, Any]


class Block(NamedTuple):
    """Whole lines of UTF-8."""

    data: memoryview
    # The bytes of the stored file that it took.
    weight: int
    # Where each record began, in a file that does not have one record to a line.
    lines: list[int] | None = None


def blocks(text: Text, size: int, field: str | None, text_column: str) -> Iterator[Block]:
    """The records are under the key `field`, if given. Bare strings go into `text_column`."""
    text.skip_empty_lines(_BLANK)
    head = text.peek(_HEAD_BYTES)
    if b"\n" not in head and re.search(rb"\}\r+\{", head):  # Line ends of the classic Mac OS.
        text.go_on_with(chunk.replace(b"\r", b"\n") for chunk in text.chunks())
        head = text.peek(_HEAD_BYTES)
    if field is None and not _spans_lines(head):
        yield from (Block(view, text.weight()) for view in text.blocks(after_last))
        return
    records, lines, held = [], [], 0
    for line, record in Scanner(text.chunks(), text_column, text.line).records(field):
        records.append(record.replace("\n", " ").encode(errors="surrogateescape"))
        lines.append(line)
        if (held := held + len(record)) >= size:
            yield Block(memoryview(b"\n".join(records)), text.weight(), lines)
            records, lines, held = [], [], 0
    if records:
        yield Block(memoryview(b"\n".join(records)), text.weight(), lines)


def only_object(text: Text) -> Object | None:
    """The object that a file is, if it has no other record."""
    try:
        text.skip_empty_lines(_BLANK)
        if not text.peek(_HEAD_BYTES).lstrip().startswith(b"{"):
            return None
        first = next(found := blocks(text, _HEAD_BYTES, None, TEXT_COLUMN))
        is_followed = re.search(rb"\}[ \t\r]*\n\s*\{", first.data)  # Spares parsing a long line.
        if is_followed or any(re.search(rb"\S", block.data) for block in found):
            return None
        whole = _STRUCTURE_ONLY.decode(str(first.data, "utf-8"))
    except (BrokenFileError, ValueError, RecursionError):  # Converting it names a fault's line.
        return None
    return whole if isinstance(whole, dict) else None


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
        is_cut = len(head) == _HEAD_BYTES and _may_continue(error)
        if text[0] == "[":
            return True
        return bool(re.match(r"\{\s*\n\s*\"", text)) or (is_cut and "\n" in text[: error.pos])
    return "\n" in text[:end] or (text[0] == "[" and not text[end:].strip())


class Scanner:
    """Finds the top-level values of a text that is too large to hold, and the items of arrays."""

    def __init__(
        self, chunks: Iterator[bytes], text_column: str = TEXT_COLUMN, line: int = 1
    ) -> None:
        self._chunks = codecs.iterdecode(chunks, "utf-8", errors="surrogateescape")
        self._text, self._at, self._line = "", 0, line
        self._text_key = json.dumps(text_column)

    def records(self, field: str | None) -> Iterator[Found]:
        while mark := self._peek():
            if field == ITSELF:
                yield from self._table()
            elif field is not None:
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
        is_found = False
        for key in self._keys():
            keys.append(key)
            if key == field:
                is_found = True
                yield from self._table()
            elif field.startswith(f"{key}.") and self._peek() == "{":
                is_found = True
                yield from self._under(field.removeprefix(f"{key}."))
            elif self._peek() == "[":  # Another split, perhaps, and too large to hold.
                deque(self._array(), maxlen=0)
            else:
                self._value()
        if not is_found:
            reason = f"the object has no field {field!r}, only {listed(map(repr, keys))}"
            raise BrokenFileError(reason, line)

    def _table(self) -> Iterator[Found]:
        if self._peek() == "[":
            return self._array()
        line = self._line
        fault = BrokenFileError(_NO_TABLE, line)
        if self._peek() != "{":
            raise fault
        rest = ((key, self._value()) for key in self._keys())
        first = list(islice(rest, _SAMPLED_ENTRIES))
        sample = {key: _STRUCTURE_ONLY.decode(text) for key, (_, text) in first}
        form, entries = _form_of(sample), chain(first, rest)
        if form is Form.KEYED:
            return _keyed_records(entries, sample.values())
        if form is None:
            raise fault
        texts = {key: text for key, (_, text) in entries}
        rows = _rows_of_columns(texts, fault) if form is Form.COLUMNS else _split_rows(texts, fault)
        return ((line, row) for row in rows)

    def members(self) -> dict[str, str]:
        """Those of an object by key, or of an array by number."""
        keys = self._keys() if self._peek() == "{" else map(str, self._entries("]"))
        return {key: self._value()[1] for key in keys}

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
                    reason = f"it is not valid JSON ({reason_of(error)}). Fix it there"
                    if not is_utf8(self._text[self._at :]):
                        reason = NOT_UTF8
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
            raise LongLineError(self._line)
        added = 0
        while added <= held and (piece := next(self._chunks, None)) is not None:
            pieces.append(piece)
            added += len(piece)
        if added:
            self._text, self._at = "".join(pieces), 0
        return bool(added)


def _keyed_records(
    entries: Iterable[tuple[str, Found]], sample: Collection[Any]
) -> Iterator[Found]:
    """Each with its key as the first column. A value that is no object is a column too."""
    taken = {key for each in sample if isinstance(each, dict) for key in each}
    name = next((each for each in ("id", "key") if each not in taken), "__key__")
    are_objects = all(isinstance(each, dict | None) for each in sample)
    for key, (line, text) in entries:
        members = "" if text == "null" else f'"value":{text}'
        members = text[1:-1].strip() if are_objects and text[0] == "{" else members
        yield line, f'{{"{name}":{json.dumps(key)}{"," if members else ""}{members}}}'


def _rows_of_columns(texts: dict[str, str], fault: BrokenFileError) -> Iterator[str]:
    if not all(text[0] in "[{" for text in texts.values()):
        raise fault
    columns = [_members(text) for text in texts.values()]
    labels = columns[0].keys() if columns else {}
    if any(each.keys() != labels for each in columns):
        raise fault
    are_numbers = all(re.fullmatch("0|[1-9][0-9]*", label) for label in labels)
    index = list(labels if are_numbers else map(json.dumps, labels))
    return _rows(list(texts), index, ([each[label] for each in columns] for label in labels), fault)


def _split_rows(texts: dict[str, str], fault: BrokenFileError) -> Iterator[str]:
    names, rows = list(map(str, json.loads(texts["columns"]))), _members(texts["data"])
    index = list(_members(texts["index"]).values() if "index" in texts else rows)
    if len(index) != len(rows) or any(row[0] != "[" for row in rows.values()):
        raise fault
    return _rows(names, index, (list(_members(row).values()) for row in rows.values()), fault)


def _rows(
    names: list[str], index: list[str], rows: Iterable[list[str]], fault: BrokenFileError
) -> Iterator[str]:
    """An index becomes a column, unless it only counts the rows."""
    if index != list(map(str, range(len(index)))):
        names = ["__index__" if "index" in names else "index", *names]
        rows = ([label, *row] for label, row in zip(index, rows, strict=True))
    keys = list(map(json.dumps, names))
    for row in rows:
        if len(row) != len(keys):
            raise fault
        yield "{" + ",".join(map("{}:{}".format, keys, row)) + "}"


def _members(text: str) -> dict[str, str]:
    return Scanner(iter([text.encode(errors="surrogateescape")])).members()


def _may_continue(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < 16


class Form(Enum):
    """How an object holds the rows of a table."""

    # {"a": [1, 2]}, or by row label as pandas writes them: {"a": {"0": 1, "1": 2}}
    COLUMNS = auto()
    # pandas' orient="split": {"columns": ["a"], "data": [[1], [2]]}
    SPLIT = auto()
    # {"id1": {"a": 1}, "id2": {"a": 2}}
    KEYED = auto()


def _form_of(table: Object) -> Form | None:
    """None if it is no table, or if its rows could as well be its columns."""
    values = [each for each in table.values() if each is not None]
    if _are(list, values) and table.keys() - {"index"} == {"columns", "data"}:
        return Form.SPLIT
    if _are(list, table.values()) and len(set(map(len, values))) <= 1:
        return Form.COLUMNS
    if not (values and _are(dict, values)):
        return Form.KEYED if _are_ids(table) else None
    inner = values[0].keys()
    if not inner or any(each is None or each.keys() != inner for each in table.values()):
        return Form.KEYED
    if all(map(str.isdigit, inner)):
        return Form.COLUMNS
    could_be_columns = len(inner) > len(table) and all(_is_uniform(v.values()) for v in values)
    if not could_be_columns or _have_digits(table):
        return Form.KEYED
    return Form.COLUMNS if _have_digits(inner) else None


def plain_field(whole: Object, file: File, is_expected: bool, is_line: bool) -> str | None:
    """The `field` for a file that is this one object, or None if it is a row. If unsure, refuse.

    A row may be expected for other reasons, and the file may be named for lines.
    """
    if (field := _field_of(whole, may_be_row=is_expected or is_line)) is not None or is_expected:
        return field
    rows, key = max(_tables_in(whole), default=(0, ""))
    if _is_transposable(whole) and not is_line:
        raise HfxError(
            f"{file} is a table in one object, whose keys may name its rows or its columns. Write "
            f"it with pandas' to_json(orient='records'). {_AS_ROW}"
        )
    if rows >= (_FEWEST_ROWS_IN_A_LINE if is_line else 2):
        raise HfxError(
            f"{file} is one object, which seems to hold {rows:,} rows under {key!r}. For those, "
            f"pass field={key!r} (--field). {_AS_ROW}"
        )
    return None


def _field_of(whole: Object, may_be_row: bool) -> str | None:
    """The `field` that reads the object as the table that it plainly is.

    Where a row is to be expected, only forms that no record has are plain.
    """
    if whole.keys() == {"schema", "data"} and "fields" in str(whole["schema"]):
        return "data"  # pandas' orient="table"
    form, values = _form_of(whole), [each for each in whole.values() if each is not None]
    if form is Form.COLUMNS and _are(list, values):
        is_one_record = may_be_row or not values or len(values[0]) < 2
        are_tables = all(_are(dict, each) for each in values)
        is_plain = not (is_one_record or _are_ids(whole) or are_tables)
    elif form is Form.KEYED and _are(dict, values):
        is_numbered = _have_digits(whole) and len(whole) >= (_FEWEST_NUMBERED if may_be_row else 2)
        is_plain = _are_alike(values) and (is_numbered or (len(whole) > 2 and not may_be_row))
    else:
        is_plain = form is not None and not (form is Form.KEYED and may_be_row)
    return ITSELF if is_plain else None


def _tables_in(whole: Object, depth: int = 3) -> Iterator[tuple[int, str]]:
    """What could be a table under some key, each with its number of rows and its `field`."""
    for key, inner in whole.items():
        if isinstance(inner, list) and inner and _are(dict, inner):
            if not is_message(inner[0]):
                yield len(inner), key
        elif isinstance(inner, list) and len(inner) >= _FEWEST_VALUES:
            yield len(inner), key
        elif isinstance(inner, dict) and _field_of(inner, may_be_row=True) == ITSELF:
            yield _rows_of(inner), key
        elif isinstance(inner, dict) and depth > 1:
            yield from ((rows, f"{key}.{below}") for rows, below in _tables_in(inner, depth - 1))


def _is_transposable(whole: Object) -> bool:
    """Whether it is a table in which the keys could name the rows as well as the columns."""
    form = _form_of(whole)
    if form is Form.COLUMNS:
        return _are_ids(whole)
    return form is None and len(whole) > 1 and _are(dict, whole.values())


def _rows_of(table: Object) -> int:
    if _form_of(table) is Form.KEYED:
        return len(table)
    return len(table.get("data") or next(iter(table.values())))


def _are(kind: type, values: Collection[Any]) -> bool:
    return all(isinstance(each, kind) for each in values)


def _are_alike(records: Collection[Object]) -> bool:
    """Whether most share a key."""
    counts = Counter(key for record in records for key in record)
    return 2 * max(counts.values(), default=0) > len(records)


def _are_ids(table: Object) -> bool:
    fewest = _FEWEST_NUMBERED if _have_digits(table) else _FEWEST_UNNUMBERED
    return len(table) >= fewest and _is_uniform(table.values())


def _have_digits(keys: Collection[str]) -> bool:
    return all(re.search(r"\d", key) for key in keys)


def _is_uniform(values: Collection[Any]) -> bool:
    return len({int if type(v) is float else type(v) for v in values if v is not None}) <= 1
