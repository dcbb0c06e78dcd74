"""Find a file's delimiter and column names in its first rows. Where those are in doubt, refuse."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from statistics import median
from typing import NamedTuple

from hfx.sources.csv.dialect import HEAD_BYTES, MISSING, CsvOptions, Header, option
from hfx.sources.lines import NOT_UTF8, BrokenFileError, Text, is_utf8

_DELIMITERS = "\t;,|"
_SAMPLED_LINES, _SAMPLED_ROWS, _SAMPLED_CELLS = 5000, 200, 10_000
_QUOTED = re.compile(r'"[^"]*"')
_STATED_DELIMITER = re.compile(r'"?sep=(.?)"?[\r\n]*')  # A first line that Excel knows.
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?%?")
_YEAR = re.compile(r"(1[5-9]|2[01])\d\d")
_FILE_OR_URL = re.compile(r"(\w+://)\S+|\S+(\.[a-z]\w{1,3})")
_NO_VALUE = {"", "?", "-", ".", "None", "inf", *MISSING}
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|totale?|totaal):?")


class _Row(NamedTuple):
    """One of the first rows."""

    cells: list[str]
    # The number of its first line, and its text.
    line: int
    text: str
    is_quoted_wrongly: bool


def read_header(text: Text, usual: str, options: CsvOptions, known: Collection[str]) -> Header:
    """A row of `known` names is taken for the header without a doubt."""
    skipped = text.skip_empty_lines(b"\r\n" if options.is_headless else b"\r\n \t;,|")
    head = text.peek(HEAD_BYTES)
    lines = head.splitlines(keepends=True)[: -1 if len(head) == HEAD_BYTES else None]
    texts = [each.decode(errors="surrogateescape") for each in lines[:_SAMPLED_LINES]]
    delimiter, start = options.delimiter, text.line
    if texts and (stated := _STATED_DELIMITER.fullmatch(texts[0])):
        delimiter, start, texts = delimiter or stated[1], start + 1, texts[1:]
    delimiter = delimiter or _delimiter(texts, start, usual, options)
    rows = _sample(texts, start, delimiter, options)
    if not rows and not (options.column_names and options.is_headless):
        if len(texts) + start - text.line < len(lines) or len(head) == HEAD_BYTES:
            reason = f"no header ends within {HEAD_BYTES >> 20} MB. To name the columns yourself, "
            raise BrokenFileError(reason + option("column_names", ["a", "b"]))
        return Header()
    has_header = bool(rows) and _has_header(rows, usual, delimiter, options, known)
    names = options.column_names or _names(rows[0], has_header, known)
    size = sum(map(len, lines[: (rows[0].line if has_header else start) - text.line]))
    if has_header:
        size += len(rows[0].text.rstrip("\r\n").encode(errors="surrogateescape"))
    ending = b"\r" if re.match(rb"[^\r\n]*\r+[^\r\n]", head[size:]) else b"\n"
    cells = names if options.column_names or not has_header else rows[0].cells
    named = max((place for place, cell in enumerate(cells) if cell.strip()), default=0) + 1
    return Header(
        names,
        delimiter.encode(),
        ending,
        line=text.line + head.count(ending, 0, size),
        size=skipped + size,
        padding=names[named:],
        has_spaces=_has_spaces(rows, delimiter, has_header),
        has_returns=bool(rows) and rows[0].text.endswith("\r\n"),
    )


def is_total(cells: Sequence[str]) -> bool:
    """Whether a last row holds the totals of a spreadsheet."""
    label, *rest = [cell for cell in cells if cell] or [""]
    return bool(_TOTAL.fullmatch(label.strip()) and rest and all(map(_NUMBER.fullmatch, rest)))


def _sample(lines: list[str], start: int, delimiter: str, options: CsvOptions) -> list[_Row]:
    rows, cells = [], 0
    for row in islice(_rows(lines, start, delimiter, options), _SAMPLED_ROWS):
        rows.append(row)
        if (cells := cells + len(row.cells)) > _SAMPLED_CELLS and len(rows) > 4:
            break
    return rows


def _rows(lines: list[str], start: int, delimiter: str, options: CsvOptions) -> Iterator[_Row]:
    """Those that hold anything. A line whose quotes are not those of CSV is split without."""
    has_quotes, at = options.quoting != csv.QUOTE_NONE, 0
    while at < len(lines):
        cells, count, is_wrong = lines[at].rstrip("\r\n").split(delimiter), 1, False
        if delimiter == " " or (has_quotes and '"' in lines[at]):
            rest = (lines[index] for index in range(at, len(lines)))
            reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                cells, count = next(reader), reader.line_num
            except csv.Error:
                is_wrong = True
        if "".join(cells).strip():
            yield _Row(cells, start + at, "".join(lines[at : at + count]), is_wrong)
        at += count


def _delimiter(lines: list[str], start: int, usual: str, options: CsvOptions) -> str:
    """The one that gives most rows as many cells as the first."""
    fits, has_data = dict[str, float](), options.is_headless
    for each in _DELIMITERS:
        first = next(rows := _rows(lines, start, each, options), None)
        width = len(options.column_names or (first.cells if first else ()))
        if first and width > 1 and len(first.cells) > 1:
            is_right = [len(row.cells) == width for row in (first, *islice(rows, 20))]
            fits[each] = (sum(is_right) - first.is_quoted_wrongly / 2) / len(is_right)
            has_data = has_data or len(is_right) > 1
    perfect = [each for each, fit in fits.items() if fit == 1]
    if options.has_decimal_commas and len(perfect) == 2 and "," in perfect:
        return next(each for each in perfect if each != ",")
    if len(perfect) > 1 and has_data and not usual == perfect[0] == "\t":
        one, other, *_ = perfect
        raise BrokenFileError(
            f"both {one!r} and {other!r} could be what is between the cells. To choose, "
            f"{option('delimiter', one)}",
            start,
        )
    return max(fits, key=lambda each: (fits[each], each == "\t", each == usual), default=usual)


def _has_spaces(rows: list[_Row], delimiter: str, has_header: bool) -> bool:
    """Whether a space follows each delimiter, and is no part of a text such as a completion."""
    mark = re.escape(delimiter)

    def is_spaced(row: _Row) -> bool:
        outline = _outline(row)
        return f"{delimiter} " in outline and not re.search(rf"{mark}[^ \r\n{mark}]", outline)

    if delimiter == " " or (has_header and is_spaced(rows[0])):
        return True
    if not (body := rows[has_header:]) or not all(map(is_spaced, body)):
        return False
    is_wide = len(body) > 1 and len(body[0].cells) > 2
    has_numbers = all(_NUMBER.fullmatch(row.cells[-1].strip()) for row in body)
    return is_wide or has_numbers or any(f'{delimiter} "' in _outline(row) for row in body)


def _outline(row: _Row) -> str:
    """Its text, without what is between quotes."""
    return _QUOTED.sub('""', row.text)


def _names(row: _Row, has_header: bool, known: Collection[str]) -> list[str]:
    """Those that are missing or repeated are made up as in stock."""
    if not has_header:
        return list(map(str, range(len(row.cells))))
    if not is_utf8(row.text):
        raise BrokenFileError(NOT_UTF8, row.line)
    cells = [cell if cell in known else cell.strip() for cell in row.cells]
    taken, counts, names = set(cells), Counter[str](), []
    for place, cell in enumerate(cells):
        name = cell = cell or f"Unnamed: {place}"
        while counts[cell] and (name == cell or name in taken):
            name = f"{cell}.{counts[cell]}"
            counts[cell] += 1
        counts[cell] = counts[cell] or 1
        taken.add(name)
        names.append(name)
    return names


def _has_header(
    rows: list[_Row], usual: str, delimiter: str, options: CsvOptions, known: Collection[str]
) -> bool:
    """Refuses unless it is plain, or the options say so."""
    first = [cell.strip() for cell in rows[0].cells]
    if options.header != "infer":
        return options.header == 0
    table = [[cell.strip() for cell in row.cells] for row in rows if len(row.cells) == len(first)]
    if options.column_names:
        if first != list(options.column_names) and _heads_numbers(table):
            raise BrokenFileError(
                f"this row looks like a header. To leave it out, {option('header', 0)}. If it is "
                f"data, {option('header', None)}",
                rows[0].line,
            )
        return first == list(options.column_names)
    if set(first) <= set(known):
        return True
    if count := _lines_of_title(rows, options.delimiter or [usual, "\t", ";", "|"]):
        reason = f"{max(first, key=len)!r:.60} looks like a title. To leave out what is above the "
        reason += f"column names, {option('skiprows', count)}"
    elif not options.delimiter and _is_split_at_spaces(rows):
        reason = f"spaces seem to be between the cells. If so, {option('delimiter', ' ')}"
    elif _is_data(table) if len(rows) > 1 else all(map(_NUMBER.fullmatch, first)):
        reason = (
            f"the first row looks like data: {rows[0].text.strip()!r:.60}. To name the columns, "
        )
        reason += f"{option('column_names', ['a', 'b'])}, or to number them, header=None"
    elif rows[0].is_quoted_wrongly and delimiter != "\t":
        reason = f"the quotes are not those of CSV. If they are text, {option('quoting', 3)}"
    elif len(table) > 3 and len(rows[1].cells) == len(first) and _is_odd(table[1:]):
        above = rows[1].line - 1
        reason = (
            "the next row has text where all below it have numbers. If that names the columns, "
            f"{option('skiprows', above)}. To leave it out, as a row of units, "
            f"{option('skiprows', [*range(rows[0].line - 1), above])}"
        )
    else:
        return True
    if "column_names" not in reason:
        reason += ". If there is no header, set column_names"
    as_it_is = f"If this row names the columns and the rest is data, {option('header', 0)}"
    raise BrokenFileError(f"{reason}. {as_it_is}", rows[0].line)


def _lines_of_title(rows: list[_Row], delimiters: Iterable[str]) -> int:
    """A title is one cell above a table, or a few in a row that a spreadsheet has padded."""
    first = rows[0].cells
    if len(first) == 1:
        outlines = list(map(_outline, rows))
        found = (_start_of_table([row.count(each) for row in outlines]) for each in delimiters)
        place = next(filter(None, found), 0)
        return rows[place].line - 1 if place else 0
    if first[-1].strip():
        return 0
    named, *filled = (sum(bool(cell.strip()) for cell in row.cells) for row in rows)
    is_short = 2 * named <= len(first) or filled[:1] == [len(first)]
    if not is_short or (usual := median(filled or [0])) <= named:
        return 0
    if _heads_numbers([row.cells for row in rows if len(row.cells) == len(first)]):
        return 0
    return next(row.line - 1 for row, its in zip(rows[1:], filled, strict=True) if its >= usual)


def _start_of_table(delimiters: list[int]) -> int:
    """The first row with as many delimiters as nearly all of the later ones, or else 0."""
    later = delimiters[max(1, min(len(delimiters) // 2, len(delimiters) - 2)) :]
    for count, rows in Counter(later).most_common(1):
        if count and rows > 1 and rows >= 0.9 * len(later) - (len(later) > 2):
            return delimiters.index(count)
    return 0


def _is_split_at_spaces(rows: list[_Row]) -> bool:
    """Whether what seems to be one column has as many words in each row, half of them numbers."""
    words = [row.text.split() for row in rows[1:]]
    if len(rows[0].cells) > 1 or len(words) < 2 or {len(each) for each in words} != {len(words[0])}:
        return False
    numbers = sum(bool(_NUMBER.fullmatch(word)) for each in words for word in each)
    return len(words[0]) > 1 and 2 * numbers >= len(words) * len(words[0])


def _columns(table: list[list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Each cell of the first row, with the values below it."""
    first, *rest = table
    for name, *cells in zip(first, *(row for row in rest if row != first), strict=True):
        yield name, [cell for cell in cells if cell not in _NO_VALUE]


