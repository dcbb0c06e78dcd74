"""The types of columns of text cells, and their values.

Each cell is judged alone, so the result does not depend on how the rows are cut into blocks.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from hfx.common.errors import HfxError
from hfx.data.batches import offsets_of
from hfx.data.cast import cast_table, with_json_parsed
from hfx.data.infer import InferredTypes
from hfx.data.reshape import Integers
from hfx.data.schema import Schema
from hfx.data.spec import Spec, describe, kind, value
from hfx.sources.csv.dialect import MISSING, CsvOptions, Header, option

# A reading is a type, or another thing that holds for all cells of a column:
_PADDING = "padding"  # They are empty, and it has no name.
_MARKS = "marks"  # They are marks for missing values.
_COMMAS = "commas"  # They are numbers, perhaps with commas.
_GROUPS = "groups"  # They are numbers whose points could lie between thousands.
_POINTED = "pointed"  # They are such numbers, and each has a point.
_UNSEEN = frozenset(["null", "bool", "int64", "float64", _MARKS, _COMMAS, _GROUPS, _POINTED])

_BOOLEANS = ("true", "false", "True", "False", "TRUE", "FALSE")
_SPACES = " \u00a0\u202f"
_WITH_COMMAS = (
    r"^-?(\d+,\d+([eE][-+]?\d+)?"  # 12,5
    rf"|\d{{1,3}}([,'{_SPACES[1:]}]\d{{3}})+(\.\d+)?"  # 1,234.5
    rf"|\d{{1,3}}([.'{_SPACES}]\d{{3}})+,\d+)$"  # 1.234,5
)
_WITH_GROUPS = r"^(0|-?[1-9]\d{0,2}(\.\d{3})*)$"
_SURE_DIGITS = 15  # A float64 keeps any number of so many digits, within its range.
_LARGEST_VERSION = 10_000
_GLANCE = 16
_MAY_BE_TYPED = re.compile(rf"[-+\d.,'eE{_SPACES}]+|{'|'.join(_BOOLEANS)}")
_MAY_BE_INTEGER = re.compile(r"-?\d+")
_ENDS_A_MARK = np.isin(range(256), [ord(each[-1]) for each in MISSING])
_IS_DIGIT, _MAY_FOLLOW_ZERO = (np.isin(range(256), list(each)) for each in (b"0123456789", b".eE"))


class Column(NamedTuple):
    """What the cells of a column have shown so far."""

    # The ways in which all of them can be read.
    readings: frozenset[str] = _UNSEEN
    # Bit 31 of the first is set once a cell was 3.1, and of the second once one was 3.10.
    bare: int = 0
    padded: int = 0
    # Whether a cell was a mark for a missing value. Only the cells that are being typed count.
    has_marks: bool = False

    @property
    def type(self) -> str:
        if _MARKS in self.readings and "null" not in self.readings:
            return "string"
        types = (each for each in ("null", "bool", "int64", "float64") if each in self.readings)
        return next(types, "string")

    def merge(self, other: "Column") -> "Column":
        bare, padded = self.bare | other.bare, self.padded | other.padded
        readings = frozenset() if bare & padded else self.readings & other.readings
        has_marks = self.has_marks or other.has_marks
        return Column(readings, bare, padded, has_marks) if readings else Column(readings)


@dataclass(frozen=True)
class CsvTypes(InferredTypes):
    """The types of a table's columns."""

    columns: Mapping[str, Column]

    @classmethod
    def of_header(cls, header: Header) -> "CsvTypes":
        padding = dict.fromkeys(header.padding, Column(_UNSEEN | {_PADDING}))
        return cls(dict.fromkeys(header.names, Column()) | padding)

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        kept = {name: each for name, each in self.columns.items() if _PADDING not in each.readings}
        return Schema({name: value(each.type) for name, each in kept.items()})

    def merge(self, other: "CsvTypes") -> "CsvTypes":
        ours = self.columns
        shared = {name: each.merge(ours.get(name, each)) for name, each in other.columns.items()}
        return self if shared.items() <= ours.items() else CsvTypes({**ours, **shared})

    def appended_to(self, stored: Spec) -> "CsvTypes":
        """After the code 00601, 10001 is text too. After numbers, nothing but NA is nulls."""
        known = {}
        for name in stored.keys() & self.columns.keys():
            dtype = stored[name]["dtype"] if kind(stored[name]) == "Value" else ""
            if dtype in ("string", "large_string"):
                known[name] = Column(frozenset())
            elif dtype == "bool":
                known[name] = Column(_UNSEEN - {_MARKS})
            elif re.match("u?int|float", dtype):
                known[name] = Column(_UNSEEN - {_MARKS, "bool"})
        return self.merge(CsvTypes(known))

    def after(self, cells: pa.Table, options: CsvOptions) -> "CsvTypes":
        pairs = zip(cells.column_names, cells.columns, strict=True)
        return self.merge(CsvTypes({n: _after(self.columns[n], it, options) for n, it in pairs}))

    def typed(self, cells: pa.Table, options: CsvOptions) -> pa.Table:
        """`cells` must be among those that these types come from."""
        there = set(cells.column_names)
        fields = pa.schema(each for each in self.schema.arrow if each.name in there)
        columns = [_typed(cells[name], self.columns[name], options) for name in fields.names]
        return pa.Table.from_arrays(columns, schema=fields) if columns else cells.select([])

    def ambiguity(self, header: Header, options: CsvOptions) -> str | None:
        """Why the numbers of a file that was read to its end may be meant otherwise."""
        if options.decimal == "." or (options.has_decimal_commas and options.thousands):
            return None
        own = {name: self.columns[name] for name in header.names}
        floats = [each for each in own.values() if each.type == "float64"]
        # 1.200 is in doubt between semicolons or above a 7, unless another column has a 0.5.
        has_decimals = options.thousands or any(_GROUPS not in each.readings for each in floats)
        for name, each in own.items():
            is_text = each.type == "string" and _MARKS not in each.readings
            is_odd = header.delimiter == b";" or _POINTED not in each.readings
            is_grouped = is_text or (each.type == "float64" and is_odd and not has_decimals)
            if _GROUPS in each.readings and is_grouped:
                cause = f"may have points between thousands. If so, {option('thousands', '.')}"
            elif _COMMAS in each.readings and is_text:
                cause = (
                    "have decimal commas, or group their digits. For 1,5 "
                    f"{option('decimal', ',')}. For 1,500 or 1.500,5 set thousands"
                )
            else:
                continue
            return f"the numbers of column {name!r} {cause}. To keep them as they are, decimal='.'"
        return None

    def to_json(self) -> Any:
        columns = self.columns.items()
        return {name: [sorted(it.readings), hex(it.bare), hex(it.padded)] for name, it in columns}

    def from_json(self, content: Any) -> "CsvTypes":
        columns = {
            name: Column(frozenset(readings), int(bare, 16), int(padded, 16))
            for name, (readings, bare, padded) in content.items()
        }
        return self.merge(CsvTypes(columns))


