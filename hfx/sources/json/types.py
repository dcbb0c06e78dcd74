"""Choose for each field the one type that holds all its JSON values exactly."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import chain
from json import JSONDecodeError
from typing import Any

from hfx.common.errors import HfxError
from hfx.data import chat, compat
from hfx.data.infer import InferredTypes
from hfx.data.schema import Schema
from hfx.data.spec import (
    JSON,
    NULL,
    Spec,
    is_list,
    is_struct,
    join,
    list_of,
    transform,
    value,
    walk,
)
from hfx.data.widening import widen

MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def reason_of(error: JSONDecodeError) -> str:
    """Without the words that lead up to a position."""
    return error.msg.removesuffix(" at").removesuffix(" starting")


MAX_KEYS = 1000
MAX_COLUMNS = 10_000

KINDS = {"bool", "int", "float", "string", "list", "object"}
NULLS = "null"
NEGATIVE, INEXACT, UNSIGNED = "negative", "inexact as float", "above int64"
HUGE, OVERFLOW = "beyond 64 bits", "beyond float64"
MANY_KEYS, VARIED_KEYS = "many keys", "varied keys"
# These two hold for the field itself, or for anything nested in it.
ANY_FLOAT, ANY_HUGE = "a float at any depth", "beyond 64 bits at any depth"


class Number(float):
    """A JSON number with a fraction or exponent, that remembers how it was written."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


_KIND_NAMES: dict[type, str] = {
    type(None): NULLS,
    bool: "bool",
    int: "int",
    float: "float",
    Number: "float",
    str: "string",
    list: "list",
    dict: "object",
}


@dataclass(frozen=True)
class Field:
    """Facts about the values of one field; at the root, about the records."""

    facts: frozenset[str] = frozenset()
    item: "Field | None" = None
    fields: dict[str, "Field"] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Iterable[Any], *, root: bool = False) -> "Field":
        by_type = defaultdict(list)
        for given in values:
            by_type[type(given)].append(given)
        facts = {_KIND_NAMES[kind] for kind in by_type}
        facts.update(_integer_facts(by_type[int]))
        if "float" in facts:
            facts.add(ANY_FLOAT)
        if any(map(math.isinf, by_type[Number])):
            facts.add(OVERFLOW)
        columns = defaultdict(list)
        for record in by_type[dict]:
            for name, given in record.items():
                columns[name].append(given)
        if any(len(column) < len(by_type[dict]) for column in columns.values()):
            facts.add(VARIED_KEYS)
        item = cls.of(chain(*by_type[list])) if by_type[list] else None
        if _too_many(len(columns), root):
            facts.add(MANY_KEYS)
            fields, inner = {}, [cls.of(chain(*columns.values()))]
        else:
            fields = {name: cls.of(column) for name, column in columns.items()}
            inner = list(fields.values())
        for child in filter(None, [item, *inner]):
            facts |= child.facts & {ANY_FLOAT, ANY_HUGE}
        return cls(frozenset(facts), item, fields)

    def merge(self, other: "Field | None", *, root: bool = False) -> "Field":
        """Returns itself where `other` adds nothing."""
        if other is None or other is self:
            return self
        facts, fields = self.facts | other.facts, self.fields.copy()
        if "object" in self.facts & other.facts and self.fields.keys() != other.fields.keys():
            facts |= {VARIED_KEYS}
        for name, seen in other.fields.items():
            fields[name] = fields.get(name, seen).merge(seen)
        if MANY_KEYS in facts or _too_many(len(fields), root):
            facts, fields = facts | {MANY_KEYS, VARIED_KEYS}, {}
        merged = Field(facts, self.item.merge(other.item) if self.item else other.item, fields)
        return self if merged == self else merged

    def with_late_keys_sorted(self, early: "Field") -> "Field":
        """The keys of `early` in its order, then the others by name."""
        order = [*early.fields, *sorted(self.fields.keys() - early.fields.keys())]
        fields = {
            name: self.fields[name].with_late_keys_sorted(early.fields.get(name, Field()))
            for name in order
            if name in self.fields
        }
        item = self.item and self.item.with_late_keys_sorted(early.item or Field())
        return Field(self.facts, item, fields)

    def to_json(self) -> list[Any]:
        fields = {name: child.to_json() for name, child in self.fields.items()}
        return [sorted(self.facts), self.item and self.item.to_json(), fields]

    @classmethod
    def from_json(cls, content: list[Any]) -> "Field":
        facts, item, fields = content
        children = {name: cls.from_json(child) for name, child in fields.items()}
        return cls(frozenset(facts), item and cls.from_json(item), children)


def _integer_facts(integers: list[int]) -> Iterator[str]:
    low, high = min(integers, default=0), max(integers, default=0)
    if low < 0:
        yield NEGATIVE
    if low < -(2**63) or high >= 2**64:
        yield from (HUGE, ANY_HUGE)
        return
    if high >= 2**63:
        yield UNSIGNED
    if max(-low, high) > 2**53 and any(float(integer) != integer for integer in integers):
        yield INEXACT


def _too_many(keys: int, root: bool) -> bool:
    if root and keys > MAX_COLUMNS:
        raise HfxError(
            f"The records have more than {MAX_COLUMNS:,} different top-level keys, which is too "
            "many columns. Nest them under one key."
        )
    return not root and keys > MAX_KEYS


MAX_LEAVES = 5000
# In a recipe: JSON text in a string column. Unlike `Json`, nothing rounds its numbers on reading.
JSON_TEXT: Spec = {**JSON, "as": "string"}

_DTYPES = {"bool": "bool", "string": "string", "float": "float64"}
_DTYPES |= {"int": "int64", UNSIGNED: "uint64"}


