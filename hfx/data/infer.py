"""Infer features from Python values: for each field, the one type that holds them all exactly.

JSON, dicts and the cells of data frames all come here. `Field` gathers facts about the values,
which merge in any order, and `RowTypes` chooses the features from those facts.
"""

import datetime
import math
import reprlib
import sys
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from functools import cached_property, reduce
from types import NoneType
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.json_text import Number
from hfx.data.schema import Schema, spec_of
from hfx.data.spec import (
    JSON,
    JSON_TEXT,
    NULL,
    Spec,
    TypeConflictError,
    describe,
    is_plain_json,
    join,
    list_of,
    value,
    walk,
    width_of,
    with_text_as_strings,
)
from hfx.data.widening import holds_tools, is_message, varied_fields, widen

MAX_COLUMNS = 10_000
# An object with more keys, or more leaves at any depth, holds data in its keys.
MAX_KEYS, MAX_LEAVES = 1000, 5000
_EXACT_IN_FLOAT = 2**53
# What Python and Arrow raise for a value that they cannot convert.
REFUSALS = (pa.ArrowException, TypeError, ValueError, ArithmeticError, KeyError, AttributeError)

# The facts about a field. Journals of unfinished exports hold these words.
NULLS, NEGATIVE, INEXACT, UNSIGNED = "null", "negative", "inexact as float", "above int64"
HUGE, OVERFLOW = "beyond 64 bits", "beyond float64"
MANY_KEYS, VARIED_KEYS = "many keys", "varied keys"
# These two hold for the field itself, or for anything nested in it.
ANY_HUGE, NOT_JSON = "beyond 64 bits at any depth", "not JSON at any depth"


class NumberList(array):  # type: ignore[type-arg]
    """A list of only ints or only floats, such as token ids, that numpy can read as it is."""

    @staticmethod
    def joined(lists: Sequence["NumberList"]) -> list[npt.NDArray[Any]]:
        """One array for the ints and one for the floats, where there are any."""
        return [
            np.frombuffer(b"".join([each for each in lists if each.typecode == code]), code)
            for code in {each.typecode for each in lists}
        ]


_KINDS: dict[type, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    Number: "float",
    str: "string",
    list: "list",
    NumberList: "list",
    np.ndarray: "list",
    dict: "object",
}
_DTYPES = {"bool": "bool", "string": "string", "float": "float64"}
_DTYPES |= {"int": "int64", UNSIGNED: "uint64"}

_AS_JSON = (
    "stored as Json, which keeps each value as it is. Old releases of datasets, such as 3.6, lack "
    "that type and cannot load it."
)
_ABSENT_IS_NULL = "some objects lack keys that others have, and come back with null for those."

Row = dict[str, Any]
# The path of a field, and what there is to say of it.
Remark = tuple[str, str]


class InferredTypes(ABC):
    """What the rows that were read have shown of their types, where no features are given.

    It is a value: reading more rows gives a new one.
    """

    # The features that hold those rows.
    schema: Schema

    @property
    def spec(self) -> Spec:
        """Those features, with JSON text told apart from other strings."""
        return self.schema.spec

    @abstractmethod
    def merge(self, other: Any) -> "InferredTypes":
        """The types of both sets of rows. Raises TypeConflictError if there are none."""

    def ordered_after(self, guess: Any) -> "InferredTypes":
        """With what was found since `guess` in an order that does not depend on timing."""
        return self

    def warnings(self) -> Iterable[Remark]:
        """The fields that are not stored as one would expect, each with the rest of a sentence."""
        return ()

    def notes(self) -> Iterable[Remark]:
        """The fields of which there is something to know, each with what that is."""
        return ()

    def text_fields(self) -> Sequence[str]:
        """The fields that are stored as JSON text, since no other type holds their values."""
        return [path for path, node in walk(self.spec) if node == JSON_TEXT]

    def to_json(self) -> Any:  # noqa: B027
        """What a later run can start from. None if it must read the rows again anyway."""

    def from_json(self, content: Any) -> "InferredTypes":
        return self


