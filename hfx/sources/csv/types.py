"""The type of a column: the first of null, bool, int64 and float64 that all its cells plainly are.

Each cell is judged alone, so the result does not depend on how the rows are cut into blocks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hfx.data.schema import Schema
from hfx.data.spec import value
from hfx.sources.base import InferredTypes

_TYPES = ("null", "bool", "int64", "float64")
# Not types: a column without name or values is left out, and one of decimal commas gets a warning.
PADDING, _COMMAS = "padding", "commas"
UNSEEN = frozenset([*_TYPES, _COMMAS])

_BOOLEAN = "true|false|True|False|TRUE|FALSE"
_INTEGER = r"0|-?[1-9]\d*"
_NUMBER = r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,3})?"
_WITH_COMMAS = r"-?(\d+,\d+([eE][-+]?\d+)?|\d{1,3}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+,\d+)"
_SURE_DIGITS = 15  # A float64 keeps any number of so many digits, within its range.
_GLANCE = 16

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


def _left(readings: Readings, cells: pa.ChunkedArray) -> Readings:
    if not readings or cells.null_count == len(cells):
        return readings
    cells = cells.drop_null()
    readings &= _readings(cells[:_GLANCE], UNSEEN)  # Text nearly always shows at once.
    return readings & _readings(cells, readings)


def _readings(cells: pa.ChunkedArray, wanted: Readings) -> set[str]:
    if "bool" in wanted and _are_all(cells, _BOOLEAN):
        return {"bool"}
    if "int64" in wanted and (numbers := _integers(cells)) is not None:
        low, high = pc.min_max(numbers).as_py().values()
        return {"int64", *(("float64", _COMMAS) if max(-low, high) <= 2**53 else ())}
    if "float64" in wanted and _are_floats(cells):
        return {"float64", _COMMAS}
    if _COMMAS in wanted and _are_floats(cells.filter(pc.invert(_match(cells, _WITH_COMMAS)))):
        return {_COMMAS}
    return set()


def _integers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Only if they are written as they would be printed: not 007, 0x1F or -0."""
    if not _are_all(cells[:_GLANCE], _INTEGER):  # Failing is slow for a cast.
        return None
    try:
        numbers = cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return numbers if numbers.cast(pa.string()).equals(cells) else None


def _are_floats(cells: pa.ChunkedArray) -> bool:
    if not _are_all(cells, _NUMBER):
        return False
    numbers = cells.cast(pa.float64())
    size = pc.abs(numbers)
    is_extreme = pc.or_(pc.greater_equal(size, 2.0**53), pc.less(size, 1e-300))
    doubtful = pc.or_(is_extreme, pc.greater(pc.binary_length(cells), _SURE_DIGITS))
    cells, numbers = cells.filter(doubtful), numbers.filter(doubtful)
    is_shortest = pc.equal(numbers.cast(pa.string()), cells)
    is_sure = pc.and_(is_shortest, pc.less(pc.abs(numbers), 2.0**53))
    return all(map(_is_kept, pc.unique(cells.filter(pc.invert(is_sure))).to_pylist()))


def _is_kept(text: str) -> bool:
    """Whether a float64 gives these digits back. A long integer is more likely an id."""
    written, number = Decimal(text), float(text)
    if text.lstrip("-").isdigit():
        return abs(written) <= 2**53
    digits = len(written.as_tuple().digits)
    return written in (Decimal(repr(number)), Decimal(f"{number:.{digits - 1}e}"))


def _match(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _are_all(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(_match(cells, pattern), min_count=0).as_py())
