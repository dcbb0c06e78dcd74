"""Read the start of a file: its delimiter and the names of its columns."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from hfx.sources.csv.records import Record, quotes_in, records_in
from hfx.sources.inflate import inflated
from hfx.sources.lines import AS_UTF8, BrokenFileError, read_up_to, require_single_bytes
from hfx.stores.base import File

_HEAD_BYTES = 1 << 20
_SAMPLED_ROWS = 20
# Where several fit all rows, the first wins: with semicolons, commas are decimal signs.
_DELIMITERS = "\t;,|"
_QUOTED = re.compile(r'"[^"]*"')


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


def read_header(file: File, usual: str, expected: Sequence[str]) -> Header:
    """A header of the `expected` names is never taken for a title. Raises BrokenFileError."""
    with inflated(file, 64 << 10) as (stream, _):
        head = read_up_to(stream.readinto, _HEAD_BYTES)
    require_single_bytes(head)
    # Excel's line that states the delimiter is passed over like the byte order mark.
    preamble = re.match(rb'(?:%s)?(?:"?sep=.?"?(?=[\r\n]))?' % codecs.BOM_UTF8, head)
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
        raise BrokenFileError(f"it is not UTF-8. {AS_UTF8}", line) from None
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