def is_outgrown(guess: InferredTypes | None, seen: InferredTypes | None) -> bool:
    """Whether rows that were written by `guess` have to be written again."""
    return bool(guess and seen and guess.spec != seen.spec)


@dataclass(frozen=True)
class RowTypes(InferredTypes):
    """The types of rows that came as Python values, or as Arrow with types of their own."""

    records: "Field" = field(default_factory=lambda: Field())
    # The widest features of the rows that came as Arrow, and the objects in which those differed.
    declared: Spec = field(default_factory=dict)
    varied: frozenset[str] = frozenset()
    # The fields that the caller wants kept as they are.
    json_fields: tuple[str, ...] = ()
    # The fields that are JSON or JSON_TEXT in the rows that these are appended to.
    stored_as: Mapping[str, Spec] = field(default_factory=dict)
    # Whether the rows are read only once, so that wider types reach earlier rows by a cast.
    is_stream: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RowTypes, tuple(getattr(self, each.name) for each in fields(self))

    def after(self, rows: Sequence[Row]) -> "RowTypes":
        """Widened for these rows too. Raises TypeConflictError if no types hold them."""
        return self._with(Field.of(rows), self.declared, self.varied)

    def merge(self, other: "RowTypes") -> "RowTypes":
        declared, varied = widen(self.declared, other.declared), self.varied | other.varied
        for narrow in (self.declared, other.declared):
            varied |= varied_fields(narrow, declared)
        merged = self._with(other.records, declared, varied)
        other._require_castable_to(merged)
        return merged

    def ordered_after(self, guess: "RowTypes") -> "RowTypes":
        if not guess.records.fields:
            return self
        return replace(self, records=self.records.with_late_keys_sorted(guess.records))

    @cached_property
    def spec(self) -> Spec:
        return widen(self.declared, self._choice.spec) if self.declared else self._choice.spec

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema(with_text_as_strings(self.spec))

    def warnings(self) -> Iterator[Remark]:
        yield from self._choice.warnings
        for name in self.json_fields:
            if not self._choice.is_kept(name):
                yield name, "is named in json_fields, but no record has it."

    def notes(self) -> Iterator[Remark]:
        yield from self._choice.notes
        for path, node in walk(self.spec) if self.varied else ():
            if path in self.varied:
                yield path, _AS_JSON if node == JSON else _ABSENT_IS_NULL

    def to_json(self) -> list[Any]:
        return self.records.to_json()

    def from_json(self, content: list[Any] | None) -> "RowTypes":
        return replace(self, records=Field.from_json(content)) if content else self

    @cached_property
    def _choice(self) -> "_Choice":
        return _Choice(self)

    def _with(self, records: "Field", declared: Spec, varied: frozenset[str]) -> "RowTypes":
        """Returns itself where nothing is new, so that what it has cached stays."""
        records = self.records.merge(records)
        if records is self.records and (declared, varied) == (self.declared, self.varied):
            return self
        wider = replace(self, records=records, declared=declared, varied=varied)
        if not self.is_stream and len(records.fields) > MAX_COLUMNS:
            raise HfxError(
                f"The records have more than {MAX_COLUMNS:,} different top-level keys, which is "
                "too many columns. Nest them under one key."
            )
        self._require_castable_to(wider)
        return wider

    def _require_castable_to(self, wider: "RowTypes") -> None:
        """No cast undoes Json, or makes JSON text, whose column is like any other of strings."""
        nodes = dict(walk(wider.spec))  # This also raises the conflicts that they have.
        for path, own in walk(self.spec) if self.is_stream else ():
            new = nodes.get(path, own)
            if own not in (NULL, new) and (own == JSON or new == JSON_TEXT):
                raise TypeConflictError(
                    f"column {path!r} has to become {describe(new)}, which the rows before cannot, "
                    "since they are read only once (a list is read twice)"
                )


def widest(
    specs: Iterable[tuple[object, Spec]], cure: str = "Make them one type, or leave that file out"
) -> RowTypes:
    """The types of files that state their own. Each spec comes with its file."""
    types = RowTypes()
    for file, spec in specs:
        try:
            types = types.merge(RowTypes(declared=spec))
        except TypeConflictError as conflict:
            raise HfxError(f"In {file}, {conflict} as in the files before it. {cure}.") from None
    return types


