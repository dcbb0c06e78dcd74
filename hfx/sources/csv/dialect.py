"""How a file is written: the options that say so, and where its quotes, records and cells lie.

Arrow's parser takes any quoting without a word, and cannot tell a record's line.
"""

import codecs
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hfx.common.errors import HfxError
from hfx.common.text import counted
from hfx.data.reshape import Integers
from hfx.sources.lines import NOT_UTF8, BrokenFileError, Record, Text, after_last, places_of

# The header and skipped lines lie within so many bytes of the start, and a footer of the end.
HEAD_BYTES = 1 << 20
# In a column of numbers or booleans, these are null.
MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
_NOWHERE = np.zeros(0, np.int64)
_STEP_BYTES, _STEP_BYTES_PER_COLUMN = 512 << 10, 16 << 10


def _is_count(given: Any) -> bool:
    return type(given) is int and given >= 0


def _are_names(given: Any) -> bool:
    is_list = isinstance(given, list) and all(isinstance(each, str) for each in given)
    return is_list and 0 < len(given) == len(set(given))


def _is_delimiter(given: Any) -> bool:
    return isinstance(given, str) and len(given.encode()) == 1 and given not in '"\r\n'


_ALLOWED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "column_names": ("a list of names that differ", _are_names),
    "header": (
        "0, None or 'infer'",
        lambda it: it in (None, "infer") or (_is_count(it) and not it),
    ),
    "delimiter": ("one ASCII character", _is_delimiter),
    "quoting": ("3 if quotes are text, or else 0", lambda it: _is_count(it) and it <= 3),
    "skiprows": (
        "a number of lines, or a list of lines that are counted from 0",
        lambda it: all(map(_is_count, it if isinstance(it, list) else [it])),
    ),
    "skipfooter": ("a number of lines", _is_count),
    "na_values": ("a text or a list of texts", lambda it: all(type(each) is str for each in it)),
    "decimal": ("'.' or ','", lambda it: it in (".", ",")),
    "thousands": ("',', '.', ' ' or \"'\"", lambda it: it in (",", ".", " ", "'")),
}


