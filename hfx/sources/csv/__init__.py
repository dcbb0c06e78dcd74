"""CSV and TSV files."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.common.threads import map_io
from hfx.data.schema import Schema
from hfx.data.spec import value
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Batch, ReadContext, Source, Split
from hfx.sources.csv.cells import (
    PADDING,
    UNSEEN,
    Block,
    CsvTypes,
    cells_of,
    filled_rows,
    fitting,
    sorted_out,
)
from hfx.sources.csv.dialect import Quotes, Record, end_of_records, quotes_in, read_header
from hfx.sources.formats import Description, Format, Groups, Input, Request
from hfx.sources.lines import COMPRESSED, LinesPart, Text, count_of, known_columns, places_of
from hfx.stores.base import File

_USUAL = {"csv": ",", "tsv": "\t"}
_TEXT = (value("string"), value("large_string"))


class _Parsed(NamedTuple):
    """What one block held."""

    cells: pa.Table
    table: pa.Table
    types: CsvTypes | None
    # Each with its line, counted from the block's first.
    bad: list[tuple[int, Record]]
    lines: int
    weight: int


class CsvPart(LinesPart):
    """Parses blocks of records on idle cores, while it reads the next."""

    def __init__(self, file: File, name: str, delimiter: str, given: Schema | None) -> None:
        super().__init__(file, name, given, delimiter)
        with self.open() as text:
            self.header = read_header(text, delimiter, list(given.spec) if given else [])

    @property
    def unread_types(self) -> CsvTypes:
        padding = dict.fromkeys(self.header.padding, UNSEEN | {PADDING})
        return CsvTypes(dict.fromkeys(self.header.names, UNSEEN) | padding)

    def parse(self, text: Text, context: ReadContext) -> Iterator[Batch]:
        if not self.header.names:
            return
        types = cast("CsvTypes | None", context.types)
        blocks = self._cut(text, self._quotes)
        for each in text.map(lambda block: self._parse(block, types, context), blocks):
            rejects = [
                text.reject(text.line + at, bad.fault or "", bad.text) for at, bad in each.bad
            ]
            text.line += each.lines
            table = each.table
            if types and each.types and (types := types.merge(each.types)) != each.types:
                table = types.typed(each.cells)  # A block ahead of it has shown more.
            yield Batch(table, each.weight, types, rejects)
        if types and (names := types.with_commas()):
            raise HfxError(
                f"In {self.file}, the numbers of column {names[0]!r} have decimal commas, or group "
                "digits. Save them with points, or keep them as text with features=."
            )

    def _cut(self, text: Text, find: Callable[[memoryview], Quotes]) -> Iterator[Block]:
        found: Quotes | None = None

        def end_of(view: memoryview) -> int:
            nonlocal found
            end = end_of_records(view, quotes := find(view), self.header.ending)
            found = quotes.before(end) if end else None
            return end

        text.read(self.header.size)
        text.line = self.header.line
        for view in text.blocks(end_of):
            yield Block(view, found or find(view), text.weight())
            found = None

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

        with self.open() as text:
            for block in self._cut(text, regular):
                edges = block.quotes.edges
                if block.quotes.is_open or not block.quotes.is_regular:
                    return False
                if np.any(edges[2::2] == edges[1:-1:2] + 1):  # Only a writer doubles a quote.
                    break
                text.line += count_of(block.data, self.header.ending)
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


def _source(groups: Groups, request: Request) -> Source:
    def opened(each: Input) -> CsvPart:
        return CsvPart(each.files[0], each.name, _USUAL[each.format or ""], request.schema)

    splits, notes = [], list[str]()
    for key, inputs in groups.items():
        parts = map_io(opened, inputs)
        headed = [part for part in parts if part.header.names]
        if not headed and len(groups) == 1:
            raise HfxError(f"{inputs[0]} is empty: the source holds no records.")
        for part in headed:
            _require_features(part, request)
        notes += [*_differences(headed)][:1]
        types = reduce(CsvTypes.merge, (part.unread_types for part in parts))
        # Where earlier rows had the code 00601, an appended 10001 is no number either.
        known = known_columns(request, key[0])
        types = types.with_text(name for name, spec in known.items() if spec in _TEXT)
        splits.append(Split(*key, parts, request.schema, None if request.schema else types))
    return Source(splits, notes=notes)


def _require_features(part: CsvPart, request: Request) -> None:
    for name in part.header.names if request.schema else ():
        is_wanted = name in (request.columns or [name])
        if request.schema and is_wanted and name not in request.schema.spec:
            raise HfxError(
                f"{part.files[0]} has the column {name!r}, which the features lack. Add it to "
                "them, or leave it out with --columns."
            )


def _differences(parts: Sequence[CsvPart]) -> Iterator[str]:
    first = _named(parts[0]) if parts else set()
    for part in parts[1:]:
        if first.isdisjoint(own := _named(part)):
            raise HfxError(
                f"{part.files[0]} shares no column with {parts[0].files[0]}. If its header is "
                "missing, add it. If it is another table, convert it on its own, or give each "
                "file a config: --pattern '{config}.*'."
            )
        if own != first:
            yield (
                f"{part.name} and {parts[0].name} differ in the columns "
                f"{listed(sorted(own ^ first))}. Rows get nulls for those that their file lacks."
            )


def _named(part: CsvPart) -> set[str]:
    return set(part.header.names) - set(part.header.padding)


def _describe(splits: Sequence[Split], formats: set[str], _: Snapshot) -> Description:
    parts = [part for split in splits for part in split.parts if isinstance(part, CsvPart)]
    assumed = _USUAL[min(formats)]
    others = {part.header.delimiter.decode() for part in parts} - {assumed}
    return Description(
        f"{' and '.join(sorted(formats)).upper()} table",
        [f"It splits cells at {assumed!r}, not at {min(others)!r}."] if others else [],
        "It turns 00001 into 1 and NA into null, and can fail on late values.",
        ["The features come from the first rows. convert takes them from all rows."],
    )


_table = partial(
    Format,
    source=_source,
    describe=_describe,
    options=("features",),
    stock_builder="csv",
)

CSV = _table("csv", suffix=rf"\.csv({COMPRESSED})?")
TSV = _table("tsv", suffix=rf"\.tsv({COMPRESSED})?")