@dataclass(frozen=True)
class Field:
    """Facts about the values of one field; at the root, about the rows."""

    facts: frozenset[str] = frozenset()
    item: "Field | None" = None
    fields: dict[str, "Field"] = field(default_factory=dict)
    # The types of the values that are not JSON's own, such as dates, numpy's numbers and images.
    others: tuple[Spec, ...] = ()

    @classmethod
    def of(cls, values: Sequence[Any], path: str | None = None) -> "Field":
        groups = by_type(values)
        facts = {_KINDS[own] for own in groups if own in _KINDS}
        facts.update([NULLS] if NoneType in groups else [], _number_facts(groups))
        others = [
            spec
            for own, some in groups.items()
            if own not in _KINDS and own is not NoneType
            for spec in _specs_of(some, path)
        ]
        if not all(map(is_plain_json, others)):
            facts.add(NOT_JSON)

        item = cls.of(_items_of(groups), f"{path}[]") if "list" in facts else None
        columns = _columns(objects := groups.get(dict, ()), path)
        if any(len(column) < len(objects) for column in columns.values()):
            facts.add(VARIED_KEYS)
        if path is not None and len(columns) > MAX_KEYS:
            facts.add(MANY_KEYS)
            named, inner = {}, [cls.of(joined(columns.values()), path)]
        else:
            named = {name: cls.of(some, join(path or "", name)) for name, some in columns.items()}
            inner = list(named.values())
        for child in filter(None, [item, *inner]):
            facts |= child.facts & {ANY_HUGE, NOT_JSON}
        return cls(frozenset(facts), item, named, _distinct(others))

    def merge(self, other: "Field | None", *, is_root: bool = True) -> "Field":
        """Returns itself where `other` adds nothing."""
        if other is None or other is self:
            return self
        facts, named = self.facts | other.facts, self.fields.copy()
        if "object" in self.facts & other.facts and self.fields.keys() != other.fields.keys():
            facts |= {VARIED_KEYS}
        for name, seen in other.fields.items():
            named[name] = named.get(name, seen).merge(seen, is_root=False)
        if MANY_KEYS in facts or (len(named) > MAX_KEYS and not is_root):
            facts, named = facts | {MANY_KEYS}, {}
        item = self.item.merge(other.item, is_root=False) if self.item else other.item
        merged = Field(facts, item, named, _distinct([*self.others, *other.others]))
        return self if merged == self else merged

    def with_late_keys_sorted(self, early: "Field") -> "Field":
        """The keys of `early` in its order, then the others by name."""
        order = [*early.fields, *sorted(self.fields.keys() - early.fields.keys())]
        named = {
            name: self.fields[name].with_late_keys_sorted(early.fields.get(name, Field()))
            for name in order
            if name in self.fields
        }
        item = self.item and self.item.with_late_keys_sorted(early.item or Field())
        return replace(self, item=item, fields=named)

    def to_json(self) -> list[Any]:
        named = {name: child.to_json() for name, child in self.fields.items()}
        return [sorted(self.facts), self.item and self.item.to_json(), named, *self.others]

    @classmethod
    def from_json(cls, content: list[Any]) -> "Field":
        facts, item, named, *others = content
        children = {name: cls.from_json(child) for name, child in named.items()}
        return cls(frozenset(facts), item and cls.from_json(item), children, tuple(others))


@dataclass(frozen=True)
class Media:
    """A value that its source knows to be an image, a sound or the like."""

    spec: Spec
    content: bytes
    path: str


