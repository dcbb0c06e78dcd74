"""Find the quoted cells and the records in a block of CSV.

Arrow's parser takes any quoting without a word, and cannot tell a record's line.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from hfx.data.arrow.reshape import Integers
from hfx.sources.lines import after_last, places_of

_NOWHERE = np.zeros(0, np.int64)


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
