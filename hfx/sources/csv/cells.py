"""Turn a block of records into cells of text, and those into typed columns.

Each cell is judged alone, so the result does not depend on how the rows are cut into blocks.
"""

import codecs
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hfx.common.errors import HfxError
from hfx.common.text import counted
from hfx.data.batches import offsets_of
from hfx.data.cast import cast_table, with_json_parsed
from hfx.data.infer import InferredTypes
from hfx.data.schema import Schema
from hfx.data.spec import Spec, describe, kind, value
from hfx.sources.csv.dialect import Header, Quotes, Record, records_in
from hfx.sources.lines import NOT_UTF8

_TYPES = ("null", "bool", "int64", "float64")
# Not types: a column without name or values is left out, and one of decimal commas is refused.
PADDING, _COMMAS = "padding", "commas"
UNSEEN = frozenset([*_TYPES, _COMMAS])

_BOOLEANS = ("true", "false", "True", "False", "TRUE", "FALSE")
_WITH_COMMAS = r"-?(\d+,\d+([eE][-+]?\d+)?|\d{1,3}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+,\d+)"
_SURE_DIGITS = 15  # A float64 keeps any number of so many digits, within its range.
_GLANCE = 16
_STEP_BYTES, _STEP_BYTES_PER_COLUMN = 512 << 10, 16 << 10
_IS_DIGIT, _MAY_FOLLOW_ZERO = (np.isin(range(256), list(each)) for each in (b"0123456789", b".eE"))

Readings = frozenset[str]


@dataclass(frozen=True)
class CsvTypes(InferredTypes):
    """For each column, the ways in which all its cells so far can be read."""

    readings: Mapping[str, Readings]

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        kept = {name: each for name, each in self.readings.items() if PADDING not in each}
        return Schema({name: value(_type(each)) for name, each in kept.items()})

    def merge(self, other: "CsvTypes") -> "CsvTypes":
        ours = self.readings
        shared = {name: each & ours.get(name, each) for name, each in other.readings.items()}
        return self if shared.items() <= ours.items() else CsvTypes({**ours, **shared})

    def with_text(self, names: Iterable[str]) -> "CsvTypes":
        return self.merge(CsvTypes({name: frozenset() for name in names if name in self.readings}))

    def after(self, cells: pa.Table) -> "CsvTypes":
        columns = zip(cells.column_names, cells.columns, strict=True)
        return self.merge(CsvTypes({name: _left(self.readings[name], it) for name, it in columns}))

    def typed(self, cells: pa.Table) -> pa.Table:
        """`cells` must be among those that these types come from."""
        there = set(cells.column_names)
        fields = pa.schema(each for each in self.schema.arrow if each.name in there)
        columns = [
            pa.nulls(len(cells)) if each.type == pa.null() else cells[each.name].cast(each.type)
            for each in fields
        ]
        return pa.Table.from_arrays(columns, schema=fields) if columns else cells.select([])

    def with_commas(self) -> list[str]:
        """The columns of numbers with decimal commas, or commas between thousands."""
        return [name for name, each in self.readings.items() if each == {_COMMAS}]

    def to_json(self) -> Any:
        return {name: sorted(each) for name, each in self.readings.items()}

    def from_json(self, content: Any) -> "CsvTypes":
        return self.merge(CsvTypes({name: frozenset(each) for name, each in content.items()}))


def _type(readings: Readings) -> str:
    return next((each for each in _TYPES if each in readings), "string")


def _left(readings: Readings, column: pa.ChunkedArray) -> Readings:
    if not readings or column.null_count == len(column):
        return readings
    column = column.drop_null() if column.null_count else column
    # Text nearly always shows at once, and a cast is slow to fail on it.
    if readings := readings & _readings(column[:_GLANCE].combine_chunks(), UNSEEN):
        readings &= _readings(column.combine_chunks(), readings)
    return readings


def _readings(cells: pa.Array, wanted: Readings) -> set[str]:
    if "bool" in wanted and not pc.is_in(cells, pa.array(_BOOLEANS)).false_count:
        return {"bool"}
    if "int64" in wanted and (numbers := _numbers(cells, pa.int64())) is not None:
        is_small = -(2**53) <= int(numbers.min()) <= int(numbers.max()) <= 2**53
        if not pc.equal(cells, "-0").true_count:
            return {"int64", "float64", _COMMAS} if is_small else {"int64"}
    if "float64" in wanted and _are_floats(cells):
        return {"float64", _COMMAS}
    if _COMMAS in wanted:
        others = cells.filter(pc.invert(pc.match_substring_regex(cells, f"^{_WITH_COMMAS}$")))
        return {_COMMAS} if not len(others) or _are_floats(others) else set()
    return set()


def _numbers(cells: pa.Array, arrow_type: pa.DataType) -> npt.NDArray[Any] | None:
    """Only if they begin and end plainly: Arrow also takes +1, 007, 0x1F, .5, 5. and nan."""
    data, offsets = np.frombuffer(cells.buffers()[2], np.uint8), offsets_of(cells)
    starts, stops = offsets[:-1] + (data[offsets[:-1]] == ord("-")), offsets[1:]
    first, second, last = (data.take(at, mode="clip") for at in (starts, starts + 1, stops - 1))
    is_padded = (first == ord("0")) & (starts + 1 < stops) & ~_MAY_FOLLOW_ZERO[second]
    if (_IS_DIGIT[first] & _IS_DIGIT[last] & ~is_padded).all():
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(arrow_type))
    return None


def _are_floats(cells: pa.Array) -> bool:
    if (numbers := _numbers(cells, pa.float64())) is None:
        return False
    is_extreme = (abs(numbers) >= 2**53) | (abs(numbers) < 1e-300)
    is_long = (np.diff(offsets_of(cells)) > _SURE_DIGITS) & ~is_extreme
    long = cells.filter(is_long)
    unusual = long.filter(pc.not_equal(pa.array(numbers[is_long]).cast(pa.string()), long))
    doubtful = pc.unique(pa.concat_arrays([unusual, cells.filter(is_extreme)]))
    return all(map(_is_kept, doubtful.to_pylist()))


def _is_kept(text: str) -> bool:
    """Whether a float64 gives these digits back. A long integer is more likely an id."""
    try:
        written, number = Decimal(text), float(text)
    except ArithmeticError:  # An exponent of many digits.
        return False
    if text.lstrip("-").isdigit():
        return written.copy_abs() <= 2**53
    digits = len(written.as_tuple().digits)
    return written in (Decimal(repr(number)), Decimal(f"{number:.{digits - 1}e}"))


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
        yield cast_table(with_json_parsed(pa.table(columns) if columns else cells, schema), schema)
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
        return NOT_UTF8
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