@dataclass(frozen=True)
class JsonTypes(InferredTypes):
    """The records that were read, and the fields that the caller wants kept as they are."""

    records: Field = field(default_factory=Field)
    json_fields: tuple[str, ...] = ()
    # The fields that are JSON text in the rows that these are appended to.
    known_text: frozenset[str] = frozenset()

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonTypes, (self.records, self.json_fields, self.known_text)

    @classmethod
    def of(cls, records: list[dict[str, Any]]) -> "JsonTypes":
        return cls(Field.of(records, root=True))

    def merge(self, other: "JsonTypes | None") -> "JsonTypes":
        """Returns itself where `other` adds nothing, so that what it has cached stays."""
        records = self.records.merge(other.records if other else None, root=True)
        return self if records is self.records else replace(self, records=records)

    def ordered_after(self, guess: "JsonTypes") -> "JsonTypes":
        if not guess.records.fields:
            return self
        return replace(self, records=self.records.with_late_keys_sorted(guess.records))

    @property
    def spec(self) -> Spec:
        return self._choice.spec

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema(with_text_as_strings(self.spec))

    def warnings(self) -> Iterator[tuple[str, str]]:
        yield from self._choice.warnings
        for name in self.json_fields:
            if not self._choice.is_kept(name):
                yield name, "is named in json_fields, but no record has it."

    def notes(self) -> list[tuple[str, str]]:
        return self._choice.notes

    def text_fields(self) -> list[str]:
        return [path for path, node in walk(self.spec) if node == JSON_TEXT]

    def to_json(self) -> list[Any]:
        return self.records.to_json()

    def from_json(self, content: list[Any]) -> "JsonTypes":
        return replace(self, records=Field.from_json(content))

    @cached_property
    def _choice(self) -> "_Choice":
        return _Choice(self)


class _Choice:
    """The type of each column, and what the caller should know of those types."""

    def __init__(self, types: JsonTypes) -> None:
        self.warnings: list[tuple[str, str]] = []
        self.notes: list[tuple[str, str]] = []
        self._json_fields, self._known_text = set(types.json_fields), types.known_text
        self._as_text: list[str] = []
        self.spec = self._struct(types.records, "", False)

    def is_kept(self, name: str) -> bool:
        """Whether the field is kept as it is, perhaps as a part of another."""
        return any(f"{_bare(name)}.".startswith(f"{_bare(path)}.") for path in self._as_text)

    def _struct(self, seen: Field, path: str, in_chat: bool) -> Spec:
        return {
            name: self._spec(child, join(path, name), in_chat or chat.holds_tools(name))
            for name, child in seen.fields.items()
        }

    def _spec(self, seen: Field, path: str, in_chat: bool) -> Spec:
        if path in self._known_text:
            self._as_text.append(path)
            return JSON_TEXT
        obstacle, is_varied = _obstacle(seen), VARIED_KEYS in seen.facts
        if self._json_fields & {path, _bare(path)} or (in_chat and (obstacle or is_varied)):
            return self._json(seen, path)
        if obstacle:
            return self._text(path, obstacle)
        if seen.item:
            in_chat = in_chat or chat.is_message(seen.item.fields)
            return list_of(self._spec(seen.item, f"{path}[]", in_chat))
        if not seen.fields:
            dtypes = (value(dtype) for fact, dtype in _DTYPES.items() if fact in seen.facts)
            return reduce(widen, dtypes, NULL)
        told = len(self.warnings), len(self.notes)
        spec = self._struct(seen, path, in_chat)
        if sum(not (is_struct(node) or is_list(node)) for _, node in walk(spec)) > MAX_LEAVES:
            del self.warnings[told[0] :], self.notes[told[1] :]
            return self._text(path, "has thousands of nested keys")
        if is_varied:
            self.notes.append((path, f"{chat.ABSENT_IS_NULL} json_fields keeps a field as it is."))
        return spec

    def _json(self, seen: Field, path: str) -> Spec:
        if not compat.HAS_JSON_FEATURE:
            return self._text(path, "needs the Json feature, which this release of datasets lacks")
        if ANY_HUGE in seen.facts:
            return self._text(path, "holds integers beyond 64 bits, which Json cannot decode")
        self._as_text.append(path)
        self.notes.append((path, chat.AS_JSON))
        if ANY_FLOAT in seen.facts:
            self.notes.append((path, chat.ROUNDED_FLOATS))
        return JSON

    def _text(self, path: str, reason: str) -> Spec:
        self._as_text.append(path)
        self.warnings.append((path, f"{reason}, so it is stored as JSON text, for json.loads."))
        return JSON_TEXT


def with_text_as_strings(recipe: Spec) -> Spec:
    return transform(recipe, lambda node: value("string") if node == JSON_TEXT else node)


def _bare(path: str) -> str:
    return path.replace("[]", "")


def _obstacle(seen: Field) -> str | None:
    """Why no type of Arrow holds the values, if none does."""
    known, kinds = seen.facts, seen.facts & KINDS
    if len(kinds) > 1 and kinds != {"int", "float"}:
        return f"mixes {' and '.join(sorted(kinds))} values"
    if MANY_KEYS in known:
        return f"has more than {MAX_KEYS:,} different keys"
    if kinds == {"object"} and not seen.fields:
        return "holds only empty objects"
    if OVERFLOW in known:
        return "holds numbers beyond the range of a float"
    if HUGE in known or (kinds == {"int"} and {NEGATIVE, UNSIGNED} <= known):
        return "holds integers beyond 64 bits"
    if {"float", INEXACT} <= known:
        return "mixes floats with integers that a float cannot hold"
    return None
