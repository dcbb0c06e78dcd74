"""CSV and TSV files."""

import re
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
from hfx.sources.base import Batch, Part, ReadContext, Source, Split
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
from hfx.sources.formats import Description, Format, Groups, Input, Rank, Request
from hfx.sources.lines import (
    COMPRESSED,
    BrokenFileError,
    count_of,
    inflated,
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


_USUAL = {"csv": ",", "tsv": "\t"}
_TEXT = (value("string"), value("large_string"))


def _source(groups: Groups, request: Request) -> Source:
    def opened(each: Input) -> CsvPart:
        return CsvPart(each.files[0], each.name, _USUAL[each.format or ""], request.schema)

    splits, notes, warnings = [], list[str](), list[str]()
    for key, inputs in groups.items():
        parts = map_io(opened, inputs)
        headed = [part for part in parts if part.header.names]
        if not headed and len(groups) == 1:
            raise HfxError(f"{inputs[0]} is empty: the source holds no records.")
        for part in headed:
            _require_features(part, request)
        notes += [*_differences(headed)][:1]
        warnings += [warning for part in headed for warning in _doubts(part)][:1]
        types = reduce(CsvTypes.merge, (part.unread_types for part in parts))
        types = types.with_text(_stored_as_text(request.appended_to, key[0]))
        splits.append(Split(*key, parts, request.schema, None if request.schema else types))
    return Source(splits, notes=notes, warnings=warnings)


def _stored_as_text(export: Snapshot | None, config: str) -> Iterator[str]:
    """Where earlier rows had the code 00601, an appended 10001 is no number either."""
    for split in export.splits if export else ():
        features = export.features_of(split) if export and split.config == config else {}
        yield from (name for name, spec in features.items() if spec in _TEXT)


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


def _doubts(part: CsvPart) -> Iterator[str]:
    names, where = part.header.names, f"{part.files[0]}, line {part.header.line}"
    is_counted = list(names) == list(map(str, range(len(names))))  # As pandas names columns.
    if not is_counted and all(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", n) for n in names):
        yield f"{where}: the column names are numbers. If that is a row, add a header above it."
    elif len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        yield (
            f"{where}: a space follows each delimiter. It stays in the names and cells, which "
            "makes numbers text. Save the file without those spaces."
        )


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
    rank=Rank.TABLE,
)

CSV = _table("csv", suffix=rf"\.csv({COMPRESSED})?")
TSV = _table("tsv", suffix=rf"\.tsv({COMPRESSED})?")
