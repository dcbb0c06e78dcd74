"""The features of what a function returns, and its values as Arrow.

As in `datasets`, a column keeps its feature if the new values fit that. Unlike there, all rows
decide, and not the first batch.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.build import MisfitError, PythonColumn
from hfx.data.cast import cast_array, with_json_parsed
from hfx.data.infer import Field, InferredTypes, Remark, RowTypes
from hfx.data.schema import Schema, arrow_type_of
from hfx.data.spec import (
    NULL,
    Spec,
    TypeConflictError,
    has_media,
    has_rules,
    is_list,
    is_plain_json,
    kind,
    transform,
    value,
    with_text_as_strings,
)
from hfx.data.widening import widen
from hfx.sources.arrow import features_of

# `datasets` gives new columns of these names smaller integers.
_TOKEN_TYPES = {"input_ids": value("int32")} | dict.fromkeys(
    ("attention_mask", "special_tokens_mask", "token_type_ids"), value("int8")
)
_INT64 = value("int64")


@dataclass(frozen=True)
class MappedTypes(InferredTypes):
    """What the results so far have shown. It does not depend on how the rows were cut."""

    # The features of the input, and those that a result without rows has.
    before: Spec
    of_no_rows: Spec
    # It declares each column, to give their order.
    rows: RowTypes = field(default_factory=lambda: RowTypes(is_stream=True))
    # The columns with values of their old feature, of which `rows` knows nothing.
    own: frozenset[str] = frozenset()
    # Those with values that do not fit their old feature, or the small integers of tokens.
    misfits: frozenset[str] = frozenset()

    @cached_property
    def spec(self) -> Spec:
        return {name: self._chosen(name, seen) for name, seen in self.rows.spec.items()}

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema(with_text_as_strings(self.spec) if self.spec else self.of_no_rows)

    def merge(self, other: "MappedTypes") -> "MappedTypes":
        if self.before != other.before:
            raise TypeConflictError("the inputs have other features")
        sets = self.own | other.own, self.misfits | other.misfits
        merged = MappedTypes(self.before, self.of_no_rows, self.rows.merge(other.rows), *sets)
        return self if merged.spec == self.spec and merged == self else merged

    def with_columns(self, names: Iterable[str], passed: Iterable[str]) -> "MappedTypes":
        """For one result, of which some columns hold values of the input."""
        rows = replace(self.rows, declared=dict.fromkeys(names, NULL))
        return replace(self, rows=rows, own=frozenset(passed))

    def with_values(self, name: str, values: list[Any]) -> tuple["MappedTypes", pa.Array]:
        column = PythonColumn(name, values)
        wanted = self.before.get(name)
        if wanted and (array := _fitted(column, wanted)) is not None:
            if is_plain_json(wanted) and not (has_rules(wanted) or column.are_bools):
                return self.merge(self._showing(column.facts)), array
            is_known = array.null_count < len(array)
            return replace(self, own=self.own | {name}) if is_known else self, array
        shown = self._showing(column.facts)
        if not wanted and name in _TOKEN_TYPES:
            types = self.merge(shown)
            if (array := _fitted(column, types.spec[name])) is not None:
                return types, array
        if wanted or name in _TOKEN_TYPES:
            shown = replace(shown, misfits=frozenset([name]))
        types = self.merge(shown)
        return types, column.built(types.spec[name])

    def with_array(self, name: str, array: pa.Array) -> tuple["MappedTypes", pa.Array]:
        """Arrow keeps its type, and with the same type as before, the feature too."""
        if (wanted := self.before.get(name)) and array.type == arrow_type_of(wanted):
            with suppress(HfxError):
                checked = cast_array(array, wanted, array.type, name)
                return replace(self, own=self.own | {name}), checked
        spec = features_of(pa.schema({name: array.type})).spec
        shown = replace(self._showing(Field()), rows=RowTypes(declared=spec))
        return self.merge(replace(shown, misfits=frozenset([name]))), array

    def warnings(self) -> Iterator[Remark]:
        return self._of_inferred(self.rows.warnings())

    def notes(self) -> Iterator[Remark]:
        return self._of_inferred(self.rows.notes())

    def to_json(self) -> list[Any]:
        sets = map(sorted, (self.rows.varied, self.own, self.misfits))
        return [self.rows.to_json(), self.rows.declared, *sets]

    def from_json(self, content: list[Any]) -> "MappedTypes":
        records, declared, *sets = content
        varied, own, misfits = map(frozenset, sets)
        rows = replace(self.rows.from_json(records), declared=declared, varied=varied)
        return replace(self, rows=rows, own=own, misfits=misfits)

    def _showing(self, facts: Field) -> "MappedTypes":
        return MappedTypes(self.before, self.of_no_rows, RowTypes(facts))

    def _chosen(self, name: str, seen: Spec) -> Spec:
        if name in self.misfits:
            old = transform(self.before[name], _without_labels) if name in self.own else NULL
            return widen(old, seen, name)
        return self.before.get(name) or _as_tokens(seen, _TOKEN_TYPES.get(name, _INT64))

    def _of_inferred(self, remarks: Iterable[Remark]) -> Iterator[Remark]:
        fitting = tuple(f"{name}." for name in self.before if name not in self.misfits)
        return (each for each in remarks if not f"{each[0]}.".replace("[]", "").startswith(fitting))


def with_feature(name: str, given: "list[Any] | pa.Array", features: Schema) -> pa.Array:
    """As a `Dataset` with these features would take the values."""
    if name not in features.spec:
        raise MisfitError(f"the column {name!r} is not in the features")
    spec = features.spec[name]
    if isinstance(given, list):
        return PythonColumn(name, given).built(spec, like_datasets=True)
    table = pa.table({name: given})
    if has_media(spec):
        table = compat.cast_as_stock_does(table, features.only([name]).features)
    array = with_json_parsed(table, features.only([name]))[name].chunk(0)
    return cast_array(array, spec, arrow_type_of(spec), name)


def _fitted(column: PythonColumn, spec: Spec) -> pa.Array | None:
    """True is 1 in a column of integers, but 7 is never true, nor "007" a number."""
    is_lax = has_media(spec) or kind(spec).startswith("Translation")
    with suppress(MisfitError, HfxError):
        is_count = pa.types.is_integer(arrow_type_of(spec))
        return column.built(spec, is_lax or (is_count and column.are_bools))
    return None


def _as_tokens(spec: Spec, integer: Spec) -> Spec:
    if is_list(spec):
        return {**spec, "feature": _as_tokens(spec["feature"], integer)}
    return integer if spec == _INT64 else spec


def _without_labels(spec: Spec) -> Spec:
    return _INT64 if kind(spec) == "ClassLabel" else spec