def _after(column: Column, cells: pa.ChunkedArray, options: CsvOptions) -> Column:
    if not column.readings or cells.null_count == len(cells):
        return column
    cells = cells.drop_null() if cells.null_count else cells
    # Text or a point nearly always shows at once, and a cast is slow to fail on many cells.
    glance = [each for each in cells[:_GLANCE].to_pylist() if each not in MISSING]
    if not all(map(_MAY_BE_TYPED.fullmatch, glance)):
        return Column(frozenset())
    wanted = column.readings
    if not all(map(_MAY_BE_INTEGER.fullmatch, glance)) and not options.thousands:
        wanted -= {"int64"}
    if any(each not in _BOOLEANS for each in glance):
        wanted -= {"bool"}
    if not all(re.match(_WITH_GROUPS, each) for each in glance):
        wanted -= {_GROUPS}
    if (is_mark := _are_marks(joined := cells.combine_chunks())) is not None:
        joined, column = joined.filter(pc.invert(is_mark)), column._replace(has_marks=True)
    return column.merge(_column_of(joined, wanted, options))


def _column_of(cells: pa.Array, wanted: frozenset[str], options: CsvOptions) -> Column:
    """Of cells without marks. It may lack the readings that are not `wanted`."""
    if not len(cells):
        return Column(_UNSEEN - {"null"})
    if "bool" in wanted and not pc.is_in(cells, pa.array(_BOOLEANS)).false_count:
        return Column(frozenset({"bool"}))
    column, plain = Column(frozenset()), _as_plain_numbers(cells, options)
    if not plain.null_count and "int64" in wanted and (found := _integer_readings(plain)):
        return Column(found)
    if not plain.null_count and "float64" in wanted and (floats := _floats(plain)) is not None:
        versions = (0, 0) if options.has_decimal_commas else _versions(plain, floats)
        column = Column(frozenset({"float64", _COMMAS}), *versions)
    elif _COMMAS in wanted:
        others = cells.filter(pc.invert(pc.match_substring_regex(cells, _WITH_COMMAS)))
        if not len(others) or _floats(others) is not None:
            column = Column(frozenset({_COMMAS}))
    if _GROUPS in wanted and not pc.match_substring_regex(cells, _WITH_GROUPS).false_count:
        pointed = set() if pc.match_substring(cells, ".").false_count else {_POINTED}
        return column._replace(readings=column.readings | {_GROUPS} | pointed)
    return column


