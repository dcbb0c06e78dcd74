"""One CSV or TSV file as a part."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from hfx.data.schema import Schema
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.csv.cells import Block, cells_of, filled_rows, fitting, sorted_out
from hfx.sources.csv.header import read_header
from hfx.sources.csv.records import Quotes, Record, end_of_records, quotes_in
from hfx.sources.csv.types import PADDING, UNSEEN, CsvTypes
from hfx.sources.inflate import inflated
from hfx.sources.lines import (
    BrokenFileError,
    count_of,
    places_of,
    read_up_to,
    rejected,
    whole_lines,
)
from hfx.sources.media import MediaFiles
from hfx.stores.base import File

_SURVEYED_AT_ONCE = 1 << 20


class _Parsed(NamedTuple):
    """What one block held."""

    cells: pa.Table
    table: pa.Table
    types: CsvTypes | None
    # Each with its line, counted from the block's first.
    bad: list[tuple[int, Record]]
    lines: int
    weight: int


class CsvPart(Part):
    """Parses blocks of records on idle cores, while it reads the next."""

    def __init__(self, file: File, name: str, delimiter: str, given: Schema | None) -> None:
        self._file, self.schema = file, given
        self.name, self.files, self.weight = name, [file], file.info.size
        try:
            self.header = read_header(file, delimiter, list(given.spec) if given else [])
        except BrokenFileError as error:
            raise error.located(file, 1) from None
        if file.identity and not (given and given.has_media):
            self.identity = f"{file.identity} {self.header.delimiter!r}"

    @property
    def unread_types(self) -> CsvTypes:
        padding = dict.fromkeys(self.header.padding, UNSEEN | {PADDING})
        return CsvTypes(dict.fromkeys(self.header.names, UNSEEN) | padding)

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        batches = self._batches(context) if self.header.names else ()
        return MediaFiles.beside(self._file).embedded(batches, self.schema or Schema({}), context)

    def _batches(self, context: ReadContext) -> Iterator[Batch]:
        types, line = cast("CsvTypes | None", context.types), self.header.line
        skip = context.skip_bad_lines

        def parsed(block: Block | BrokenFileError) -> _Parsed | BrokenFileError:
            return self._parse(block, types, context) if isinstance(block, Block) else block

        for each in context.pool.map(parsed, self._blocks(context.batch_bytes)):
            if isinstance(each, BrokenFileError):
                raise each.located(self._file, line)
            rejects = [
                rejected(self._file, self.name, line + within, bad.fault or "", bad.text, skip)
                for within, bad in each.bad
            ]
            table, line = each.table, line + each.lines
            if types and each.types and (types := types.merge(each.types)) != each.types:
                table = types.typed(each.cells)  # A block ahead of it has shown more.
            yield Batch(table, each.weight, types, rejects)

    def _blocks(self, size: int) -> Iterator[Block | BrokenFileError]:
        """A fault comes in its turn, when the lines before it have been counted."""
        try:
            yield from self._cut(size, self.header.size, self._quotes)
        except BrokenFileError as error:
            yield error

    def _cut(self, size: int, start: int, find: Callable[[memoryview], Quotes]) -> Iterator[Block]:
        found: Quotes | None = None

        def end_of(view: memoryview) -> int:
            nonlocal found
            end = end_of_records(view, quotes := find(view), self.header.ending)
            found = quotes.before(end) if end else None
            return end

        with inflated(self._file, max(16 << 10, size // 64)) as (stream, raw):
            read_up_to(stream.readinto, start)
            used = 0
            for view in whole_lines(b"", stream.readinto, size, end_of):
                yield Block(view, found or find(view), raw.used - used)
                used, found = raw.used, None

    def _quotes(self, view: memoryview) -> Quotes:
        quotes = quotes_in(view, self.header.delimiter)
        return quotes if not len(quotes.edges) or self._has_quoting else Quotes()

    @cached_property
    def _has_quoting(self) -> bool:
        """Much TSV is written without. Then some quote is one that no CSV writer would leave."""
        if self.header.delimiter != b"\t":
            return True

        def regular(view: memoryview) -> Quotes:
            quotes = quotes_in(view, b"\t")
            return quotes if quotes.is_regular else Quotes(is_regular=False)

        for block in self._cut(_SURVEYED_AT_ONCE, self.header.size, regular):
            edges = block.quotes.edges
            if block.quotes.is_open or not block.quotes.is_regular:
                return False
            if np.any(edges[2::2] == edges[1:-1:2] + 1):  # Only a writer doubles a quote.
                break
        return True

    def _parse(self, block: Block, types: CsvTypes | None, context: ReadContext) -> _Parsed:
        cells, bad = cells_of(block, self.header)
        filled = filled_rows(cells)
        if wanted := context.columns:
            cells = cells.select([name for name in cells.column_names if name in wanted])
        cells = cells if filled is None else cells.filter(filled)
        if types:
            table = (types := types.after(cells)).typed(cells)
        else:
            table, misfits = self._with_features(cells, context.skip_bad_lines)
            records = sorted_out(block, self.header)[0] if misfits else []
            places = range(len(cells)) if filled is None else np.flatnonzero(filled)
            bad += [records[places[row]]._replace(fault=fault) for row, fault in misfits]
        ending = self.header.ending
        starts = np.array([each.start for each in sorted(bad)])
        lines = np.searchsorted(places_of(block.data, ending), starts).tolist() if bad else []
        located = list(zip(lines, sorted(bad), strict=True))
        return _Parsed(cells, table, types, located, count_of(block.data, ending), block.weight)

    def _with_features(self, cells: pa.Table, skip: bool) -> tuple[pa.Table, list[tuple[int, str]]]:
        assert self.schema
        tables, misfits = [self.schema.arrow.empty_table()], []
        for each in fitting(cells, self.schema):
            if isinstance(each, tuple):
                misfits.append(each)
                if not skip:
                    break
            else:
                tables.append(each)
        return pa.concat_tables(tables), misfits