def _above_numbers(table: list[list[str]]) -> Iterator[str]:
    """The cells of the first row that have only numbers below them."""
    return (name for name, cells in _columns(table) if cells and all(map(_NUMBER.fullmatch, cells)))


def _heads_numbers(table: list[list[str]]) -> bool:
    return not all(name in _NO_VALUE or _NUMBER.fullmatch(name) for name in _above_numbers(table))


def _is_odd(table: list[list[str]]) -> bool:
    """Whether the first row has no number where the others do, but text, or nothing but dashes."""
    if any(map(_NUMBER.fullmatch, _above_numbers(table))):
        return False
    is_dashed = set(table[0]) <= {"", "-"} and bool(list(_above_numbers(table)))
    return is_dashed or _heads_numbers(table)


def _is_data(table: list[list[str]]) -> bool:
    """Whether more cells of the first row are like those below them than are unlike."""
    has_index = not table[0][0] and len({row[0] for row in table}) == len(table)
    if has_index or _heads_numbers(table) or "".join(table[0]).lower() in ("ab", "abc", "xy"):
        return False
    is_scale, votes = _is_scale(table), 0
    for name, cells in _columns(table):
        if name in _NO_VALUE or (is_scale and _NUMBER.fullmatch(name)):
            continue
        if _YEAR.fullmatch(name) and 2 * sum(bool(_YEAR.fullmatch(c)) for c in cells) <= len(cells):
            continue
        shapes, own = Counter(map(_shape, cells)), _shape(name)
        if name in cells or (own and 2 * shapes[own] >= len(cells) > 0):
            votes += 1
        elif len(shapes) == 1 and "" not in shapes:
            votes -= 1
    return votes > 0


