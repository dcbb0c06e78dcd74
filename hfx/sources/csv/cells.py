"""Split a block of records into cells of text, and tell which records make no row."""

import codecs
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hfx.common.text import counted
from hfx.sources.csv.dialect import Header, Quotes, Record, records_in
from hfx.sources.lines import NOT_UTF8

_STEP_BYTES, _STEP_BYTES_PER_COLUMN = 512 << 10, 16 << 10


class Block(NamedTuple):
    """Whole records."""

    data: memoryview
    quotes: Quotes
    # The bytes of the stored file that it took.
    weight: int
    is_last: bool


def cells_of(block: Block, header: Header, nulls: Sequence[str]) -> tuple[pa.Table, list[Record]]:
    """A row for each record, and the records that make none."""
    if not (block.quotes.is_open or len(block.quotes.faults)):
        for step in (_step(block.data, len(header.names)), None):  # A long record needs no steps.
            with suppress(pa.ArrowInvalid):
                return _split(block.data, block.quotes, header, nulls, step), []
    good, bad = sorted_out(block, header)
    return _split(
        memoryview(b"\n".join(each.text for each in good)), block.quotes, header, nulls
    ), bad


def sorted_out(block: Block, header: Header) -> tuple[list[Record], list[Record]]:
    good, bad = [], []
    for record in records_in(block.data, block.quotes, header.delimiter):
        if not (fault := record.fault or _fault(record, header)):
            good.append(record)
        elif record.fault or record.text.strip(b' \t"' + header.delimiter):
            bad.append(record._replace(fault=fault))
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


def _fault(record: Record, header: Header) -> str | None:
    if record.cells != len(header.names):
        return (
            f"it has {counted(record.cells, 'cell')}, and the header on line {header.line} has "
            f"{len(header.names)}. A cell that holds {header.delimiter.decode()!r} or a line break "
            "needs quotes, and no title may be above the header. If the file is written otherwise, "
            "set skiprows, skipfooter, delimiter, quoting or column_names in csv_options "
            "(--csv-option)"
        )
    try:
        record.text.decode()
    except UnicodeDecodeError:
        return NOT_UTF8
    return None
