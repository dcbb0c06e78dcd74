"""The type of a column: the first of null, bool, int64 and float64 that all its cells plainly are.

Each cell is judged alone, so the result does not depend on how the rows are cut into blocks.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from hfx.data.arrow.sizes import offsets_of
from hfx.data.schema import Schema
from hfx.data.spec import value
from hfx.sources.base import InferredTypes

_TYPES = ("null", "bool", "int64", "float64")
# Not types: a column without name or values is left out, and one of decimal commas gets a warning.
PADDING, _COMMAS = "padding", "commas"
UNSEEN = frozenset([*_TYPES, _COMMAS])

_BOOLEANS = ("true", "false", "True", "False", "TRUE", "FALSE")
_WITH_COMMAS = r"-?(\d+,\d+([eE][-+]?\d+)?|\d{1,3}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+,\d+)"
_SURE_DIGITS = 15  # A float64 keeps any number of so many digits, within its range.
_GLANCE = 16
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

    def warnings(self) -> Iterator[tuple[str, str]]:
        for name in (name for name, each in self.readings.items() if each == {_COMMAS}):
            cure = "For numbers, save them with decimal points and nothing between the thousands."
            yield name, f"stays text: its numbers have decimal commas, or group digits. {cure}"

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
