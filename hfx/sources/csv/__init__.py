"""CSV and TSV files."""

import csv
import posixpath
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.common.threads import map_io
from hfx.data.infer import is_outgrown
from hfx.data.schema import Schema
from hfx.format.manifest import Details
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Batch, ReadContext, Source, Split
from hfx.sources.csv.dialect import (
    Block,
    CsvOptions,
    Quotes,
    cells_of,
    end_of_records,
    filled_rows,
    leave_out_lines,
    option,
    quotes_in,
    sorted_out,
    swallowed_rows,
    without_spaces,
)
from hfx.sources.csv.header import is_total, read_header
from hfx.sources.csv.types import CsvTypes, with_features
from hfx.sources.formats import Description, Format, Groups, Input, Request
from hfx.sources.lines import (
    COMPRESSED,
    BrokenFileError,
    LinesPart,
    LongLineError,
    Record,
    Text,
    count_of,
    fitting,
)

_USUAL = {"csv": ",", "tsv": "\t"}


class _Parsed(NamedTuple):
    """What one block held."""

    cells: pa.Table
    table: pa.Table
    types: CsvTypes | None
    bad: list[Record]
    lines: int
    weight: int
    # Whether its last row holds totals. None if it has no row.
    ends_in_total: bool | None
    is_last: bool


class CsvPart(LinesPart):
    """Parses blocks of records on idle cores, while it reads the next."""

    def __init__(
        self, each: Input, given: Schema | None, options: dict[str, Any], known: Collection[str]
    ) -> None:
        super().__init__(each, given, options)
        self.options = CsvOptions(**options.get("csv_options", {}))
        with self.open() as text:
            leave_out_lines(text, self.options)
            self.header = read_header(text, _USUAL[each.format or ""], self.options, known)
        self.identity = self.identity and f"{self.identity} {self.header}"

    def parse(self, text: Text, context: ReadContext) -> Iterator[Batch]:
        if not self.header.names:
            text.skip(sys.maxsize)  # For its digest.
            return
        types = cast("CsvTypes | None", context.types)
        ends_in_total = False

        def parse(block: Block) -> _Parsed:
            return self._parse(block, types, context)  # With the types that are known by then.

        for each in text.map(parse, self._cut(text, self._quotes)):
            rejects = [text.reject(text.line + bad.line, bad.fault, bad.text) for bad in each.bad]
            text.line += each.lines
            table = each.table
            types = types and each.types and types.merge(each.types)
            if types and is_outgrown(each.types, types):  # A block ahead has shown more.
                table = types.typed(each.cells, self.options)
            ends_in_total = ends_in_total if each.ends_in_total is None else each.ends_in_total
            if each.is_last:
                self._require_no_doubt(types, ends_in_total)
            yield Batch(table, each.weight, types, rejects)

    def _require_no_doubt(self, types: CsvTypes | None, ends_in_total: bool) -> None:
        if ends_in_total and self.options.skipfooter is None:
            raise HfxError(
                f"The last row of {self.file} seems to hold totals. To leave it out, "
                f"{option('skipfooter', 1)}. To keep it, skipfooter=0."
            )
        if types and (ambiguity := types.ambiguity(self.header, self.options)):
            raise HfxError(f"In {self.file}, {ambiguity}.")

    def _cut(self, text: Text, find: Callable[[memoryview], Quotes]) -> Iterator[Block]:
        found: Quotes | None = None

        def end_of(view: memoryview) -> int:
            nonlocal found
            end = end_of_records(view, quotes := find(view), self.header.ending)
            found = quotes.before(end) if end else None
            return end

        leave_out_lines(text, self.options)
        text.skip(self.header.size)
        text.line = self.header.line
        try:
            for view in text.blocks(end_of):
                yield Block(view, found or find(view), text.weight(), text.is_at_end)
                found = None
        except LongLineError as error:
            error.reason += f". If a quote there is text, {option('quoting', 3)}"
            raise
        if not text.is_at_end:
            yield Block(memoryview(b""), Quotes(), 0, True)

    def _quotes(self, view: memoryview) -> Quotes:
        quotes = quotes_in(view, self.header.delimiter, self.header.has_spaces)
        return quotes if not len(quotes.edges) or self._has_quoting else Quotes()

    @cached_property
    def _has_quoting(self) -> bool:
        """Much TSV is written without. Then some quote is one that no CSV writer would leave."""
        if self.options.quoting is not None:
            return self.options.quoting != csv.QUOTE_NONE
        if self.header.delimiter != b"\t" or self.header.has_spaces:
            return True

        def regular(view: memoryview) -> Quotes:
            quotes = quotes_in(view, b"\t")
            return quotes if quotes.is_regular else Quotes(is_regular=False)

        doubted = None
        with self.open() as text:
            for view, quotes, *_ in self._cut(text, regular):
                if quotes.is_open or not quotes.is_regular:
                    return False
                is_written = quotes.has_doubled  # Only a writer doubles a quote.
                for line, are_tokens in swallowed_rows(view, quotes, self.header):
                    if are_tokens and not is_written:
                        return False
                    if are_tokens or not is_written:
                        doubted = doubted or text.line + line
                if is_written:
                    break
                text.line += count_of(view, self.header.ending)
            if doubted:
                raise BrokenFileError(
                    "a quote here would swallow whole rows, up to the next quote. If quotes are "
                    f"text, {option('quoting', 3)}. If they enclose a cell, quoting=0",
                    doubted,
                )
        return True

    def _parse(self, block: Block, types: CsvTypes | None, context: ReadContext) -> _Parsed:
        header, options = self.header, self.options
        if header.has_spaces:
            data = without_spaces(block.data, header.delimiter, bool(len(block.quotes.edges)))
            block = block._replace(data=data, quotes=self._quotes(data))
        cells, bad = cells_of(block, header, options.na_values)
        filled = filled_rows(cells)
        cells = cells if filled is None else cells.filter(filled)
        total = is_total([each[-1].as_py() for each in cells.columns]) if len(cells) else None
        if wanted := context.columns:
            cells = cells.select([name for name in cells.column_names if name in wanted])
        if types:
            types = types.after(cells, options)
            table = types.typed(cells, options)
        else:
            assert self.schema
            build = partial(with_features, schema=self.schema, options=options)
            tables, misfits = fitting(cells, build, (HfxError,), not context.skip_bad_lines)
            table = pa.concat_tables([self.schema.empty_table(), *tables])
            records = sorted_out(block, header)[0] if misfits else []
            places = range(len(cells)) if filled is None else np.flatnonzero(filled)
            for row, fault in misfits.items():
                bad.append(records[places[row]]._replace(fault=fault.rstrip(".")))
        bad.sort(key=lambda record: record.start)
        lines = count_of(block.data, header.ending)
        return _Parsed(cells, table, types, bad, lines, block.weight, total, block.is_last)