def _are_marks(cells: pa.Array) -> pa.Array | None:
    """None if no cell is one. Their last bytes tell that more quickly than a look-up."""
    if not len(cells) or cells.null_count == len(cells):
        return None
    data, stops = np.frombuffer(cells.buffers()[2], np.uint8), offsets_of(cells)[1:]
    if not _ENDS_A_MARK[data.take(stops - 1, mode="clip")].any():
        return None
    return pc.is_in(cells, pa.array(MISSING))


def _without_marks(cells: pa.Array) -> pa.Array:
    return cells if (is_mark := _are_marks(cells)) is None else pc.if_else(is_mark, None, cells)


def _as_plain_numbers(cells: pa.Array, options: CsvOptions) -> pa.Array:
    """1.234,5 as 1234.5, where the options say so. Then a cell that is no such number is null."""
    if not (options.has_decimal_commas or options.thousands):
        return cells
    point, whole = "," if options.has_decimal_commas else ".", r"\d*"
    group = f"[{_SPACES if options.thousands == ' ' else options.thousands}]"
    if options.thousands:
        whole = rf"(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    fits = pc.match_substring_regex(cells, rf"^[-+]?{whole}([{point}]\d+)?([eE][-+]?\d+)?$")
    plain = pc.replace_substring_regex(cells, group, "") if options.thousands else cells
    return pc.if_else(fits, pc.replace_substring(plain, point, "."), None)


def _typed(cells: pa.ChunkedArray, column: Column, options: CsvOptions) -> Any:
    if column.type == "null":
        return pa.nulls(len(cells))
    if column.type == "string":
        return cells
    chunks = list(map(_without_marks, cells.chunks)) if column.has_marks else cells.chunks
    if column.type != "bool":
        chunks = [_as_plain_numbers(each, options) for each in chunks]
    return pa.chunked_array(chunks, pa.string()).cast(column.type)


def _numbers(cells: pa.Array, arrow_type: pa.DataType) -> npt.NDArray[Any] | None:
    """Only if they begin and end plainly: Arrow also takes +1, 007, 0x1F, 5. and nan."""
    data, offsets = np.frombuffer(cells.buffers()[2], np.uint8), offsets_of(cells)
    starts, stops = offsets[:-1] + (data[offsets[:-1]] == ord("-")), offsets[1:]
    first, second, last = (data.take(at, mode="clip") for at in (starts, starts + 1, stops - 1))
    is_padded = (first == ord("0")) & (starts + 1 < stops) & ~_MAY_FOLLOW_ZERO[second]
    if ((_IS_DIGIT[first] | (first == ord("."))) & _IS_DIGIT[last] & ~is_padded).all():
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(arrow_type))
    return None