def _is_scale(table: list[list[str]]) -> bool:
    """Whether the first row's numbers count the columns, as in pandas, or rise like wavelengths."""
    places = [at for at, name in enumerate(table[0]) if re.fullmatch(r"\d+(\.\d+)?", name)]
    names, *below = ([row[at] for at in places] for row in table)
    if names == list(map(str, range(len(names)))):
        are_integers = all(cell.isdigit() for row in below for cell in row)
        return not are_integers or (len(names) > 3 and not all(map(_rises, below)))
    return len(names) >= 10 and _rises(names) and not all(map(_rises, below))


def _rises(cells: list[str]) -> bool:
    try:
        return all(one < other for one, other in pairwise(map(float, cells)))
    except ValueError:
        return False


def _shape(cell: str) -> str:
    """What values of one kind share, and a name does not have. Empty for a few plain words."""
    if _NUMBER.fullmatch(cell):
        return "number"
    if cell.lower() in ("true", "false"):
        return "boolean"
    if match := _FILE_OR_URL.fullmatch(cell):
        return match[1] or match[2]
    if len(cell.split(maxsplit=4)) > 4 or cell.endswith(tuple(".!?\u3002\uff01\uff1f")):
        return "sentence"
    if re.fullmatch(r"[\da-f-]{8,}", cell):
        return "code"
    return re.sub(r"\d+", "0", cell) if re.search(r"\d", cell) else ""
