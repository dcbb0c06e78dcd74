"""What kinds of JSON value a field has held, and the one type that holds them all exactly."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from hfx.common.errors import HfxError
from hfx.data.schema import Schema
from hfx.data.spec import NULL, Spec, is_list, is_struct, join, list_of, transform, value, walk
from hfx.sources.base import InferredTypes

MAX_KEYS = 1000
MAX_LEAVES = 5000
MAX_COLUMNS = 10_000
JSON_TEXT: Spec = {"_type": "Json"}

_TYPES = {"bool", "int", "float", "string", "list", "object"}
# Facts about the numbers and keys that were seen.
NEGATIVE, INEXACT, UNSIGNED = "negative", "inexact as float", "above int64"
_HUGE, _OVERFLOW, _MANY_KEYS = "beyond 64 bits", "beyond float64", "many keys"


class Number(float):
    """A JSON number with a fraction or exponent, that remembers how it was written."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


@dataclass(frozen=True)
class JsonTypes(InferredTypes):
    """The values that one field has held; at the root, the records."""

    facts: frozenset[str] = frozenset()
    item: "JsonTypes | None" = None
    fields: dict[str, "JsonTypes"] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonTypes, (self.facts, self.item, self.fields)

    @classmethod
    def of(cls, values: list[Any], *, root: bool = True) -> "JsonTypes":
        by_type = defaultdict(list)
        for given in values:
            by_type[type(given)].append(given)
        facts = {_TYPE_NAMES[kind] for kind in by_type if kind is not type(None)}
        facts.update(_integer_facts(by_type[int]))
        if any(map(math.isinf, by_type[Number])):
            facts.add(_OVERFLOW)
        columns = defaultdict(list)
        for record in by_type[dict]:
            for name, given in record.items():
                columns[name].append(given)
        if _too_many(len(columns), root):
            return cls(frozenset({*facts, _MANY_KEYS}))
        item = cls.of(list(chain(*by_type[list])), root=False) if by_type[list] else None
        fields = {name: cls.of(column, root=False) for name, column in columns.items()}
        return cls(frozenset(facts), item, fields)

    def merge(self, other: "JsonTypes | None", *, root: bool = True) -> "JsonTypes":
        """Returns itself where `other` adds nothing, so that what it has cached stays."""
        if other is None or other is self:
            return self
        facts, names = self.facts | other.facts, self.fields | other.fields
        if _MANY_KEYS in facts or _too_many(len(names), root):
            merged = JsonTypes(facts | {_MANY_KEYS})
        else:
            fields = {
                name: self.fields.get(name, seen).merge(seen, root=False)
                for name, seen in names.items()
            }
            item = self.item.merge(other.item, root=False) if self.item else other.item
            merged = JsonTypes(facts, item, fields)
        return self if merged == self else merged

    def ordered_after(self, guess: "JsonTypes") -> "JsonTypes":
        return self._with_late_keys_sorted(guess) if guess.fields else self

    def _with_late_keys_sorted(self, early: "JsonTypes") -> "JsonTypes":
        """The keys of `early` in its order, then the others by name."""
        order = [*early.fields, *sorted(self.fields.keys() - early.fields.keys())]
        fields = {
            name: self.fields[name]._with_late_keys_sorted(early.fields.get(name, JsonTypes()))
            for name in order
            if name in self.fields
        }
        item = self.item and self.item._with_late_keys_sorted(early.item or JsonTypes())
        return JsonTypes(self.facts, item, fields)

    @cached_property
    def recipe(self) -> Spec:
        """The columns, with JSON_TEXT where the values are kept as JSON text."""
        return {name: child._spec for name, child in self.fields.items()}

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema(with_text_as_strings(self.recipe))

    def warnings(self, path: str = "") -> Iterator[tuple[str, str]]:
        children = [(join(path, name), child) for name, child in self.fields.items()]
        for where, child in children + ([(f"{path}[]", self.item)] if self.item else []):
            if child._spec == JSON_TEXT:
                reason = child._reason or "has thousands of nested keys"
                yield where, f"{reason}, so it is stored as JSON text, for json.loads."
            else:
                yield from child.warnings(where)

    def to_json(self) -> list[Any]:
        fields = {name: child.to_json() for name, child in self.fields.items()}
        return [sorted(self.facts), self.item and self.item.to_json(), fields]

    @classmethod
    def from_json(cls, content: list[Any]) -> "JsonTypes":
        facts, item, fields = content
        children = {name: cls.from_json(child) for name, child in fields.items()}
        return cls(frozenset(facts), item and cls.from_json(item), children)

    @property
    def _reason(self) -> str | None:
        types = self.facts & _TYPES
        if len(types) > 1 and types != {"int", "float"}:
            return f"mixes {' and '.join(sorted(types))} values"
        if _MANY_KEYS in self.facts:
            return f"has more than {MAX_KEYS:,} different keys"
        if types == {"object"} and not self.fields:
            return "holds only empty objects"
        if _OVERFLOW in self.facts:
            return "holds numbers beyond the range of a float"
        if _HUGE in self.facts or (types == {"int"} and {NEGATIVE, UNSIGNED} <= self.facts):
            return "holds integers beyond 64 bits"
        if {"float", INEXACT} <= self.facts:
            return "mixes floats with integers that a float cannot hold"
        return None

    @cached_property
    def _spec(self) -> Spec:
        if self._reason:
            return JSON_TEXT
        if "object" in self.facts:
            leaves = sum(not (is_struct(node) or is_list(node)) for _, node in walk(self.recipe))
            return self.recipe if leaves <= MAX_LEAVES else JSON_TEXT
        if self.item:
            return list_of(self.item._spec)
        dtypes = {"float": "float64", UNSIGNED: "uint64", "int": "int64"}
        dtypes |= {"bool": "bool", "string": "string"}
        return next((value(dtypes[fact]) for fact in dtypes if fact in self.facts), NULL)


_TYPE_NAMES: dict[type, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    Number: "float",
    str: "string",
    list: "list",
    dict: "object",
}


def with_text_as_strings(recipe: Spec) -> Spec:
    """Plain strings, because the `Json` feature rounds floats when it decodes them."""
    return transform(recipe, lambda node: value("string") if node == JSON_TEXT else node)


def _integer_facts(integers: list[int]) -> Iterator[str]:
    low, high = min(integers, default=0), max(integers, default=0)
    if low < 0:
        yield NEGATIVE
    if low < -(2**63) or high >= 2**64:
        yield _HUGE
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