def _integer_readings(cells: pa.Array) -> frozenset[str]:
    if (numbers := _numbers(cells, pa.int64())) is None or pc.equal(cells, "-0").true_count:
        return frozenset()
    largest = max(-int(numbers.min()), int(numbers.max()))
    limits = {"int64": 2**63, "float64": 2**53, _COMMAS: 2**53, _GROUPS: 999}
    return frozenset(reading for reading, limit in limits.items() if largest <= limit)


def _versions(cells: pa.Array, numbers: npt.NDArray[np.float64]) -> tuple[int, int]:
    """The bits of `Column.bare` and `Column.padded`."""
    tenths = np.rint(10 * numbers.clip(0, _LARGEST_VERSION))
    places = np.flatnonzero((tenths / 10 == numbers) & (np.floor(numbers) != numbers))
    data, stops = np.frombuffer(cells.buffers()[2], np.uint8), offsets_of(cells)[places + 1]
    is_bare, is_padded = data[stops - 2] == ord("."), data[stops - 1] == ord("0")

    def bits(chosen: Integers) -> int:
        flags = np.bincount(tenths[chosen].astype(np.int64)) > 0
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")

    return bits(places[is_bare]), bits(places[is_padded])


def _floats(cells: pa.Array) -> npt.NDArray[np.float64] | None:
    """Only if they keep every digit."""
    if (numbers := _numbers(cells, pa.float64())) is None:
        return None
    is_extreme = (abs(numbers) >= 2**53) | (abs(numbers) < 1e-300)
    is_long = (np.diff(offsets_of(cells)) > _SURE_DIGITS) & ~is_extreme
    long = cells.filter(is_long)
    unusual = long.filter(pc.not_equal(pa.array(numbers[is_long]).cast(pa.string()), long))
    doubtful = pc.unique(pa.concat_arrays([unusual, cells.filter(is_extreme)]))
    return numbers if all(map(_is_kept, doubtful.to_pylist())) else None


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


def with_features(cells: pa.Table, schema: Schema, options: CsvOptions) -> pa.Table:
    """Raises HfxError if a cell does not fit. Its message quotes the first row."""
    columns = {name: _read_as(cells[name], name, schema, options) for name in cells.column_names}
    return cast_table(with_json_parsed(pa.table(columns) if columns else cells, schema), schema)


def _read_as(cells: pa.ChunkedArray, name: str, schema: Schema, options: CsvOptions) -> Any:
    """Text that stands for a number, a date or a label. `cast_table` does the rest."""
    spec, target = schema.spec[name], schema.arrow.field(name).type
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    try:
        if kind(spec) == "ClassLabel":
            codes = dict.fromkeys(MISSING) | {it: str(n) for n, it in enumerate(spec["names"])}
            texts = pc.unique(cells)
            numbers = pa.array([codes.get(text, text) for text in texts.to_pylist()], pa.string())
            return numbers.cast(pa.int64()).take(pc.index_in(cells, texts))
        if kind(spec) != "Value" or re.search("string|binary", spec["dtype"]):
            return cells
        values = _without_marks(cells.combine_chunks())
        if not re.match("u?int|float|decimal", spec["dtype"]):
            return values.cast(target)
        if (plain := _as_plain_numbers(values, options)).null_count == values.null_count:
            if not pa.types.is_floating(target):
                return plain.cast(target)
            plain = pc.if_else(pc.equal(pc.ascii_lower(cells), "nan"), "nan", plain)
            numbers = plain.cast(pa.float64())
            huge = plain.filter(pc.greater_equal(pc.abs(numbers), 2.0**53)).to_pylist()
            if not any(map(_is_lost, huge)):
                return numbers
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    raise HfxError(
        f"{cells[0].as_py()!r:.60} in column {name!r} is no {describe(spec)}. In csv_options, "
        "na_values names marks for missing values, and decimal and thousands those in numbers"
    )


def _is_lost(text: str) -> bool:
    """Whether a float would round this integer, or turn this number into infinity."""
    if abs(float(text)) == float("inf"):
        return "inf" not in text.lower()
    return text.lstrip("+-").isdigit() and int(text) != float(text)
