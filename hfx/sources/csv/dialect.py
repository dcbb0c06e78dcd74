"""How a file is written: its delimiter, its quotes and the names of its columns.

Arrow's parser takes any quoting without a word, and cannot tell a record's line.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from hfx.data.reshape import Integers
from hfx.sources.lines import NOT_UTF8, BrokenFileError, Text, after_last, places_of

_NOWHERE = np.zeros(0, np.int64)
_HEAD_BYTES = 1 << 20
_SAMPLED_ROWS = 20
# Where several fit all rows, the first wins: with semicolons, commas are decimal signs.
_DELIMITERS = "\t;,|"
_QUOTED = re.compile(r'"[^"]*"')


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

    def are_outside(self, places: Integers) -> npt.NDArray[np.bool_]:
        return np.asarray(np.searchsorted(self.edges, places) % 2 == 0)

    def before(self, stop: int) -> "Quotes":
        edges = self.edges[: np.searchsorted(self.edges, stop)]
        return Quotes(edges, self.faults[self.faults < stop], self.is_regular)


class Record(NamedTuple):
    """A row as the file has it."""

    start: int
    text: bytes
    cells: int
    fault: str | None


def quotes_in(view: memoryview, delimiters: bytes) -> Quotes:
    data, edges = np.frombuffer(view, np.uint8), places_of(view, b'"')
    is_border = np.zeros(256, bool)
    is_border[list(delimiters + b'"\r\n')] = True
    # A doubled quote counts as one that closes and one that opens.
    neighbours = np.concatenate([edges[::2] - 1, edges[1::2] + 1])
    if is_border[data.take(neighbours, mode="clip")].all():
        return Quotes(edges)
    # A quote that does not begin its cell is text, as in `3.5" disk`.
    cell = rb'"(?<![^%s\r\n]")[^"]*(?:""[^"]*)*(")?' % re.escape(delimiters)
    pairs = ((match.start(), match.start(1)) for match in re.finditer(cell, view))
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


def records_in(view: memoryview, quotes: Quotes, delimiter: bytes) -> Iterator[Record]:
    """All but the empty lines, which Arrow passes over too."""
    ends = np.sort(np.concatenate([places_of(view, b"\n"), places_of(view, b"\r")]))
    ends, cuts = (each[quotes.are_outside(each)] for each in (ends, places_of(view, delimiter)))
    starts, stops = np.append(0, ends + 1), np.append(ends, len(view))
    cells = np.diff(np.searchsorted(cuts, np.append(0, stops))) + 1
    faults = dict.fromkeys(
        np.searchsorted(stops, quotes.faults).tolist(),
        'text follows the quote that closes a cell, where a quote inside one is written ""',
    )
    if quotes.is_open:
        faults[len(ends)] = "a quote opens a cell and none closes it, so the file may be cut short"
    for index in np.flatnonzero(starts < stops):
        text = bytes(view[starts[index] : stops[index]])
        yield Record(int(starts[index]), text, int(cells[index]), faults.get(int(index)))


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


def read_header(text: Text, usual: str, expected: Sequence[str]) -> Header:
    """A header of the `expected` names is never taken for a title."""
    head = text.read(_HEAD_BYTES)
    preamble = re.match(rb'"?sep=.?"?(?=[\r\n])', head)  # Excel's line that states the delimiter.
    skipped = preamble.end() if preamble else 0
    if not (rows := _first_rows(memoryview(head)[skipped:])):
        return Header(size=len(head))
    size = skipped + rows[0].start + len(rows[0].text)
    ending = b"\r" if re.match(rb"\r+[^\r\n]", head[size:]) else b"\n"
    line = head.count(ending, 0, size) + 1
    if size == _HEAD_BYTES:
        raise BrokenFileError(f"the header is longer than {_HEAD_BYTES >> 20} MB", 1)
    outlines = [_QUOTED.sub(_blanked, row.text.decode("latin-1")) for row in rows]
    delimiter = _delimiter(outlines, usual)
    cells = _cells(rows[0], delimiter, line)
    if not set(cells) <= set(expected) and _is_title(outlines, delimiter):
        title = max(cells, key=len)
        reason = f"{title!r:.60} looks like a title. Remove all that is above the column names"
        cure = ", or if it names the only column, pass features=" if len(cells) == 1 else ""
        raise BrokenFileError(reason + cure, line)
    names = [cell or f"Unnamed: {place}" for place, cell in enumerate(cells)]  # As stock does.
    for name, count in Counter(names).most_common(1):
        if count > 1:
            reason = f"two columns are named {name!r}. Rename one, or add a header if there is none"
            raise BrokenFileError(reason, line)
    is_counted = names == list(map(str, range(len(names))))  # As pandas names columns.
    if not is_counted and all(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", n) for n in names):
        raise BrokenFileError("the column names are numbers. Add a header above that row", line)
    if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        raise BrokenFileError("a space follows each delimiter. Save the file without", line)
    named = max((place for place, cell in enumerate(cells) if cell), default=0) + 1
    return Header(names, delimiter.encode(), ending, line, size, names[named:])


def _first_rows(view: memoryview) -> list[Record]:
    records = records_in(view, quotes_in(view, _DELIMITERS.encode()), b",")
    filled = (each for each in records if each.text.strip(f' "{_DELIMITERS}'.encode()))
    return list(islice(filled, _SAMPLED_ROWS))


def _blanked(quoted: re.Match[str]) -> str:
    return "" if quoted[0] == '""' else "x"


def _delimiter(outlines: Sequence[str], usual: str) -> str:
    found = [each for each in _DELIMITERS if each in outlines[0]]
    if len(found) > 1 and "\t" not in found:
        sniffer = csv.Sniffer()
        sniffer.preferred = found
        sample = "\n".join(re.sub(f"[^{_DELIMITERS}]+", "x", each) for each in outlines)
        with suppress(csv.Error):
            return sniffer.sniff(sample, "".join(found)).delimiter
    return max(found, key=lambda each: (each == "\t", outlines[0].count(each)), default=usual)


def _cells(row: Record, delimiter: str, line: int) -> list[str]:
    try:
        return next(csv.reader([row.text.decode()], delimiter=delimiter, strict=True))
    except UnicodeDecodeError:
        raise BrokenFileError(NOT_UTF8, line) from None
    except csv.Error as error:
        raise BrokenFileError(f"the header's quotes are not those of CSV ({error})", line) from None


def _is_title(outlines: Sequence[str], delimiter: str) -> bool:
    """One cell above a table, or a few in a row that a spreadsheet has padded."""
    first, *rest = (each.split(delimiter) for each in outlines)
    if len(first) > 1:
        named, *filled = (sum(map(bool, row)) for row in (first, *rest))
        return not first[-1] and 2 * named <= len(first) and max(filled, default=0) > named
    later = outlines[max(1, min(len(outlines) // 2, len(outlines) - 2)) :]
    counts = ({row.count(each) for row in later} for each in {delimiter, "\t", ";"})
    return len(later) > 1 and any(len(each) == 1 and each != {0} for each in counts)