def _source(groups: Groups, request: Request) -> Source:
    splits, notes, given = [], list[str](), request.schema
    for key, inputs in groups.items():
        options, known = request.read_options(key), request.known_columns(key[0])
        earlier = options.pop("csv_options", {})
        if own := CsvOptions.checked(request.options.get("csv_options"), earlier):
            options["csv_options"] = own
        names = {*known, *(request.columns or ())}
        parts = map_io(partial(CsvPart, given=given, options=options, known=names), inputs)
        headed = [part for part in parts if part.header.names]
        if not headed and len(groups) == 1:
            raise HfxError(f"{inputs[0]} is empty: the source holds no records.")
        for part in headed:
            _require_features(part, request.columns)
        notes += [*_differences(headed)][:1]
        types = reduce(CsvTypes.merge, (CsvTypes.of_header(part.header) for part in parts))
        inferred = None if given else types.appended_to(known)
        splits.append(Split(*key, parts, given, inferred, details=Details(read_options=options)))
    return Source(splits, notes=notes)


def _require_features(part: CsvPart, columns: Sequence[str] | None) -> None:
    for name in part.header.names:
        if part.schema and name not in part.schema.spec and name in (columns or [name]):
            raise HfxError(
                f"{part.files[0]} has the column {name!r}, which the features lack. Add it to "
                "them, or leave it out with --columns. If that is no name, set column_names or "
                "skiprows in csv_options."
            )


def _differences(parts: Sequence[CsvPart]) -> Iterator[str]:
    first = _named(parts[0]) if parts else set()
    for part in parts[1:]:
        if first.isdisjoint(own := _named(part)):
            is_namesake = posixpath.basename(part.name) == posixpath.basename(parts[0].name)
            pattern = "{config}/{split}.*" if is_namesake else "{config}.*"
            raise HfxError(
                f"{part.files[0]} shares no column with {parts[0].files[0]}. If its header is "
                "missing, set column_names in csv_options. If it is another table, convert it on "
                f"its own, or give each file a config: --pattern '{pattern}'."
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
    problems = [f"It splits cells at {assumed!r}, not at {min(others)!r}."] if others else []
    if any(part.header.has_spaces for part in parts):
        problems.append("It keeps the spaces after the delimiters.")
    return Description(
        f"{' and '.join(sorted(formats)).upper()} table",
        problems,
        "It turns 00001 into 1 and NA into null, and can fail on late values.",
        ["The features come from the first rows. convert takes them from all rows."],
    )


_table = partial(
    Format,
    source=_source,
    describe=_describe,
    options=("features", "encoding", "csv_options"),
    stock_builder="csv",
)

CSV = _table("csv", suffix=rf"\.csv({COMPRESSED})?")
TSV = _table("tsv", suffix=rf"\.tsv({COMPRESSED})?")
