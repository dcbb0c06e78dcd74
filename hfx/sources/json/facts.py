"""What kinds of JSON value a field has held."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from hfx.common.errors import HfxError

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
