"""Turn a block of records into cells of text, and those into given features."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hfx.common.errors import HfxError
from hfx.common.text import counted
from hfx.data.cast import cast_table
from hfx.data.schema import Schema
from hfx.data.spec import Spec, describe, kind
from hfx.sources.csv.header import Header
from hfx.sources.csv.records import Quotes, Record, records_in
from hfx.sources.lines import AS_UTF8

_STEP_BYTES, _STEP_BYTES_PER_COLUMN = 512 << 10, 16 << 10


class Block(NamedTuple):
    """Whole records."""

    data: memoryview
    quotes: Quotes
    # The bytes of the stored file that it took.
    weight: int


def cells_of(block: Block, header: Header) -> tuple[pa.Table, list[Record]]:
    """A row for each record, and the records that make none."""
    if not (block.quotes.is_open or len(block.quotes.faults)):
        for step in (_step(block.data, len(header.names)), None):  # A long record needs no steps.
            with suppress(pa.ArrowInvalid):
                return _split(block.data, block.quotes, header, step), []
    good, bad = sorted_out(block, header)
    return _split(memoryview(b"\n".join(each.text for each in good)), block.quotes, header), bad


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


def fitting(
    cells: pa.Table, schema: Schema, start: int = 0
) -> Iterator[pa.Table | tuple[int, str]]:
    """Runs of rows with these features, and between them each row that does not fit, and why."""
    try:
        columns = {name: _read_as(cells[name], name, schema) for name in cells.column_names}
        yield cast_table(pa.table(columns) if columns else cells, schema)
    except HfxError as error:
        if len(cells) < 2:
            yield start, str(error).rstrip(".")
        else:
            yield from fitting(cells[: (half := len(cells) // 2)], schema, start)
            yield from fitting(cells[half:], schema, start + half)


def _step(data: memoryview, columns: int) -> int | None:
    """Arrow is twice as fast in steps, but loses the LF of a quoted CRLF that a step cuts."""
    least = max(_STEP_BYTES, _STEP_BYTES_PER_COLUMN * columns)
    sizes = range(least, least + 64)
    return next((size for size in sizes if b"\r" not in bytes(data[size - 1 :: size])), None)


def _split(data: memoryview, quotes: Quotes, header: Header, step: int | None = None) -> pa.Table:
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
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _fault(record: Record, header: Header) -> str | None:
    if record.cells != len(header.names):
        return (
            f"it has {counted(record.cells, 'cell')}, and the header on line {header.line} has "
            f"{len(header.names)}. A cell that holds {header.delimiter.decode()!r} or a line break "
            "needs quotes, and no title may be above the header"
        )
    try:
        record.text.decode()
    except UnicodeDecodeError:
        return f"it is not UTF-8. {AS_UTF8}"
    return None


def _read_as(cells: pa.ChunkedArray, name: str, schema: Schema) -> pa.ChunkedArray:
    """Text that stands for a number, a date or a label. `cast_table` does the rest."""
    spec: Spec = schema.spec[name]
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    try:
        if kind(spec) == "ClassLabel":
            codes = {label: str(code) for code, label in enumerate(spec["names"])}
            texts = pc.unique(cells)
            numbers = pa.array([codes.get(text, text) for text in texts.to_pylist()], pa.string())
            return numbers.cast(pa.int64()).take(pc.index_in(cells, texts))
        if kind(spec) != "Value":
            return cells
        if not pa.types.is_floating(target := schema.arrow.field(name).type):
            return cells.cast(target)
        numbers = cells.cast(pa.float64())
        huge = cells.filter(pc.greater_equal(pc.abs(numbers), 2.0**53)).to_pylist()
        if not any(map(_is_lost, huge)):
            return numbers
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    raise HfxError(f"{cells[0].as_py()!r:.60} in column {name!r} is no {describe(spec)}")


def _is_lost(text: str) -> bool:
    """Whether a float would round this integer, or turn this number into infinity."""
    if abs(float(text)) == float("inf"):
        return "inf" not in text.lower()
    return text.lstrip("+-").isdigit() and int(text) != float(text)