@dataclass(frozen=True)
class CsvOptions:
    """`csv_options=`, with the names and meanings of stock's CSV builder."""

    column_names: Sequence[str] | None = None
    header: int | str | None = "infer"
    delimiter: str | None = None
    quoting: int | None = None
    skiprows: int | Sequence[int] = 0
    skipfooter: int | None = None
    na_values: Sequence[str] = ()
    decimal: str | None = None
    thousands: str | None = None

    @staticmethod
    def checked(given: Any, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """The options as JSON, over those of an earlier call. None takes one of those back."""
        if not isinstance(given, Mapping | None):
            raise HfxError("csv_options= takes a dict, such as {'delimiter': ';'}.")
        options = {}
        for name, each in {**earlier, **(given or {})}.items():
            if name not in _ALLOWED:
                raise HfxError(f"csv_options has no {name!r}. It takes {', '.join(_ALLOWED)}.")
            if each is None and name != "header":
                continue
            each = list(each) if isinstance(each, tuple | range) else each
            if name == "na_values":
                values = each if isinstance(each, list) else [each]
                each = [str(one) if type(one) in (int, float) else one for one in values]
            if not _ALLOWED[name][1](each):
                raise HfxError(f"In csv_options, {name} takes {_ALLOWED[name][0]}, not {each!r}.")
            options[name] = each
        if "decimal" in options and options["decimal"] == options.get("thousands"):
            raise HfxError("In csv_options, decimal and thousands must differ.")
        return options

    @property
    def is_headless(self) -> bool:
        return self.header is None or bool(self.column_names and self.header == "infer")

    @property
    def has_decimal_commas(self) -> bool:
        return self.decimal == "," or self.thousands == "."


def option(name: str, given: Any) -> str:
    """How a refusal names its cure."""
    return f"pass csv_options={ {name: given} } ({flag(name, given)})"


def flag(name: str, given: Any) -> str:
    if isinstance(given, list):
        is_plain = all(isinstance(each, str) and each.isalnum() for each in given)
        given = ",".join(given) if given and is_plain else json.dumps(given, separators=(",", ":"))
    return "--csv-option " + shlex.quote(f"{name}={given}".replace("\t", "\\t"))


@dataclass(frozen=True)
class Header:
    """What the rows of a file must be read by."""

    names: Sequence[str] = ()
    delimiter: bytes = b","
    # The last byte of a line.
    ending: bytes = b"\n"
    # The line that it ends on, and the bytes up to there.
    line: int = 1
    size: int = 0
    # The last columns, if they have no name. Spreadsheets pad their rows with such.
    padding: Sequence[str] = ()
    # Whether spaces follow the delimiters, and whether rows end in CRLF.
    has_spaces: bool = False
    has_returns: bool = False


class Quotes(NamedTuple):
    """The quotes of a block that begins with a record."""

    # Those that open and close, in turn.
    edges: Integers = _NOWHERE
    # Closing quotes with more text of the same cell behind them.
    faults: Integers = _NOWHERE
    # Whether all quotes are edges, as they are in what a CSV writer wrote.
    is_regular: bool = True

    @property
    def is_open(self) -> bool:
        return len(self.edges) % 2 == 1

    @property
    def has_doubled(self) -> bool:
        return bool(np.any(self.edges[2::2] == self.edges[1:-1:2] + 1))

    def are_outside(self, places: Integers) -> npt.NDArray[np.bool_]:
        return np.asarray(np.searchsorted(self.edges, places) % 2 == 0)

    def before(self, stop: int) -> "Quotes":
        edges = self.edges[: np.searchsorted(self.edges, stop)]
        return Quotes(edges, self.faults[self.faults < stop], self.is_regular)


class Block(NamedTuple):
    """Whole records."""

    data: memoryview
    quotes: Quotes
    # The bytes of the stored file that it took.
    weight: int
    is_last: bool


def quotes_in(view: memoryview, delimiter: bytes, after_spaces: bool = False) -> Quotes:
    data, edges = np.frombuffer(view, np.uint8), places_of(view, b'"')
    is_border = np.zeros(256, bool)
    is_border[list(delimiter + b'"\r\n')] = True
    # A doubled quote counts as one that closes and one that opens.
    neighbours = np.concatenate([edges[::2] - 1, edges[1::2] + 1])
    if is_border[data.take(neighbours, mode="clip")].all():
        return Quotes(edges)
    # A quote that does not begin its cell is text, as in `3.5" disk`.
    opening = rb'(?<![^%s\r\n]) *(")' if after_spaces else rb'(")(?<![^%s\r\n]")'
    cell = opening % re.escape(delimiter) + rb'[^"]*(?:""[^"]*)*(")?'
    pairs = ((match.start(1), match.start(2)) for match in re.finditer(cell, view))
    edges = np.array([at for pair in pairs for at in pair if at >= 0], np.int64)
    closing = edges[1::2]
    return Quotes(edges, closing[~is_border[data.take(closing + 1, mode="clip")]], False)


def end_of_records(view: memoryview, quotes: Quotes, ending: bytes) -> int:
    """Where the last whole record ends."""
    while end := after_last(view, ending):
        if (passed := int(np.searchsorted(quotes.edges, end))) % 2 == 0:
            break
        view = view[: quotes.edges[passed - 1]]
    return end


def leave_out_lines(text: Text, options: CsvOptions) -> None:
    """Those of `skiprows` stay as empty lines, so that the others keep their numbers."""
    if skipped := options.skiprows:
        numbers = range(skipped) if isinstance(skipped, int) else sorted(skipped)
        head = text.read(HEAD_BYTES)
        lines = head.splitlines(keepends=True)
        if len(head) == HEAD_BYTES and numbers[-1] >= len(lines) - 1:
            raise BrokenFileError(f"skiprows reaches only the first {HEAD_BYTES >> 20} MB")
        for at in filter(numbers.__contains__, range(min(len(lines), numbers[-1] + 1))):
            lines[at] = lines[at][len(lines[at].rstrip(b"\r\n")) :]
        text.go_on_with(chain([b"".join(lines)], text.chunks()))
    if options.skipfooter:
        text.go_on_with(_without_footer(text.chunks(), options.skipfooter))


def _without_footer(chunks: Iterator[bytes], count: int) -> Iterator[bytes]:
    tail = b""
    for chunk in chunks:
        tail += chunk
        yield tail[:-HEAD_BYTES]
        tail = tail[-HEAD_BYTES:]
    lines = tail.rstrip(b"\r\n").splitlines(keepends=True)
    if len(tail) == HEAD_BYTES and len(lines) <= count:
        raise BrokenFileError(f"skipfooter reaches only the last {HEAD_BYTES >> 20} MB")
    yield b"".join(lines[:-count])


def swallowed_rows(view: memoryview, quotes: Quotes, header: Header) -> Iterator[tuple[int, bool]]:
    """The records of several lines whose first and last line are each a row, if quotes are text.

    Each comes as its first line, counted from 0, and whether both quotes are cells of their own.
    """
    ends = places_of(view, header.ending)
    if not (is_inside := ~quotes.are_outside(ends)).any():
        return
    starts, stops = np.append(0, ends + 1), np.append(ends, len(view))
    cuts = np.diff(np.searchsorted(places_of(view, header.delimiter), np.append(0, stops)))
    is_row = cuts == len(header.names) - 1
    firsts, lasts = np.flatnonzero(np.diff(is_inside, prepend=False, append=False)).reshape(-1, 2).T
    for lines in np.stack([firsts, lasts], 1)[is_row[firsts] & is_row[lasts]].tolist():
        texts = [bytes(view[starts[at] : stops[at]]) for at in lines]
        if header.has_returns and not texts[0].endswith(b"\r"):  # A cell's own line break.
            continue
        rows = [each.rstrip(b"\r").split(header.delimiter) for each in texts]
        yield lines[0], all(len(cells) > 1 and all(cells) and b'"' in cells for cells in rows)


def without_spaces(view: memoryview, delimiter: bytes, has_quoting: bool) -> memoryview:
    """Without those that begin a cell."""
    quoted = rb' *("[^"]*(?:""[^"]*)*"?)|' if has_quoting else b""
    pattern = rb"(?<![^%s\r\n])(?:%s +)" % (re.escape(delimiter), quoted)
    return memoryview(b"".join(filter(None, re.split(pattern, bytes(view)))))


def cells_of(block: Block, header: Header, nulls: Sequence[str]) -> tuple[pa.Table, list[Record]]:
    """A row for each record, and the records that make none."""
    if not (block.quotes.is_open or len(block.quotes.faults)):
        for step in (_step(block.data, len(header.names)), None):  # A long record needs no steps.
            with suppress(pa.ArrowInvalid):
                return _split(block.data, block.quotes, header, nulls, step), []
    good, bad = sorted_out(block, header)
    data = memoryview(b"\n".join(each.text for each in good))
    return _split(data, block.quotes, header, nulls), bad


def sorted_out(block: Block, header: Header) -> tuple[list[Record], list[Record]]:
    """The records that make a row, and the bad ones. Empty lines are neither, as for Arrow."""
    view, quotes, delimiter = block.data, block.quotes, header.delimiter
    ends = np.sort(np.concatenate([places_of(view, b"\n"), places_of(view, b"\r")]))
    ends, cuts = (each[quotes.are_outside(each)] for each in (ends, places_of(view, delimiter)))
    starts, stops = np.append(0, ends + 1), np.append(ends, len(view))
    cells = np.diff(np.searchsorted(cuts, np.append(0, stops))) + 1
    lines = np.searchsorted(places_of(view, header.ending), starts).tolist()
    cure = f"If quotes are text, {option('quoting', 3)}"
    faults = dict.fromkeys(
        np.searchsorted(stops, quotes.faults).tolist(),
        f'text follows the quote that closes a cell, where one inside is written "". {cure}',
    )
    if quotes.is_open:
        faults[len(ends)] = (
            f"a quote opens a cell and none closes it, as in a file cut short. {cure}"
        )
    good, bad = [], []
    for index in np.flatnonzero(starts < stops).tolist():
        text = bytes(view[starts[index] : stops[index]])
        fault = faults.get(index) or _fault(text, int(cells[index]), header)
        record = Record(lines[index], text, fault, int(starts[index]))
        if not fault:
            good.append(record)
        elif index in faults or text.strip(b' \t"' + delimiter):
            bad.append(record)
    return good, bad


def filled_rows(cells: pa.Table) -> pa.Array | None:
    """Which rows hold anything, unless all do. A spreadsheet writes an empty row as `,,,`."""
    if cells.num_columns == 1 or not all(column.null_count for column in cells.columns):
        return None
    return reduce(pc.or_, (column.is_valid() for column in cells.columns))


def _step(data: memoryview, columns: int) -> int | None:
    """Arrow is twice as fast in steps, but loses the LF of a quoted CRLF that a step cuts."""
    least = max(_STEP_BYTES, _STEP_BYTES_PER_COLUMN * columns)
    sizes = range(least, least + 64)
    return next((size for size in sizes if b"\r" not in bytes(data[size - 1 :: size])), None)


def _split(
    data: memoryview, quotes: Quotes, header: Header, nulls: Sequence[str], step: int | None = None
) -> pa.Table:
    if bytes(data[:3]) in (b"", codecs.BOM_UTF8):  # Arrow would refuse the one, and drop the other.
        data, step = memoryview(b"\n" + data), None
    return pa.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        pa.csv.ReadOptions(
            use_threads=False,
            block_size=step or len(data) + 1,
            column_names=header.names,
        ),
        pa.csv.ParseOptions(
            delimiter=header.delimiter.decode(),
            quote_char='"' if len(quotes.edges) else False,
            newlines_in_values=True,
        ),
        pa.csv.ConvertOptions(
            column_types=dict.fromkeys(header.names, pa.string()),
            null_values=["", *nulls],
            strings_can_be_null=True,
        ),
    )


def _fault(text: bytes, cells: int, header: Header) -> str:
    if cells != len(header.names):
        return (
            f"it has {counted(cells, 'cell')}, and the header on line {header.line} has "
            f"{len(header.names)}. A cell that holds {header.delimiter.decode()!r} or a line break "
            "needs quotes, and no title may be above the header. If the file is written otherwise, "
            "set skiprows, skipfooter, delimiter, quoting or column_names in csv_options "
            "(--csv-option)"
        )
    try:
        text.decode()
    except UnicodeDecodeError:
        return NOT_UTF8
    return ""