def is_image(given: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(given, pillow.Image)


def joined(lists: Iterable[Iterable[Any]]) -> list[Any]:
    """Faster than `chain`, which goes over each item."""
    items: list[Any] = []
    for each in lists:
        items.extend(each)
    return items


def by_type(values: Sequence[Any]) -> Mapping[type, Sequence[Any]]:
    types = set(map(type, values))
    if len(types) == 1:
        return {types.pop(): values}
    groups = defaultdict(list)
    for given in values:
        groups[type(given)].append(given)
    return groups


def _items_of(groups: Mapping[type, Sequence[Any]]) -> list[Any]:
    """The items of all lists. Of arrays, only a few that stand for all."""
    items = joined(groups.get(list, ()))
    for dtype in {each.dtype for each in groups.get(np.ndarray, ())}:
        items.append(np.zeros(1, dtype)[0])
    for numbers in NumberList.joined(groups.get(NumberList, ())):
        low, high = numbers.min().item(), numbers.max().item()
        items += numbers.tolist() if max(-low, high) > _EXACT_IN_FLOAT else [low, high]
    return items


def as_arrow(values: Sequence[Any], own: type) -> pa.Array | pa.ChunkedArray:
    """Values of one Python type, and nulls, in the Arrow type that holds them as they are."""
    if own is int:
        for arrow_type in (pa.int64(), pa.uint64()):
            with suppress(OverflowError):
                return pa.array(values, arrow_type)
        return pa.array(None if given is None else Decimal(given) for given in values)
    if own in (np.datetime64, np.timedelta64):  # pyarrow takes days only from an array.
        return pa.array(np.array(values, own))
    if own is datetime.time and any(given and given.tzinfo for given in values):
        raise ValueError("a time of day would lose its zone")
    usual = pa.array(values)
    # pyarrow drops the nanoseconds of pandas' values unless it is asked for them.
    if pa.types.is_timestamp(usual.type) and any(getattr(v, "nanosecond", 0) for v in values):
        return pa.array(values, pa.timestamp("ns", usual.type.tz))
    if pa.types.is_duration(usual.type) and any(getattr(v, "nanoseconds", 0) for v in values):
        return pa.array(values, pa.duration("ns"))
    return usual


def _number_facts(groups: Mapping[type, Sequence[Any]]) -> Iterator[str]:
    if any(map(math.isinf, groups.get(Number, ()))):
        yield from (OVERFLOW, ANY_HUGE)
    if not (integers := groups.get(int)):
        return
    try:  # Faster than `min` and `max`.
        numbers = np.frombuffer(array("q", integers), np.int64)
        low, high = int(numbers.min()), int(numbers.max())
    except OverflowError:
        low, high = min(integers), max(integers)
    if low < 0:
        yield NEGATIVE
    if low < -(2**63) or high >= 2**64:
        yield from (HUGE, ANY_HUGE)
        return
    if high >= 2**63:
        yield UNSIGNED
    if max(-low, high) > _EXACT_IN_FLOAT and any(float(integer) != integer for integer in integers):
        yield INEXACT


def _specs_of(values: Sequence[Any], path: str | None) -> Iterable[Spec]:
    """The types of values of one Python type."""
    first = values[0]
    if isinstance(first, Media):
        return [given.spec for given in values]
    if is_image(first):
        return [{"_type": "Image"}]
    runs = defaultdict(list)
    if isinstance(first, datetime.datetime | datetime.time | np.datetime64 | np.timedelta64):
        for given in values:  # Arrow would give all of them the zone or the unit of the first.
            runs[str(getattr(given, "tzinfo", getattr(given, "dtype", None)))].append(given)
    try:
        return [spec_of(as_arrow(run, type(first)).type) for run in runs.values() or [values]]
    except (*REFUSALS, HfxError) as error:
        shown = reprlib.repr(first)
        raise TypeConflictError(f"column {path!r} holds {shown}, which no feature keeps") from error


def _columns(objects: Iterable[Row], path: str | None) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for each in objects:
        for name, given in each.items():
            columns[name].append(given)
    for name in (name for name in columns if not isinstance(name, str)):
        where = "the row" if path is None else f"column {path!r}"
        raise TypeConflictError(f"{where} has the key {name!r:.60}, which is not a string")
    return columns


def _distinct(specs: list[Spec]) -> tuple[Spec, ...]:
    named = {describe(spec): spec for spec in specs}
    return tuple(named[name] for name in sorted(named))


class _Choice:
    """The type of each column, and what the caller should know of those types."""

    def __init__(self, types: RowTypes) -> None:
        self.warnings: list[Remark] = []
        self.notes: list[Remark] = []
        # The fields that are kept as they are, as JSON or JSON_TEXT.
        self._kept: list[str] = []
        self._json_fields, self._stored_as = set(types.json_fields), types.stored_as
        self.spec = self._struct(types.records, "", False)

    def is_kept(self, name: str) -> bool:
        """Whether the field is kept as it is, perhaps as a part of another."""
        return any(f"{_bare(name)}.".startswith(f"{_bare(path)}.") for path in self._kept)

    def _struct(self, seen: Field, path: str, in_chat: bool) -> Spec:
        return {
            name: self._spec(child, join(path, name), in_chat or holds_tools(name))
            for name, child in seen.fields.items()
        }

    def _spec(self, seen: Field, path: str, in_chat: bool) -> Spec:
        if stored := self._stored_as.get(path):
            self._kept.append(path)
            return JSON_TEXT if ANY_HUGE in seen.facts else stored
        if self._json_fields & {path, _bare(path)}:
            return self._json(seen, path, "is named in json_fields")
        if obstacle := _obstacle(seen):
            return self._json(seen, path, obstacle)
        if in_chat and VARIED_KEYS in seen.facts and NOT_JSON not in seen.facts:
            return self._json(seen, path, "holds objects of a chat whose keys vary")
        if seen.item:
            in_chat = in_chat or is_message(seen.item.fields)
            return list_of(self._spec(seen.item, f"{path}[]", in_chat))
        if not seen.fields:
            return _scalar(seen)
        told = len(self.warnings), len(self.notes)
        spec = self._struct(seen, path, in_chat)
        if width_of(spec) > MAX_LEAVES:
            del self.warnings[told[0] :], self.notes[told[1] :]
            return self._json(seen, path, "has thousands of nested keys")
        if VARIED_KEYS in seen.facts:
            self.notes.append((path, _ABSENT_IS_NULL))
        return spec

    def _json(self, seen: Field, path: str, reason: str) -> Spec:
        if NOT_JSON in seen.facts:
            raise TypeConflictError(f"column {path!r} {reason}, and JSON cannot hold them all")
        self._kept.append(path)
        if ANY_HUGE in seen.facts:
            cause = "Json cannot decode such large numbers"
        elif not compat.HAS_JSON_FEATURE:
            cause = "This release of datasets lacks Json"
        else:
            self.notes.append((path, f"it {reason}, so it is {_AS_JSON}"))
            return JSON
        warning = f"{reason}. {cause}, so it is stored as JSON text, for json.loads."
        self.warnings.append((path, warning))
        return JSON_TEXT


def _bare(path: str) -> str:
    return path.replace("[]", "")


def _scalar(seen: Field) -> Spec:
    own = (value(dtype) for fact, dtype in _DTYPES.items() if fact in seen.facts)
    return reduce(widen, (*own, *seen.others), NULL)


def _obstacle(seen: Field) -> str | None:
    """Why no type of Arrow holds the values, if none does."""
    known, kinds = seen.facts, seen.facts & set(_KINDS.values())
    try:
        is_mixed = len(kinds & {"list", "object"}) + (_scalar(seen) != NULL) > 1
    except TypeConflictError:
        is_mixed = True
    if is_mixed:
        return f"mixes {' and '.join(sorted({*kinds, *map(describe, seen.others)}))} values"
    if MANY_KEYS in known:
        return f"has more than {MAX_KEYS:,} different keys"
    if kinds == {"object"} and not seen.fields:
        return "holds only empty objects"
    if OVERFLOW in known:
        return "holds numbers beyond the range of a float"
    if HUGE in known or (kinds == {"int"} and {NEGATIVE, UNSIGNED} <= known):
        return "holds integers beyond the range of int64 and of uint64"
    if {"float", INEXACT} <= known:
        return "mixes floats with integers that a float cannot hold"
    return None
